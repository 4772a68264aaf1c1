"""The exact and simulated availability of one cluster, and the search for minimal redundancy."""

import math
from dataclasses import replace
from decimal import MAX_EMAX, Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits import UsageError
from spits_apps.grid.availability_job import (
    estimate_availability,
    get_default_failure_count,
    simulate_uptime,
)
from spits_apps.grid.markov_availability import find_minimal_redundancy, solve_markov_chain
from spits_apps.grid.model import SECONDS_PER_HOUR, ReliabilityConfig
from spits_apps.grid.outages import NODE_LOST, sample_node_events
from spits_apps.grid.reports import build_availability_report
from spits_apps.simulation.distributions import (
    Distribution,
    create_constant,
    create_empirical,
    create_exponential,
)

# The arguments of create_config(), and (availability, mean up hours, mean down hours).
REFERENCE_CASES = [
    ((4, 0, 1, 100, 10), (0.646663218, 25.0, 13.66)),
    ((8, 2, 1, 1000, 20), (0.994629590, 4291.66667, 23.17246)),
    ((64, 4, 2, 2000, 24), (0.986798178, 1433.90744, 19.18345)),
]


def create_config(node_count, spare_count, line_count, mtbf_hours, mttr_hours, is_cold=False):
    time_to_failure = create_exponential(mtbf_hours * SECONDS_PER_HOUR)
    time_to_repair = create_exponential(mttr_hours * SECONDS_PER_HOUR)
    return ReliabilityConfig(
        node_count, spare_count, line_count, time_to_failure, time_to_repair, is_cold
    )


def compute_exact_metrics(config):
    solution = solve_markov_chain(config)
    return solution.availability, math.exp(solution.log_up_hours), math.exp(solution.log_down_hours)


def solve_with_decimals(node_count, spare_count, line_count, mtbf_hours, mttr_hours, is_cold=False):
    """Return (availability, log up hours, log down hours) by the direct recurrence in 40 digits."""
    with localcontext(prec=40, Emax=MAX_EMAX):
        weights = [Decimal(1)]
        for failed_count in range(node_count + spare_count):
            working_count = node_count + spare_count - failed_count
            at_risk_count = min(node_count, working_count) if is_cold else working_count
            in_repair_count = min(failed_count + 1, line_count)
            weights.append(weights[-1] * at_risk_count * mttr_hours / mtbf_hours / in_repair_count)
        up_weight, down_weight = sum(weights[: spare_count + 1]), sum(weights[spare_count + 1 :])
        outage_rate = weights[spare_count] * node_count / mtbf_hours
        return (
            float(up_weight / (up_weight + down_weight)),
            float((up_weight / outage_rate).ln()),
            float((down_weight / outage_rate).ln()),
        )


def simulate_availability(config, failure_count=40_000, replication_count=10, seed=0):
    rng_keys = [(seed, index) for index in range(replication_count)]
    return estimate_availability([simulate_uptime(config, failure_count, key) for key in rng_keys])


def assert_estimates_match(simulated, expected_metrics, max_relative_width):
    """Check 99.5% intervals, as each of three 95% intervals would miss once in twenty runs."""
    estimates = simulated.availability, simulated.mean_up_hours, simulated.mean_down_hours
    for estimate, expected in zip(estimates, expected_metrics, strict=True):
        half_width = 1.63 * estimate.half_width
        assert abs(estimate.mean - expected) < half_width < max_relative_width * expected


@pytest.mark.parametrize(("parameters", "expected"), REFERENCE_CASES)
def test_exact_and_simulated_metrics_match_reference(parameters, expected):
    config = create_config(*parameters)
    availability, up_hours, down_hours = compute_exact_metrics(config)
    assert availability == pytest.approx(expected[0], abs=5e-10)
    assert (up_hours, down_hours) == pytest.approx(expected[1:], abs=5e-6)
    assert_estimates_match(simulate_availability(config), expected, max_relative_width=0.1)


@pytest.mark.parametrize("parameters", [(8, 3, 1, 200, 20), (5, 4, 3, 50, 20)])
def test_cold_standby_simulation_matches_exact_solution(parameters):
    config = create_config(*parameters, is_cold=True)
    expected = compute_exact_metrics(config)
    assert_estimates_match(simulate_availability(config), expected, max_relative_width=0.1)


def test_confidence_intervals_have_95_percent_coverage():
    config = create_config(4, 1, 1, 100, 10)
    availability, up_hours, down_hours = compute_exact_metrics(config)
    coverage = []
    for seed in range(200):
        simulated = simulate_availability(config, 1000, replication_count=4, seed=seed)
        coverage.append(
            [
                simulated.availability.contains_value(availability),
                simulated.mean_up_hours.contains_value(up_hours),
                simulated.mean_down_hours.contains_value(down_hours),
            ]
        )
    assert np.mean(coverage, axis=0) == pytest.approx([0.95] * 3, abs=0.04)


