"""Decoding of the trace headers and samples of a SEG-Y or SU file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from spits import UsageError
from spits_apps.ncrs.formats import HEADER_BYTES, IBM_FLOAT, FileFormat, detect_format
from spits_apps.ncrs.types import Float32Array, Float64Array, Int64Array, PointArray

TIME_SCALARS = (1, -10, -100, -1000, -10_000, 10, 100, 1000, 10_000)

# Trace identification codes.
# Dead, dummy, time break, uphole, sweep, timing, water break, gun and vibrator signatures.
_NON_SEISMIC_CODES = [*range(2, 11), *range(18, 23)]
# Tables of depths, and gravity, electric, magnetic and rotational sensors.
_REVISION_2_NON_SEISMIC_CODES = [23, 24, *range(26, 42)]
_SENSOR_COMPONENT_CODES = range(11, 18)
# SU's spectra, complex, phase, depth and packed traces.
_NON_TIME_CODES = [*range(110, 123), 124, 125, 130, 201, 202]
_REVISION_2_DEPTH_CODE = 25

_IS_FEET_BY_MEASUREMENT_SYSTEM = {1: False, 2: True}
_ANGULAR_UNITS = (2, 3, 4)
_MAX_WEIGHTING = 64
_HEADERS_PER_CHUNK, _SAMPLES_PER_CHUNK = 4096, 2**16


@dataclass(frozen=True)
class TraceHeaders:
    """The header fields of the live seismic traces, with their scalars applied.

    Lengths are in the file's unit.
    """

    file_format: FileFormat
    is_weighted: bool
    """Whether the samples are to be scaled by each trace's weighting factor."""
    notes: list[str]
    is_in_feet: bool | None
    """None if the file specifies no unit."""
    is_geographic: bool
    """Whether the coordinates are longitudes and latitudes."""
    intervals_us: list[float]
    """The distinct sample intervals in the file header and the trace headers."""
    trace_index: Int64Array
    """Each trace's index in the file."""
    source: PointArray
    receiver: PointArray
    cdp_point: PointArray
    cdp: Int64Array
    offset: Int64Array
    delay_ms: Float64Array

    @property
    def stations(self) -> PointArray:
        return np.append(self.source, self.receiver)

    @property
    def midpoint(self) -> PointArray:
        return (self.source + self.receiver) / 2

    @property
    def shot_index(self) -> Int64Array:
        """For each trace, an index shared by the traces with the same source coordinates."""
        return np.unique(self.source, return_inverse=True)[1]

    @property
    def coordinate_offset(self) -> Float64Array:
        """The offset according to the coordinates."""
        return np.abs(self.receiver - self.source)

    @property
    def header_offset(self) -> Float64Array:
        """The absolute value of the offset header."""
        return np.abs(self.offset).astype(np.float64)

    def select_traces(self, indices: Int64Array) -> Self:
        selected: dict[str, Any] = {
            name: values[indices]
            for name, values in vars(self).items()
            if isinstance(values, np.ndarray)
        }
        return replace(self, **selected)


def apply_scalar(values: Any, scalar: Any) -> Float64Array:
    """Apply a SEG-Y `scalar`: positive multiplies, negative divides, and zero means one."""
    return np.asarray(values * np.maximum(scalar, 1.0) / np.maximum(-scalar, 1.0))


