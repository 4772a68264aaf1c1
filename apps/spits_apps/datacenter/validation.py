"""Compares simulated and observed series, with the error metrics of thesis tables 4.1 to 4.5."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import polars as pl

from spits.errors import UsageError
from spits_apps.datacenter.results import SERIES_LABELS, ScenarioResults
from spits_apps.datacenter.settings import DatacenterScenario
from spits_apps.datacenter.workload import SAMPLING_INTERVAL_SECONDS, TRACE_START_SECONDS
from spits_apps.simulation.estimates import estimate_mean

THESIS_ERROR_SHARES = {"running": 0.014, "pending": 0.122, "finish": 0.07, "evict": 0.26}
CALIBRATION_DURATION_SECONDS = 9 * 3600.0
"""The length of the prefix of Google's trace that the default model was fitted to."""


@dataclass(frozen=True)
class SeriesErrorMetrics:
    """The absolute error of a series' mean over replications. The fields are JSON keys.

    `ratio` and the shares are relative to the observed mean, and are None if that is 0.
    """

    simulated: float
    observed: float
    ratio: float | None
    mean_error: float
    mean_error_ci: float | None
    """Computed over intervals, as in the thesis, although they are not independent."""
    mean_error_share: float | None
    max_error: float
    max_error_share: float | None
    thesis_error_share: float


def restrict_to_validation_window(
    scenario: DatacenterScenario, trace_end_seconds: float
) -> DatacenterScenario:
    """End `scenario` at a whole interval of the trace, and by default skip the calibration data."""
    end_seconds = min(scenario.end_seconds, trace_end_seconds)
    end_seconds -= (end_seconds - TRACE_START_SECONDS) % SAMPLING_INTERVAL_SECONDS
    scenario = dataclasses.replace(scenario, end_seconds=end_seconds)
    calibration_end_seconds = TRACE_START_SECONDS + CALIBRATION_DURATION_SECONDS
    if scenario.warm_up_seconds is None and end_seconds > calibration_end_seconds:
        scenario = dataclasses.replace(scenario, warm_up_seconds=CALIBRATION_DURATION_SECONDS)
    if end_seconds <= scenario.measurement_start_seconds:
        raise UsageError(
            f"The trace has no whole interval of {SAMPLING_INTERVAL_SECONDS:.0f} s to compare with."
        )
    return scenario


def join_observed_series(results: ScenarioResults, observed_series: pl.DataFrame) -> pl.DataFrame:
    """Return the mean simulated series, and the observed columns with the suffix `_observed`."""
    observed = observed_series.select("t_end_s", pl.exclude("t_end_s").name.suffix("_observed"))
    return results.compute_mean_series().join(observed, on="t_end_s", maintain_order="left")


def compute_series_errors(joined_series: pl.DataFrame) -> dict[str, SeriesErrorMetrics]:
    return {name: _compute_error_metrics(joined_series, name) for name in SERIES_LABELS}


def compute_observed_wait_seconds(joined_series: pl.DataFrame) -> float | None:
    """Return the mean wait in the trace, or None if no task started."""
    totals = joined_series.select("waited_observed", "starts_observed").sum()
    wait_seconds, start_count = totals.row(0)
    return float(wait_seconds / start_count) if start_count else None


def _compute_error_metrics(joined_series: pl.DataFrame, name: str) -> SeriesErrorMetrics:
    simulated = joined_series[name].to_numpy()
    observed = joined_series[f"{name}_observed"].to_numpy()
    absolute_errors = np.abs(simulated - observed)

    def divide_by_observed_mean(value: float) -> float | None:
        return float(value / observed.mean()) if observed.any() else None

    return SeriesErrorMetrics(
        simulated=float(simulated.mean()),
        observed=float(observed.mean()),
        ratio=divide_by_observed_mean(simulated.mean()),
        mean_error=float(absolute_errors.mean()),
        mean_error_ci=estimate_mean(absolute_errors).half_width,
        mean_error_share=divide_by_observed_mean(absolute_errors.mean()),
        max_error=float(absolute_errors.max()),
        max_error_share=divide_by_observed_mean(absolute_errors.max()),
        thesis_error_share=THESIS_ERROR_SHARES[name],
    )
