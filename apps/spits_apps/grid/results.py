"""The task results and aggregates of the grid simulator's SPITS jobs.

The processes that only commit and report results import this module, so it must not import Numba.
"""

from dataclasses import dataclass

import numpy as np

from spits_apps.grid.model import FloatArray
from spits_apps.grid.strategy_names import StrategyWeights
from spits_apps.simulation.estimates import IntervalEstimate, estimate_mean

_OVERLOAD_WAIT_GROWTH = 0.4
"""`wait_growth` is near 1 for a queue that grows steadily from empty, and near 0 if stable."""


@dataclass(frozen=True)
class ReplicationMetrics:
    """The metrics of one strategy on one replication, by metric name."""

    overall: dict[str, float]
    by_cluster: dict[str, FloatArray]
    wait_growth: float
    """The increase in wait from the first half of the jobs to the second, in mean turnarounds."""


@dataclass(frozen=True)
class StrategyResults:
    """The metrics of one strategy, in replication order."""

    replications: list[ReplicationMetrics]

    def get_values(self, metric: str) -> FloatArray:
        return np.array([metrics.overall[metric] for metrics in self.replications])

    def estimate_overall_metrics(self) -> dict[str, IntervalEstimate]:
        return {name: estimate_mean(self.get_values(name)) for name in self.replications[0].overall}

    def estimate_cluster_metrics(self, cluster_index: int) -> dict[str, IntervalEstimate]:
        estimates = {}
        for name in self.replications[0].by_cluster:
            values = [metrics.by_cluster[name][cluster_index] for metrics in self.replications]
            estimates[name] = estimate_mean(values)
        return estimates

    def estimate_difference(self, baseline: StrategyResults, metric: str) -> IntervalEstimate:
        """Estimate this strategy's `metric` minus that of `baseline`, paired by replication.

        Both ran on the same jobs and failures, so most of the variance cancels.
        """
        return estimate_mean(self.get_values(metric) - baseline.get_values(metric))

    def is_overloaded(self) -> bool:
        wait_growths = [metrics.wait_growth for metrics in self.replications]
        return bool(np.median(wait_growths) > _OVERLOAD_WAIT_GROWTH)


@dataclass(frozen=True)
class CandidateWeights:
    """The result of one search of `spits grid tune`."""

    weights: StrategyWeights
    selection_score: float
    """The mean of the tuned metric on the selection split. Lower is better."""
    holdout_results: StrategyResults


@dataclass(frozen=True)
class TuningResults:
    candidates: list[CandidateWeights]
    single_strategy_results: dict[str, StrategyResults]

    @property
    def best_candidate(self) -> CandidateWeights:
        return min(self.candidates, key=lambda candidate: candidate.selection_score)

    def find_best_single_strategy(self, metric: str) -> str:
        """Return the single strategy with the lowest mean `metric`.

        It is selected on the holdout replications themselves, so any bias is in its favour.
        """
        results = self.single_strategy_results
        return min(results, key=lambda name: results[name].get_values(metric).mean())


@dataclass(frozen=True)
class UptimeCounters:
    """The result of one replication of `spits grid availability`."""

    up_hours: float
    down_hours: float
    outage_count: int


@dataclass(frozen=True)
class SimulatedAvailability:
    availability: IntervalEstimate
    mean_up_hours: IntervalEstimate
    mean_down_hours: IntervalEstimate
    outage_count: int
