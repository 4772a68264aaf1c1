import heapq
import math
from dataclasses import replace
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits.confidence_intervals import compute_half_width
from spits_optimizer.policies import build_policy
from spits_optimizer.simulator.disks import choose_disk
from spits_optimizer.simulator.random_streams import MarketRandomStreams, PricePath
from spits_optimizer.simulator.run import simulate_run
from spits_optimizer.simulator.scenario_loader import load_scenario
from spits_optimizer.simulator.workload import SimulatedWorker, SimulatedWorkload
from tests.simulator.scenarios import PRICES, create_scenario

PAPER_SCENARIO = load_scenario("paper")
steps = st.lists(st.tuples(st.integers(1, 200), st.floats(0.01, 10)), min_size=1, max_size=8)


def build_price_path(steps):
    times = [0, *accumulate(length for length, _ in steps[:-1])]
    return PricePath(times, [price for _, price in steps])


@given(steps, st.integers(0, 500), st.integers(0, 900))
def test_cost_is_sum_over_seconds_with_60_second_minimum(steps, start, length):
    prices_by_second = [price for seconds, price in steps for _ in range(seconds)] + [
        steps[-1][1]
    ] * 1500
    expected = math.fsum(prices_by_second[start : start + max(60, length)]) / 3600
    assert build_price_path(steps).compute_cost(start, start + length) == pytest.approx(expected)


@given(steps, st.floats(0, 500), st.floats(0, 500), st.floats(0, 500))
def test_two_consecutive_instances_never_cost_less_than_one(steps, start, first, second):
    compute_cost, middle = build_price_path(steps).compute_cost, start + first
    whole, parts = (
        compute_cost(start, middle + second),
        compute_cost(start, middle) + compute_cost(middle, middle + second),
    )
    assert parts == pytest.approx(whole) if min(first, second) >= 60 else parts >= whole - 1e-12


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 10**6)), min_size=1, max_size=6),
    st.integers(1, 400),
    st.lists(st.floats(0.1, 40), max_size=6),
)
def test_workload_end_time_matches_greedy_wave_schedule(worker_specs, tasks, pauses):
    workers = [
        SimulatedWorker(slots, 1 + math.sqrt(2) * index + speed_offset / 1e5)
        for index, (slots, speed_offset) in enumerate(worker_specs)
    ]
    workload, queued, end = SimulatedWorkload(tasks, tasks, 0), tasks, 0
    ready_times = [(0, index) for index in range(len(workers))]
    while queued:
        now, index = heapq.heappop(ready_times)
        queued -= min(queued, workers[index].slot_count)
        end = max(end, finish := now + workers[index].slot_count / workers[index].speed)
        heapq.heappush(ready_times, (finish, index))
    for worker in workers:
        workload.add_worker(worker)
    for time in [*accumulate(pauses), 1e9]:
        if not workload.is_finished:
            workload.advance_to(time)
        assert (
            workload.queued_count >= 0
            and workload.completed_count
            + workload.queued_count
            + sum(worker.running_count for worker in workers)
            == tasks
        )
    assert workload.is_finished and workload.now == pytest.approx(end)


@pytest.mark.long
@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.sampled_from(["none", "single", "batch", "weighted", "cheapest"]),
    st.sampled_from([0, 4]),
    st.sampled_from([0.0, 2.0]),
    st.sampled_from([1, "vcpus"]),
)
def test_provider_cost_matches_reconciler_cost(seed, policy, surge, rate, slots):
    overrides = {"policy": policy, "surge": surge, "interruptions_per_hour": rate, "slots": slots}
    result, entries = simulate_run(PAPER_SCENARIO, seed, no_capacity=0.1, **overrides)
    assert (result.state, result.work_done) == ("done", 1)
    assert (
        result.cost == pytest.approx(entries[-1].cost)
        if not result.interruptions
        else result.cost <= entries[-1].cost
    )
    assert all(
        sum(sample.instance_count for sample in entry.types) <= 15 + surge for entry in entries
    )
    assert simulate_run(PAPER_SCENARIO, seed, no_capacity=0.1, **overrides) == (result, entries)


