"""Fits empirical distributions to a workload, and formats them as an editable settings file."""

import json
import math
import textwrap
from typing import Any

import numpy as np
import polars as pl

from spits.errors import UsageError
from spits_apps.datacenter.workload import TRACE_START_SECONDS, UNCONSTRAINED, DatacenterWorkload

_MAX_SAMPLE_VALUES = 200
_MAX_BURST_GAP_SECONDS = 1.0
"""Tasks of one job that are submitted further apart than this count as separate arrivals."""
_HEADER_COMMENT = "# Fitted by `spits datacenter fit`. Each sample's values are equally likely.\n"

SettingsTable = dict[str, Any]
"""Values by key. A list contains the TOML literals of a `sample` distribution."""


def fit_settings(workload: DatacenterWorkload, end_seconds: float) -> str:
    """Return TOML settings for a synthetic load that resembles `workload` up to `end_seconds`.

    No later submission, kill or machine event is used. A workload has no finish times, so a task
    that could have finished by `end_seconds` counts as finished.
    """
    tasks = workload.tasks.filter(pl.col("submit") <= end_seconds)
    machine_states = workload.machines.filter(pl.col("time") <= end_seconds)
    if tasks.is_empty() or not machine_states["up"].any():
        raise UsageError("The workload has no task or no machine before --until. Increase --until.")

    machine_table = _fit_machines(machine_states, end_seconds)
    tables = {"load.machines": machine_table | _fit_satisfying_share(workload, tasks)}
    initial_tasks = tasks.filter(submit=0)
    if initial_tasks.height:
        tables["load.initial"] = _fit_initial_jobs(initial_tasks, end_seconds)
    arriving_tasks = tasks.filter(pl.col("submit") > 0)
    if arriving_tasks.height:
        tables["load.arriving"] = _fit_arriving_jobs(arriving_tasks, end_seconds)
    root_table: SettingsTable = {"until": f"{max(end_seconds - TRACE_START_SECONDS, 1):.0f}s"}
    if workload.has_usage:
        root_table["defaults"] = "thesis"
        tables["model"] = _fit_usage_shares(tasks)
    sections = (f"\n[{name}]\n{_format_toml_table(table)}" for name, table in tables.items())
    return _HEADER_COMMENT + _format_toml_table(root_table) + "".join(sections)


def _fit_initial_jobs(tasks: pl.DataFrame, end_seconds: float) -> SettingsTable:
    job_sizes = tasks.group_by("job").len()["len"]
    return {"tasks": tasks.height} | _fit_job_mix(tasks, job_sizes, end_seconds)


def _fit_arriving_jobs(tasks: pl.DataFrame, end_seconds: float) -> SettingsTable:
    submit_gap = pl.col("submit").diff().over("job").fill_null(math.inf)
    burst_index = (submit_gap > _MAX_BURST_GAP_SECONDS).cum_sum().over("job").alias("burst")
    arrivals = tasks.group_by("job", burst_index).agg(pl.col("submit").min(), pl.len())
    job_gap = _summarize_values(_compute_gaps(arrivals["submit"], end_seconds), unit="s")
    return {"job_gap": job_gap} | _fit_job_mix(tasks, arrivals["len"], end_seconds)


def _fit_job_mix(tasks: pl.DataFrame, job_sizes: pl.Series, end_seconds: float) -> SettingsTable:
    """Fit with equal weight per task, so that the total request matches the trace's."""
    # The latest tasks had no time to end, and would all appear to be long-running.
    early_tasks = tasks.filter(pl.col("submit") <= pl.col("submit").median())
    finished_tasks = early_tasks.filter(pl.col("submit") + pl.col("duration") <= end_seconds)
    killed_tasks = early_tasks.filter(pl.col("killed_at") <= end_seconds)
    ended_count = finished_tasks.height + killed_tasks.height
    table = {
        "tasks_per_job": _summarize_values(job_sizes),
        "priority": _summarize_values(tasks["priority"], is_discrete=True),
        **_fit_resources(tasks),
        "anti_affinity_share": tasks["apart"].mean(),
        "constrained_share": (tasks["constraint"] != UNCONSTRAINED).mean(),
        "long_running_share": 1 - ended_count / early_tasks.height,
        "finish_share": finished_tasks.height / ended_count if ended_count else 1.0,
    }
    if finished_tasks.height:
        table["duration"] = _summarize_values(finished_tasks["duration"], unit="s")
    if killed_tasks.height:
        kill_delays = killed_tasks["killed_at"] - killed_tasks["submit"]
        table["kill_after"] = _summarize_values(kill_delays, unit="s")
    return table


