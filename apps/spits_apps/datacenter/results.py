"""Means and 95% confidence intervals over the replications of one scenario."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spits.confidence_intervals import compute_half_widths
from spits_apps.datacenter.workload import SAMPLING_INTERVAL_SECONDS
from spits_apps.simulation.estimates import IntervalEstimate, estimate_mean, estimate_ratio

SERIES_LABELS = {
    "running": "Running",
    "pending": "Waiting",
    "finish": f"Completed per {SAMPLING_INTERVAL_SECONDS:.0f} s",
    "evict": f"Evicted per {SAMPLING_INTERVAL_SECONDS:.0f} s",
}
WAIT_LABELS = {
    "wait_s": "Mean wait (s)",
    "wait_unconstrained_s": "  without constraints",
    "wait_constrained_s": "  with constraints",
}
UTILIZATION_LABELS = {"cpu_used": "Usable CPU held", "memory_used": "Usable memory held"}

MetricEstimates = dict[str, IntervalEstimate]
"""By metric name."""


@dataclass(frozen=True)
class ScenarioResults:
    rows: pl.DataFrame
    """Sorted by replication, then by interval."""

    @property
    def replication_count(self) -> int:
        return self.rows["replication"].n_unique()

    def drop_warm_up(self, measurement_start_seconds: float) -> ScenarioResults:
        return ScenarioResults(self.rows.filter(pl.col("t_end_s") > measurement_start_seconds))

    def compute_mean_series(self) -> pl.DataFrame:
        means = {name: self._get_matrix(name).mean(axis=0) for name in SERIES_LABELS}
        return self._build_series_table(means)

    def compute_half_width_series(self) -> pl.DataFrame:
        """Return the half widths of `compute_mean_series`, which are null for one replication."""
        half_widths = {
            f"{name}_ci": compute_half_widths(self._get_matrix(name)) for name in SERIES_LABELS
        }
        return self._build_series_table(half_widths).fill_nan(None)

    def estimate_metrics(self) -> MetricEstimates:
        """Estimate the means over time. A wait lasts from a submission or eviction to a start."""
        estimates = {
            name: estimate_mean(self._get_matrix(name).mean(axis=1))
            for name in (*SERIES_LABELS, *UTILIZATION_LABELS)
        }
        unconstrained_totals = self._sum_waits("unconstrained")
        constrained_totals = self._sum_waits("constrained")
        return estimates | {
            "wait_s": estimate_ratio(*(unconstrained_totals + constrained_totals)),
            "wait_unconstrained_s": estimate_ratio(*unconstrained_totals),
            "wait_constrained_s": estimate_ratio(*constrained_totals),
        }

    def compute_oversized_share(self) -> float:
        """Return the share of submitted tasks that fit no machine."""
        oversized_count, submitted_count = self.rows.select("too_large", "submit").sum().row(0)
        return float(oversized_count / max(submitted_count, 1))

    def _sum_waits(self, task_category: str) -> NDArray[Any]:
        """Return two rows, of total wait seconds and of starts, with a column per replication."""
        wait_seconds = self._get_matrix(f"waited_{task_category}").sum(axis=1)
        start_counts = self._get_matrix(f"starts_{task_category}").sum(axis=1)
        return np.array([wait_seconds, start_counts])

    def _get_matrix(self, column_name: str) -> NDArray[Any]:
        """Return a column's values, indexed by replication and interval."""
        return self.rows[column_name].to_numpy().reshape(self.replication_count, -1)

    def _build_series_table(self, columns: dict[str, NDArray[Any]]) -> pl.DataFrame:
        return pl.DataFrame({"t_end_s": self._get_matrix("t_end_s")[0], **columns})
