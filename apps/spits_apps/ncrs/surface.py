"""The parameters of a traveltime surface, and their conversion to physical units.

A surface is a row of floats, with times in samples and lengths in metres. SLOWNESS is sqrt(b2), in
which moveout is nearly linear. DIP is a1. CURVATURE_RATIO is a2/b2: 0 for a plane, 1 for a
diffractor, and negative in a syncline.
"""

import math
from typing import NamedTuple

import numpy as np

from spits_apps.ncrs.options import Method, StackOptions
from spits_apps.ncrs.types import Float32Array, Float64Array

Float32 = np.float32

COLUMN_COUNT = 5
SLOWNESS, DIP, CURVATURE_RATIO, SEMBLANCE, STACK = range(COLUMN_COUNT)
GENE_COUNT = 3
"""The search varies this many leading columns."""


class SearchSpace(NamedTuple):
    """The bounds and the size of a differential evolution."""

    lower_bounds: Float32Array
    """The minimum of each gene, then of semblance."""
    upper_bounds: Float32Array
    is_hyperbolic: bool
    population: int
    generations: int


def build_search_space(
    options: StackOptions, method: Method, interval_seconds: float
) -> SearchSpace:
    """Convert the bounds in `options` to the kernel's units."""
    max_ratio = 0 if method == "cmp" else 1
    max_dip = (
        max_ratio * 2 * math.sin(math.radians(options.max_angle)) / (options.v0 * interval_seconds)
    )
    min_slowness = 2 / (options.max_velocity * interval_seconds)
    max_slowness = 2 / (options.min_velocity * interval_seconds)
    return SearchSpace(
        lower_bounds=np.array([min_slowness, -max_dip, -max_ratio, 0], Float32),
        upper_bounds=np.array([max_slowness, max_dip, max_ratio, 1], Float32),
        is_hyperbolic=method != "ncrs",
        population=options.population,
        generations=options.generations,
    )


def compute_section_values(
    surfaces: Float32Array, times: Float64Array, interval_seconds: float, v0: float
) -> dict[str, Float64Array]:
    """Return each section's values for `surfaces` at `times` (s), zero where there is no signal."""
    slowness, dip, curvature_ratio, semblance, stack = surfaces.astype(np.float64).T
    sine = dip * interval_seconds * v0 / 2
    a2 = curvature_ratio * (slowness * interval_seconds) ** 2

    def divide_or_zero(numerator: Float64Array | float, denominator: Float64Array) -> Float64Array:
        return np.divide(
            numerator, denominator, np.zeros(len(times)), where=(semblance > 0) & (denominator > 0)
        )

    return {
        "stack": stack,
        "coherence": semblance,
        "velocity": divide_or_zero(2, slowness * interval_seconds),
        "angle": np.where(semblance > 0, np.degrees(np.arcsin(sine)), 0),
        "curvature": divide_or_zero(a2 * v0, 2 * times * (1 - sine**2)),
    }
