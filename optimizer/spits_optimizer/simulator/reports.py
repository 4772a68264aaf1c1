"""Formats simulation results as tables, JSON and HTML pages, each labelled as simulated."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from spits.decoding import encode
from spits.report import Report, format_table
from spits.units import format_count, format_duration
from spits_optimizer.report.history import format_measured_speeds_csv, iter_new_warnings
from spits_optimizer.simulator.oracle import FleetPoint
from spits_optimizer.simulator.resolved_scenario import ResolvedScenario
from spits_optimizer.simulator.run import SimulationResult
from spits_optimizer.simulator.scenario import format_time
from spits_optimizer.state import HistoryEntry

_HeadingsAndRows = tuple[Sequence[str], list[list[str]]]

_MAX_WARNINGS = 5
_SIMULATED_NOTE = "Simulated. Nothing here ran on real machines."
_UNBILLED_FIRST_HOUR_NOTE = (
    "The cost excludes instances interrupted in their first hour, which EC2 does not bill; the "
    "optimizer counts them as spent."
)


def build_run_report(
    name: str,
    resolved: ResolvedScenario,
    seed: int,
    result: SimulationResult,
    entries: list[HistoryEntry],
    output_directory: Path | None,
) -> Report:
    policy, summary = resolved.scenario.policy, _summarize_result(result)
    title = f"{name}, {policy}, seed {seed}"
    final_fleet = ", ".join(
        f"{count} x {instance_type}" for instance_type, count in result.final_fleet.items()
    )
    rows = [[f"{label}:", value] for label, value in summary.items()]
    rows.append(["Ends on:", final_fleet or "nothing"])
    report = _build_report(
        resolved,
        text=format_table(("Simulated:", title), rows),
        document={"policy": policy, "seed": seed, **asdict(result)},
        notes=_list_warnings(result, entries, resolved.scenario.deadline),
    )
    if not output_directory:
        return report
    from spits_optimizer.report.pages import render_fleet_page

    history_lines = (json.dumps(entry, default=encode) + "\n" for entry in entries)
    (output_directory / "record.jsonl").write_text("".join(history_lines))
    if speeds_csv := format_measured_speeds_csv(entries):
        (output_directory / "measured-speeds.csv").write_text(speeds_csv)
    note = (
        f"{_SIMULATED_NOTE} {_UNBILLED_FIRST_HOUR_NOTE}"
        if result.interruptions
        else _SIMULATED_NOTE
    )
    page = render_fleet_page(title, entries, summary, note)
    return _write_report(report, page, output_directory / "report.html")


def build_comparison_report(
    name: str,
    resolved: ResolvedScenario,
    seeds: range,
    rows: list[dict[str, Any]],
    output_directory: Path | None,
) -> Report:
    seed_count = format_count(len(seeds), "seed")
    heading = f"Simulated: means over {seed_count}, with 95% confidence intervals."
    report = _build_report(
        resolved,
        text=f"{heading}\n{format_table(*_build_comparison_table(rows))}",
        document={"seeds": len(seeds), "seed": seeds[0], "policies": rows},
    )
    if not output_directory:
        return report
    page = _render_comparison_page(name, len(seeds), rows)
    return _write_report(report, page, output_directory / "compare.html")


def build_pareto_report(
    name: str, resolved: ResolvedScenario, points: list[FleetPoint], output_directory: Path | None
) -> Report:
    text = f"Simulated: a full fleet of each type.\n{format_table(*_build_pareto_table(points))}"
    report = _build_report(resolved, text, {"points": list(map(asdict, points))})
    if not output_directory:
        return report
    return _write_report(
        report, _render_pareto_page(name, points), output_directory / "pareto.html"
    )


def format_dollars(cost_usd: float) -> str:
    return f"${cost_usd:,.2f}" if cost_usd >= 0.1 else f"${cost_usd:.2g}"


def _build_report(
    resolved: ResolvedScenario, text: str, document: dict[str, Any], notes: Sequence[str] = ()
) -> Report:
    """Add the start time and the type count, whose defaults depend on the scenario's files."""
    start, type_count = format_time(resolved.start_time), len(resolved.specs)
    return Report(
        text,
        {"simulated": True, "start": start, "types": type_count, **document},
        [f"{format_count(type_count, 'candidate type')}, from {start}.", *notes],
    )


def _write_report(report: Report, page: str, page_path: Path) -> Report:
    """Write `page` and the report's JSON, and return `report` with a note that names the path."""
    page_path.with_suffix(".json").write_text(json.dumps(report.document) + "\n")
    page_path.write_text(page, encoding="utf-8", errors="replace")
    return replace(report, notes=[*report.notes, f"Wrote {page_path}, and its data beside it."])


