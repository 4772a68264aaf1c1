"""The state of a simulation, as NumPy record arrays, and its construction from a workload.

CPU and memory are integer counts of resource units, so releasing an allocation is exact.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spits_apps.datacenter.model import DatacenterModelConfig
from spits_apps.datacenter.workload import DatacenterWorkload
from spits_apps.simulation.heap import TimerHeap, create_heap, schedule_timer

RecordArray = NDArray[Any]

to_int64 = cast(Callable[[int], int], np.int64)
"""Numba recompiles a function for every literal and integer width that is passed to it."""

NONE = -1
PRIORITY_CLASS_COUNT = 3
CPU, MEMORY, GROUP_INDEX = range(3)
BLOCK_SIZE = 64
"""Machines and ready queue entries are scanned in blocks of this size."""

UNSUBMITTED, QUEUED, DISPATCHED, STARTING, RUNNING, RETURNING, REQUEUING, FINISHED, KILLED = range(
    9
)
"""Task statuses.

A DISPATCHED task is in transit to a machine. RETURNING and REQUEUING tasks are in transit to the
scheduler, which retries the former on arrival and the latter in a later scheduling pass. A STARTING
task is allocated its request, and a RUNNING task its actual usage.
"""

# Tasks with submit time 0 predate the trace. Submitted to the empty cluster at time 0, they would
# take most of an hour to place and would finish that much too late, so they are submitted earlier.
_PRELOAD_SECONDS = 6 * 3600.0
_SIGNIFICANT_DIGITS = 7
_MAX_RESOURCE_UNITS = 10**9
_GROUP_KEY = ("job", "priority_class", "cpu", "memory", "apart", "constraint")
_LIST_FIELDS = [("head", "i4"), ("tail", "i4")]


def _define_record(*fields: tuple[Any, ...]) -> np.dtype[np.void]:
    return np.dtype(list(fields), align=True)


TASK = _define_record(
    ("submit_time", "f8"),
    ("duration", "f8"),
    ("phase_start_time", "f8"),  # when it last started to wait, or to run
    ("usage", "i4", 2),
    ("group_index", "i4"),
    ("machine_index", "i4"),
    ("previous", "i4"),  # links in its group's list of queued tasks, or its machine's task list
    ("next", "i4"),
    ("status", "i1"),
)
# The tasks of one job with equal requests, which therefore fit the same machines.
TASK_GROUP = _define_record(
    ("request", "i4", 2),
    ("priority_class", "i4"),  # 0 is the lowest
    ("job", "i4"),
    ("constraint", "i4"),
    ("anti_affinity", "?"),
    ("queued_count", "i4"),
    ("untried_count", "i4"),  # tasks that have just arrived and are due an immediate attempt
    ("report_count_at_failure", "i8"),  # `counters.report_count` when it last fitted no machine
    ("queue_position", "i4"),  # in the ready queue of its priority class
    *_LIST_FIELDS,  # its queued tasks, oldest first
)
READY_QUEUE = _define_record(
    ("length", "i8"),  # includes tombstones
    ("group_count", "i8"),
)
MACHINE = _define_record(
    ("capacity", "i8", 2),
    ("used", "i8", (PRIORITY_CLASS_COUNT, 2)),
    ("reserved", "i8", (PRIORITY_CLASS_COUNT, 2)),  # for DISPATCHED tasks
    ("reported_capacity", "i4", (PRIORITY_CLASS_COUNT, 2)),  # free, in the report in transit
    ("last_pass_time", "f8"),
    *_LIST_FIELDS,  # its tasks, oldest first
    ("is_up", "?"),
    ("has_freed_capacity", "?"),  # since its last report
    ("report_triggers_pass", "?"),  # `has_freed_capacity` in the report in transit
    ("has_deferred_report", "?"),  # to send when the report in transit arrives
)
MACHINE_EVENT = _define_record(
    ("time", "f8"), ("capacity", "i8", 2), ("machine_index", "i4"), ("is_up", "?")
)
KILL_EVENT = _define_record(("time", "f8"), ("task_index", "i4"))
# The fields of `DatacenterModelConfig` that the event loop reads.
CONFIG = _define_record(
    ("lower_share", "f8"),
    ("usage_delay", "f8"),
    ("report_interval", "f8"),
    ("pass_interval", "f8"),
    ("machine_pass_gap", "f8"),
    ("low_priority_chance", "f8"),
    ("latency", "f8"),
    ("prefer_free", "?"),
)
COUNTERS = _define_record(
    ("submitted_count", "i8"),  # also the index of the next task to submit
    ("running_count", "i8"),
    ("finished_count", "i8"),
    ("killed_count", "i8"),
    ("eviction_count", "i8"),
    ("start_counts", "i8", 2),  # of unconstrained and of constrained tasks
    ("wait_seconds", "f8", 2),  # likewise
    ("report_count", "i8"),
    ("next_machine_event_index", "i8"),
    ("next_kill_event_index", "i8"),
)
# The first timer id of each kind. Simultaneous timers fire in this order.
TIMER_IDS = _define_record(
    ("machine_event", "i8"),
    ("task", "i8"),  # one per task
    ("submission", "i8"),
    ("kill_event", "i8"),
    ("report_due", "i8"),  # one per machine
    ("report_arrival", "i8"),  # one per machine
    ("machine_pass", "i8"),  # one per machine
    ("group", "i8"),  # one per task group
    ("full_pass", "i8"),
)


class DatacenterState(NamedTuple):
    """`tasks`, `machine_events` and `kill_events` end with a sentinel whose time is infinite."""

    tasks: RecordArray
    groups: RecordArray
    ready_queues: RecordArray
    queue_entries: NDArray[np.int32]
    """Indexed by priority class, then CPU, MEMORY or GROUP_INDEX, then queue position."""
    machines: RecordArray
    machine_events: RecordArray
    kill_events: RecordArray
    free_capacity: NDArray[np.int32]
    """The scheduler's view, by priority class, resource and machine. NONE if a machine is down."""
    eligible_machines: NDArray[np.uint8]
    heap: TimerHeap
    config: Any
    counters: Any
    timer_ids: Any


