"""Outlier tests on trace headers.

The tests use medians, so that the outliers do not affect the thresholds.
"""

import numpy as np

from spits_apps.ncrs.bins import assign_clusters, compute_bin_medians
from spits_apps.ncrs.reader import TraceHeaders
from spits_apps.ncrs.types import BoolArray, Float64Array, Int64Array, PointArray

# An isolated cluster of fewer traces is an outlier, not a segment of the line beyond a gap.
_MIN_SEGMENT_TRACE_COUNT = 8


def find_unset_coordinates(headers: TraceHeaders) -> BoolArray:
    """Return a mask of the traces that are at the origin because their coordinates are unset."""
    is_unset: BoolArray = (
        (headers.source == 0) & (headers.receiver == 0) & (headers.header_offset > 1)
    )
    for stations in (headers.source, headers.receiver):
        nonzero_distances = np.abs(stations[stations != 0])
        if not len(nonzero_distances):
            continue
        min_origin_distance = 2 * np.ptp(nonzero_distances) + 10 * headers.header_offset.max()
        if nonzero_distances.min() > min_origin_distance > 0:
            is_unset |= stations == 0
    return is_unset & ~is_unset.all()


def find_unset_values(field_values: Int64Array | PointArray, trace_index: Int64Array) -> BoolArray:
    """Return a mask of the zeros that do not fit the other values in size, count or file order."""
    is_zero: BoolArray = field_values == 0
    magnitude = np.abs(field_values).astype(np.float64)
    values, counts = np.unique(magnitude[~is_zero], return_counts=True)
    if len(values) < 2 or not is_zero.any():
        return is_zero & bool(is_zero.mean() < 1 / 3)
    step = np.median(np.diff(values))
    if values[0] > 2 * step or is_zero.sum() > 2 * counts[0]:
        return is_zero
    file_order = np.flatnonzero(~is_zero)[np.argsort(trace_index[~is_zero])]
    jumps = np.abs(np.diff(magnitude[file_order]))
    typical_jump = np.percentile(np.minimum(jumps, np.roll(jumps, 1)), 90)
    next_index = np.searchsorted(trace_index[file_order], trace_index)
    padded_magnitude = np.r_[np.inf, magnitude[file_order], np.inf]
    smaller_neighbour = np.minimum(padded_magnitude[next_index], padded_magnitude[next_index + 1])
    return np.asarray(is_zero & (smaller_neighbour > 3 * max(typical_jump, step)))


def matches_offset_header(offset: Float64Array, header_offset: Int64Array) -> BoolArray:
    """Return True where `offset` is within 5% of `header_offset`, plus the header's rounding."""
    return np.asarray(np.abs(offset - np.abs(header_offset)) <= 0.5 + 0.05 * np.abs(header_offset))


def find_offset_header_conflicts(headers: TraceHeaders) -> BoolArray:
    """Return a mask of the traces whose coordinates contradict their offset header.

    No trace is marked unless the two agree in most traces.
    """
    offset, header_offset = headers.coordinate_offset, headers.header_offset
    has_header: BoolArray = header_offset > 0
    if (
        not has_header.any()
        or matches_offset_header(offset, headers.offset)[has_header].mean() < 0.5
    ):
        return np.zeros_like(has_header)
    # The header is often nominal, so a station may deviate slightly from its planned position.
    misfit = np.abs(offset - header_offset)
    tolerance = (
        2 + 0.05 * (header_offset + np.median(header_offset)) + 6 * np.median(misfit[has_header])
    )
    has_conflict: BoolArray = has_header & (misfit > tolerance)
    # Mark whole shots: a mislocated shot has the right offset to a receiver halfway to its true
    # position.
    shot_index = headers.shot_index
    is_shot_mislocated = np.bincount(shot_index, has_conflict) > np.bincount(shot_index) / 2
    return has_conflict | is_shot_mislocated[shot_index]


def find_offset_outliers(offset: Float64Array) -> BoolArray:
    """Return a mask of the offsets above a jump: 3-fold in the longest 10%, otherwise 30-fold."""
    sorted_values = np.sort(offset)
    factor = np.where(np.arange(len(offset)) >= 0.9 * len(offset), 3, 30)
    return _find_values_above_gap(
        offset, np.where(sorted_values > 0, (factor - 1) * sorted_values, np.inf)
    )


def find_midpoint_outliers(
    point: PointArray, stations: PointArray, offset: Float64Array, cdp: Int64Array
) -> BoolArray:
    """Return a mask of the midpoints far from the line, from its ends or from their cdp."""
    rotated = (point - _compute_median_point(point)) / estimate_azimuth(stations)
    inline, crossline = rotated.real, np.abs(rotated.imag)
    upper_quartile_offset = float(np.percentile(offset, 75))
    gap = max(upper_quartile_offset / 2, 3 * float(np.median(crossline)))
    # The azimuth is approximate, so a distant segment of the line may have a crossline distance.
    is_crossline_outlier = _find_values_above_gap(crossline, gap)
    is_crossline_outlier &= crossline > 0.1 * np.abs(inline)
    cdp_deviations = compute_cdp_deviations(inline, cdp)
    is_outlier = is_crossline_outlier | find_isolated_values(inline, upper_quartile_offset)
    if cdp_deviations is not None:
        is_outlier |= cdp_deviations > 4
    return is_outlier


def find_isolated_values(values: Float64Array | Int64Array, min_gap: float) -> BoolArray:
    """Return a mask of small clusters over `min_gap` and ten median steps from any other value."""
    steps = np.diff(np.unique(values)).astype(np.float64)
    median_step = float(np.percentile(steps, 50, method="lower")) if len(steps) > 1 else 0
    cluster_index = assign_clusters(values, max(min_gap, 10 * median_step))
    cluster_sizes = np.bincount(cluster_index)
    is_small_cluster = cluster_sizes < min(_MIN_SEGMENT_TRACE_COUNT, cluster_sizes.max() / 10)
    return np.asarray(is_small_cluster[cluster_index])


def compute_cdp_deviations(inline: Float64Array, cdp: Int64Array) -> Float64Array | None:
    """Return each trace's distance from its cdp's median position, in cdp intervals.

    Returns None if the `cdp` header does not correspond to positions.
    """
    cdp_numbers, cdp_index = np.unique(cdp, return_inverse=True)
    if not 1 < len(cdp_numbers) <= len(cdp) / 1.5:
        return None
    cdp_positions = compute_bin_medians(inline, cdp_index)
    step = np.median(np.abs(np.diff(cdp_positions)))
    distance = np.where(cdp == 0, 0, np.abs(inline - cdp_positions[cdp_index]))
    return distance / step if (distance < 0.75 * step).mean() > 0.9 else None


def estimate_azimuth(stations: PointArray) -> complex:
    """Return the line's direction, up to sign, as a unit complex number.

    Every station has the same weight, whatever its distance.
    """
    directions = np.sign(stations - _compute_median_point(stations))
    return complex(np.exp(0.5j * np.angle((directions**2).sum())))


def _compute_median_point(points: PointArray) -> complex:
    return complex(np.median(points.real), np.median(points.imag))


def _find_values_above_gap(values: Float64Array, gap: Float64Array | float) -> BoolArray:
    """Return a mask of the values after the first step above the median that exceeds `gap`.

    An array `gap` has one threshold for each value, in sorted order.
    """
    sorted_values = np.sort(values)
    is_large_step = np.diff(sorted_values, append=sorted_values[-1]) > gap
    is_large_step[: len(values) // 2] = False
    return np.asarray(values > sorted_values[is_large_step].min(initial=np.inf))
