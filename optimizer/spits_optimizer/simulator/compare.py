"""A SPITS job that simulates every policy setting with the same seeds."""

import statistics
from dataclasses import dataclass
from itertools import product
from typing import Any

import spits
from spits.confidence_intervals import compute_half_width
from spits_optimizer.config import BatchFraction, PolicyName
from spits_optimizer.simulator.reports import build_comparison_report
from spits_optimizer.simulator.resolved_scenario import ResolvedScenario
from spits_optimizer.simulator.run import SimulationResult, simulate_run

_INTERVALS_SECONDS = (60, 180, 300)
_BATCH_FRACTIONS = (0.2, 0.5, 1.0)


@dataclass(frozen=True)
class PolicySetting:
    policy: PolicyName
    interval: int | None = None
    batch: BatchFraction | None = None

    def get_overrides(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


POLICY_SETTINGS = (
    PolicySetting("none"),
    *(PolicySetting("single", interval) for interval in _INTERVALS_SECONDS),
    *(PolicySetting("guarded", interval) for interval in _INTERVALS_SECONDS),
    *(
        PolicySetting("batch", *parameters)
        for parameters in product(_INTERVALS_SECONDS, _BATCH_FRACTIONS)
    ),
    PolicySetting("batch", 60, "grow"),
    *(
        PolicySetting("weighted", *parameters)
        for parameters in product(_INTERVALS_SECONDS, _BATCH_FRACTIONS)
    ),
    PolicySetting("cheapest", 60),
    PolicySetting("auto", 60),
)


class PolicyComparison(spits.Job):
    unit = "runs"
    ordered = True
    speculate = True

    def __init__(
        self,
        title: str,
        resolved_scenario: ResolvedScenario,
        seeds: range,
        output_directory: spits.Output | None,
    ) -> None:
        self.title, self.resolved_scenario, self.seeds, self.output_directory = (
            title,
            resolved_scenario,
            seeds,
            output_directory,
        )

    def tasks(self) -> list[tuple[PolicySetting, int]]:
        return list(product(POLICY_SETTINGS, self.seeds))

    def work(self, task: tuple[PolicySetting, int]) -> SimulationResult:
        setting, seed = task
        result, _ = simulate_run(self.resolved_scenario, seed, **setting.get_overrides())
        spits.count()
        return result

    def begin(self) -> None:
        if self.output_directory:
            self.output_directory.make_folder()
        self.results_by_setting: dict[PolicySetting, list[SimulationResult]] = {}

    def commit(self, task: tuple[PolicySetting, int], result: SimulationResult) -> None:
        self.results_by_setting.setdefault(task[0], []).append(result)

    def finish(self) -> spits.Report:
        rows = [_summarize_results(*item) for item in self.results_by_setting.items()]
        return build_comparison_report(
            self.title, self.resolved_scenario, self.seeds, rows, self.output_directory
        )


def _summarize_results(setting: PolicySetting, results: list[SimulationResult]) -> dict[str, Any]:
    """Return one JSON row: the means over the finished runs, with 95% confidence half-widths."""
    row: dict[str, Any] = dict(vars(setting))
    finished_results = [result for result in results if result.state == "done"]
    for metric in ("cost", "seconds", "excess"):
        values = [getattr(result, metric) for result in finished_results]
        row[metric] = statistics.fmean(values) if values else None
        row[f"{metric}_ci"] = compute_half_width(values)
    row["swaps"] = statistics.fmean(result.swaps for result in results)
    row["unfinished"] = len(results) - len(finished_results)
    return row
