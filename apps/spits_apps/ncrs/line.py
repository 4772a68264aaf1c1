"""Construction of a 2D line from trace headers: each trace's position, offset and start time."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spits import UsageError
from spits_apps.ncrs.bins import compute_bin_extrema, compute_bin_means
from spits_apps.ncrs.formats import FileFormat
from spits_apps.ncrs.geometry import METRES_PER_FOOT, are_offsets_distinct, compute_geometry
from spits_apps.ncrs.options import MAX_INTERVAL_US, StackOptions
from spits_apps.ncrs.reader import TraceHeaders
from spits_apps.ncrs.types import Float64Array, Int64Array, PointArray

# A header's interval up to this value may be in milliseconds by mistake.
_MAX_SUSPECT_INTERVAL_US = 32


@dataclass(frozen=True)
class SeismicLine:
    """The traces in use, sorted by midpoint, and those midpoints. Lengths are in metres."""

    file_format: FileFormat
    is_weighted: bool
    interval_us: int
    start_ms: float
    """The earliest recording delay."""
    is_in_feet: bool
    notes: list[str]
    """Warnings about assumptions and dropped traces."""

    trace_index: NDArray[np.int32]
    """For each trace, its index in the file."""
    bin_distance: NDArray[np.float32]
    """For each trace, the distance along the line from its bin's centre to its midpoint."""
    half_offset: NDArray[np.float32]
    lag_samples: NDArray[np.float32]
    """For each trace, how many samples after `start_ms` its record starts."""

    first_trace: Int64Array
    """For each midpoint, the index of its first trace. The last element is the trace count."""
    position: Float64Array
    map_point: PointArray
    """For each midpoint, x + iy in the file's unit."""
    cdp: Int64Array
    has_positions: bool
    """False if only the midpoints' order is known, and `position` is the cdp number."""

    @property
    def interval_seconds(self) -> float:
        return self.interval_us / 1e6

    @property
    def delay_samples(self) -> float:
        """The time of sample 0, in samples."""
        return self.start_ms * 1000 / self.interval_us

    def get_times(self, samples: range) -> Float64Array:
        return (self.delay_samples + np.array(samples, np.float64)) * self.interval_seconds


def build_line(headers: TraceHeaders, options: StackOptions) -> SeismicLine:
    notes = list(headers.notes)
    is_in_feet = bool(headers.is_in_feet) if options.units == "auto" else options.units == "feet"
    geometry = compute_geometry(headers, options, METRES_PER_FOOT if is_in_feet else 1.0, notes)
    headers, position, bins = geometry.headers, geometry.position, geometry.bins
    half_offset = geometry.half_offset
    _require_multiple_fold(half_offset, bins)
    bin_position = compute_bin_means(position, bins)
    min_cdp, max_cdp = (
        values.astype(np.int64) for values in compute_bin_extrema(headers.cdp, bins)
    )
    has_valid_cdps = (
        headers.cdp.any() and (min_cdp == max_cdp).all() and len(np.unique(min_cdp)) == len(min_cdp)
    )
    if not has_valid_cdps and headers.cdp.any() and options.midpoint_spacing is None:
        notes.append("The cdp header disagrees with the coordinates, which were used instead.")
    if options.units == "auto" and headers.is_in_feet is None:
        notes.append(
            "The file specifies no unit, so metres were assumed; for feet use --units feet."
        )

    selected = np.flatnonzero(half_offset <= _get_max_half_offset(half_offset, options.max_offset))
    selected = selected[np.lexsort((half_offset[selected].round(3), bins[selected]))]
    interval_us = _resolve_sample_interval_us(headers, 2 * half_offset[selected].max(), options)
    start_ms = float(headers.delay_ms.min())
    lag_samples = (headers.delay_ms[selected] - start_ms) * 1000 / interval_us
    output_position = bin_position if geometry.is_absolute else bin_position - bin_position[0]
    return SeismicLine(
        file_format=headers.file_format,
        is_weighted=headers.is_weighted,
        interval_us=interval_us,
        start_ms=start_ms,
        is_in_feet=is_in_feet,
        notes=notes,
        trace_index=headers.trace_index[selected].astype(np.int32),
        bin_distance=(position - bin_position[bins])[selected].round(6).astype(np.float32),
        half_offset=half_offset[selected].astype(np.float32),
        lag_samples=lag_samples.astype(np.float32),
        first_trace=np.searchsorted(bins[selected], np.arange(len(bin_position) + 1)),
        position=output_position.round(6),
        map_point=geometry.map_point,
        cdp=min_cdp if has_valid_cdps else np.arange(1, len(bin_position) + 1),
        has_positions=geometry.has_positions,
    )


def _require_multiple_fold(half_offset: Float64Array, bins: Int64Array) -> None:
    if not are_offsets_distinct(*compute_bin_extrema(half_offset, bins)).any():
        raise UsageError(
            "no midpoint has traces at two different offsets, as in a single shot, "
            "so no velocity can be measured."
        )


def _get_max_half_offset(half_offset: Float64Array, max_offset: float | None) -> float:
    if max_offset is None:
        return math.inf
    limit = max_offset / 2 * (1 + 1e-6)
    second_shortest = half_offset[are_offsets_distinct(half_offset.min(), half_offset)].min()
    if second_shortest > limit:
        raise UsageError(
            f"--max-offset {max_offset:g} leaves fewer than two offsets; "
            f"the line's second shortest is {2 * second_shortest:g} m."
        )
    return limit


def _resolve_sample_interval_us(
    headers: TraceHeaders, longest_offset: float, options: StackOptions
) -> int:
    if options.sample_interval is not None:
        return round(options.sample_interval * 1e6)
    for header_interval in headers.intervals_us:
        if header_interval % 1 or header_interval > MAX_INTERVAL_US:
            raise UsageError(
                f"its sample interval is {header_interval:g} microseconds, "
                f"where the sections need a whole number up to {MAX_INTERVAL_US:,}; "
                "resample it, or set --sample-interval."
            )
    if len(headers.intervals_us) == 1:
        interval = int(headers.intervals_us[0])
        duration_seconds = headers.file_format.sample_count * interval / 1e6
        if (
            interval <= _MAX_SUSPECT_INTERVAL_US
            and duration_seconds * options.max_velocity < longest_offset
        ):
            raise UsageError(
                f"its sample interval of {interval} microseconds makes traces too short for "
                f"offsets of {longest_offset:.0f} m; set it in seconds with --sample-interval "
                f"({interval / 1000:g} if milliseconds were meant)."
            )
        return interval
    if headers.intervals_us:
        values = " and ".join(f"{interval / 1e6:g} s" for interval in headers.intervals_us[:3])
        reason = f"disagree on the sample interval ({values})"
    else:
        reason = "specify no sample interval"
    raise UsageError(f"its headers {reason}; set it in seconds with --sample-interval.")
