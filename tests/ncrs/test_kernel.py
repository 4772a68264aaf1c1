"""The compiled kernel, compared with a float64 implementation of its formulas."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits_apps.ncrs.gather import build_gather
from spits_apps.ncrs.search import _choose_parents, search_surfaces
from spits_apps.ncrs.surface import SEMBLANCE, STACK, SearchSpace
from spits_apps.ncrs.synthetic import Diffractor, Survey


def evaluate_surface(gather, t0, genes, is_hyperbolic=False):
    """Return the kernel's result for `genes`, by searching a space of that one surface."""
    bounds = np.array([*genes, 0], np.float32)
    return search_surfaces(
        gather, SearchSpace(bounds, bounds, is_hyperbolic, 4, 2), t0, range(1), 0
    )[0]


def compute_reference(traces, d, h, delay, window, t0, genes, is_hyperbolic=False):
    """Return the semblance and the stack for `genes`, computed in float64."""
    slowness, a1, curvature_ratio = np.float32(genes).astype(float)
    b2 = slowness**2
    a2 = curvature_ratio * b2

    def compute_f(x):
        return (t0 + a1 * x) ** 2 + a2 * x**2

    with np.errstate(invalid="ignore"):
        if is_hyperbolic:
            times = np.sqrt(compute_f(d) + b2 * h**2)
        else:
            times = np.sqrt(
                (
                    compute_f(d)
                    + (2 * b2 + a1**2 - a2) * h**2
                    + np.sqrt(compute_f(d - h) * compute_f(d + h))
                )
                / 2
            )
    sample_positions = (
        np.nan_to_num(times - delay, nan=-1e9)[:, None] + np.arange(window) - window // 2
    )
    grid = np.arange(-1, traces.shape[1] + 1)
    values = np.array(
        [
            np.interp(positions, grid, np.pad(trace, 1))
            for positions, trace in zip(sample_positions, traces, strict=True)
        ]
    )
    energy = len(traces) * (values**2).sum()
    return (values.sum(0) ** 2).sum() / energy if energy else 0, values[:, window // 2].mean()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    count=st.integers(24, 300),
    window=st.integers(2, 25).map(lambda half: 2 * half + 1),
    is_hyperbolic=st.booleans(),
)
def test_semblance_is_within_1e_5_of_float64(seed, count, window, is_hyperbolic):
    rng = np.random.default_rng(seed)
    traces = rng.normal(rng.uniform(0, 1), 1, (count, 300)).astype(np.float32)
    d, h, delay = (
        rng.uniform(*limits, count).astype(np.float32).astype(float)
        for limits in [(-200, 200), (0, 600), (-20, 60)]
    )
    # Early and late times put windows across both ends of the record.
    t0 = int(rng.integers(20, 330))
    genes = rng.uniform([0.1, -0.05, 0], [0.35, 0.05, 1])
    actual = evaluate_surface(build_gather(traces, d, h, delay, window), t0, genes, is_hyperbolic)
    semblance, stack = compute_reference(traces, d, h, delay, window, t0, genes, is_hyperbolic)
    assert actual[SEMBLANCE] == pytest.approx(semblance, abs=1e-5)
    assert actual[STACK] == pytest.approx(stack, abs=1e-4)


@pytest.mark.parametrize(("count", "window"), [(420, 1), (420, 11), (421, 101), (5000, 15)])
def test_semblance_on_a_strong_late_event_is_within_1e_5_of_float64(count, window):
    rng = np.random.default_rng(0)
    d, h = rng.integers(-250, 250, count) * 1.0, rng.integers(0, 1000, count) * 1.0
    survey = Survey((Diffractor(-1500, 2000),), sample_count=800, noise=0.1)
    traces = survey.generate_traces(d - h, d + h, rng)
    genes = (0.2, 0.15, 1)  # at 2,500 m from the diffractor, 625 samples
    actual = evaluate_surface(build_gather(traces, d, h, 0 * d, window), 625, genes)
    semblance, _ = compute_reference(traces, d, h, 0 * d, window, 625, genes)
    assert semblance > 0.5
    assert actual[SEMBLANCE] == pytest.approx(semblance, abs=1e-5)


def test_window_outside_record_lowers_semblance():
    h = np.array([0, 0, 0, 1e6])
    actual = evaluate_surface(
        build_gather(np.ones((4, 50), np.float32), 0 * h, h, 0 * h, 5), 20, (0.2, 0, 0)
    )
    assert actual[SEMBLANCE] == actual[STACK] == 0.75


@pytest.mark.parametrize(
    "genes", [(np.nan, 0, 0), (np.inf, 0, 0), (1e15, 0, 0), (0.2, 1e30, 0), (1, 0, -1e3)]
)
def test_nan_or_huge_traveltime_reads_zeros(genes):
    d = np.full(20, 100.0)
    gather = build_gather(np.ones((20, 50), np.float32), d, d / 2, 0 * d, 21)
    assert evaluate_surface(gather, 20, genes, is_hyperbolic=True)[SEMBLANCE] == 0


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**64, 2.0**120])
def test_amplitude_scale_changes_only_the_stack(scale):
    traces = np.random.default_rng(0).normal(1, 1, (40, 80)).astype(np.float32)
    h = np.arange(40.0)
    unscaled, scaled = (
        evaluate_surface(
            build_gather(traces * np.float32(factor), 0 * h, h, 0 * h, 11), 30, (0.2, 0, 0)
        )
        for factor in (1, scale)
    )
    assert scaled[SEMBLANCE] == unscaled[SEMBLANCE] > 0.3
    assert scaled[STACK] == unscaled[STACK] * scale


@numba.njit
def choose_parents(bits, member, population):
    return _choose_parents(bits, member, population)


@settings(max_examples=60)
@given(bits=st.integers(0, 2**64 - 1), population=st.integers(4, 1000), data=st.data())
def test_trial_has_three_distinct_parents_other_than_target(bits, population, data):
    member = data.draw(st.integers(0, population - 1))
    parents = set(choose_parents(np.uint64(bits), member, population))
    assert len(parents) == 3
    assert parents <= set(range(population)) - {member}
