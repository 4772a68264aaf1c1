"""Computation of each trace's offset, position and bin from the usable header fields."""

from dataclasses import dataclass, replace

import numpy as np

from spits import UsageError
from spits_apps.ncrs.bins import bin_midpoints, compute_bin_means
from spits_apps.ncrs.header_outliers import (
    compute_cdp_deviations,
    estimate_azimuth,
    find_isolated_values,
    find_midpoint_outliers,
    find_offset_header_conflicts,
    find_offset_outliers,
    find_unset_coordinates,
    find_unset_values,
    matches_offset_header,
)
from spits_apps.ncrs.options import StackOptions
from spits_apps.ncrs.reader import TraceHeaders
from spits_apps.ncrs.types import BoolArray, Float64Array, Int64Array, PointArray

METRES_PER_FOOT = 0.3048

_COMMON_SCALE_ERRORS = (METRES_PER_FOOT, 10, 100, 1000, 10_000)
_MAX_DROPPED_FRACTION = 0.2
_OUTLIER_TEXT = "far from the rest"


@dataclass(frozen=True)
class TraceGeometry:
    """The geometry of the usable traces, in a canonical order. Lengths are in metres."""

    headers: TraceHeaders
    half_offset: Float64Array
    position: Float64Array
    bins: Int64Array
    map_point: PointArray
    """For each bin, x + iy in the file's unit."""
    is_absolute: bool
    """False if only the differences between positions are meaningful."""
    has_positions: bool = True
    """False if positions are only cdp numbers."""


def compute_geometry(
    headers: TraceHeaders, options: StackOptions, metres_per_unit: float, notes: list[str]
) -> TraceGeometry:
    """Locate the traces by station coordinates, else by CDP X and Y, else by cdp numbers.

    `metres_per_unit` converts the file's lengths. Assumptions and dropped traces are appended to
    `notes`.
    """
    # Floating-point sums depend on their order, which must be independent of the file's order.
    sort_keys = (headers.cdp_point, headers.cdp, headers.offset, headers.receiver, headers.source)
    headers = headers.select_traces(np.lexsort(sort_keys))
    if options.geometry != "offsets" and _is_source_missing(headers) and not headers.is_geographic:
        headers = _infer_sources(headers, notes)
    missing_station = _find_missing_station(headers)
    if missing_station and options.geometry == "coordinates":
        raise UsageError(
            f"every {missing_station} coordinate is zero; {_format_offsets_remedy(headers)}."
        )
    spacing = options.midpoint_spacing
    if not missing_station and options.geometry != "offsets":
        return _locate_by_stations(headers, options, metres_per_unit, notes)
    has_cdp_points = missing_station and headers.cdp_point.any() and not headers.is_geographic
    if has_cdp_points and (spacing is None or not headers.cdp.any()):
        return _locate_by_cdp_points(headers, spacing, metres_per_unit, notes)
    return _locate_by_cdp_numbers(headers, spacing, metres_per_unit, notes)


def are_offsets_distinct(
    shorter: Float64Array | np.float32 | float, longer: Float64Array | np.float32 | float
) -> BoolArray:
    """Return True where the offsets differ by more than coordinate rounding can explain."""
    return np.asarray(longer - shorter > 1e-3 * longer)


def _locate_by_stations(
    headers: TraceHeaders, options: StackOptions, metres_per_unit: float, notes: list[str]
) -> TraceGeometry:
    should_cross_check = options.geometry == "auto"
    if should_cross_check and headers.is_geographic:
        raise UsageError(
            "its coordinates are marked as longitude and latitude; project them, "
            f"{_format_offsets_remedy(headers)}, "
            "or use --geometry coordinates if they are in fact lengths."
        )
    remedy = f"correct them, or {_format_offsets_remedy(headers)}"
    headers = _drop_invalid_traces(
        headers, find_unset_coordinates(headers), "no coordinates", remedy, notes
    )
    _require_distinct_offsets(headers.coordinate_offset, headers)
    if should_cross_check:
        has_conflict = find_offset_header_conflicts(headers)
        defect = "coordinates that contradict the offset header"
        conflict_remedy = (
            "use --geometry coordinates to trust the coordinates, "
            f"or {_format_offsets_remedy(headers)}"
        )
        headers = _drop_invalid_traces(headers, has_conflict, defect, conflict_remedy, notes)
    headers = _drop_invalid_traces(
        headers, _find_station_outliers(headers), f"coordinates {_OUTLIER_TEXT}", remedy, notes
    )
    offset = headers.coordinate_offset
    _require_distinct_offsets(offset, headers)
    if should_cross_check:
        _validate_coordinate_scale(headers, notes)
    point, half_offset = headers.midpoint, offset * metres_per_unit / 2
    position = _project_onto_line(point, headers.stations, headers) * metres_per_unit
    bins = bin_midpoints(
        position, half_offset, headers.shot_index, headers.cdp, options.midpoint_spacing
    )
    map_point = _compute_bin_centroids(point, bins)
    return TraceGeometry(headers, half_offset, position, bins, map_point, _is_axis_aligned(point))