def read_headers(path: Path) -> TraceHeaders:
    file_format = detect_format(path)
    fields = _read_header_fields(path, file_format)
    if file_format.is_su:  # SU stores other data in the fields that SEG-Y revision 1 added
        fields["cdp_x"] = fields["cdp_y"] = fields["time_scalar"] = 0
    live_indices = _find_live_traces(fields["identification_code"], file_format)

    def get_field(name: str) -> Int64Array:
        return fields[name][live_indices].astype(np.int64)

    def get_points(name: str) -> PointArray:
        x, y = (apply_scalar(get_field(f"{name}_{axis}"), get_field("scalar")) for axis in "xy")
        return np.asarray(x + 1j * y)

    if not file_format.has_fixed_length:
        _require_equal_lengths(get_field("samples"), live_indices)
    _require_time_domain(get_field("identification_code"), file_format)
    notes: list[str] = []
    if file_format.declared_trace_count > file_format.trace_count:
        notes.append(
            f"The file may be truncated: it holds {file_format.trace_count:,} of the "
            f"{file_format.declared_trace_count:,} traces that its header declares."
        )
    if file_format.sample_format_code != IBM_FLOAT and file_format.sample_dtype.kind == "u":
        notes.append("The samples are unsigned integers, and were centred on zero.")
    is_weighted = _has_valid_weighting(get_field("weighting"), file_format, notes)
    intervals = np.append(np.unique(get_field("interval")), file_format.interval_us)
    # Before revision 1 the time scalar's field was unassigned, so it may contain anything.
    time_scalar = np.where(
        np.isin(get_field("time_scalar"), TIME_SCALARS), get_field("time_scalar"), 1
    )
    return TraceHeaders(
        file_format=file_format,
        is_weighted=is_weighted,
        notes=notes,
        is_in_feet=_IS_FEET_BY_MEASUREMENT_SYSTEM.get(file_format.measurement_system),
        is_geographic=bool(np.isin(get_field("coordinate_units"), _ANGULAR_UNITS).mean() > 0.5),
        intervals_us=np.unique(intervals[intervals > 0]).tolist(),
        trace_index=live_indices,
        source=get_points("source"),
        receiver=get_points("receiver"),
        cdp_point=get_points("cdp"),
        cdp=get_field("cdp"),
        offset=get_field("offset"),
        delay_ms=apply_scalar(get_field("delay"), time_scalar),
    )