def build_initial_state(
    workload: DatacenterWorkload, model: DatacenterModelConfig
) -> DatacenterState:
    """Return an empty cluster, with the first events of `workload` scheduled."""
    # The scale is a power of ten, so that ten tasks of 0.1 exactly fill a machine of 1.
    max_capacity = workload.machines.select("cpu", "memory").max().row(0)
    unit_scale = 10.0 ** (_SIGNIFICANT_DIGITS - np.floor(np.log10(np.maximum(max_capacity, 1e-9))))
    tasks, groups = _build_tasks_and_groups(workload.tasks, model, unit_scale)
    machine_events = _build_machine_events(workload.machines, model, unit_scale)
    kill_events = _build_kill_events(workload.tasks)

    # The machines that pad the last block are never up.
    machine_count = math.ceil(workload.machine_count / BLOCK_SIZE) * BLOCK_SIZE
    machines = _create_list_owners(machine_count, MACHINE)
    machines["last_pass_time"] = -np.inf
    padding_bytes = machine_count // 8 - workload.eligible_machines.shape[1]

    timer_ids, timer_count = _assign_timer_ids(len(tasks), len(groups), machine_count)
    heap = create_heap(timer_count)
    schedule_timer(heap, timer_ids["machine_event"], machine_events["time"][0])
    schedule_timer(heap, timer_ids["submission"], tasks["submit_time"][0])
    schedule_timer(heap, timer_ids["kill_event"], kill_events["time"][0])
    first_pass_time = _PRELOAD_SECONDS % model.pass_interval - _PRELOAD_SECONDS
    schedule_timer(heap, timer_ids["full_pass"], first_pass_time)

    settings = dataclasses.asdict(model)
    max_queue_length = 2 * (len(groups) + BLOCK_SIZE)
    return DatacenterState(
        tasks=tasks,
        groups=groups,
        ready_queues=np.zeros(PRIORITY_CLASS_COUNT, READY_QUEUE),
        queue_entries=np.zeros((PRIORITY_CLASS_COUNT, 3, max_queue_length), np.int32),
        machines=machines,
        machine_events=machine_events,
        kill_events=kill_events,
        free_capacity=np.full((PRIORITY_CLASS_COUNT, 2, machine_count), NONE, np.int32),
        eligible_machines=np.pad(workload.eligible_machines, [(0, 0), (0, padding_bytes)]),
        heap=heap,
        config=_create_record(CONFIG, [settings[name] for name in CONFIG.names or ()]),
        counters=np.zeros(1, COUNTERS)[0],
        timer_ids=timer_ids,
    )


