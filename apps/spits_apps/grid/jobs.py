"""The SPITS jobs of `spits grid compare` and `spits grid run`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import spits
from spits_apps.grid.model import REPORT_SPLIT, Grid
from spits_apps.grid.reports import build_comparison_report, build_run_report
from spits_apps.grid.results import ReplicationMetrics, StrategyResults
from spits_apps.grid.strategy_names import StrategyWeights
from spits_apps.simulation.job import SimulationJob
from spits_apps.simulation.output_directory import OutputFiles

if TYPE_CHECKING:
    from spits_apps.grid.replication import GridReplication


def create_replication(grid: Grid, rng_key: tuple[int, ...]) -> GridReplication:
    from spits_apps.grid.replication import GridReplication  # only slots need to load Numba

    return GridReplication(grid, rng_key)


class _StrategyEvaluationJob(SimulationJob[dict[str, StrategyResults]]):
    """Simulates strategies on the same replications. A task is (replication index, strategy)."""

    unit = "jobs"

    def __init__(
        self,
        grid: Grid,
        weights_by_strategy: Mapping[str, StrategyWeights],
        replication_count: int,
        seed: int,
        output: spits.Output | None = None,
    ) -> None:
        self.grid = grid
        self.weights_by_strategy = weights_by_strategy
        self.replication_count = replication_count
        self.seed = seed
        self.output = output

    def tasks(self) -> list[tuple[int, str]]:
        return [
            (replication_index, strategy)
            for replication_index in range(self.replication_count)
            for strategy in self.weights_by_strategy
        ]

    def setup_worker(self) -> None:
        self._cached_replication: GridReplication | None = None

    def simulate_task(self, task: tuple[int, str]) -> ReplicationMetrics:
        replication_index, strategy = task
        rng_key = (self.seed, REPORT_SPLIT, replication_index)
        if self._cached_replication is None or self._cached_replication.rng_key != rng_key:
            self._cached_replication = create_replication(self.grid, rng_key)
        metrics = self._cached_replication.evaluate_strategy(self.weights_by_strategy[strategy])
        spits.count(self.grid.job_count)
        return metrics

    def aggregate_results(self) -> dict[str, StrategyResults]:
        indices = range(self.replication_count)
        return {
            strategy: StrategyResults([self.results[index, strategy] for index in indices])
            for strategy in self.weights_by_strategy
        }


class GridComparison(_StrategyEvaluationJob):
    """The job of `spits grid compare`."""

    command = "compare"

    def build_report(self, aggregate: dict[str, StrategyResults]) -> spits.Report:
        return build_comparison_report(self.grid, aggregate, self.seed)

    def build_output_files(self, aggregate: dict[str, StrategyResults]) -> OutputFiles:
        from spits_apps.grid.charts import plot_strategies

        return {"compare.png": plot_strategies(self.grid, aggregate, "turnaround_hours")}


class GridRun(_StrategyEvaluationJob):
    """The job of `spits grid run`. `weights_by_strategy` must have exactly one entry."""

    command = "run"

    def build_report(self, aggregate: dict[str, StrategyResults]) -> spits.Report:
        [(strategy, results)] = aggregate.items()
        weights = self.weights_by_strategy[strategy]
        return build_run_report(self.grid, strategy, weights, results, self.seed)

    def build_output_files(self, aggregate: dict[str, StrategyResults]) -> OutputFiles:
        from spits_apps.grid.charts import plot_clusters

        [(strategy, results)] = aggregate.items()
        return {"run.png": plot_clusters(self.grid, strategy, results)}
