"""Means and ratios over independent replications, with 95% confidence intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spits.confidence_intervals import compute_half_widths


@dataclass(frozen=True)
class IntervalEstimate:
    """A mean and the half width of its 95% confidence interval."""

    mean: float | None
    """None if there are no values."""
    half_width: float | None
    """None if there are fewer than two values."""

    def contains_value(self, value: float) -> bool:
        if self.mean is None or self.half_width is None:
            return False
        return abs(self.mean - value) <= self.half_width

    def __format__(self, format_spec: str) -> str:
        if self.mean is None:
            return "-"
        if self.half_width is None:
            return f"{self.mean:{format_spec}}"
        return f"{self.mean:{format_spec}} ± {self.half_width:{format_spec}}"


def flatten_estimates(estimates: Mapping[str, IntervalEstimate]) -> dict[str, float | None]:
    """Return the JSON fields `NAME` (the mean) and `NAME_ci` (the half width) of each estimate."""
    fields = {}
    for name, estimate in estimates.items():
        fields[name] = estimate.mean
        fields[f"{name}_ci"] = estimate.half_width
    return fields


def estimate_mean(values: ArrayLike) -> IntervalEstimate:
    """Estimate a mean from one value per replication. NaN means no measurement and is skipped."""
    all_values = np.asarray(values, np.float64)
    measurements = all_values[~np.isnan(all_values)]
    return IntervalEstimate(
        mean=float(measurements.mean()) if len(measurements) else None,
        half_width=float(compute_half_widths(measurements)) if len(measurements) > 1 else None,
    )


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike) -> IntervalEstimate:
    """Estimate the ratio of two totals by the delta method. A mean of ratios would be biased."""
    numerators = np.asarray(numerators, np.float64)
    denominators = np.asarray(denominators, np.float64)
    if not denominators.any():
        return IntervalEstimate(None, None)
    ratio = float(numerators.sum() / denominators.sum())
    residuals = (numerators - ratio * denominators) / denominators.mean()
    return IntervalEstimate(ratio, estimate_mean(residuals).half_width)
