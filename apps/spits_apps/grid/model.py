"""The validated model of a grid and its workload. Times are in seconds.

A job's *width* is the number of nodes that it runs on.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from spits_apps.grid.strategy_names import StrategyWeights
from spits_apps.simulation.distributions import Distribution

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
RecordArray = NDArray[np.void]

SECONDS_PER_HOUR = 3600.0
MAX_NODES = 1_000_000
MAX_JOBS = 2_000_000
MAX_FAILURES = 5_000_000

REPORT_SPLIT, SEARCH_SPLIT, SELECTION_SPLIT = range(3)
"""The second item of a replication's RNG key (seed, split, index), so that splits are disjoint."""


@dataclass(frozen=True)
class ReliabilityConfig:
    """The failure and repair model of one cluster's nodes."""

    node_count: int
    spare_count: int
    repair_line_count: int
    time_to_failure: Distribution
    time_to_repair: Distribution
    is_cold_standby: bool = False
    """If True, a spare cannot fail before it replaces a node."""
    reliability_factor: float = 1.0
    """Multiplies every sample of `time_to_failure`."""

    @property
    def total_node_count(self) -> int:
        return self.node_count + self.spare_count

    @property
    def mtbf(self) -> float:
        return self.time_to_failure.mean * self.reliability_factor

    @property
    def max_failure_rate(self) -> float:
        """An upper bound on the long-run failures per second. Every failure requires a repair."""
        at_risk_count = self.node_count if self.is_cold_standby else self.total_node_count
        return min(at_risk_count / self.mtbf, self.repair_line_count / self.time_to_repair.mean)


@dataclass(frozen=True)
class GridCluster:
    name: str
    node_count: int
    node_power: float
    """A node's core count times its core speed."""
    arrival_share: float
    """The relative probability that a job is submitted at this cluster."""
    reliability_config: ReliabilityConfig | None
    """None if nodes never fail."""


@dataclass(frozen=True)
class WorkloadTrace:
    """The jobs of a log, sorted by submit time. The first is submitted at time 0."""

    submit_times: FloatArray
    wait_times: FloatArray
    runtimes: FloatArray
    widths: IntArray
    site_indices: IntArray
    """Indices into `site_names`; -1 for a job that has no partition in the log."""
    site_names: tuple[str, ...]
    skipped_line_count: int


@dataclass(frozen=True)
class SyntheticWorkload:
    """The distributions from which jobs are sampled."""

    job_count: int
    interarrival: Distribution
    runtime: Distribution
    """The runtime on nodes whose `node_power` is 1."""
    width: Distribution


@dataclass(frozen=True)
class Grid:
    name: str
    clusters: tuple[GridCluster, ...]
    seconds_per_mb: FloatArray
    """Transfer time, indexed by [source cluster, target cluster]; infinite if there is no path."""
    workload: WorkloadTrace | SyntheticWorkload
    input_mb: Distribution
    output_mb: Distribution
    warm_up_fraction: float
    """The leading fraction of the jobs that the metrics exclude."""
    requeue: Literal["same", "anywhere"]
    max_attempts: int
    weights: StrategyWeights | None

    @property
    def warm_up_job_count(self) -> int:
        return int(self.warm_up_fraction * self.job_count)

    @property
    def job_count(self) -> int:
        if isinstance(self.workload, WorkloadTrace):
            return len(self.workload.submit_times)
        return self.workload.job_count


def sample_widths(distribution: Distribution, rng: np.random.Generator, count: int) -> IntArray:
    """Sample `count` job widths, rounded up to whole nodes."""
    return np.ceil(distribution.draw_samples(rng, count)).clip(1, MAX_NODES + 1).astype(np.int64)