def _locate_by_cdp_points(
    headers: TraceHeaders, spacing: float | None, metres_per_unit: float, notes: list[str]
) -> TraceGeometry:
    _require_distinct_offsets(headers.header_offset, headers)
    remedy = f"correct them, or {_format_offsets_remedy(headers)}"
    is_unset = find_unset_values(headers.cdp_point, headers.trace_index)
    headers = _drop_invalid_traces(headers, is_unset, "no CDP X and Y", remedy, notes)
    headers = _drop_invalid_traces(
        headers, _find_cdp_point_outliers(headers), f"CDP X and Y {_OUTLIER_TEXT}", remedy, notes
    )
    point, half_offset = headers.cdp_point, headers.header_offset * metres_per_unit / 2
    min_inline_rms = float(headers.header_offset.std())
    position = _project_onto_line(point, point, headers, min_inline_rms) * metres_per_unit
    # Shots are unknown, so each trace counts as a separate shot unless the file is a single shot.
    is_single_shot = np.ptp(headers.cdp) > 0 and len(np.unique(headers.offset)) == len(point)
    shot_index = np.zeros(len(point), np.int64) if is_single_shot else np.arange(len(point))
    bins = bin_midpoints(position, half_offset, shot_index, headers.cdp, spacing)
    map_point = _compute_bin_centroids(point, bins)
    return TraceGeometry(headers, half_offset, position, bins, map_point, _is_axis_aligned(point))


def _locate_by_cdp_numbers(
    headers: TraceHeaders, spacing: float | None, metres_per_unit: float, notes: list[str]
) -> TraceGeometry:
    _require_distinct_offsets(headers.header_offset, headers)
    remedy = "correct that header"
    is_unset = find_unset_values(headers.cdp, headers.trace_index)
    headers = _drop_invalid_traces(headers, is_unset, "no cdp number", remedy, notes)
    interquartile_range = float(np.ptp(np.percentile(headers.cdp, [25, 75])))
    is_isolated = find_isolated_values(headers.cdp, interquartile_range)
    headers = _drop_invalid_traces(
        headers, is_isolated, f"a cdp number {_OUTLIER_TEXT}", remedy, notes
    )
    bins = np.unique(headers.cdp, return_inverse=True)[1]
    if not bins.any():
        _validate_single_gather(headers, notes)
    position = headers.cdp.astype(np.float64) * (spacing or 1.0)
    has_positions = spacing is not None
    point = _interpolate_map_points(headers, bins)
    if point is None:
        x = compute_bin_means(position, bins) / metres_per_unit * has_positions
        point = x.astype(np.complex128)
        if headers.stations.any() or headers.cdp_point.any():
            fallback = "coordinates are zero"
            if has_positions:
                fallback = "x is the cdp number times the spacing"
            notes.append(
                f"The file's coordinates do not map its midpoints: the sections' {fallback}."
            )
    half_offset = headers.header_offset * metres_per_unit / 2
    return TraceGeometry(
        headers, half_offset, position, bins, point, is_absolute=True, has_positions=has_positions
    )


