import numpy as np
import pytest

from spits.confidence_intervals import compute_half_widths
from spits_apps.simulation.estimates import (
    IntervalEstimate,
    estimate_mean,
    estimate_ratio,
    flatten_estimates,
)


def test_interval_matches_student_t_table():
    estimate = estimate_mean([1, 2, np.nan, 3])
    assert (estimate.mean, estimate.half_width) == (2, pytest.approx(4.302653 / 3**0.5))
    assert f"{estimate:.1f}" == "2.0 ± 2.5"
    assert compute_half_widths([[1, 5], [2, 5], [3, 5]]) == pytest.approx([estimate.half_width, 0])


def test_too_few_values_give_no_interval():
    assert flatten_estimates({"wait": estimate_mean([7])}) == {"wait": 7, "wait_ci": None}
    assert estimate_mean([np.nan]) == estimate_ratio([1, 2], [0, 0]) == IntervalEstimate(None, None)
    assert f"{estimate_mean([]):.1f}" == "-"


def test_intervals_have_95_percent_coverage():
    rng = np.random.default_rng(0)
    mean_coverage = [estimate_mean(rng.normal(3, 2, 5)).contains_value(3) for _ in range(2000)]
    counts = rng.poisson(20, (2000, 10))
    ratio_coverage = [
        estimate_ratio(rng.gamma(sample_counts, 4), sample_counts).contains_value(4)
        for sample_counts in counts
    ]
    assert [np.mean(mean_coverage), np.mean(ratio_coverage)] == pytest.approx(
        [0.95, 0.95], abs=0.015
    )