def _summarize_result(result: SimulationResult) -> dict[str, str]:
    summary = {
        "State": result.state,
        "Cost": format_dollars(result.cost),
        "Time": format_duration(result.seconds),
        "Swaps": f"{result.swaps:,}",
        "Interruptions": f"{result.interruptions:,}",
        "Oracle": format_dollars(result.oracle),
    }
    if result.excess is not None:
        return summary | {"Excess": f"{result.excess:.1%}"}
    return summary | {"Work done": f"{result.work_done:.1%}"}


def _list_warnings(
    result: SimulationResult, entries: list[HistoryEntry], deadline: float | None
) -> list[str]:
    """List the first reconciler warnings, and why the job was unfinished or late."""
    warnings = [
        f"After {format_duration(time - entries[0].time)}: {text}"
        for time, kind, text in iter_new_warnings(entries)
        if kind == "problem"
    ][:_MAX_WARNINGS]
    if result.state == "stalled":
        message = "The job did not finish: no task completed for 3 days, or 90 days had elapsed."
        if result.interruptions:
            message += f" Interruptions cost {result.work_lost:.0%} of its work."
        warnings.append(message)
    elif result.state != "done":
        phase_reasons = [
            event.reason for entry in entries for event in entry.events if event.kind == "phase"
        ]
        warnings.append(f"The job did not finish. {phase_reasons[-1]}")
    elif deadline and result.seconds > deadline:
        warnings.append(f"The deadline was missed by {format_duration(result.seconds - deadline)}.")
    if result.interruptions:
        warnings.append(_UNBILLED_FIRST_HOUR_NOTE)
    return warnings


def _build_comparison_table(rows: list[dict[str, Any]]) -> _HeadingsAndRows:
    return ("Policy", "Cost, USD", "Minutes", "Excess, %", "Swaps"), [
        [
            _format_policy_label(row),
            _format_confidence_interval(
                row, "cost", scale=1, digits=2 if (row["cost"] or 0) >= 1 else 4
            ),
            _format_confidence_interval(row, "seconds", scale=1 / 60, digits=1),
            _format_confidence_interval(row, "excess", scale=100, digits=1),
            f"{row['swaps']:.1f}",
        ]
        for row in rows
    ]


def _format_confidence_interval(row: dict[str, Any], metric: str, scale: float, digits: int) -> str:
    if row[metric] is None:
        return "-"
    half_width = row[f"{metric}_ci"]
    mean = f"{row[metric] * scale:,.{digits}f}"
    return mean if half_width is None else f"{mean} ± {half_width * scale:,.{digits}f}"


def _format_policy_label(row: dict[str, Any]) -> str:
    parts = [row["policy"]]
    if row["interval"]:
        parts.append(f"{row['interval'] // 60}m")
    if batch := row["batch"]:
        parts.append(f"{batch:.0%}" if isinstance(batch, float) else batch)
    if row["unfinished"]:
        parts.append(f"({row['unfinished']} unfinished)")
    return " ".join(parts)


def _build_pareto_table(points: list[FleetPoint]) -> _HeadingsAndRows:
    return ("Market", "Type", "Zone", "Time", "Cost", "Front"), [
        [
            point.market,
            point.type,
            point.zone or "",
            format_duration(point.seconds),
            format_dollars(point.cost),
            "yes" if point.on_front else "",
        ]
        for point in points
    ]


def _render_comparison_page(title: str, seed_count: int, rows: list[dict[str, Any]]) -> str:
    from spits_optimizer.report import charts, pages

    def list_intervals(metric: str, divisor: float) -> list[tuple[float, float]]:
        means = [math.nan if row[metric] is None else row[metric] / divisor for row in rows]
        half_widths = [(row[f"{metric}_ci"] or 0) / divisor for row in rows]
        return list(zip(means, half_widths, strict=True))

    panels = {"cost, USD": list_intervals("cost", 1), "minutes": list_intervals("seconds", 60)}
    image = charts.draw_interval_chart(list(map(_format_policy_label, rows)), panels)
    caption = (
        "Means over the seeds, with 95% confidence intervals. All policies use the same seeds."
    )
    chart = charts.Chart("Cost and time", caption, image)
    table = "Policies", *_build_comparison_table(rows)
    return pages.render_page(title, _SIMULATED_NOTE, {"Seeds": str(seed_count)}, [chart], table)


def _render_pareto_page(title: str, points: list[FleetPoint]) -> str:
    from spits_optimizer.report import charts, pages

    series: dict[str, list[tuple[str, float, float]]] = {}
    for point in points:
        series.setdefault(point.market, []).append((point.type, point.seconds, point.cost))
    caption = "The whole job on a full fleet of one type, boot and head included."
    chart = charts.Chart("The Pareto front", caption, charts.draw_pareto_chart(series))
    table = "Fleets", *_build_pareto_table(points)
    return pages.render_page(title, _SIMULATED_NOTE, {}, [chart], table)
