"""Replays task events into the tasks of a workload and the time series that Google observed.

A lifetime runs from a submission to a finish, failure, kill or loss. The scheduler causes
evictions, so the submission after an eviction is a restart within one lifetime. A task causes its
own failure, so the submission after a failure is new load. Only open lifetimes are carried from one
block of events to the next.
"""

import math

import polars as pl

from spits_apps.datacenter.trace.tables import MICROSECONDS_PER_SECOND, TASK_KEY
from spits_apps.datacenter.workload import (
    SAMPLING_INTERVAL_SECONDS,
    TRACE_START_SECONDS,
    get_interval_boundaries,
)

SUBMIT, SCHEDULE, EVICT, FAIL, FINISH, KILL, LOST, UPDATE_PENDING, UPDATE_RUNNING = range(9)

_TERMINAL_EVENTS = (FAIL, FINISH, KILL, LOST)
_RUNNING_EVENTS = (SCHEDULE, UPDATE_RUNNING)
_PENDING_EVENTS = (SUBMIT, UPDATE_PENDING)
_EVENT, _TIME = pl.col("event"), pl.col("time")


class TaskEventReplayer:
    """Folds blocks of task events, in order of time, into lifetimes and changes per interval."""

    def __init__(self) -> None:
        self.end_seconds = 0.0
        self.event_count = 0
        self._open_lifetimes: list[pl.DataFrame] = []
        self._ended_tasks: list[pl.DataFrame] = []
        self._interval_changes: list[pl.DataFrame] = []

    def add_events(self, events: pl.DataFrame) -> None:
        self.end_seconds = events["time"][-1] / MICROSECONDS_PER_SECOND
        self.event_count += events.height
        rows = pl.concat([*self._open_lifetimes, _convert_events_to_lifetimes(events)])
        rows = rows.sort(TASK_KEY, maintain_order=True)
        is_same_task = pl.all_horizontal(pl.col(*TASK_KEY) == pl.col(*TASK_KEY).shift())
        is_same_lifetime = (is_same_task & ~_EVENT.shift().is_in(_TERMINAL_EVENTS)).fill_null(False)
        rows = rows.with_columns(
            previous_event=pl.when(is_same_lifetime).then(_EVENT.shift()).fill_null(FINISH),
            lifetime_id=(~is_same_lifetime).cum_sum(),
        ).with_columns(pl.col("queued_at").forward_fill().over("lifetime_id"))
        self._interval_changes.append(_compute_interval_changes(rows.filter("is_new")))

        lifetimes = rows.group_by("lifetime_id", maintain_order=True).agg(
            pl.col(*TASK_KEY, "priority").first(),
            pl.col("submit", "cpu", "memory", "apart").first(ignore_nulls=True),
            pl.col("time", "event", "queued_at", "started_at").last(ignore_nulls=True),
        )
        has_ended = _EVENT.is_in(_TERMINAL_EVENTS)
        open_lifetimes = lifetimes.filter(~has_ended).drop("lifetime_id").with_columns(is_new=False)
        self._open_lifetimes = [open_lifetimes]
        self._ended_tasks.append(_convert_lifetimes_to_tasks(lifetimes.filter(has_ended)))

    def build_tasks(self) -> pl.DataFrame:
        """Return a row per lifetime, sorted by `submit`, which is null if it is not in the trace.

        Ties are broken by job and index, since the order of rows could leak Google's schedule.
        """
        open_tasks = map(_convert_lifetimes_to_tasks, self._open_lifetimes)
        tasks = pl.concat([*self._ended_tasks, *open_tasks])
        return tasks.sort("submit", *TASK_KEY, maintain_order=True)

    def build_observed_series(self) -> pl.DataFrame:
        intervals = pl.DataFrame({"t_end_s": get_interval_boundaries(self.end_seconds)}).cast(
            pl.Int64
        )
        changes = pl.concat(self._interval_changes).group_by("t_end_s").sum()
        series = intervals.join(changes, on="t_end_s", how="left", maintain_order="left")
        return series.fill_null(0).with_columns(pl.col("running", "pending").cum_sum())


def _convert_events_to_lifetimes(events: pl.DataFrame) -> pl.DataFrame:
    """Give `events` the columns of open lifetimes, so that one aggregation folds both."""
    submit_time = pl.when(_EVENT.eq(SUBMIT)).then(_TIME)
    return events.select(
        *TASK_KEY,
        "priority",
        submit_time.alias("submit"),
        "cpu",
        "memory",
        "apart",
        "time",
        "event",
        queued_at=submit_time,
        started_at=pl.when(_EVENT.eq(SCHEDULE)).then(_TIME),
        is_new=True,
    )


def _convert_lifetimes_to_tasks(lifetimes: pl.DataFrame) -> pl.DataFrame:
    """Derive `duration` and `killed_at` by the rules of the thesis.

    The duration of a finished task is that of its last attempt. Any other task that ended is killed
    at the same time as in the trace, however little it has run.
    """
    last_attempt_seconds = (
        _TIME - pl.coalesce("started_at", "queued_at")
    ) / MICROSECONDS_PER_SECOND
    is_killed = _EVENT.is_in([EVICT, FAIL, KILL, LOST])
    return lifetimes.select(
        *TASK_KEY,
        "priority",
        pl.col("submit") / MICROSECONDS_PER_SECOND,
        pl.col("cpu", "memory"),
        pl.col("apart").fill_null(0).cast(pl.Boolean),
        duration=pl.when(_EVENT.eq(FINISH)).then(last_attempt_seconds).otherwise(math.inf),
        killed_at=pl.when(is_killed).then(_TIME / MICROSECONDS_PER_SECOND).otherwise(math.inf),
    )


def _compute_interval_changes(events: pl.DataFrame) -> pl.DataFrame:
    """Return each interval's event counts, and its net change in running and pending tasks."""

    def sum_net_change(state_events: tuple[int, ...]) -> pl.Expr:
        is_in_state = _EVENT.is_in(state_events)
        was_in_state = pl.col("previous_event").is_in(state_events)
        return (is_in_state.cast(pl.Int64) - was_in_state.cast(pl.Int64)).sum()

    elapsed_seconds = _TIME / MICROSECONDS_PER_SECOND - TRACE_START_SECONDS
    interval_index = (elapsed_seconds / SAMPLING_INTERVAL_SECONDS).ceil().clip(0).cast(pl.Int64)
    interval_end = (TRACE_START_SECONDS + SAMPLING_INTERVAL_SECONDS * interval_index).cast(pl.Int64)
    queued_seconds = (_TIME - pl.col("queued_at")) / MICROSECONDS_PER_SECOND
    wait_seconds = pl.when(_EVENT.eq(SCHEDULE)).then(queued_seconds)
    return events.group_by(t_end_s=interval_end).agg(
        running=sum_net_change(_RUNNING_EVENTS),
        pending=sum_net_change(_PENDING_EVENTS),
        finish=_EVENT.eq(FINISH).sum().cast(pl.Int64),
        evict=_EVENT.eq(EVICT).sum().cast(pl.Int64),
        starts=wait_seconds.count().cast(pl.Int64),
        waited=wait_seconds.sum(),
    )
