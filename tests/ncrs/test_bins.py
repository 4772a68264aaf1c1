"""Midpoint binning on common acquisition layouts."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spits_apps.ncrs.bins import bin_midpoints


def generate_layout(interval, shot_step, jitter, seed, split=False):
    """Return source and receiver positions, shot indices and nominal bins of the traces.

    Stations deviate from their nominal positions by up to `jitter` intervals.
    """
    rng = np.random.default_rng(seed)
    channels = np.r_[-12:0, 1:13] if split else np.arange(2, 26)
    shot = np.repeat(np.arange(30), len(channels))
    source, receiver = shot * shot_step, shot * shot_step + np.tile(channels, 30)
    source_error, receiver_error = rng.uniform(-jitter, jitter, (2, 300))
    positions = (
        (source + source_error[shot]) * interval,
        (receiver + receiver_error[receiver]) * interval,
    )
    return *positions, shot, np.unique(source + receiver, return_inverse=True)[1]


def compute_bins(source, receiver, shot, cdp=0, spacing=None):
    half_offset = np.abs(receiver - source) / 2
    return bin_midpoints((source + receiver) / 2, half_offset, shot, cdp + 0 * shot, spacing)


@given(
    interval=st.sampled_from([0.5, 2, 12.5, 25, 33.528, 50]),
    shot_step=st.integers(1, 4),
    jitter=st.sampled_from([0, 0.02, 0.1]),
    seed=st.integers(0, 100),
    split=st.booleans(),
)
def test_nominal_bins_are_found_without_cdp_header(interval, shot_step, jitter, seed, split):
    source, receiver, shot, expected_bins = generate_layout(
        interval, shot_step, jitter, seed, split
    )
    np.testing.assert_array_equal(compute_bins(source, receiver, shot), expected_bins)


def test_shots_between_stations_give_finer_bins():
    source, receiver, shot, _ = generate_layout(50, 1, 0, 0)
    displacement = shot % 2 * 12.5
    bins = compute_bins(source + displacement, receiver + displacement, shot)
    np.testing.assert_array_equal(
        bins, np.unique(source + receiver + 2 * displacement, return_inverse=True)[1]
    )


def test_scattered_midpoints_use_cdp_header_or_else_a_grid():
    source, receiver, shot, expected_bins = generate_layout(25, 1, 0.3, 0)
    np.testing.assert_array_equal(
        compute_bins(source, receiver, shot, cdp=expected_bins), expected_bins
    )
    assert abs(compute_bins(source, receiver, shot).max() - expected_bins.max()) <= 2


def test_explicit_spacing_overrides_cdp_header():
    source, receiver, shot, expected_bins = generate_layout(25, 1, 0, 0)
    bins = compute_bins(source, receiver, shot, cdp=expected_bins, spacing=25)
    assert {len(set(expected_bins[bins == bin_index])) for bin_index in range(1, bins.max())} == {2}