def _interpolate_map_points(headers: TraceHeaders, bins: Int64Array) -> PointArray | None:
    """Return each bin's map coordinates, interpolated from the valid traces, or None."""
    if headers.is_geographic:
        return None
    if not _find_missing_station(headers) and headers.coordinate_offset.any():
        point = headers.midpoint
        is_invalid = find_unset_coordinates(headers) | find_offset_header_conflicts(headers)
        is_invalid |= _find_station_outliers(headers)
    elif headers.cdp_point.any():
        point = headers.cdp_point
        is_invalid = find_unset_values(point, headers.trace_index)
        is_invalid |= _find_cdp_point_outliers(headers)
    else:
        return None
    if is_invalid.mean() > 0.5:
        return None
    valid_cdps, cdp_index = np.unique(headers.cdp[~is_invalid], return_inverse=True)
    valid_points = _compute_bin_centroids(point[~is_invalid], cdp_index)
    return np.asarray(np.interp(compute_bin_means(headers.cdp, bins), valid_cdps, valid_points))


def _find_missing_station(headers: TraceHeaders) -> str | None:
    """Return "source" or "receiver" if that station has no coordinates in any trace."""
    # Stacked data often store the midpoint in the source fields, and leave the receiver's zero.
    if not headers.receiver.any():
        return "receiver"
    return "source" if _is_source_missing(headers) else None


def _is_source_missing(headers: TraceHeaders) -> bool:
    """Return True if all sources are zero and the traces are not a single shot at the origin."""
    if headers.source.any() or not headers.receiver.any():
        return False
    if not headers.offset.any():
        return len(headers.receiver) >= 2 * len(np.unique(headers.receiver))
    return bool(matches_offset_header(headers.coordinate_offset, headers.offset).mean() < 0.5)


def _infer_sources(headers: TraceHeaders, notes: list[str]) -> TraceHeaders:
    """Return `headers` with each source one offset away from its receiver.

    The side is the one that is consistent with the cdp header. If neither is, `headers` is returned
    unchanged.
    """
    azimuth = estimate_azimuth(headers.receiver)
    for direction in (azimuth, -azimuth):
        candidate = replace(headers, source=headers.receiver - direction * headers.offset)
        cdp_deviations = compute_cdp_deviations((candidate.midpoint / azimuth).real, headers.cdp)
        if headers.offset.any() and cdp_deviations is not None:
            notes.append(
                "The sources have no coordinates, so they were derived from the offset header."
            )
            return candidate
    return headers


def _find_station_outliers(headers: TraceHeaders) -> BoolArray:
    offset = headers.coordinate_offset
    is_midpoint_outlier = find_midpoint_outliers(
        headers.midpoint, headers.stations, offset, headers.cdp
    )
    return is_midpoint_outlier | find_offset_outliers(offset)


def _find_cdp_point_outliers(headers: TraceHeaders) -> BoolArray:
    point = headers.cdp_point
    return find_midpoint_outliers(point, point, headers.header_offset, headers.cdp)


def _drop_invalid_traces(
    headers: TraceHeaders, is_invalid: BoolArray, defect: str, remedy: str, notes: list[str]
) -> TraceHeaders:
    """Drop the `is_invalid` traces and append a note, or raise UsageError if there are too many."""
    if not is_invalid.any():
        return headers
    count_text = f"{is_invalid.sum():,} of {len(is_invalid):,} traces"
    first_trace_number = headers.trace_index[is_invalid].min() + 1
    if is_invalid.mean() > _MAX_DROPPED_FRACTION:
        raise UsageError(
            f"{count_text} have {defect} (the first is trace {first_trace_number}); {remedy}."
        )
    notes.append(
        f"Dropped {count_text} that have {defect}; the first is trace {first_trace_number}."
    )
    return headers.select_traces(np.flatnonzero(~is_invalid))


def _format_offsets_remedy(headers: TraceHeaders) -> str:
    """Return the steps needed to stack this file without coordinates, for an error message."""
    empty_fields = [name for name in ("offset", "cdp") if not getattr(headers, name).any()]
    remedy = "use --geometry offsets with the metres per cdp number in --midpoint-spacing"
    if not empty_fields:
        return remedy
    noun = "header" if len(empty_fields) == 1 else "headers"
    return f"fill in the {' and '.join(empty_fields)} {noun} and {remedy}"