def _fit_machines(machine_states: pl.DataFrame, end_seconds: float) -> SettingsTable:
    machines = machine_states.filter("up").unique("machine", keep="last")
    table = {"count": machines.height, **_fit_resources(machines, is_discrete=True)}
    was_up = pl.col("up").shift(fill_value=False).over("machine")
    transitions = machine_states.filter(pl.col("up") != was_up)
    next_time = pl.col("time").shift(-1, fill_value=end_seconds).over("machine")
    outages = transitions.with_columns(downtime=next_time - pl.col("time")).filter(~pl.col("up"))
    if outages.height:
        failure_gaps = _compute_gaps(outages["time"], end_seconds)
        table["failure_gap"] = _summarize_values(failure_gaps, unit="s")
        table["downtime"] = _summarize_values(outages["downtime"], unit="s")
    return table


def _compute_gaps(times: pl.Series, end_seconds: float) -> pl.Series:
    """Return the inter-arrival times of `times`.

    The time before the first event and after the last is one more gap, which preserves the rate.
    """
    sorted_times = np.sort(times.to_numpy())
    wrapped_first_time = sorted_times[0] + end_seconds - TRACE_START_SECONDS
    closing_time = max(end_seconds, wrapped_first_time, sorted_times[-1] + 1)
    return pl.Series(np.diff(sorted_times, append=closing_time))


def _fit_satisfying_share(workload: DatacenterWorkload, tasks: pl.DataFrame) -> SettingsTable:
    constraints = tasks["constraint"].filter(tasks["constraint"] != UNCONSTRAINED).to_numpy()
    if not len(constraints):
        return {}
    shares = np.bitwise_count(workload.eligible_machines).sum(axis=1) / workload.machine_count
    return {"satisfying_share": float(shares[constraints].mean())}


def _fit_usage_shares(tasks: pl.DataFrame) -> SettingsTable:
    table = {}
    for resource in ("cpu", "memory"):
        used, requested = tasks.select(f"used_{resource}", resource).drop_nulls().sum().row(0)
        if requested:
            table[f"{resource}_usage"] = used / requested
    return table


def _fit_resources(rows: pl.DataFrame, is_discrete: bool = False) -> SettingsTable:
    correlation = rows.select(pl.corr("cpu", "memory", method="spearman").fill_nan(0)).item()
    return {
        "cpu": _summarize_values(rows["cpu"], is_discrete=is_discrete),
        "memory": _summarize_values(rows["memory"], is_discrete=is_discrete),
        "correlation": round(correlation or 0.0, 3),
    }


def _summarize_values(values: pl.Series, unit: str = "", is_discrete: bool = False) -> list[str]:
    """Return a TOML literal for each of up to `_MAX_SAMPLE_VALUES` equal-count bins of `values`.

    A bin is represented by its mean, which preserves the weight of a long tail. If `is_discrete`,
    it is represented by its middle value, since a mean may not be a valid value.
    """
    sorted_values = np.sort(values.to_numpy()).astype(np.float64)
    value_count = len(sorted_values)
    bin_edges = np.linspace(0, value_count, min(_MAX_SAMPLE_VALUES, value_count) + 1)
    if is_discrete:
        bin_values = sorted_values[((bin_edges[1:] + bin_edges[:-1]) / 2).astype(np.int64)]
    else:
        prefix_sums = np.append(0, sorted_values.cumsum())
        sums_at_edges = np.interp(bin_edges, np.arange(value_count + 1), prefix_sums)
        bin_values = np.diff(sums_at_edges).clip(0) / np.diff(bin_edges)
    numbers = [
        np.format_float_positional(value, 4, fractional=False, trim="-") for value in bin_values
    ]
    return [f'"{number}{unit}"' for number in numbers] if unit else numbers


def _format_toml_table(table: SettingsTable) -> str:
    return "".join(f"{key} = {_format_toml_value(value)}\n" for key, value in table.items())


def _format_toml_value(value: Any) -> str:
    if not isinstance(value, list):
        return json.dumps(round(value, 6) if isinstance(value, float) else value)
    lines = textwrap.fill(", ".join(value), 100, initial_indent="  ", subsequent_indent="  ")
    return f'{{ kind = "sample", values = [\n{lines}] }}'