def test_market_depends_on_seed_but_not_on_policy():
    def simulate_first_minutes(seed, policy):
        result, entries = simulate_run(
            PAPER_SCENARIO, seed, policy=policy, interval=300.0, interruptions_per_hour=6.0
        )
        events = [event for entry in entries for event in entry.events]
        first = {event.instance for event in entries[0].events}
        notices = [event for event in events if event.kind == "notice" and event.instance in first]
        early = [notice for notice in notices if notice.time < PAPER_SCENARIO.start_time + 300]
        assert early
        return result.oracle, entries[0], early

    assert (
        simulate_first_minutes(1, "none")
        == simulate_first_minutes(1, "weighted")
        != simulate_first_minutes(2, "none")
    )


def test_generated_prices_do_not_depend_on_query_order():
    early, late = (
        MarketRandomStreams(PAPER_SCENARIO, 5).price_paths[PAPER_SCENARIO.pools[0]]
        for _ in range(2)
    )
    days = [PAPER_SCENARIO.start_time + 86400 * day for day in range(9)]
    assert [early.get_price(time) for time in days] == [
        late.get_price(time) for time in days[::-1]
    ][::-1]
    assert len({early.get_price(time) for time in days}) == 9
    spot_fractions = [
        path.get_price(PAPER_SCENARIO.start_time) / PAPER_SCENARIO.on_demand_prices[instance_type]
        for (instance_type, _), path in MarketRandomStreams(PAPER_SCENARIO, 5).price_paths.items()
    ]
    assert sum(spot_fractions) / len(spot_fractions) == pytest.approx(1 / 3, rel=0.03)


def test_snapshots_exclude_future_prices_and_unmeasured_speeds(tmp_path):
    def record_snapshots(files):
        resolved, snapshots = create_scenario(tmp_path, files, initial='["c.fast"]'), []
        plan = build_policy(replace(resolved.scenario, policy="batch"))
        simulate_run(
            resolved, 0, lambda snapshot, state: snapshots.append(snapshot) or plan(snapshot, state)
        )
        return snapshots

    baseline_snapshots = record_snapshots({})
    changed_snapshots = record_snapshots(
        {
            "speeds.csv": "type,speed\nc.fast,100\nm.slow,9999",
            "prices.csv": PRICES + "2023-06-01T00:30:00Z,us-east-1b,c.fast,0.1\n",
        }
    )
    assert (
        baseline_snapshots[:30] == changed_snapshots[:30]
        and baseline_snapshots[30] != changed_snapshots[30]
    )


@pytest.mark.long
def test_paper_findings_hold_on_paper_scenario():
    def compute_mean(name, **overrides):
        return (
            sum(
                getattr(simulate_run(PAPER_SCENARIO, seed, **overrides)[0], name)
                for seed in range(6)
            )
            / 6
        )

    baseline = compute_mean("cost", policy="none")
    assert 4 < baseline < 5 and compute_mean("seconds", policy="none") == pytest.approx(
        26 * 60, rel=0.02
    )
    by_interval = [
        compute_mean("cost", policy="guarded", interval=seconds) for seconds in (60, 180, 300)
    ]
    assert by_interval == sorted(by_interval) and by_interval[-1] < baseline
    assert compute_mean("cost", policy="batch") == pytest.approx(3.5, rel=0.2)
    assert (
        compute_mean("cost", policy="weighted") < baseline
        and compute_mean("seconds", policy="weighted") < 16 * 60
    )


def test_half_width_uses_students_t():
    assert (compute_half_width([1.0]), compute_half_width([1.0, 2.0, 3.0])) == (
        None,
        pytest.approx(4.303 / 3**0.5, rel=1e-3),
    )


@given(*[st.floats(0.1, 10)] * 2, st.floats(1, 999), st.floats(1, 9999))
def test_equation_1_matches_difference_of_hourly_costs(price, slowdown, size, iops):
    choice = choose_disk(price, slowdown, size, iops, 0.1, 0.125, 0.065)
    gp2, io1 = price + size * 0.1 / 730, price + (size * 0.125 + iops * 0.065) / 730
    assert choice.margin == pytest.approx(slowdown * gp2 - io1, abs=1e-9)
    assert choice.break_even_slowdown == pytest.approx(io1 / gp2)
