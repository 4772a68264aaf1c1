"""Traveltimes and the semblance along them, after Fomel and Kazinnik (2013).

For a trace at signed distance d from the output midpoint, with half-offset h:

    F(x) = (t0 + a1 x)^2 + a2 x^2
    CRS:   t^2 = F(d) + b2 h^2        (CMP is CRS with a1 = a2 = 0)
    NCRS:  t^2 = (F(d-h) + F(d+h))/4 + sqrt(F(d-h) F(d+h))/2 + (b2 - a2) h^2
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spits_apps.jit import jit_inline
from spits_apps.ncrs import simd
from spits_apps.ncrs.gather import BLOCK_SIZE, Gather, allocate_aligned_zeros
from spits_apps.ncrs.surface import CURVATURE_RATIO, DIP, SEMBLANCE, SLOWNESS, STACK, Float32
from spits_apps.ncrs.types import Float32Array

# All candidates process one group of traces before the next, so that its samples stay in the L1
# cache however large the gather is.
_TRACES_PER_GROUP = 64


class ScratchBuffers(NamedTuple):
    """Working memory for a table of candidate surfaces."""

    window_mask: Float32Array
    """One for each sample of the window, then zeros up to a whole block."""
    window_starts: NDArray[np.int32]
    """For each candidate and trace of a group, the integer part of its window's start."""
    fractions: Float32Array
    sums: Float32Array
    """For each candidate and sample of the window, the sum over traces; zero between calls."""
    energies: Float32Array


def allocate_scratch_buffers(window: int, candidate_count: int) -> ScratchBuffers:
    padded_window = math.ceil(window / BLOCK_SIZE) * BLOCK_SIZE
    window_mask = allocate_aligned_zeros(padded_window)
    window_mask[:window] = 1
    return ScratchBuffers(
        window_mask=window_mask,
        window_starts=allocate_aligned_zeros(candidate_count * _TRACES_PER_GROUP).view(np.int32),
        fractions=allocate_aligned_zeros(candidate_count * _TRACES_PER_GROUP),
        sums=allocate_aligned_zeros(candidate_count * padded_window),
        energies=allocate_aligned_zeros(candidate_count * padded_window),
    )


@jit_inline
def _compute_zero_offset_time_squared(x: Any, t0: Float32, a1: Float32, a2: Float32) -> Any:
    plane = t0 + a1 * x
    return plane * plane + a2 * (x * x)


@jit_inline
def _compute_window_starts(
    gather: Gather,
    scratch: ScratchBuffers,
    is_hyperbolic: bool,
    t0: Float32,
    surfaces: Float32Array,
    row: int,
    group_start: int,
) -> None:
    """Store the window starts on surfaces[row] of the group of traces at `group_start`."""
    b2 = surfaces[row, SLOWNESS] * surfaces[row, SLOWNESS]
    a1, a2 = surfaces[row, DIP], surfaces[row, CURVATURE_RATIO] * b2
    vector_type = simd.make_zeros(BLOCK_SIZE)
    group_size = min(_TRACES_PER_GROUP, gather.trace_count - group_start)
    for group_offset in range(0, group_size, BLOCK_SIZE):
        d = simd.load_vector(gather.distance, group_start + group_offset, vector_type)
        h = simd.load_vector(gather.half_offset, group_start + group_offset, vector_type)
        if is_hyperbolic:
            time_squared = _compute_zero_offset_time_squared(d, t0, a1, a2) + b2 * (h * h)
        else:
            source = _compute_zero_offset_time_squared(d - h, t0, a1, a2)
            receiver = _compute_zero_offset_time_squared(d + h, t0, a1, a2)
            mean = 0.25 * (source + receiver) + 0.5 * simd.compute_sqrt(source * receiver)
            time_squared = mean + (b2 - a2) * (h * h)
        traveltime = simd.compute_sqrt(time_squared)
        shift = simd.load_vector(gather.window_shift, group_start + group_offset, vector_type)
        # The only bounds check: a time that is NaN or outside the record reads the leading zeros.
        start = simd.zero_out_of_range(traveltime + shift, gather.record_end)
        entry_index = row * _TRACES_PER_GROUP + group_offset
        simd.store_vector(scratch.window_starts, entry_index, start)
        simd.store_vector(scratch.fractions, entry_index, start - simd.truncate_lanes(start))


