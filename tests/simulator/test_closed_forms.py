"""Simulated cost and time in cases that have a closed-form solution."""

import json
import math
import statistics

import pytest

from spits_optimizer.simulator.oracle import compute_pareto_points
from spits_optimizer.simulator.random_streams import MarketRandomStreams
from spits_optimizer.simulator.run import simulate_run
from tests.simulator.scenarios import PRICES, create_scenario

ONLY_FAST_TYPE = {"types": '["c.fast"]'}


def approximate_value(value):
    return pytest.approx(value, rel=1e-3)


def simulate_scenario(directory, files=(), seed=0, policy="none", **settings):
    return simulate_run(create_scenario(directory, files, **settings), seed, policy=policy)[0]


def test_single_pool_with_head(tmp_path):
    result = simulate_scenario(tmp_path, **ONLY_FAST_TYPE, head_price=0.5)
    assert (result.seconds, result.cost) == (
        approximate_value(3690),
        approximate_value(4.5 * 3690 / 3600),
    )
    assert (result.oracle, result.swaps, result.state) == (
        approximate_value(result.cost),
        0,
        "done",
    )


def test_mixed_fleet_and_oracle(tmp_path):
    result, seconds = simulate_scenario(tmp_path), 90 + 1.44e6 / 240
    assert (result.seconds, result.cost) == (
        approximate_value(seconds),
        approximate_value(2.8 * seconds / 3600),
    )
    assert 1 + result.excess == approximate_value(2.8 * seconds / (4 * 3690))


@pytest.mark.parametrize(
    ("slots", "tasks", "waves"), [("1", 9, 3), ('"vcpus"', 33, 2), ("1", 1, 1)]
)
def test_few_tasks_run_in_whole_waves(tmp_path, slots, tasks, waves):
    wave_seconds = 1.44e6 / tasks / 100 * (1 if slots == "1" else 8)
    result = simulate_scenario(tmp_path, **ONLY_FAST_TYPE, slots=slots, tasks=tasks)
    assert (result.seconds, result.oracle) == (
        approximate_value(90 + waves * wave_seconds),
        approximate_value(result.cost),
    )


def test_minimum_billed_time_is_one_minute(tmp_path):
    result = simulate_scenario(tmp_path, **ONLY_FAST_TYPE, work=4000, boot='"5s"', head_price=2)
    assert (result.seconds, result.cost, result.oracle) == (
        approximate_value(15),
        approximate_value(0.1),
        approximate_value(0.1),
    )


def test_price_change_is_billed_by_the_second(tmp_path):
    prices = {"prices.csv": PRICES + "2023-06-01T00:20:30Z,us-east-1a,c.fast,2.0\n"}
    result = simulate_scenario(tmp_path, prices, **ONLY_FAST_TYPE)
    assert (result.cost, result.oracle) == (
        approximate_value(4 * (1230 + 2 * 2460) / 3600),
        approximate_value(4.8 * 3690 / 3600),
    )


def test_swap_without_surge_terminates_old_instance_first(tmp_path):
    # Rates are first reported at 100 s and seen at 120 s; the replacements work from 210 s.
    result = simulate_scenario(tmp_path, policy="batch", batch=1, surge=0)
    seconds = 210 + (1.44e6 - 240 * 30 - 200 * 90) / 400
    assert (result.swaps, result.seconds) == (2, approximate_value(seconds))
    assert result.cost == approximate_value((4 * seconds - 2 * 120 * 0.6) / 3600)


def test_swap_with_surge_drains_old_instance_without_lost_work(tmp_path):
    # The replacements are seen at 240 s, and the old ones then finish a task of 3.6 s.
    result = simulate_scenario(tmp_path, policy="batch", batch=1, surge=2)
    drain_end_time = 90 + math.ceil(150 / 3.6) * 3.6
    seconds = (1.44e6 - 40 * (drain_end_time - 90) + 200 * 90 + 200 * 210) / 400
    assert (result.work_lost, result.seconds) == (0, approximate_value(seconds))
    assert result.cost == approximate_value((4 * seconds - 2 * 120 + 0.8 * drain_end_time) / 3600)


def test_metric_delay_postpones_swaps(tmp_path):
    resolved = create_scenario(tmp_path, metric_delay='"200s"')
    _, entries = simulate_run(resolved, 0, policy="single")
    swap = next(event for entry in entries for event in entry.events if event.replaces)
    assert swap.time - resolved.start_time == 300


def test_phases_change_speeds_at_work_fractions(tmp_path):
    phases = '[{after = 0.25, factor = 0.5}, {after = 0.61, speeds = "later.csv"}]'
    result = simulate_scenario(
        tmp_path, {"later.csv": "type,speed\nc.fast,300"}, **ONLY_FAST_TYPE, phases=phases
    )
    assert result.seconds == approximate_value(90 + 3600 * (0.25 + 0.36 * 2 + 0.39 / 3))
    assert result.oracle == approximate_value(result.cost)


