"""Builds the text and JSON reports of `run`, `validate` and `sweep`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from spits.report import Report, format_table
from spits.units import format_count, format_duration
from spits_apps.datacenter import validation
from spits_apps.datacenter.results import (
    SERIES_LABELS,
    UTILIZATION_LABELS,
    WAIT_LABELS,
    MetricEstimates,
    ScenarioResults,
)
from spits_apps.datacenter.settings import DatacenterScenario
from spits_apps.datacenter.workload import TRACE_START_SECONDS, get_interval_boundaries
from spits_apps.simulation.estimates import flatten_estimates

SWEEP_METRIC_LABELS = SERIES_LABELS | {"wait_s": WAIT_LABELS["wait_s"]}
"""The metrics in a sweep's text report and chart."""

_OVERSIZED_WARNING_SHARE = 0.01
_FORMAT_SPECS = (
    dict.fromkeys(SERIES_LABELS, ",.1f")
    | dict.fromkeys(WAIT_LABELS, ",.2f")
    | dict.fromkeys(UTILIZATION_LABELS, ".1%")
)


def build_run_report(scenario: DatacenterScenario, results: ScenarioResults, seed: int) -> Report:
    metrics = results.drop_warm_up(scenario.measurement_start_seconds).estimate_metrics()
    labels = SERIES_LABELS | WAIT_LABELS | UTILIZATION_LABELS
    rows = [(label, _format_metric(metrics, name)) for name, label in labels.items()]
    table = format_table(("", "Mean ± 95% interval"), rows, ">")
    return _build_scenario_report(scenario, results, seed, flatten_estimates(metrics), table)


def build_validation_report(
    scenario: DatacenterScenario, results: ScenarioResults, observed_series: pl.DataFrame, seed: int
) -> Report:
    measured_results = results.drop_warm_up(scenario.measurement_start_seconds)
    joined_series = validation.join_observed_series(measured_results, observed_series)
    errors = validation.compute_series_errors(joined_series)
    observed_wait = validation.compute_observed_wait_seconds(joined_series)
    simulated_wait = measured_results.estimate_metrics()["wait_s"]
    error_rows = [
        (
            SERIES_LABELS[name],
            f"{error.simulated:,.0f}",
            f"{error.observed:,.0f}",
            f"{error.mean_error:,.0f}"
            + _format_optional(error.mean_error_ci, " ± {:,.0f}", default=""),
            _format_optional(error.mean_error_share, "{:.1%}"),
            f"{error.thesis_error_share:.1%}",
            f"{error.max_error:,.0f}",
            _format_optional(error.max_error_share, "{:.1%}"),
        )
        for name, error in errors.items()
    ]
    wait_row = (
        WAIT_LABELS["wait_s"],
        _format_optional(simulated_wait.mean, "{:,.1f}"),
        _format_optional(observed_wait, "{:,.1f}"),
        *[""] * 5,
    )
    headings = ("", "Simulated", "Observed", "Mean error", "Share", "Thesis", "Max error", "Share")
    table = format_table(headings, [*error_rows, wait_row], ">")
    result_fields = {
        "errors": {name: dataclasses.asdict(error) for name, error in errors.items()},
        **flatten_estimates({"wait_s": simulated_wait}),
        "wait_observed_s": observed_wait,
    }
    return _build_scenario_report(scenario, results, seed, result_fields, table)


def build_sweep_report(
    sweep_points: list[dict[str, Any]],
    scenarios: list[DatacenterScenario],
    scenario_results: list[ScenarioResults],
    seed: int,
) -> Report:
    point_metrics = estimate_sweep_metrics(scenarios, scenario_results)
    rows, point_documents = [], []
    for point, metrics in zip(sweep_points, point_metrics, strict=True):
        metric_cells = [_format_metric(metrics, name) for name in SWEEP_METRIC_LABELS]
        rows.append((*format_sweep_point(point).values(), *metric_cells))
        point_documents.append({"settings": point, **flatten_estimates(metrics)})
    replication_count = scenario_results[0].replication_count
    document = {
        "simulated": True,
        "replications": replication_count,
        "seed": seed,
        "points": point_documents,
    }
    replications = format_count(replication_count, "replication")
    heading = f"Simulated: means over {replications}, with 95% intervals."
    table = format_table((*sweep_points[0], *SWEEP_METRIC_LABELS.values()), rows, ">")
    warnings = list(_iter_warnings(scenarios, scenario_results))
    return Report(f"{heading}\n\n{table}", document, warnings)


def format_sweep_point(point: dict[str, Any]) -> dict[str, str]:
    """Return `point` with its values as text."""
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in point.items()
    }


def estimate_sweep_metrics(
    scenarios: list[DatacenterScenario], scenario_results: list[ScenarioResults]
) -> list[MetricEstimates]:
    return [
        results.drop_warm_up(scenario.measurement_start_seconds).estimate_metrics()
        for scenario, results in zip(scenarios, scenario_results, strict=True)
    ]


def _build_scenario_report(
    scenario: DatacenterScenario,
    results: ScenarioResults,
    seed: int,
    result_fields: dict[str, Any],
    table: str,
) -> Report:
    """Add the description of `scenario` to the JSON `result_fields` and to the text `table`."""
    start_seconds, end_seconds = scenario.measurement_start_seconds, results.rows["t_end_s"][-1]
    document = {
        "simulated": True,
        "load": "distributions" if scenario.load else "trace",
        "replications": results.replication_count,
        "seed": seed,
        "start_s": start_seconds,
        "end_s": end_seconds,
        "model": dataclasses.asdict(scenario.model),
        **result_fields,
    }
    heading = (
        f"Simulated: {format_count(results.replication_count, 'replication')} of "
        f"{'a synthetic load' if scenario.load else 'the trace'}, measured from "
        f"{format_duration(start_seconds - TRACE_START_SECONDS)} to "
        f"{format_duration(end_seconds - TRACE_START_SECONDS)}."
    )
    return Report(f"{heading}\n\n{table}", document, list(_iter_warnings([scenario], [results])))


def _iter_warnings(
    scenarios: list[DatacenterScenario], scenario_results: list[ScenarioResults]
) -> Iterator[str]:
    """Warn about time past the trace's end and about oversized tasks, for the worst scenario."""
    trace_end_seconds = scenarios[0].trace_end_seconds
    max_end_seconds = max(scenario.end_seconds for scenario in scenarios)
    if (
        trace_end_seconds is not None
        and max_end_seconds > get_interval_boundaries(trace_end_seconds)[-1]
    ):
        trace_duration = format_duration(max(trace_end_seconds - TRACE_START_SECONDS, 0))
        yield (
            f"The trace ends after {trace_duration}. After that no task is submitted or killed, "
            "and the means include that time. Reduce `until`."
        )
    oversized_shares = [results.compute_oversized_share() for results in scenario_results]
    max_share = max(oversized_shares)
    if max_share >= _OVERSIZED_WARNING_SHARE:
        model = scenarios[oversized_shares.index(max_share)].model
        qualifier = " in one combination" if len(scenarios) > 1 else ""
        yield (
            f"{max_share:.0%} of the tasks{qualifier} fit no machine, even an empty one, and never "
            f"start. Tasks may use {model.usable_cpu:g} of a machine's CPU (model.usable_cpu) and "
            f"{model.usable_memory:g} of its memory (model.usable_memory)."
        )


def _format_metric(metrics: MetricEstimates, name: str) -> str:
    return format(metrics[name], _FORMAT_SPECS[name])


def _format_optional(value: float | None, template: str, default: str = "-") -> str:
    return default if value is None else template.format(value)