@jit_inline
def _interpolate_window(
    gather: Gather, scratch: ScratchBuffers, entry_index: int, sample_offset: int, vector_type: Any
) -> Any:
    """Return one trace's window, one sample per lane.

    Unsigned indices avoid Numba's check for negative indices.
    """
    index = sample_offset + scratch.window_starts[np.uintp(entry_index)]
    early = simd.load_vector(gather.samples, index, vector_type)
    late = simd.load_vector(gather.samples, index + 1, vector_type)
    return early + scratch.fractions[np.uintp(entry_index)] * (late - early)


@jit_inline
def _accumulate_group(
    gather: Gather,
    scratch: ScratchBuffers,
    row: int,
    group_start: int,
    window_start: int,
    zero: Any,
) -> None:
    """Add one group of traces to a candidate's sums, for one vector of the window."""
    sum_index = row * len(scratch.window_mask) + window_start
    even_sum, odd_sum = simd.load_vector(scratch.sums, sum_index, zero), zero
    even_energy, odd_energy = simd.load_vector(scratch.energies, sum_index, zero), zero
    # Two traces at a time, so that additions overlap. An odd count is padded with a zero trace.
    for pair in range((min(_TRACES_PER_GROUP, gather.trace_count - group_start) + 1) >> 1):
        entry_index = row * _TRACES_PER_GROUP + 2 * pair
        sample_offset = (group_start + 2 * pair) * gather.stride + window_start
        even = _interpolate_window(gather, scratch, entry_index, sample_offset, zero)
        odd = _interpolate_window(
            gather, scratch, entry_index + 1, sample_offset + gather.stride, zero
        )
        even_sum, even_energy = even_sum + even, even_energy + even * even
        odd_sum, odd_energy = odd_sum + odd, odd_energy + odd * odd
    simd.store_vector(scratch.sums, sum_index, even_sum + odd_sum)
    simd.store_vector(scratch.energies, sum_index, even_energy + odd_energy)


@jit_inline
def compute_semblances(
    gather: Gather,
    scratch: ScratchBuffers,
    is_hyperbolic: bool,
    t0: Float32,
    surfaces: Float32Array,
) -> None:
    """Set the SEMBLANCE of each row of `surfaces`. A trace counts even outside its record."""
    zero = simd.make_zeros(BLOCK_SIZE)
    for group_start in range(0, gather.trace_count, _TRACES_PER_GROUP):
        for row in range(len(surfaces)):
            _compute_window_starts(gather, scratch, is_hyperbolic, t0, surfaces, row, group_start)
        for row in range(len(surfaces)):
            for window_start in range(0, gather.window, BLOCK_SIZE):
                if gather.window - window_start > 8:
                    _accumulate_group(gather, scratch, row, group_start, window_start, zero)
                else:
                    _accumulate_group(
                        gather, scratch, row, group_start, window_start, simd.make_zeros(8)
                    )
    for row in range(len(surfaces)):
        stack_energy = energy = zero
        for window_start in range(0, gather.window, BLOCK_SIZE):
            sum_index = row * len(scratch.window_mask) + window_start
            mask = simd.load_vector(scratch.window_mask, window_start, zero)
            stacked = simd.load_vector(scratch.sums, sum_index, zero) * mask
            stack_energy = stack_energy + stacked * stacked
            energy = energy + simd.load_vector(scratch.energies, sum_index, zero) * mask
            simd.store_vector(scratch.sums, sum_index, zero)
            simd.store_vector(scratch.energies, sum_index, zero)
        denominator = Float32(gather.trace_count) * simd.sum_lanes(energy)
        if denominator:
            surfaces[row, SEMBLANCE] = min(simd.sum_lanes(stack_energy) / denominator, Float32(1))
        else:
            surfaces[row, SEMBLANCE] = Float32(0)


@jit_inline
def compute_stack(
    gather: Gather,
    scratch: ScratchBuffers,
    is_hyperbolic: bool,
    t0: Float32,
    surfaces: Float32Array,
    row: int,
) -> None:
    """Set the STACK of surfaces[row] to the mean amplitude on that surface, in the file's unit."""
    amplitude_sum = 0.0
    for group_start in range(0, gather.trace_count, _TRACES_PER_GROUP):
        _compute_window_starts(gather, scratch, is_hyperbolic, t0, surfaces, row, group_start)
        for group_offset in range(min(_TRACES_PER_GROUP, gather.trace_count - group_start)):
            centre = (group_start + group_offset) * gather.stride + gather.window // 2
            value = _interpolate_window(
                gather, scratch, row * _TRACES_PER_GROUP + group_offset, centre, simd.make_zeros(1)
            )
            amplitude_sum += simd.sum_lanes(value)
    surfaces[row, STACK] = amplitude_sum * gather.gain / gather.trace_count
