"""Runs one replication, and samples its time series."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

import spits
from spits_apps.datacenter.engine import loop
from spits_apps.datacenter.engine.state import CPU, MEMORY, DatacenterState, build_initial_state
from spits_apps.datacenter.model import DatacenterModelConfig
from spits_apps.datacenter.workload import DatacenterWorkload, get_interval_boundaries

_CUMULATIVE_COLUMNS = (
    "submit",
    "finish",
    "kill",
    "evict",
    "starts_unconstrained",
    "starts_constrained",
    "waited_unconstrained",
    "waited_constrained",
    "too_large",
)


def run_replication(
    workload: DatacenterWorkload,
    model: DatacenterModelConfig,
    end_seconds: float,
    rng: np.random.Generator,
) -> pl.DataFrame:
    """Return a row per interval, with the state at its end and the totals of its events."""
    state = build_initial_state(workload, model)
    loop.seed_rng(int(rng.integers(2**32)))
    rows = []
    for interval_end in get_interval_boundaries(end_seconds):
        previous_count = int(state.counters["submitted_count"])
        loop.run_until(state, interval_end)
        spits.count(int(state.counters["submitted_count"]) - previous_count)
        rows.append({"t_end_s": int(interval_end), **_sample_metrics(state)})
    series = pl.DataFrame(rows)
    oversized_counts = np.searchsorted(_find_oversized_tasks(state), series["submit"])
    series = series.with_columns(too_large=oversized_counts)
    totals = pl.col(*_CUMULATIVE_COLUMNS)
    return series.with_columns(totals - totals.shift(fill_value=0))


def _find_oversized_tasks(state: DatacenterState) -> NDArray[np.intp]:
    """Return the sorted indices of the tasks that fit no machine, even an empty one."""
    capacities = state.machine_events["capacity"][state.machine_events["is_up"] != 0]
    cpu, memory = capacities[capacities[:, CPU].argsort()].T
    # Element i is the largest memory among the machines with at least cpu[i].
    max_memory = np.append(np.maximum.accumulate(memory[::-1])[::-1], -1)
    requests = state.groups["request"]
    is_oversized = requests[:, MEMORY] > max_memory[np.searchsorted(cpu, requests[:, CPU])]
    return np.flatnonzero(is_oversized[state.tasks["group_index"][:-1]])


def _sample_metrics(state: DatacenterState) -> dict[str, float]:
    """Return the current values, by column name of `replications.csv`."""
    counters, machines = state.counters, state.machines
    usable_capacity = machines["is_up"] @ machines["capacity"]
    used_capacity = np.einsum("mcr->r", machines["used"])  # sums over machines and classes
    cpu_share, memory_share = used_capacity / np.maximum(usable_capacity, 1)
    ended_count = counters["finished_count"] + counters["killed_count"]
    return {
        "running": counters["running_count"],
        "pending": counters["submitted_count"] - ended_count - counters["running_count"],
        "submit": counters["submitted_count"],
        "finish": counters["finished_count"],
        "kill": counters["killed_count"],
        "evict": counters["eviction_count"],
        "starts_unconstrained": counters["start_counts"][0],
        "starts_constrained": counters["start_counts"][1],
        "waited_unconstrained": counters["wait_seconds"][0],
        "waited_constrained": counters["wait_seconds"][1],
        "cpu_used": cpu_share,
        "memory_used": memory_share,
    }
