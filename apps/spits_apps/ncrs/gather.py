"""The traces in one midpoint's aperture, in the memory layout of the semblance kernel."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spits_apps.ncrs.types import Float32Array

BLOCK_SIZE = 16
"""The SIMD width: the kernel processes this many traces, or at most this many samples, at once."""

# Amplitudes are scaled so that sums of squares over a million traces cannot overflow. Those whose
# squares would be denormal, which is slow, are flushed to zero.
_PEAK_EXPONENT = 36
_MIN_AMPLITUDE = 2.0**-56


class Gather(NamedTuple):
    """The kernel's input.

    Times are in samples and lengths in metres. Per-trace arrays are padded to whole blocks.
    """

    samples: Float32Array
    """A row of `stride` floats per trace, with zeros on both sides of the record."""
    stride: int
    trace_count: int
    window: int
    distance: Float32Array
    """The signed distance from the output midpoint to each trace's midpoint."""
    half_offset: Float32Array
    window_shift: Float32Array
    """Added to a traveltime, it gives the index in the row at which the window starts."""
    record_end: int
    """Windows that start here or later, like the one that starts at 0, hold only zeros."""
    gain: float
    """The factor that converts `samples` back to the file's amplitudes."""


def allocate_aligned_zeros(size: int) -> Float32Array:
    """Return `size` zeros aligned to a cache line, so that no block spans two cache lines."""
    array = np.zeros(size + BLOCK_SIZE, np.float32)
    return array[-array.ctypes.data % 64 // 4 :][:size]


def get_row_stride(sample_count: int, window: int) -> int:
    """Return the padded length of a row of `Gather.samples`.

    It is an odd multiple of 16, so that the same sample of successive rows maps to different cache
    sets.
    """
    return (math.ceil((sample_count + 2 * window + BLOCK_SIZE + 1) / 16) | 1) * 16


def build_gather(
    traces: Float32Array,
    distance: NDArray[np.floating],
    half_offset: NDArray[np.floating],
    delay: NDArray[np.floating],
    window: int,
) -> Gather:
    """Build a gather from the rows of `traces`, which are finite and start at `delay` samples."""
    trace_count, sample_count = traces.shape
    padded_count = math.ceil(trace_count / BLOCK_SIZE) * BLOCK_SIZE
    stride, margin = get_row_stride(sample_count, window), window + 1
    # Scaling by a power of two is exact, so the file's unit of amplitude cannot alter the search.
    peak = max(traces.max(initial=0), -traces.min(initial=0))
    exponent = _PEAK_EXPONENT - math.frexp(peak)[1]
    rows = np.zeros((padded_count, stride), np.float32)
    for start in range(0, trace_count, BLOCK_SIZE):  # in chunks, to keep the temporaries in cache
        scaled = traces[start : start + BLOCK_SIZE] * np.float64(2.0**exponent)
        scaled[np.abs(scaled) < _MIN_AMPLITUDE] = 0
        rows[start : start + len(scaled), margin : margin + sample_count] = scaled

    def pad_to_blocks(values: NDArray[np.floating]) -> Float32Array:
        array = allocate_aligned_zeros(padded_count)
        array[:trace_count] = values
        return array

    return Gather(
        samples=rows.ravel(),
        stride=stride,
        trace_count=trace_count,
        window=window,
        distance=pad_to_blocks(distance),
        half_offset=pad_to_blocks(half_offset),
        window_shift=pad_to_blocks(margin - window // 2 - delay),
        record_end=margin + sample_count,
        gain=2.0**-exponent,
    )
