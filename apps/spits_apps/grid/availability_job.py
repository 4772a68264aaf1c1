"""The SPITS job that simulates a cluster's availability, for any failure and repair times."""

from collections.abc import Sequence

import numpy as np

import spits
from spits_apps.grid.model import SECONDS_PER_HOUR, ReliabilityConfig
from spits_apps.grid.reports import build_availability_report
from spits_apps.grid.results import SimulatedAvailability, UptimeCounters
from spits_apps.simulation.estimates import IntervalEstimate, estimate_mean, estimate_ratio
from spits_apps.simulation.job import SimulationJob

_WARM_UP_FRACTION = 0.2
_MIN_DEFAULT_FAILURES = 200_000
_DEFAULT_FAILURES_PER_NODE = 20


def get_default_failure_count(config: ReliabilityConfig) -> int:
    """Return a failure count at which the warm-up spans several lifetimes of every node."""
    return max(_MIN_DEFAULT_FAILURES, _DEFAULT_FAILURES_PER_NODE * config.total_node_count)


def simulate_uptime(
    config: ReliabilityConfig, failure_count: int, rng_key: tuple[int, ...]
) -> UptimeCounters:
    """Simulate the expected duration of `failure_count` node failures.

    All nodes work at the start, so the counters exclude a warm-up.
    """
    from spits_apps.grid.outages import sample_node_events  # only slots need to load Numba

    end_time = failure_count / config.max_failure_rate
    start_time = _WARM_UP_FRACTION * end_time
    events = sample_node_events(config, end_time, rng_key)
    boundaries = np.concatenate([[start_time], events["time"].clip(start_time), [end_time]])
    interval_hours = np.diff(boundaries) / SECONDS_PER_HOUR
    is_down = np.concatenate([[False], events["node_delta"].cumsum() < 0])
    is_outage_start = is_down[1:] & ~is_down[:-1] & (events["time"] > start_time)
    return UptimeCounters(
        up_hours=float(interval_hours[~is_down].sum()),
        down_hours=float(interval_hours[is_down].sum()),
        outage_count=int(is_outage_start.sum()),
    )


def estimate_availability(replications: list[UptimeCounters]) -> SimulatedAvailability:
    rows = [(result.up_hours, result.down_hours, result.outage_count) for result in replications]
    up_hours, down_hours, outage_counts = np.array(rows).T
    availability = estimate_mean(up_hours / (up_hours + down_hours))
    if not outage_counts.any():  # identical values would give a zero-width confidence interval
        availability = IntervalEstimate(availability.mean, None)
    return SimulatedAvailability(
        availability=availability,
        mean_up_hours=estimate_ratio(up_hours, outage_counts),
        mean_down_hours=estimate_ratio(down_hours, outage_counts),
        outage_count=int(outage_counts.sum()),
    )


class GridAvailability(SimulationJob[SimulatedAvailability]):
    """The job of `spits grid availability`. A task is a replication index.

    `redundancy_options` are the minimal configurations that reach `target_availability`. They are
    reported, but not simulated.
    """

    unit = "failures"
    command = "availability"

    def __init__(
        self,
        reliability_config: ReliabilityConfig,
        failure_count: int,
        replication_count: int,
        seed: int,
        target_availability: float | None = None,
        redundancy_options: Sequence[ReliabilityConfig] = (),
        output: spits.Output | None = None,
    ) -> None:
        self.reliability_config = reliability_config
        self.failure_count = failure_count
        self.replication_count = replication_count
        self.seed = seed
        self.target_availability = target_availability
        self.redundancy_options = redundancy_options
        self.output = output

    def tasks(self) -> range:
        return range(self.replication_count)

    def simulate_task(self, task: int) -> UptimeCounters:
        counters = simulate_uptime(self.reliability_config, self.failure_count, (self.seed, task))
        spits.count(self.failure_count)
        return counters

    def aggregate_results(self) -> SimulatedAvailability:
        return estimate_availability(list(self.results.values()))

    def build_report(self, aggregate: SimulatedAvailability) -> spits.Report:
        return build_availability_report(
            self.reliability_config, aggregate, self.target_availability, self.redundancy_options
        )
