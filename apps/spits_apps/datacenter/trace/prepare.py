"""Converts a directory of Google's trace tables into a workload directory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from spits.errors import UsageError
from spits.units import format_count, format_duration
from spits_apps.datacenter.trace import tables
from spits_apps.datacenter.trace.constraints import add_constraint_column, compute_eligible_machines
from spits_apps.datacenter.trace.tables import MICROSECONDS_PER_SECOND, TraceTableSchema
from spits_apps.datacenter.trace.task_lifetimes import TaskEventReplayer
from spits_apps.datacenter.trace.usage import add_usage_columns
from spits_apps.datacenter.workload import (
    MACHINE_SCHEMA,
    TASK_SCHEMA,
    TRACE_START_SECONDS,
    UNCONSTRAINED,
    DatacenterWorkload,
    save_workload,
)

_ADD_MACHINE, _REMOVE_MACHINE = 0, 1


@dataclass(frozen=True)
class TraceSummary:
    """Counts of what was read. The fields are the JSON keys of `spits datacenter prepare`."""

    end_s: float
    events: int
    tasks: int
    jobs: int
    machines: int
    with_usage: int
    with_constraints: int
    with_anti_affinity: int
    without_requests: int
    without_submission: int
    parts: dict[str, int]
    """The number of part files of each table."""

    def format_text(self) -> str:
        duration = format_duration(max(self.end_s - TRACE_START_SECONDS, 0))
        return (
            f"{format_count(self.tasks, 'task')} of {format_count(self.jobs, 'job')} on "
            f"{format_count(self.machines, 'machine')}, over {duration}. "
            f"Real usage for {self.with_usage:,}, constraints for {self.with_constraints:,}, "
            f"anti-affinity for {self.with_anti_affinity:,}."
        )

    def iter_warnings(self) -> Iterator[str]:
        expected_count = self.parts[tables.TASK_EVENTS.name]
        for table in tables.TASK_USAGE, tables.TASK_CONSTRAINTS:
            part_count = self.parts[table.name]
            if 0 < part_count < expected_count:
                yield (
                    f"{table.name} has {format_count(part_count, 'part')} and task_events has "
                    f"{expected_count}, so its data may be missing for later tasks."
                )
        if self.without_requests:
            yield f"Missing requests set to 0 for {format_count(self.without_requests, 'task')}."
        if self.without_submission:
            yield f"Skipped {format_count(self.without_submission, 'task')} with no submit event."


def prepare_workload(
    trace_directory: Path, workload_directory: Path, until_seconds: float = math.inf
) -> TraceSummary:
    """Write the workload of a trace, using no row whose trace time is after `until_seconds`."""
    part_paths = _find_part_files(trace_directory)
    workload_directory.mkdir(parents=True, exist_ok=True)

    def read_table(table: TraceTableSchema, end_seconds: float) -> Iterator[pl.DataFrame]:
        is_in_range = pl.col("time") <= end_seconds * MICROSECONDS_PER_SECOND + 0.5
        blocks = tables.read_blocks(part_paths[table.name], table)
        return itertools.takewhile(len, (rows.filter(is_in_range) for rows in blocks))

    def raise_if_empty(table: TraceTableSchema, is_empty: bool) -> None:
        if is_empty:
            time_limit = " before --until" if until_seconds < math.inf else ""
            raise UsageError(f"{part_paths[table.name][0]} has no events{time_limit}.")

    machine_event_blocks = list(read_table(tables.MACHINE_EVENTS, until_seconds))
    replayer = TaskEventReplayer()
    for events in read_table(tables.TASK_EVENTS, until_seconds):
        replayer.add_events(events)
    raise_if_empty(tables.MACHINE_EVENTS, not machine_event_blocks)
    raise_if_empty(tables.TASK_EVENTS, not replayer.event_count)

    end_seconds = replayer.end_seconds
    machines, machine_ids = _build_machine_states(pl.concat(machine_event_blocks))
    all_tasks = replayer.build_tasks()
    tasks = all_tasks.drop_nulls("submit")
    tasks = add_usage_columns(tasks, read_table(tables.TASK_USAGE, end_seconds))
    tasks, rule_sets = add_constraint_column(
        tasks, read_table(tables.TASK_CONSTRAINTS, end_seconds)
    )
    eligible_machines = compute_eligible_machines(
        rule_sets, machine_ids, read_table(tables.MACHINE_ATTRIBUTES, end_seconds)
    )
    filled_tasks = tasks.with_columns(pl.col("cpu", "memory").fill_null(0))
    workload = DatacenterWorkload(
        tasks=filled_tasks.select(TASK_SCHEMA.names()).cast(TASK_SCHEMA),
        machines=machines,
        eligible_machines=eligible_machines,
        end_seconds=end_seconds,
    )
    save_workload(workload, replayer.build_observed_series(), workload_directory)
    return TraceSummary(
        end_s=end_seconds,
        events=replayer.event_count,
        tasks=tasks.height,
        jobs=tasks["job"].n_unique(),
        machines=len(machine_ids),
        with_usage=tasks["used_memory"].count(),
        with_constraints=int((tasks["constraint"] != UNCONSTRAINED).sum()),
        with_anti_affinity=int(tasks["apart"].sum()),
        without_requests=tasks["memory"].null_count(),
        without_submission=all_tasks.height - tasks.height,
        parts={name: len(paths) for name, paths in part_paths.items()},
    )


def _find_part_files(trace_directory: Path) -> dict[str, list[Path]]:
    """Return the part files by table name. Raise `UsageError` if a required table is missing."""
    if not trace_directory.is_dir():
        raise UsageError(
            f"{trace_directory} is not a directory. Pass the directory that contains task_events/."
        )
    has_task_events = (trace_directory / tables.TASK_EVENTS.name).is_dir()
    if any(trace_directory.glob("part-*")) and not has_task_events:
        raise UsageError(
            f"{trace_directory} contains part files directly. Pass the directory that contains "
            "task_events/ and machine_events/, with one subdirectory per table."
        )
    required_tables = [tables.TASK_EVENTS, tables.MACHINE_EVENTS]
    optional_tables = [tables.TASK_USAGE, tables.TASK_CONSTRAINTS, tables.MACHINE_ATTRIBUTES]
    part_paths = {
        table.name: tables.list_part_files(trace_directory, table)
        for table in required_tables + optional_tables
    }
    for table in required_tables:
        if not part_paths[table.name]:
            raise UsageError(
                f"{trace_directory / table.name} has no part-00000-of-*.csv.gz. Download it."
            )
    if part_paths[tables.TASK_CONSTRAINTS.name] and not part_paths[tables.MACHINE_ATTRIBUTES.name]:
        raise UsageError(
            f"{trace_directory / tables.MACHINE_ATTRIBUTES.name} is missing, so no constraint can "
            f"be checked. Download it, or move {tables.TASK_CONSTRAINTS.name} out of the trace."
        )
    return part_paths


def _build_machine_states(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """Return the workload's machine table, and the trace's id for each machine index.

    A machine that is added without a capacity keeps its previous capacity, or else has zero.
    """
    events = events.sort("time", maintain_order=True)
    is_up = pl.col("event").replace_strict(
        {_ADD_MACHINE: True, _REMOVE_MACHINE: False}, default=None
    )
    states = events.select(
        pl.col("time") / MICROSECONDS_PER_SECOND,
        pl.col("machine").rank("dense") - 1,
        is_up.forward_fill().over("machine").fill_null(True).alias("up"),
        pl.col("cpu", "memory").forward_fill().over("machine").fill_null(0),
    )
    return states.cast(MACHINE_SCHEMA), events["machine"].unique().sort()
