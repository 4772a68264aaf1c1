"""Renders a summary, charts and a table as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from statistics import mode

from jinja2 import Environment, PackageLoader

from spits.units import format_duration, format_quantity
from spits_optimizer.report import history
from spits_optimizer.report.charts import (
    Chart,
    assign_colors,
    draw_cost_chart,
    draw_lifetime_chart,
    draw_pareto_chart,
    draw_units_per_dollar_chart,
)
from spits_optimizer.state import HistoryEntry

_EVENT_HEADINGS = ("Time", "What", "Instance", "Type", "Zone", "Why")

_templates = Environment(loader=PackageLoader("spits_optimizer.report", ""), autoescape=True)


def render_page(
    title: str,
    note: str | None,
    summary: Mapping[str, str],
    charts: Sequence[Chart],
    table: tuple[str, Sequence[str], Sequence[Sequence[str]]],
    warnings: Sequence[str] = (),
    refresh_seconds: int | None = None,
) -> str:
    """Render `page.html`. `table` has a title, the column headings and the rows."""
    return _templates.get_template("page.html").render(locals())


def render_fleet_page(
    title: str,
    entries: Sequence[HistoryEntry],
    summary: Mapping[str, str] | None = None,
    note: str | None = None,
    refresh_seconds: int | None = None,
    leading_charts: Sequence[Chart] = (),
) -> str:
    """Render a fleet's report. `summary` overrides and extends the one computed from `entries`."""
    table = "Decisions", _EVENT_HEADINGS, _build_event_rows(entries)
    if not entries:
        note = "No reconcile iteration has run yet."
        return render_page(title, note, {}, (), table, refresh_seconds=refresh_seconds)
    start_time, last_entry = entries[0].time, entries[-1]
    lifetimes = history.get_instance_lifetimes(entries)
    summary = {
        "State": last_entry.phase,
        "Cost": f"${last_entry.cost:,.2f}",
        "Time": format_duration(last_entry.time - start_time),
        "Swaps": f"{history.count_swaps(entries):,}",
        "Interruptions": f"{sum(lifetime.was_interrupted for lifetime in lifetimes):,}",
        "Started": f"{datetime.fromtimestamp(start_time, UTC):%F %R} UTC",
        **(summary or {}),
    }
    charts = [*leading_charts, *_build_fleet_charts(entries, lifetimes)]
    return render_page(title, note, summary, charts, table, last_entry.warnings, refresh_seconds)


def _build_event_rows(entries: Sequence[HistoryEntry]) -> list[list[str]]:
    """Return the events and the new warnings in time order, in the columns `_EVENT_HEADINGS`."""
    timed_rows = [
        (event.time, [event.kind, event.instance, event.type, event.zone, event.reason])
        for entry in entries
        for event in entry.events
    ]
    for time, kind, text in history.iter_new_warnings(entries):
        timed_rows.append((time, [kind, None, None, None, text]))
    timed_rows.sort(key=lambda row: row[0])
    return [
        [format_duration(max(0, time - entries[0].time)), *(cell or "" for cell in cells)]
        for time, cells in timed_rows
    ]


def _build_fleet_charts(
    entries: Sequence[HistoryEntry], lifetimes: Sequence[history.InstanceLifetime]
) -> list[Chart]:
    start_time, measurements = entries[0].time, history.get_type_measurements(entries)
    measured_types = [measurement.type for measurement in measurements]
    colors = assign_colors(measured_types + [lifetime.type for lifetime in lifetimes])
    image = draw_cost_chart(
        elapsed_seconds=[entry.time - start_time for entry in entries],
        total_costs=[entry.cost for entry in entries],
        hourly_costs=[entry.cost_per_hour for entry in entries],
    )
    charts = [Chart("Cost over time", "As the optimizer counted it, the head included.", image)]
    if lifetimes:
        caption = "Pale until the optimizer saw a first heartbeat. A cross is an interruption."
        image = draw_lifetime_chart(lifetimes, start_time, entries[-1].time, colors)
        charts.append(Chart("Instance lifetimes", caption, image))
    if measurements:
        image = draw_units_per_dollar_chart(measurements, colors)
        charts.append(Chart("Units per dollar", "From the rates that the workers reported.", image))
        charts.append(_build_pareto_chart(entries, measurements))
    return charts


def _build_pareto_chart(
    entries: Sequence[HistoryEntry], measurements: Sequence[history.TypeMeasurement]
) -> Chart:
    fleet_sizes = (
        sum(sample.instance_count for sample in entry.types) for entry in entries if entry.types
    )
    fleet_size = max(1, mode(fleet_sizes))
    reported_units = [entry.progress.units for entry in entries if entry.progress]
    units = max(reported_units, default=0) or 3600 * fleet_size * measurements[0].rate
    points = [
        (
            measurement.type,
            units / fleet_size / measurement.rate,
            units / measurement.units_per_dollar,
        )
        for measurement in measurements
    ]
    caption = (
        f"The time and cost of {format_quantity(units)} units on {fleet_size} instances of one "
        "type, at its measured rate and price, without boot or head. The line joins the types "
        "that no other type beats in both."
    )
    return Chart("The Pareto front", caption, draw_pareto_chart({"measured": points}))
