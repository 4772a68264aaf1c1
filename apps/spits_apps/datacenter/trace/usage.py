"""Computes each task's actual usage: the time-weighted mean of its measurements."""

from collections.abc import Iterable

import polars as pl

from spits_apps.datacenter.trace.tables import TASK_KEY

_RESOURCES = ("cpu", "memory")


def add_usage_columns(tasks: pl.DataFrame, usage_blocks: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Add `used_cpu` and `used_memory`, which are null for a task that was never measured."""
    duration = (pl.col("end") - pl.col("time")).clip(1).cast(pl.Float64)
    weighted_sums = [(pl.col(resource) * duration).sum() for resource in _RESOURCES]
    total_durations = [
        duration.filter(pl.col(resource).is_not_null()).sum().alias(f"{resource}_duration")
        for resource in _RESOURCES
    ]
    partial_sums: list[pl.DataFrame] = []
    for rows in usage_blocks:
        partial_sums.append(rows.group_by(TASK_KEY).agg(*weighted_sums, *total_durations))
        # Merging only when the rest outgrow the first frame keeps both time and memory linear.
        if sum(frame.height for frame in partial_sums) > 2 * partial_sums[0].height:
            partial_sums = [_merge_partial_sums(partial_sums)]
    if not partial_sums:
        return tasks.with_columns(used_cpu=None, used_memory=None)
    means = {
        f"used_{resource}": (pl.col(resource) / pl.col(f"{resource}_duration")).fill_nan(None)
        for resource in _RESOURCES
    }
    usage = _merge_partial_sums(partial_sums).select(*TASK_KEY, **means)
    return tasks.join(usage, on=TASK_KEY, how="left", maintain_order="left")


def _merge_partial_sums(partial_sums: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(partial_sums).group_by(TASK_KEY).sum()