def read_traces(
    path: Path, file_format: FileFormat, trace_indices: NDArray[np.integer], is_weighted: bool
) -> Float32Array:
    """Read only the traces at `trace_indices`, one per row, with non-finite samples set to zero."""
    samples_dtype = file_format.sample_dtype, (file_format.sample_count,)
    record_dtype = np.dtype([("header", file_format.header_dtype), ("samples", *samples_dtype)])
    traces = np.empty((len(trace_indices), file_format.sample_count), np.float32)
    read_order = np.argsort(trace_indices)
    chunk_size = max(1, _SAMPLES_PER_CHUNK // file_format.sample_count)
    with path.open("rb") as file, np.errstate(over="ignore", invalid="ignore"):
        for chunk_start in range(0, len(read_order), chunk_size):
            rows = read_order[chunk_start : chunk_start + chunk_size]
            raw = _read_trace_bytes(
                file, file_format, trace_indices[rows].tolist(), file_format.trace_bytes
            )
            records = np.frombuffer(raw, record_dtype)
            values = _decode_amplitudes(records["samples"], file_format.sample_format_code)
            if is_weighted:
                values = values * 0.5 ** records["header"]["weighting"][:, None].astype(np.float64)
            traces[rows] = values
    traces[~np.isfinite(traces)] = 0
    return traces


def _read_header_fields(path: Path, file_format: FileFormat) -> NDArray[np.void]:
    header_dtype, trace_indices = file_format.header_dtype, range(file_format.trace_count)
    fields = np.empty(len(trace_indices), repack_fields(header_dtype))
    with path.open("rb") as file:
        for chunk_start in trace_indices[::_HEADERS_PER_CHUNK]:
            chunk = slice(chunk_start, chunk_start + _HEADERS_PER_CHUNK)
            raw = _read_trace_bytes(file, file_format, trace_indices[chunk], HEADER_BYTES)
            fields[chunk] = np.frombuffer(raw, header_dtype)
    return fields


def _read_trace_bytes(
    file: BinaryIO, file_format: FileFormat, trace_indices: Sequence[int], size_bytes: int
) -> bytes:
    """Return the first `size_bytes` of each trace in `trace_indices`, concatenated."""
    data_offset, trace_bytes = file_format.data_offset, file_format.trace_bytes
    raw = b"".join(
        os.pread(file.fileno(), size_bytes, data_offset + index * trace_bytes)
        for index in trace_indices
    )
    if len(raw) < size_bytes * len(trace_indices):
        raise UsageError(f"{file.name} has become shorter since the run began.")
    return raw


def _find_live_traces(codes: NDArray[np.integer], file_format: FileFormat) -> Int64Array:
    excluded_codes = _NON_SEISMIC_CODES
    if file_format.revision == 2:
        excluded_codes = _NON_SEISMIC_CODES + _REVISION_2_NON_SEISMIC_CODES
    live_indices = np.flatnonzero(~np.isin(codes, excluded_codes))
    if not len(live_indices):
        raise UsageError("every trace is marked dead or auxiliary (trace identification code).")
    sensors = np.intersect1d(codes, _SENSOR_COMPONENT_CODES)
    if len(sensors) > 1:
        raise UsageError(
            f"it mixes sensor components (trace identification codes {sensors.tolist()}); "
            "save one component to a separate file."
        )
    return live_indices


def _require_time_domain(codes: Int64Array, file_format: FileFormat) -> None:
    rejected_codes = _NON_TIME_CODES
    if file_format.revision == 2:
        rejected_codes = [*_NON_TIME_CODES, _REVISION_2_DEPTH_CODE]
    matches = np.intersect1d(codes, rejected_codes)
    if len(matches):
        raise UsageError(
            f"its trace identification code {matches[0]} marks depths, spectra or other samples "
            "that are not amplitudes in time; use the recorded traces."
        )


def _require_equal_lengths(sample_counts: Int64Array, trace_index: Int64Array) -> None:
    """Raise UsageError if the nonzero `sample_counts` differ.

    Unequal traces can add up to the file size of equal ones, and would be read at wrong offsets.
    """
    sample_counts, trace_index = sample_counts[sample_counts > 0], trace_index[sample_counts > 0]
    differing = np.flatnonzero(sample_counts != sample_counts[:1])
    if len(differing):
        other = differing[0]
        raise UsageError(
            f"trace {trace_index[0] + 1} has {sample_counts[0]:,} samples "
            f"and trace {trace_index[other] + 1} has {sample_counts[other]:,}; "
            "make their lengths equal, or correct that header."
        )


def _has_valid_weighting(weighting: Int64Array, file_format: FileFormat, notes: list[str]) -> bool:
    """Return True if the samples are integers to be multiplied by 2 ** -`weighting`."""
    if file_format.sample_format_code == IBM_FLOAT or file_format.sample_dtype.kind == "f":
        return False
    largest = np.abs(weighting).max()
    if largest > _MAX_WEIGHTING:
        notes.append(
            f"Trace weighting factors of up to {largest} are implausible; none was applied."
        )
    return bool(0 < largest <= _MAX_WEIGHTING)


def _decode_amplitudes(samples: NDArray[Any], sample_format_code: int) -> NDArray[Any]:
    if sample_format_code == IBM_FLOAT:
        # A sign bit, a power of 16 in excess 64, and a fraction of 24 bits.
        high_byte = np.arange(256)
        scale = np.where(high_byte < 128, 1, -1) * 16.0 ** (high_byte % 128 - 64) / 2**24
        return np.asarray((samples & 0xFFFFFF) * scale[samples >> 24])
    if samples.dtype.kind != "u":
        return samples
    # Centre unsigned samples on the middle of their range, or on the median if they never cross it.
    mid_range, values = 2.0 ** (8 * samples.itemsize - 1), samples.astype(np.float64)
    crosses_mid_range = (values.min(axis=1) <= mid_range) & (mid_range <= values.max(axis=1))
    return values - np.where(crosses_mid_range, mid_range, np.median(values, axis=1))[:, None]
