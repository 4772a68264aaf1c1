"""The SPITS jobs of `run`, `validate` and `sweep`. A task is one replication of one scenario."""

import itertools
from typing import Any

import polars as pl
from numpy.typing import NDArray

import spits
from spits_apps.datacenter import reports
from spits_apps.datacenter.results import ScenarioResults
from spits_apps.datacenter.settings import DatacenterScenario
from spits_apps.datacenter.validation import join_observed_series
from spits_apps.datacenter.workload import (
    get_interval_boundaries,
    load_observed_series,
    load_workload,
)
from spits_apps.datacenter.workload_generator import generate_workload
from spits_apps.simulation.distributions import create_rng
from spits_apps.simulation.estimates import flatten_estimates
from spits_apps.simulation.job import SimulationJob
from spits_apps.simulation.output_directory import OutputFiles

_MAX_RESULT_ROWS = 20_000_000
_WORKLOAD_STREAM, _SCHEDULER_STREAM = range(2)

ReplicationTask = tuple[int, int]
"""A scenario index and a replication index."""


class DatacenterJob(SimulationJob[list[ScenarioResults]]):
    """Simulates every replication of every scenario.

    Scenarios use common random numbers, which reduces the variance of their differences.
    """

    unit = "simulated tasks"

    def __init__(
        self,
        workload_directory: spits.Input | None,
        scenarios: list[DatacenterScenario],
        replication_count: int,
        seed: int,
        output: spits.Output | None = None,
    ) -> None:
        interval_count = sum(
            len(get_interval_boundaries(scenario.end_seconds)) for scenario in scenarios
        )
        row_count = replication_count * interval_count
        if row_count > _MAX_RESULT_ROWS:
            raise spits.UsageError(
                f"The run would produce {row_count:,} result rows, above the limit of "
                f"{_MAX_RESULT_ROWS:,}. Reduce --replications, --until or the values of --vary."
            )
        self.workload_directory = workload_directory
        self.scenarios = scenarios
        self.replication_count = replication_count
        self.seed = seed
        self.output = output

    def tasks(self) -> list[ReplicationTask]:
        return list(itertools.product(range(len(self.scenarios)), range(self.replication_count)))

    def simulate_task(self, task: ReplicationTask) -> dict[str, NDArray[Any]]:
        """Return the replication's time series as columns, with a row per interval."""
        from spits_apps.datacenter.replication import run_replication  # only slots need Numba

        scenario_index, replication_index = task
        scenario = self.scenarios[scenario_index]
        if scenario.load:
            workload_rng = create_rng(self.seed, replication_index, _WORKLOAD_STREAM)
            workload = generate_workload(scenario.load, scenario.end_seconds, workload_rng)
        else:
            assert self.workload_directory is not None
            workload = load_workload(self.workload_directory, scenario.end_seconds)
        scheduler_rng = create_rng(self.seed, replication_index, _SCHEDULER_STREAM)
        series = run_replication(workload, scenario.model, scenario.end_seconds, scheduler_rng)
        return {column.name: column.to_numpy() for column in series}

    def aggregate_results(self) -> list[ScenarioResults]:
        return [self._concatenate_replications(index) for index in range(len(self.scenarios))]

    def _concatenate_replications(self, scenario_index: int) -> ScenarioResults:
        tables = (
            pl.DataFrame({"replication": index, **self.results[scenario_index, index]})
            for index in range(self.replication_count)
        )
        return ScenarioResults(pl.concat(tables))


class DatacenterRun(DatacenterJob):
    """Simulates exactly one scenario."""

    command = "run"

    def build_report(self, scenario_results: list[ScenarioResults]) -> spits.Report:
        return reports.build_run_report(self.scenarios[0], scenario_results[0], self.seed)

    def build_output_files(self, scenario_results: list[ScenarioResults]) -> OutputFiles:
        from spits_apps.datacenter import charts

        results = scenario_results[0]
        start_seconds = self.scenarios[0].measurement_start_seconds
        return {
            "series.csv": results.compute_mean_series(),
            "intervals.csv": results.compute_half_width_series(),
            "replications.csv": results.rows,
            "series.png": charts.plot_series(results, start_seconds),
            "waits.png": charts.plot_waits(results.drop_warm_up(start_seconds).estimate_metrics()),
        }


class DatacenterValidation(DatacenterJob):
    """Simulates exactly one scenario, and compares it with the observed series.

    `workload_directory` contains that series, so it is required even with a synthetic load.
    """

    command = "validate"

    def build_report(self, scenario_results: list[ScenarioResults]) -> spits.Report:
        return reports.build_validation_report(
            self.scenarios[0], scenario_results[0], self._load_observed_series(), self.seed
        )

    def build_output_files(self, scenario_results: list[ScenarioResults]) -> OutputFiles:
        from spits_apps.datacenter import charts

        results = scenario_results[0]
        start_seconds = self.scenarios[0].measurement_start_seconds
        joined_series = join_observed_series(results, self._load_observed_series())
        return {
            "validation.csv": joined_series.drop("waited_observed", "starts_observed"),
            "validation.png": charts.plot_series(results, start_seconds, joined_series),
        }

    def _load_observed_series(self) -> pl.DataFrame:
        assert self.workload_directory is not None
        return load_observed_series(self.workload_directory)


class DatacenterSweep(DatacenterJob):
    """Simulates a scenario for each of `sweep_points`, the values of the varied settings."""

    command = "sweep"

    def __init__(
        self,
        workload_directory: spits.Input | None,
        sweep_points: list[dict[str, Any]],
        scenarios: list[DatacenterScenario],
        replication_count: int,
        seed: int,
        output: spits.Output | None = None,
    ) -> None:
        super().__init__(workload_directory, scenarios, replication_count, seed, output)
        self.sweep_points = sweep_points

    def build_report(self, scenario_results: list[ScenarioResults]) -> spits.Report:
        return reports.build_sweep_report(
            self.sweep_points, self.scenarios, scenario_results, self.seed
        )

    def build_output_files(self, scenario_results: list[ScenarioResults]) -> OutputFiles:
        from spits_apps.datacenter import charts

        points = [reports.format_sweep_point(point) for point in self.sweep_points]
        point_metrics = reports.estimate_sweep_metrics(self.scenarios, scenario_results)
        metric_rows = [flatten_estimates(metrics) for metrics in point_metrics]
        metric_table = pl.DataFrame(metric_rows, infer_schema_length=None)
        return {
            "sweep.csv": pl.DataFrame(points).hstack(metric_table),
            "sweep.png": charts.plot_sweep(points, point_metrics, reports.SWEEP_METRIC_LABELS),
        }
