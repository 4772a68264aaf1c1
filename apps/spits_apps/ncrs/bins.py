"""Assignment of traces to midpoint bins."""

import numpy as np

from spits import UsageError
from spits_apps.ncrs.types import Float64Array, Int64Array


def bin_midpoints(
    position: Float64Array,
    half_offset: Float64Array,
    shot_index: Int64Array,
    cdp: Int64Array,
    spacing: float | None,
) -> Int64Array:
    """Return each trace's bin index, counted from zero along the line.

    With `spacing`, the bins are a regular grid. Otherwise they follow the `cdp` header if it is
    consistent with `position`, then the clusters of `position`, and if those overlap, a grid of
    half the receiver interval.
    """
    if spacing is not None:
        return _bin_on_grid(position, spacing)
    cdp_bins = _renumber_by_position(position, cdp)
    if _is_binning_consistent(position, cdp_bins):
        return cdp_bins
    step = _estimate_midpoint_step(position, shot_index)
    if step is None:
        if np.ptp(position) <= 0.1 * np.ptp(half_offset) and not cdp_bins.any():
            return cdp_bins
        offset_steps = np.diff(np.unique(half_offset.round(3)))
        step = float(np.median(offset_steps)) if len(offset_steps) else 1.0
    for gap in 0.45 * step / 2.0 ** np.arange(8):
        bins = assign_clusters(position, gap)
        bin_spacing = np.median(np.diff(compute_bin_means(position, bins))) if bins.any() else step
        # Reject clusters that are only single traces, or an artifact of coordinate rounding.
        has_multiple_fold = len(position) >= 1.5 * (bins.max() + 1)
        is_rounding_artifact = bin_spacing <= 1 and bin_spacing < step / 8
        if not has_multiple_fold or is_rounding_artifact:
            continue
        if _compute_bin_widths(position, bins).max() <= 0.45 * min(bin_spacing, step):
            return bins
    if len(np.unique(shot_index)) == len(shot_index):
        raise UsageError(
            "its midpoints have no regular spacing; set the bin size with --midpoint-spacing."
        )
    return _bin_on_grid(position, step)


def assign_clusters(values: Float64Array | Int64Array, gap: float) -> Int64Array:
    """Return each value's cluster index, ascending. A step larger than `gap` starts a cluster."""
    sorted_values = np.sort(values)
    return np.searchsorted(sorted_values[1:][np.diff(sorted_values) > gap], values, "right")


def compute_bin_means(values: Float64Array | Int64Array, bins: Int64Array) -> Float64Array:
    return np.bincount(bins, values) / np.bincount(bins)


def compute_bin_medians(values: Float64Array, bins: Int64Array) -> Float64Array:
    sorted_values, counts = values[np.lexsort((values, bins))], np.bincount(bins)
    bin_starts = np.cumsum(counts) - counts
    lower_median = sorted_values[bin_starts + (counts - 1) // 2]
    upper_median = sorted_values[bin_starts + counts // 2]
    return np.asarray((lower_median + upper_median) / 2)


def compute_bin_extrema(
    values: Float64Array | Int64Array, bins: Int64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the minimum and the maximum of `values` in each bin."""
    minima, maxima = np.full(bins.max() + 1, np.inf), np.full(bins.max() + 1, -np.inf)
    np.minimum.at(minima, bins, values)
    np.maximum.at(maxima, bins, values)
    return minima, maxima


def _compute_bin_widths(position: Float64Array, bins: Int64Array) -> Float64Array:
    minima, maxima = compute_bin_extrema(position, bins)
    return maxima - minima


def _renumber_by_position(position: Float64Array, labels: Int64Array) -> Int64Array:
    bins = np.unique(labels, return_inverse=True)[1]
    return np.argsort(np.argsort(compute_bin_means(position, bins), kind="stable"))[bins]


def _is_binning_consistent(position: Float64Array, bins: Int64Array) -> bool:
    """Return True if `bins` have several traces each and are adjacent, with little overlap."""
    if not bins.any() or len(position) < 1.5 * (bins.max() + 1):
        return False
    steps = np.diff(compute_bin_means(position, bins))
    return bool(
        _compute_bin_widths(position, bins).max() <= 1.5 * np.median(steps) and steps.min() > 1e-6
    )


def _estimate_midpoint_step(position: Float64Array, shot_index: Int64Array) -> float | None:
    """Return half the typical receiver interval, or None unless most shots have several traces."""
    order = np.lexsort((position, shot_index))
    steps = np.diff(position[order])[np.diff(shot_index[order]) == 0]
    steps = steps[steps > 1e-6]
    if len(steps) <= len(position) / 4:
        return None
    # Station position errors cancel in the mean of the steps between adjacent stations.
    median_step = np.percentile(steps, 50, method="lower")
    return float(steps[steps < 1.75 * median_step].mean())


def _bin_on_grid(position: Float64Array, spacing: float) -> Int64Array:
    """Return the indices of bins of width `spacing`, aligned to centre the midpoints in them."""
    cycles = (position - position.min()) / spacing
    mean_phasor = np.exp(2j * np.pi * cycles).mean()
    shift = np.angle(mean_phasor) / (2 * np.pi) if abs(mean_phasor) > 0.1 else 0.01
    return np.unique(np.floor(cycles - shift + 0.5), return_inverse=True)[1]