@pytest.mark.parametrize(
    "parameters",
    [
        (100_000, 2100, 2200, 1000, 20),
        (100_000, 2050, 2100, 1000, 20, True),
        (100_000, 9000, 9000, 1000, 20),
        (100_000, 2, 1, 1000, 20),
    ],
)
def test_exact_solution_is_accurate_at_100000_nodes(parameters):
    availability, log_up_hours, log_down_hours = solve_with_decimals(*parameters)
    solution = solve_markov_chain(create_config(*parameters))
    assert solution.availability == pytest.approx(availability, rel=1e-10)
    assert solution.log_up_hours == pytest.approx(log_up_hours, rel=1e-10)
    assert solution.log_down_hours == pytest.approx(log_down_hours, rel=1e-10)


def test_simulation_matches_exact_solution_at_10000_nodes():
    config = create_config(10_000, 215, 230, 1000, 20)
    simulated = simulate_availability(config, get_default_failure_count(config), 6)
    assert_estimates_match(simulated, compute_exact_metrics(config), max_relative_width=0.25)


def test_report_gives_logarithm_of_time_that_overflows_float():
    report = build_availability_report(create_config(100_000, 2, 1, 1000, 20))
    log10_down_hours = solve_with_decimals(100_000, 2, 1, 1000, 20)[2] / math.log(10)
    assert report.document["log10_mean_down_hours"] == pytest.approx(log10_down_hours)
    assert report.document["mean_down_hours"] is None
    assert f"e+{int(log10_down_hours)}" in report.text


@pytest.mark.parametrize(
    "time_to_repair",
    [
        create_constant(10 * SECONDS_PER_HOUR),
        Distribution("lognormal", 10 * SECONDS_PER_HOUR, stddev=20 * SECONDS_PER_HOUR),
        Distribution("weibull", 10 * SECONDS_PER_HOUR, shape=0.6),
        create_empirical([0, SECONDS_PER_HOUR, 29 * SECONDS_PER_HOUR]),
    ],
)
def test_availability_depends_only_on_means_with_one_line_per_node(time_to_repair):
    time_to_failure = Distribution("weibull", 100 * SECONDS_PER_HOUR, shape=0.7)
    config = ReliabilityConfig(6, 1, 7, time_to_failure, time_to_repair)
    expected = compute_exact_metrics(config)
    assert_estimates_match(simulate_availability(config), expected, max_relative_width=0.1)


def test_initial_node_ages_are_uniform_for_constant_lifetime():
    config = ReliabilityConfig(4000, 0, 4000, create_constant(100), create_constant(1))
    events = sample_node_events(config, 100, (0,))
    failure_times = events["time"][events["node_delta"] == NODE_LOST]
    counts_by_quarter = np.histogram(failure_times, 4, (0, 100))[0]
    assert counts_by_quarter == pytest.approx([1000] * 4, rel=0.1)


def test_simulation_without_outages_reports_no_confidence_interval():
    config = create_config(2, 8, 8, 1000, 1)
    report = build_availability_report(config, simulate_availability(config, 1000, 3))
    assert report.document["simulated"]["availability_ci"] is None
    assert "0 outages" in report.notes[0]


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(5, 60), st.floats(0.5, 0.999999), st.booleans())
def test_redundancy_options_are_pareto_minimal(node_count, mttr_hours, target, is_cold):
    config = create_config(node_count, 0, 1, 1000, mttr_hours, is_cold)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spits_apps.grid.markov_availability.MAX_NODES", 2000)
        options = find_minimal_redundancy(config, target)

    def is_sufficient(spare_count, line_count):
        if spare_count < 0 or line_count < 1:
            return False
        candidate = replace(config, spare_count=spare_count, repair_line_count=line_count)
        return solve_markov_chain(candidate).availability >= target

    for option in options:
        assert is_sufficient(option.spare_count, option.repair_line_count)
        assert not is_sufficient(option.spare_count - 1, option.repair_line_count)
        assert not is_sufficient(option.spare_count, option.repair_line_count - 1)
    assert not is_sufficient(options[0].spare_count - 1, 2000)
    assert not is_sufficient(2000, options[-1].repair_line_count - 1)


def test_redundancy_search_keeps_fixed_count():
    def find_counts(**fixed_counts):
        options = find_minimal_redundancy(create_config(64, 0, 1, 2000, 24), 0.999, **fixed_counts)
        return [(option.spare_count, option.repair_line_count) for option in options]

    assert find_counts(fixed_line_count=2) == [(7, 2)]
    assert find_counts(fixed_spare_count=6) == [(6, 3)]
    expected_error = r"unreachable: the maximum availability is 0\.99.*Raise --spares"
    with pytest.raises(UsageError, match=expected_error):
        find_counts(fixed_spare_count=3)
