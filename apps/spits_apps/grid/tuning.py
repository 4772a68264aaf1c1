"""The SPITS job that searches for the weights that minimise a metric: the paper's inverse problem.

Replications come from three disjoint splits. Each search optimises on separate replications of the
search split. The best of the searches' candidates is selected on the selection split. It is
reported on the report split, a holdout that neither step uses.

A search represents weights as *genes*: one number from 0 to 1 per strategy, on a logarithmic scale.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

import spits
from spits_apps.grid.jobs import create_replication
from spits_apps.grid.model import REPORT_SPLIT, SEARCH_SPLIT, SELECTION_SPLIT, FloatArray, Grid
from spits_apps.grid.reports import build_tuning_report
from spits_apps.grid.results import CandidateWeights, StrategyResults, TuningResults
from spits_apps.grid.strategy_names import STRATEGY_NAMES, StrategyWeights
from spits_apps.simulation.distributions import create_rng
from spits_apps.simulation.job import SimulationJob
from spits_apps.simulation.output_directory import OutputFiles

if TYPE_CHECKING:
    from spits_apps.grid.replication import GridReplication

POPULATION_SIZE = 20

_MIN_ACTIVE_GENE = 0.25
"""A gene below this value disables its strategy."""
_WEIGHT_RANGE_DECADES = 4
_PRUNING_TOLERANCE = 0.005
"""A strategy is dropped if that worsens the search's best score by at most this fraction."""


@dataclass(frozen=True)
class SearchBudget:
    search_count: int
    generation_count: int
    replications_per_search: int


class GridTuning(SimulationJob[TuningResults]):
    """The job of `spits grid tune`. A task is a search index, or a baseline strategy's name."""

    unit = "jobs"
    command = "tune"

    def __init__(
        self,
        grid: Grid,
        metric: str,
        budget: SearchBudget,
        replication_count: int,
        seed: int,
        output: spits.Output | None = None,
    ) -> None:
        self.grid = grid
        self.metric = metric
        self.budget = budget
        self.replication_count = replication_count
        self.seed = seed
        self.output = output

    def tasks(self) -> list[int | str]:
        return [*range(self.budget.search_count), *STRATEGY_NAMES]

    def simulate_task(self, task: int | str) -> CandidateWeights | StrategyResults:
        holdout = self._generate_replications(REPORT_SPLIT, range(self.replication_count))
        if isinstance(task, str):
            return self._evaluate_weights({task: 1}, holdout)
        weights = self._search_weights(task)
        selection_indices = range(2 * self.budget.replications_per_search)
        selection = self._generate_replications(SELECTION_SPLIT, selection_indices)
        selection_score = self._score_weights(weights, selection)
        return CandidateWeights(weights, selection_score, self._evaluate_weights(weights, holdout))

    def aggregate_results(self) -> TuningResults:
        return TuningResults(
            candidates=[self.results[index] for index in range(self.budget.search_count)],
            single_strategy_results={name: self.results[name] for name in STRATEGY_NAMES},
        )

    def build_report(self, aggregate: TuningResults) -> spits.Report:
        return build_tuning_report(self.grid, self.metric, aggregate, self.seed)

    def build_output_files(self, aggregate: TuningResults) -> OutputFiles:
        from spits_apps.grid.charts import plot_strategies

        tuned_results = aggregate.best_candidate.holdout_results
        results_by_strategy = {"tuned": tuned_results} | aggregate.single_strategy_results
        return {"tune.png": plot_strategies(self.grid, results_by_strategy, self.metric)}

    def _generate_replications(self, split: int, indices: range) -> Iterable[GridReplication]:
        return (create_replication(self.grid, (self.seed, split, index)) for index in indices)

    def _evaluate_weights(
        self, weights: StrategyWeights, replications: Iterable[GridReplication]
    ) -> StrategyResults:
        metrics = []
        for replication in replications:
            metrics.append(replication.evaluate_strategy(weights))
            spits.count(self.grid.job_count)
        return StrategyResults(metrics)

    def _score_weights(
        self, weights: StrategyWeights, replications: Iterable[GridReplication]
    ) -> float:
        return float(self._evaluate_weights(weights, replications).get_values(self.metric).mean())

    def _search_weights(self, search_index: int) -> StrategyWeights:
        """Run differential evolution, starting from the single strategies and random mixtures."""
        from scipy.optimize import differential_evolution

        first_index = search_index * self.budget.replications_per_search
        indices = range(first_index, first_index + self.budget.replications_per_search)
        replications = list(self._generate_replications(SEARCH_SPLIT, indices))
        cost_scales = _compute_cost_scales(replications[0])
        rng = create_rng(self.seed, SEARCH_SPLIT, search_index)
        gene_count = len(STRATEGY_NAMES)

        def score_genes(genes: FloatArray) -> float:
            return self._score_weights(_decode_weights(genes, cost_scales), replications)

        random_population = rng.random((POPULATION_SIZE - gene_count, gene_count))
        optimum = differential_evolution(
            score_genes,
            bounds=[(0, 1)] * gene_count,
            init=np.vstack([np.eye(gene_count), random_population]),
            maxiter=self.budget.generation_count,
            tol=0,
            polish=False,
            seed=rng,
        )

        # Drop the strategies that have a negligible effect, starting with the smallest gene.
        best_genes: FloatArray = optimum.x
        max_score = (1 + _PRUNING_TOLERANCE) * optimum.fun
        for gene_index in best_genes.argsort()[:-1]:
            pruned_genes = np.where(np.arange(gene_count) == gene_index, 0, best_genes)
            is_active = best_genes[gene_index] >= _MIN_ACTIVE_GENE
            if is_active and score_genes(pruned_genes) <= max_score:
                best_genes = pruned_genes
        return _decode_weights(best_genes, cost_scales)


def _compute_cost_scales(replication: GridReplication) -> FloatArray:
    """Return each strategy's cost for an average job on an idle, average cluster.

    The costs have different units, and dividing by these scales normalises them.
    """
    work = replication.jobs["work"].mean() or 1
    width = replication.jobs["width"].mean() or 1
    node_count = replication.clusters["node_count"].mean()
    node_power = replication.clusters["node_power"].mean()
    failure_rate = (1 / replication.clusters["mtbf"]).mean() or 1
    cost_by_strategy = {
        "random": 1,
        "fastest": work / (width * node_power),
        "creator": 100,
        "least-risk": work / node_power * failure_rate,
        "free-nodes": width / node_count,
        "least-work": work / node_count,
        "least-time": work / (node_count * node_power),
        "least-width": width / node_count,
    }
    return np.array([cost_by_strategy[name] for name in STRATEGY_NAMES])


def _decode_weights(genes: FloatArray, cost_scales: FloatArray) -> StrategyWeights:
    """Convert `genes` to weights, with weight 1 for the largest gene.

    Weights are rounded to three significant digits, so the printed weights are the evaluated ones.
    """
    active_indices = np.flatnonzero((genes >= _MIN_ACTIVE_GENE) | (genes == genes.max()))
    weights = 10 ** (_WEIGHT_RANGE_DECADES * genes / (1 - _MIN_ACTIVE_GENE)) / cost_scales
    reference_weight = weights[genes.argmax()]
    return {
        STRATEGY_NAMES[index]: float(f"{weights[index] / reference_weight:.3g}")
        for index in active_indices
    }
