"""One sample of jobs and node failures, on which any number of strategies can be simulated."""

import math

import numpy as np

from spits.errors import UsageError
from spits_apps.grid.engine import (
    CLUSTER_DTYPE,
    JOB_DTYPE,
    GridEngineConfig,
    GridState,
    create_state,
    run_event_loop,
)
from spits_apps.grid.metrics import compute_metrics
from spits_apps.grid.model import (
    MAX_FAILURES,
    SECONDS_PER_HOUR,
    FloatArray,
    Grid,
    RecordArray,
    WorkloadTrace,
    sample_widths,
)
from spits_apps.grid.outages import NODE_EVENT_DTYPE, sample_node_events
from spits_apps.grid.results import ReplicationMetrics
from spits_apps.grid.strategy_names import STRATEGY_NAMES, StrategyWeights
from spits_apps.simulation.distributions import create_rng

_JOB_STREAM, _OUTAGE_STREAM, _PLACEMENT_STREAM = range(3)
_HORIZON_MARGIN = 1.3


class GridReplication:
    """The jobs and node failures that `rng_key` determines. They are the same for all strategies.

    A cluster's node events are sampled up to its *horizon*, a time that is extended on demand.
    """

    def __init__(self, grid: Grid, rng_key: tuple[int, ...]) -> None:
        self.grid = grid
        self.rng_key = rng_key
        self.jobs = sample_jobs(grid, rng_key)
        self.clusters = _build_cluster_records(grid)
        start_time, end_time = self.jobs["submit_time"][[grid.warm_up_job_count, -1]].tolist()
        self.engine_config = GridEngineConfig(
            max_attempts=grid.max_attempts,
            requeue_anywhere=grid.requeue == "anywhere",
            measurement_start=start_time,
            measurement_end=end_time if end_time > start_time else math.inf,
        )
        configs = [cluster.reliability_config for cluster in grid.clusters]
        self._failure_rates = np.array(
            [config.max_failure_rate if config else 0 for config in configs]
        )
        self._horizons = np.where(self._failure_rates > 0, 0, np.inf)
        self._events_by_cluster = [np.empty(0, NODE_EVENT_DTYPE)] * len(grid.clusters)
        min_power = self.clusters["node_power"].min()
        max_runtime = (self.jobs["work"] / self.jobs["width"]).max() / min_power
        self._extend_horizons(np.full(len(grid.clusters), end_time + max_runtime + 1))

    def evaluate_strategy(self, weights: StrategyWeights) -> ReplicationMetrics:
        final_state = self.simulate_strategy(weights)
        return compute_metrics(final_state, self.engine_config, self.grid.warm_up_job_count)

    def simulate_strategy(self, weights: StrategyWeights) -> GridState:
        """Simulate the jobs under `weights`, and return the final state.

        A simulation that passes a cluster's horizon is repeated with a later horizon.
        """
        weight_vector = np.array([weights.get(name, 0) for name in STRATEGY_NAMES], np.float64)
        seed = int(create_rng(*self.rng_key, _PLACEMENT_STREAM).integers(2**32))
        while True:
            state = create_state(self.jobs, self.clusters)
            last_placement_time = run_event_loop(
                state,
                self.engine_config,
                self.grid.seconds_per_mb,
                weight_vector,
                self._node_events,
                seed,
            )
            min_horizons = np.maximum(state.clusters["last_stop_time"], last_placement_time)
            is_blocked = state.clusters["queued_width"] > 0
            min_horizons[is_blocked] = 3 * np.maximum(min_horizons, self._horizons)[is_blocked]
            if (min_horizons < self._horizons).all():
                return state
            self._extend_horizons(min_horizons)

    def _extend_horizons(self, min_horizons: FloatArray) -> None:
        """Sample node events again for the clusters whose horizon is not after `min_horizons`."""
        cluster_indices = np.flatnonzero(min_horizons >= self._horizons)
        self._horizons[cluster_indices] = _HORIZON_MARGIN * min_horizons[cluster_indices]
        self._check_failure_limit()
        slot_offsets = self.clusters["node_count"].cumsum() - self.clusters["node_count"]
        for index in cluster_indices.tolist():
            if config := self.grid.clusters[index].reliability_config:
                rng_key = (*self.rng_key, _OUTAGE_STREAM, index)
                cluster_events = sample_node_events(config, self._horizons[index], rng_key)
                cluster_events["node_slot"] += slot_offsets[index]
                self._events_by_cluster[index] = cluster_events
        events = np.concatenate(self._events_by_cluster)
        self._node_events = events[events["time"].argsort(kind="stable")]

    def _check_failure_limit(self) -> None:
        failure_counts = self._failure_rates * np.where(self._failure_rates > 0, self._horizons, 0)
        if failure_counts.sum() > MAX_FAILURES:
            worst_index = failure_counts.argmax()
            raise UsageError(
                f"{self.grid.name}: nodes would fail more than {MAX_FAILURES:,} times before the "
                f'jobs end, most often at "{self.grid.clusters[worst_index].name}", in '
                f"{self._horizons[worst_index] / SECONDS_PER_HOUR:.3g} hours. Use fewer jobs, or "
                "check that the cluster's repair_lines and mttr leave enough working nodes for its "
                "widest jobs."
            )


def sample_jobs(grid: Grid, rng_key: tuple[int, ...]) -> RecordArray:
    """Return the job records of one replication.

    Every field has a separate random stream, so changing one distribution affects no other field.
    """
    rngs = create_rng(*rng_key, _JOB_STREAM).spawn(6)
    origin_rng, input_rng, output_rng, interarrival_rng, runtime_rng, width_rng = rngs
    workload, job_count = grid.workload, grid.job_count
    jobs = np.zeros(job_count, JOB_DTYPE)
    shares = np.array([cluster.arrival_share for cluster in grid.clusters])
    jobs["origin"] = origin_rng.choice(len(shares), job_count, p=shares / shares.sum())
    jobs["input_mb"] = grid.input_mb.draw_samples(input_rng, job_count)
    jobs["output_mb"] = grid.output_mb.draw_samples(output_rng, job_count)
    if isinstance(workload, WorkloadTrace):
        jobs["submit_time"] = workload.submit_times
        jobs["width"] = workload.widths
        runtimes = workload.runtimes
        has_site = workload.site_indices >= 0
        jobs["origin"] = np.where(has_site, workload.site_indices % len(shares), jobs["origin"])
    else:
        jobs["submit_time"] = workload.interarrival.draw_samples(
            interarrival_rng, job_count
        ).cumsum()
        jobs["width"] = sample_widths(workload.width, width_rng, job_count)
        runtimes = workload.runtime.draw_samples(runtime_rng, job_count)
    jobs["work"] = runtimes * jobs["width"]
    return jobs


def _build_cluster_records(grid: Grid) -> RecordArray:
    records = np.zeros(len(grid.clusters), CLUSTER_DTYPE)
    records["node_count"] = [cluster.node_count for cluster in grid.clusters]
    records["node_power"] = [cluster.node_power for cluster in grid.clusters]
    configs = [cluster.reliability_config for cluster in grid.clusters]
    records["mtbf"] = [config.mtbf if config else np.inf for config in configs]
    return records