def test_drift_cancels_over_whole_periods_and_differs_by_family(tmp_path):
    resolved = create_scenario(tmp_path, drift=0.5, drift_period='"10m"')
    assert simulate_run(resolved, 3, policy="none", initial=("c.fast",))[
        0
    ].seconds == pytest.approx(3690, rel=0.005)
    streams = MarketRandomStreams(resolved, 3)
    assert (
        streams.get_drift_factor("c.fast", 0)
        == streams.get_drift_factor("c.other", 0)
        != streams.get_drift_factor("m.slow", 0)
    )


def test_interruption_loses_running_task_and_first_hour_is_free(tmp_path):
    trace = json.dumps({"metadata": {"gap_seconds": 1800}, "data": [1, 0, 0, 0, 0, 0, 0, 0]})
    resolved = create_scenario(
        tmp_path,
        {"a.json": trace},
        **ONLY_FAST_TYPE,
        instances=1,
        tasks=1,
        work=360_000,
        availability='{us-east-1a = "a.json"}',
    )
    seed = next(
        seed
        for seed in range(999)
        if MarketRandomStreams(resolved, seed).trace_offset_seconds < 1500
    )
    notice_time = 1800 - MarketRandomStreams(resolved, seed).trace_offset_seconds
    result, _ = simulate_run(resolved, seed, policy="none")
    # Its replacement is launched at the notice, and takes the task over two minutes later.
    assert (result.interruptions, result.seconds) == (
        1,
        approximate_value(notice_time + 120 + 3600),
    )
    assert (result.cost, result.work_lost) == (
        approximate_value(1.2 * 3720 / 3600),
        approximate_value((notice_time + 30) / 3600),
    )


@pytest.mark.long
def test_interruption_count_matches_rate(tmp_path):
    resolved = create_scenario(
        tmp_path, **ONLY_FAST_TYPE, instances=20, work=3e7, interruptions_per_hour=0.1
    )
    runs = [simulate_run(resolved, seed, policy="none") for seed in range(12)]
    hours = (
        sum(
            sample.instance_count
            for _, entries in runs
            for entry in entries
            if (entry.time - resolved.start_time) % 60 == 0
            for sample in entry.types
        )
        / 60
    )
    assert sum(result.interruptions for result, _ in runs) == pytest.approx(
        0.1 * hours, abs=3 * math.sqrt(0.1 * hours)
    )


def test_spot_advisor_buckets_convert_to_rates(tmp_path):
    data = json.dumps(
        {"spot_advisor": {"us-east-1": {"Linux": {"c.fast": {"r": 1}, "x.y": {"r": 3}}}}}
    )
    resolved = create_scenario(
        tmp_path, {"a.json": data}, spot_advisor='"a.json"', region='"us-east-1"'
    )
    monthly_probabilities = [
        1 - math.exp(-730 * resolved.get_interruption_rate(instance_type))
        for instance_type in ("c.fast", "m.slow")
    ]
    assert monthly_probabilities == [approximate_value(0.075), approximate_value(0.175)]


def test_noise_preserves_mean_speed(tmp_path):
    resolved = create_scenario(tmp_path, **ONLY_FAST_TYPE, instances=16, noise=0.1)
    times = [simulate_run(resolved, seed, policy="none")[0].seconds - 90 for seed in range(40)]
    assert statistics.fmean(times) == pytest.approx(900, rel=0.015)
    assert statistics.stdev(times) == pytest.approx(900 * 0.1 / 4, rel=0.35)


@pytest.mark.parametrize(
    ("settings", "expected_fleet"),
    [
        ({"capacity": '{"c.fast@us-east-1a" = 1, us-east-1b = 2}'}, {"c.fast": 3, "m.slow": 1}),
        ({"quota": 20}, {"c.fast": 2, "m.slow": 1}),
    ],
)
def test_capacity_and_quota_limit_fleet(tmp_path, settings, expected_fleet):
    assert (
        simulate_scenario(tmp_path, initial='["c.fast"]', **settings).final_fleet == expected_fleet
    )


@pytest.mark.long
def test_unfinished_run_reports_stop_reason(tmp_path):
    budget_result = simulate_scenario(tmp_path, **ONLY_FAST_TYPE, max_cost=2)
    assert (
        budget_result.state,
        1.7 < budget_result.cost <= 2,
        0.4 < budget_result.work_done < 0.5,
    ) == (
        "budget",
        True,
        True,
    )
    assert (
        simulate_scenario(tmp_path, no_capacity=1).state == "stalled"
        and budget_result.excess is None
    )


def test_pareto_front_has_non_dominated_points(tmp_path):
    files = {"catalog.csv": "type,vcpus,price\nc.fast,8,3.0\nm.slow,4,0.5\n"}
    points = compute_pareto_points(create_scenario(tmp_path, files), 0)
    assert [(point.market, point.type, point.on_front) for point in points] == [
        ("spot", "c.fast", True),
        ("spot", "m.slow", False),
        ("on-demand", "m.slow", True),
        ("on-demand", "c.fast", True),
    ]
    assert (points[2].seconds, points[2].cost) == (
        approximate_value(18090),
        approximate_value(2 * 18090 / 3600),
    )