def _require_distinct_offsets(offset: Float64Array, headers: TraceHeaders) -> None:
    if are_offsets_distinct(offset.min(), offset.max()):
        return
    if are_offsets_distinct(headers.header_offset.min(), headers.header_offset.max()):
        raise UsageError(
            f"its coordinates give every trace the same offset; {_format_offsets_remedy(headers)}."
        )
    raise UsageError(
        f"every trace has the same offset ({offset[0]:g}), as in stacked data or a file "
        "without geometry, and a stack needs prestack traces at several offsets."
    )


def _validate_single_gather(headers: TraceHeaders, notes: list[str]) -> None:
    traces_per_offset, cdp = len(headers.offset) / len(np.unique(headers.offset)), headers.cdp[0]
    # A split spread whose offsets have no sign holds each of them twice.
    if traces_per_offset > 2 or (traces_per_offset == 2 and not cdp):
        raise UsageError(
            f"its offsets repeat, but neither coordinates nor the cdp header ({cdp} in every "
            "trace) identify which traces share a midpoint; fill in one of those."
        )
    if not cdp:
        notes.append(
            "With no coordinates and no cdp header, the file was treated as one CMP gather."
        )


def _validate_coordinate_scale(headers: TraceHeaders, notes: list[str]) -> None:
    """Raise UsageError if the coordinates appear to be in another unit, or to be station numbers.

    In any other disagreement, the coordinates take precedence over the offset header.
    """
    offset, header_offset = headers.coordinate_offset, headers.header_offset

    def matches_at_ratio(ratio: float) -> bool:
        return bool(matches_offset_header(offset / ratio, headers.offset).mean() > 0.7)

    if not header_offset.any() or matches_at_ratio(1):
        return
    scale_errors = (*_COMMON_SCALE_ERRORS, *(1 / scale for scale in _COMMON_SCALE_ERRORS))
    ratio = next(filter(matches_at_ratio, scale_errors), None)
    cause = "a wrong unit or scalar would"
    # A header offset that is too small is a channel number or a half-offset: use the coordinates.
    median_ratio = float(np.median(offset[header_offset > 0] / header_offset[header_offset > 0]))
    is_correlated = np.ptp(header_offset) > 0 and np.corrcoef(offset, header_offset)[0, 1] > 0.95
    if (
        ratio is None
        and 0 < median_ratio < 0.8
        and (is_correlated or matches_at_ratio(median_ratio))
    ):
        ratio, cause = median_ratio, "station numbers would"
    if ratio is not None:
        raise UsageError(
            f"its coordinates give offsets {ratio:.3g} times those in the offset header, as "
            f"{cause}; {_format_offsets_remedy(headers)}, "
            "or --geometry coordinates to trust the coordinates."
        )
    notes.append("The offset header disagrees with the coordinates, which were used instead.")


def _project_onto_line(
    point: PointArray, stations: PointArray, headers: TraceHeaders, min_inline_rms: float = 0
) -> Float64Array:
    """Return each point's position along the principal axis of `stations`.

    The axis points to increasing x or y. The stations' spread along it is assumed to be at least
    `min_inline_rms`.
    """
    if np.ptp(stations.imag) == 0:
        return point.real
    direction = np.exp(0.5j * np.angle(((stations - stations.mean()) ** 2).sum()))
    if direction.imag < -0.99:  # so that a tiny rotation cannot reverse a north-south line
        direction = -direction
    rotated = point / direction
    crossline_rms, inline_rms = rotated.imag.std(), (stations / direction).real.std()
    if crossline_rms > 0.1 * max(inline_rms, min_inline_rms):
        raise UsageError(
            f"its midpoints deviate {crossline_rms:.0f} units (rms) from a straight line, "
            "as in a 3D survey; extract one 2D line, "
            f"or for a crooked one {_format_offsets_remedy(headers)}."
        )
    return np.asarray(rotated.real)


def _compute_bin_centroids(point: PointArray, bins: Int64Array) -> PointArray:
    return compute_bin_means(point.real, bins) + 1j * compute_bin_means(point.imag, bins)


def _is_axis_aligned(point: PointArray) -> bool:
    return bool(np.ptp(point.real) == 0 or np.ptp(point.imag) == 0)
