"""Differential evolution (rand/1/bin) for the surface of greatest semblance at each sample."""

from typing import Any

import numpy as np

from spits_apps.jit import jit_entry_point, jit_inline
from spits_apps.ncrs import gather, semblance, simd, surface
from spits_apps.ncrs.gather import Gather, build_gather
from spits_apps.ncrs.options import StackOptions
from spits_apps.ncrs.semblance import (
    ScratchBuffers,
    allocate_scratch_buffers,
    compute_semblances,
    compute_stack,
)
from spits_apps.ncrs.surface import (
    COLUMN_COUNT,
    GENE_COUNT,
    SEMBLANCE,
    Float32,
    SearchSpace,
    build_search_space,
)
from spits_apps.ncrs.types import Float32Array

_DIFFERENTIAL_WEIGHT = Float32(0.5)
_CROSSOVER_THRESHOLD = round(0.9 * 2**16)


def search_surfaces(
    gather: Gather, space: SearchSpace, delay_samples: float, samples: range, midpoint: int
) -> Float32Array:
    """Return one row per sample, with the best surface at the time `delay_samples + sample`.

    The random numbers depend only on `midpoint` and the sample. Each sample's first generation is
    random, except for one member: the best surface of the previous sample.
    """
    best_surfaces = np.zeros((len(samples), COLUMN_COUNT), np.float32)
    members, trials = np.zeros((2, space.population, COLUMN_COUNT), np.float32)
    scratch = allocate_scratch_buffers(gather.window, space.population)
    _run_evolution(
        gather,
        scratch,
        space,
        float(delay_samples),
        samples.start,
        midpoint,
        members,
        trials,
        best_surfaces,
    )
    return best_surfaces


def compile_kernel() -> None:
    """Compile the search, or load it from Numba's cache."""
    zeros = np.zeros(1)
    gather = build_gather(np.zeros((1, 1), np.float32), zeros, zeros, zeros, window=1)
    search_surfaces(
        gather, build_search_space(StackOptions(), "ncrs", interval_seconds=1), 0, range(0), 0
    )


@jit_inline
def _generate_random_bits(counter: np.uint64) -> np.uint64:
    """Return 64 pseudorandom bits as a function of `counter` (SplitMix64)."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit_inline
def _extract_uint16(bits: np.uint64, index: int) -> int:
    return int(np.int64(bits >> np.uint64(16 * index)) & 0xFFFF)


@jit_inline
def _choose_parents(bits: np.uint64, member: int, population: int) -> tuple[int, int, int]:
    """Return three distinct member indices other than `member`, without rejection sampling."""
    a = _extract_uint16(bits, 0) * (population - 1) >> 16
    b = _extract_uint16(bits, 1) * (population - 2) >> 16
    c = _extract_uint16(bits, 2) * (population - 3) >> 16
    b += b >= a
    c += c >= min(a, b)
    c += c >= max(a, b)
    return a + (a >= member), b + (b >= member), c + (c >= member)


@jit_inline
def _load_member(surfaces: Float32Array, row: int) -> Any:
    """Load the genes and the semblance of surfaces[row] as one vector."""
    return simd.load_vector(surfaces, row * COLUMN_COUNT, simd.make_zeros(4))


@jit_inline
def _initialize_trials(space: SearchSpace, counter: np.uint64, trials: Float32Array) -> None:
    for member in range(space.population):
        bits = _generate_random_bits(counter + np.uint64(member))
        for gene in range(GENE_COUNT):
            fraction = Float32(_extract_uint16(bits, gene)) * Float32(2.0**-16)
            gene_range = space.upper_bounds[gene] - space.lower_bounds[gene]
            trials[member, gene] = space.lower_bounds[gene] + fraction * gene_range


@jit_inline
def _generate_trials(
    counter: np.uint64,
    lower_bounds: Any,
    upper_bounds: Any,
    members: Float32Array,
    trials: Float32Array,
) -> None:
    """Fill `trials` by mutation and crossover of `members`.

    Each member is handled as one vector, because branches on random numbers would be mispredicted.
    """
    for member in range(len(members)):
        parent_bits = _generate_random_bits(counter + np.uint64(2 * member))
        a, b, c = _choose_parents(parent_bits, member, len(members))
        target = _load_member(members, member)
        base = _load_member(members, a)
        difference = _load_member(members, b) - _load_member(members, c)
        mutant = base + _DIFFERENTIAL_WEIGHT * difference
        # Moving half-way to a violated bound keeps the population from accumulating on it.
        mutant = simd.select_if_less(upper_bounds, mutant, 0.5 * (target + upper_bounds), mutant)
        mutant = simd.select_if_less(mutant, lower_bounds, 0.5 * (target + lower_bounds), mutant)
        bits = _generate_random_bits(counter + np.uint64(2 * member + 1))
        crossover_mask = 1 << (_extract_uint16(bits, 3) * GENE_COUNT >> 16)
        for gene in range(GENE_COUNT):
            crossover_mask |= (_extract_uint16(bits, gene) < _CROSSOVER_THRESHOLD) << gene
        simd.store_vector(
            trials, member * COLUMN_COUNT, simd.select_by_bits(crossover_mask, mutant, target)
        )


@jit_inline
def _select_survivors(members: Float32Array, trials: Float32Array, replace_all: bool) -> None:
    for member in range(len(members)):
        should_replace = replace_all | (trials[member, SEMBLANCE] >= members[member, SEMBLANCE])
        survivor = simd.select_by_bits(
            -int(should_replace), _load_member(trials, member), _load_member(members, member)
        )
        simd.store_vector(members, member * COLUMN_COUNT, survivor)


@jit_entry_point(gather, simd, semblance, surface)
def _run_evolution(
    gather: Gather,
    scratch: ScratchBuffers,
    space: SearchSpace,
    delay_samples: float,
    start_sample: int,
    midpoint: int,
    members: Float32Array,
    trials: Float32Array,
    best_surfaces: Float32Array,
) -> None:
    lower_bounds = _load_member(space.lower_bounds, 0)
    upper_bounds = _load_member(space.upper_bounds, 0)
    for row in range(len(best_surfaces)):
        t0 = Float32(delay_samples + (start_sample + row))
        counter = _generate_random_bits(np.uint64((midpoint << 32) + start_sample + row + 1))
        for generation in range(space.generations):
            if generation:
                _generate_trials(counter, lower_bounds, upper_bounds, members, trials)
            else:
                _initialize_trials(space, counter, trials)
                if row:
                    for gene in range(GENE_COUNT):
                        trials[0, gene] = best_surfaces[row - 1, gene]
            counter += np.uint64(2 * space.population)
            compute_semblances(gather, scratch, space.is_hyperbolic, t0, trials)
            _select_survivors(members, trials, generation == 0)
        best = 0
        for member in range(space.population):
            if members[member, SEMBLANCE] > members[best, SEMBLANCE]:
                best = member
        compute_stack(gather, scratch, space.is_hyperbolic, t0, members, best)
        for column in range(COLUMN_COUNT):
            best_surfaces[row, column] = members[best, column]
