"""Computation of a replication's metrics from the engine's final state."""

import numpy as np

from spits.errors import UsageError
from spits_apps.grid.engine import ABANDONED, REJECTED, GridEngineConfig, GridState
from spits_apps.grid.model import SECONDS_PER_HOUR, FloatArray
from spits_apps.grid.results import ReplicationMetrics

_MIN_SLOWDOWN_RUNTIME_SECONDS = 10.0
"""The lower bound of the slowdown's denominator. Shorter jobs would dominate the mean."""


def compute_metrics(
    state: GridState, config: GridEngineConfig, warm_up_job_count: int
) -> ReplicationMetrics:
    """Return the metrics of the jobs after the warm-up.

    An abandoned job's turnaround ends when it is abandoned.
    """
    jobs, clusters = state.jobs[warm_up_job_count:], state.clusters
    is_placed = jobs["state"] != REJECTED
    if not is_placed.any():
        raise UsageError(
            "No job fits: every job's width exceeds the nodes of every cluster that it can reach."
        )
    waits = jobs["wait_seconds"][is_placed]
    end_times = jobs["end_time"][is_placed]
    cluster_indices = jobs["cluster_index"][is_placed]
    turnarounds = end_times - jobs["submit_time"][is_placed]
    min_runtimes = (jobs["work"] / jobs["width"])[is_placed] / clusters["node_power"].max()
    slowdowns = (turnarounds / min_runtimes.clip(_MIN_SLOWDOWN_RUNTIME_SECONDS)).clip(1)

    window_end = config.measurement_end if config.measurement_end < np.inf else end_times.max()
    window_seconds = max(window_end - config.measurement_start, 1e-9)
    capacity_node_seconds = clusters["node_count"] * window_seconds
    used_node_seconds = clusters["used_node_seconds"]
    overall = {
        "wait_hours": waits.mean() / SECONDS_PER_HOUR,
        "wait_p95_hours": np.quantile(waits, 0.95) / SECONDS_PER_HOUR,
        "turnaround_hours": turnarounds.mean() / SECONDS_PER_HOUR,
        "slowdown": slowdowns.mean(),
        "utilisation": used_node_seconds.sum() / capacity_node_seconds.sum(),
        "aborted": np.count_nonzero(jobs["abort_count"]),
        "lost": clusters["lost_node_seconds"].sum() / (used_node_seconds.sum() or 1),
        "abandoned": np.count_nonzero(jobs["state"] == ABANDONED),
        "rejected": np.count_nonzero(~is_placed),
    }

    job_counts = np.bincount(cluster_indices, minlength=len(clusters))
    wait_sums = np.bincount(cluster_indices, waits, len(clusters))
    by_cluster = {
        "jobs": job_counts.astype(np.float64),
        "wait_hours": wait_sums / np.where(job_counts, job_counts, np.nan) / SECONDS_PER_HOUR,
        "utilisation": used_node_seconds / capacity_node_seconds,
        "aborts": clusters["abort_count"].astype(np.float64),
    }
    return ReplicationMetrics(
        overall={name: float(value) for name, value in overall.items()},
        by_cluster=by_cluster,
        wait_growth=_compute_wait_growth(waits, turnarounds),
    )


def _compute_wait_growth(waits: FloatArray, turnarounds: FloatArray) -> float:
    half_count = max(len(waits) // 2, 1)
    early_waits, late_waits = waits[:half_count], waits[-half_count:]
    mean_increase = late_waits.mean() - early_waits.mean()
    robust_increase = _compute_median_of_means(late_waits) - _compute_median_of_means(early_waits)
    return float(min(mean_increase, robust_increase) / (turnarounds.mean() or 1))


def _compute_median_of_means(waits: FloatArray) -> float:
    """Return the median of five consecutive batch means, which is robust to one transient burst."""
    batches = np.array_split(waits, min(5, len(waits)))
    return float(np.median([batch.mean() for batch in batches]))
