"""The parameter search that produced the default model. It reads the trace's first nine hours.

python -m spits_apps.datacenter.calibration TRACE_DIR
"""

import dataclasses
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spits_apps.datacenter import validation
from spits_apps.datacenter.model import THESIS_MODEL, DatacenterModelConfig
from spits_apps.datacenter.replication import run_replication
from spits_apps.datacenter.results import ScenarioResults
from spits_apps.datacenter.trace.prepare import prepare_workload
from spits_apps.datacenter.workload import (
    TRACE_START_SECONDS,
    get_interval_boundaries,
    load_observed_series,
    load_workload,
)

_END_SECONDS = TRACE_START_SECONDS + validation.CALIBRATION_DURATION_SECONDS
_MEASUREMENT_START_SECONDS = TRACE_START_SECONDS + 5 * 3600
_ITERATION_COUNT = 10
_POPULATION_SIZE = 30
_ELITE_COUNT = 7
_BASE_MODEL = dataclasses.replace(THESIS_MODEL, priority_classes=(1, 6), prefer_free=True)
# Usage is searched as a ratio to the usable share, since the results depend mostly on that ratio.
_PARAMETER_BOUNDS = {
    "usable_cpu": (0.4, 1.0),
    "usable_memory": (0.2, 0.5),
    "cpu_usage": (0.4, 0.9),
    "memory_usage": (0.85, 1.15),
    "lower_share": (0.5, 1.0),
    "usage_delay": (0, 400),
}


class CalibrationObjective:
    """The workload and the observed series of a trace's first nine hours."""

    def __init__(self, trace_directory: Path) -> None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            workload_directory = Path(temporary_directory)
            prepare_workload(trace_directory, workload_directory, _END_SECONDS)
            self.workload = load_workload(workload_directory)
            self.observed_series = load_observed_series(workload_directory)
        if self.observed_series.height < len(get_interval_boundaries(_END_SECONDS)):
            sys.exit(
                f"{trace_directory} ends before its ninth hour. Add more parts of task_events."
            )

    def compute_loss(self, model: DatacenterModelConfig) -> float:
        """Return the sum of each series' error over the thesis's, plus |log2(eviction ratio)|.

        Without the last term a model that never evicts would score well, because the timing of
        eviction bursts is hard to predict.
        """
        series = run_replication(self.workload, model, _END_SECONDS, np.random.default_rng(0))
        results = ScenarioResults(series.with_columns(replication=0))
        measured_results = results.drop_warm_up(_MEASUREMENT_START_SECONDS)
        joined_series = validation.join_observed_series(measured_results, self.observed_series)
        errors = validation.compute_series_errors(joined_series)
        relative_error = sum(
            error.mean_error / error.observed / validation.THESIS_ERROR_SHARES[name]
            for name, error in errors.items()
        )
        eviction_penalty = abs(math.log2(errors["evict"].ratio or sys.float_info.min))
        return float(relative_error + eviction_penalty)


def search_models(objective: CalibrationObjective) -> Iterator[tuple[float, DatacenterModelConfig]]:
    """Run a cross-entropy search, and yield the loss and the model at each iteration's mean."""
    rng = np.random.default_rng(0)
    lower_bounds, upper_bounds = np.array(list(_PARAMETER_BOUNDS.values())).T
    mean = (lower_bounds + upper_bounds) / 2
    covariance = np.diag(((upper_bounds - lower_bounds) / 4) ** 2)
    for _ in range(_ITERATION_COUNT):
        population = rng.multivariate_normal(mean, covariance, _POPULATION_SIZE)
        population = population.clip(lower_bounds, upper_bounds)
        losses = [objective.compute_loss(_build_model(parameters)) for parameters in population]
        elite = population[np.argsort(losses)[:_ELITE_COUNT]]
        deviations = elite - mean
        mean = elite.mean(axis=0)
        covariance = (covariance + deviations.T @ deviations / _ELITE_COUNT) / 2
        model = _build_model(mean)
        yield objective.compute_loss(model), model


def _build_model(parameters: NDArray[np.float64]) -> DatacenterModelConfig:
    values = dict(zip(_PARAMETER_BOUNDS, parameters.round(3).tolist(), strict=True))
    for resource in ("cpu", "memory"):
        usage_share = values[f"{resource}_usage"] * values[f"usable_{resource}"]
        values[f"{resource}_usage"] = round(usage_share, 3)
    values["usage_delay"] = round(values["usage_delay"], 0)
    return dataclasses.replace(_BASE_MODEL, **values)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    iterations = []
    for loss, model in search_models(CalibrationObjective(Path(sys.argv[1]))):
        print(f"Loss {loss:.2f}: {model}", flush=True)
        iterations.append((loss, model))
    _, best_model = min(iterations, key=lambda iteration: iteration[0])
    print(f"Best model: {best_model}")


if __name__ == "__main__":
    main()