def _assign_timer_ids(task_count: int, group_count: int, machine_count: int) -> tuple[Any, int]:
    """Return a TIMER_IDS record and the total number of timers."""
    counts_by_kind = {
        "task": task_count,
        "group": group_count,
        "report_due": machine_count,
        "report_arrival": machine_count,
        "machine_pass": machine_count,
    }
    counts = (counts_by_kind.get(kind, 1) for kind in TIMER_IDS.names or ())
    *first_ids, timer_count = itertools.accumulate(counts, initial=0)
    return _create_record(TIMER_IDS, first_ids), timer_count


def _build_tasks_and_groups(
    task_table: pl.DataFrame, model: DatacenterModelConfig, unit_scale: NDArray[Any]
) -> tuple[RecordArray, RecordArray]:
    """Return the TASK and TASK_GROUP arrays. Simultaneous groups are tried in index order."""
    priority_class = pl.sum_horizontal(
        pl.col("priority") >= min_priority for min_priority in model.priority_classes
    )

    def fill_missing_usage(resource: str, usage_shares: float | tuple[float, ...]) -> pl.Expr:
        shares_by_class = np.broadcast_to(usage_shares, PRIORITY_CLASS_COUNT).tolist()
        share = priority_class.replace_strict(range(PRIORITY_CLASS_COUNT), shares_by_class)
        return pl.col(f"used_{resource}").fill_null(pl.col(resource) * share)

    task_table = task_table.with_columns(
        pl.col("job").rank("dense"),
        fill_missing_usage("cpu", model.cpu_usage),
        fill_missing_usage("memory", model.memory_usage),
        priority_class=priority_class,
    )
    group_table = (
        task_table.select(_GROUP_KEY)
        .unique(maintain_order=True)
        .sort("priority_class", descending=True, maintain_order=True)
        .with_row_index("group_index")
    )
    groups = _create_list_owners(group_table.height, TASK_GROUP)
    groups["request"] = _convert_to_units(group_table.select("cpu", "memory"), unit_scale)
    groups["report_count_at_failure"] = NONE
    groups["anti_affinity"] = group_table["apart"]
    for name in ("priority_class", "job", "constraint"):
        groups[name] = group_table[name]

    submit_times = task_table["submit"].replace(0, -_PRELOAD_SECONDS)
    tasks = _create_records_with_sentinel(TASK, "submit_time", submit_times)
    tasks["duration"][:-1] = task_table["duration"]
    tasks["usage"][:-1] = _convert_to_units(
        task_table.select("used_cpu", "used_memory"), unit_scale
    )
    task_groups = task_table.select(_GROUP_KEY).join(group_table, _GROUP_KEY, maintain_order="left")
    tasks["group_index"][:-1] = task_groups["group_index"]
    return tasks, groups


def _build_machine_events(
    machine_table: pl.DataFrame, model: DatacenterModelConfig, unit_scale: NDArray[Any]
) -> RecordArray:
    times = machine_table["time"].replace(0, -_PRELOAD_SECONDS)
    events = _create_records_with_sentinel(MACHINE_EVENT, "time", times)
    usable_scale = unit_scale * [model.usable_cpu, model.usable_memory]
    events["capacity"][:-1] = _convert_to_units(machine_table.select("cpu", "memory"), usable_scale)
    events["machine_index"][:-1] = machine_table["machine"]
    events["is_up"][:-1] = machine_table["up"]
    return events


def _build_kill_events(task_table: pl.DataFrame) -> RecordArray:
    kill_table = (
        task_table.select(time=pl.max_horizontal("killed_at", "submit"))
        .with_row_index("task_index")
        .filter(pl.col("time").is_finite())
        .sort("time", maintain_order=True)
    )
    events = _create_records_with_sentinel(KILL_EVENT, "time", kill_table["time"])
    events["task_index"][:-1] = kill_table["task_index"]
    return events


def _create_records_with_sentinel(
    dtype: np.dtype[np.void], time_field: str, times: pl.Series
) -> RecordArray:
    """Return a record per time, and one that is never due, which saves the loop a bounds check."""
    records = np.zeros(len(times) + 1, dtype)
    records[time_field] = np.append(times.to_numpy(), np.inf)
    return records


def _create_list_owners(count: int, dtype: np.dtype[np.void]) -> RecordArray:
    """Return `count` zeroed records whose linked lists are empty."""
    records = np.zeros(count, dtype)
    records["head"] = records["tail"] = NONE
    return records


def _create_record(dtype: np.dtype[np.void], values: list[Any]) -> Any:
    return np.array([tuple(values)], dtype)[0]


def _convert_to_units(amounts: pl.DataFrame, unit_scale: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.minimum(np.rint(amounts.to_numpy() * unit_scale), _MAX_RESOURCE_UNITS))
