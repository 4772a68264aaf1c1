"""The `auto` policy, in simulated markets with a known best fleet."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits_optimizer.config import PolicyOptions
from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    Interruption,
    JobProgress,
    SpotPrice,
)
from spits_optimizer.policies import build_policy
from spits_optimizer.providers.aws.instance_types import COREMARK_BY_FAMILY
from spits_optimizer.report.history import format_measured_speeds_csv
from spits_optimizer.simulator.readers.instance_tables import read_speeds
from spits_optimizer.simulator.run import simulate_run
from spits_optimizer.simulator.scenario_loader import load_scenario
from tests.optimizer.harness import FleetHarness
from tests.simulator.scenarios import create_scenario

VCPUS_BY_SIZE = {"2xlarge": 8, "4xlarge": 16, "16xlarge": 64}
FAMILIES = ["c5", "m5", "c6i", "c6a", "c7g"]
AUTO_POLICY = build_policy(PolicyOptions())
PAPER_SCENARIO = load_scenario("paper")


def create_market(
    directory,
    hours=1.0,
    speed_factors=(),
    scaling=1.0,
    price_factors=(),
    families=FAMILIES,
    **settings,
):
    """Create a market in which CoreMark per dollar is equal for all types.

    `speed_factors` and `price_factors` scale the true speeds and the prices, by family.
    """
    catalog, prices = ["type,vcpus,price,speed"], ["type,zone,price"]
    for family in families:
        coremark = COREMARK_BY_FAMILY.get(family, 20)
        for size, vcpus in VCPUS_BY_SIZE.items():
            price = vcpus * coremark / 1000 * dict(price_factors).get(family, 1)
            speed = coremark * dict(speed_factors).get(family, 1) * 16 * (vcpus / 16) ** scaling
            catalog.append(f"{family}.{size},{vcpus},{3 * price},{speed}")
            prices += [f"{family}.{size},a,{price}", f"{family}.{size},b,{1.1 * price}"]
    files = {"catalog.csv": "\n".join(catalog), "prices.csv": "\n".join(prices)}
    settings = {"instances": 12, "noise": 0.02, "work": hours * 3600 * 12 * 64 * 20} | settings
    return create_scenario(
        directory, files | settings.pop("files", {}), speeds='"catalog.csv"', **settings
    )


def list_launch_events(entries):
    return [event for entry in entries for event in entry.events if event.kind == "launched"]


def get_final_families(result):
    return {instance_type.partition(".")[0] for instance_type in result.final_fleet}


def list_warnings(entries):
    return [(entry.time - entries[0].time, text) for entry in entries for text in entry.warnings]


@pytest.mark.parametrize("best_family", ["c6a", "c7g", "m5", "q9z"])
def test_finds_best_family_including_unknown_family(tmp_path, best_family):
    resolved = create_market(tmp_path, 3, {best_family: 1.4}, families=[*FAMILIES, "q9z"])
    result, entries = simulate_run(resolved, 0)
    assert get_final_families(result) == {best_family} and result.excess < 0.04
    assert all("$" in event.reason for event in list_launch_events(entries))


def test_selects_small_instances_when_job_does_not_scale(tmp_path):
    result, _ = simulate_run(create_market(tmp_path, 0.5, scaling=0), 0)
    assert (
        all(instance_type.endswith(".2xlarge") for instance_type in result.final_fleet)
        and result.excess < 0.2
    )


@pytest.mark.long
def test_skips_dominated_types_and_probes_more_on_longer_job(tmp_path):
    def get_launched_families(hours):
        resolved = create_market(tmp_path, hours, price_factors={"c6a": 1.5, "c7g": 9})
        return {
            event.type.partition(".")[0]
            for event in list_launch_events(simulate_run(resolved, 0)[1])
        }

    short, long = get_launched_families(0.05), get_launched_families(40)
    assert short <= long and "c7g" not in long and "c6a" in long


def test_prior_speeds_in_any_unit_avoid_probes(tmp_path):
    speeds = create_market(tmp_path, speed_factors={"c6a": 1.6}).phases[0][1]
    table = "type,speed\n" + "".join(
        f"{instance_type},{1000 * speed}\n" for instance_type, speed in speeds.items()
    )
    resolved = create_market(
        tmp_path, speed_factors={"c6a": 1.6}, prior='"last.csv"', files={"last.csv": table}
    )
    assert {event.type[:3] for event in list_launch_events(simulate_run(resolved, 0)[1])} == {"c6a"}


@pytest.mark.parametrize(
    "settings",
    [
        {
            "phases": "[{after = 0.2, factor = 0.3}, {after = 0.4, factor = 2}, "
            "{after = 0.7, factor = 0.5}]"
        },
        {"drift": 0.3},
        {"tasks": 72},
    ],
    ids=["phases", "drift", "40-minute tasks"],
)
@pytest.mark.long
def test_changing_workload_causes_no_churn(tmp_path, settings):
    for seed in range(3):
        result, entries = simulate_run(create_market(tmp_path, 4, {"c6i": 1.15}, **settings), seed)
        late_launches = [
            event for event in list_launch_events(entries) if event.time - entries[0].time > 7200
        ]
        probes = [event for event in late_launches if event.reason.startswith("A probe")]
        # After the search: a few probes with their successors, and at most one move of the fleet.
        assert len(list_launch_events(entries)) <= 4 * 12 and len(probes) <= 8, seed
        assert len(late_launches) <= 2 * len(probes) + 12, seed
        assert result.work_lost < 0.01


def test_heavy_tailed_task_times_cause_no_churn():
    harness, rng = FleetHarness(policy="auto", instances=8), random.Random(0)
    harness.progress = JobProgress(seconds_left=None)

    def reconcile_with_noisy_rates():
        for instance_id, heartbeat in harness.provider.reported_heartbeats.items():
            if heartbeat.rate_mean:
                rate = heartbeat.rate_mean * rng.lognormvariate(0, 0.3)
                harness.provider.reported_heartbeats[instance_id] = replace(
                    heartbeat, rate_mean=rate, rate_stddev=0.4 * rate
                )
        harness.run_minutes(1)

    for _ in range(300):
        reconcile_with_noisy_rates()
    assert (
        len(
            [
                instance
                for instance in harness.list_launched_workers()
                if instance.launched_at > harness.now - 4 * 3600
            ]
        )
        <= 4
    )
    assert harness.list_worker_pools().count("c.fast@a") >= 7


def test_measured_speeds_are_normalized_across_phases(tmp_path):
    resolved = create_market(
        tmp_path, 2, {"c6a": 1.3}, phases="[{after = 0.1, factor = 0.2}]", noise=0
    )
    (csv_path := tmp_path / "measured.csv").write_text(
        format_measured_speeds_csv(simulate_run(resolved, 0)[1])
    )
    ratios = [
        speed / resolved.phases[0][1][instance_type]
        for instance_type, speed in read_speeds(csv_path).items()
    ]
    assert len(ratios) > 3 and max(ratios) == pytest.approx(min(ratios), rel=0.01)


def test_follows_phase_that_changes_ranking(tmp_path):
    later_speeds = create_market(tmp_path, speed_factors={"c6i": 0.4, "c7g": 1.2}).phases[0][1]
    table = "type,speed\n" + "".join(
        f"{instance_type},{speed}\n" for instance_type, speed in later_speeds.items()
    )
    phases = '[{after = 0.3, speeds = "later.csv"}]'
    resolved = create_market(tmp_path, 6, {"c6i": 1.3}, phases=phases, files={"later.csv": table})
    assert "c6i" not in get_final_families(simulate_run(resolved, 0)[0])


def iter_minute_plans(rates, **snapshot_fields):
    """Yield the plans for one type in two zones. `rates` has each minute's instance rates."""
    state, prices = {}, (SpotPrice("c5.xlarge", "a", 1.0), SpotPrice("c5.xlarge", "b", 1.01))
    for minute, minute_rates in enumerate(rates):
        fleet = (
            InstanceSnapshot(
                f"i-{index}",
                "c5.xlarge",
                "a",
                1.0,
                rate,
                rate / 100,
                age_seconds=60,
                busy_fraction=1,
            )
            for index, rate in enumerate(minute_rates)
        )
        plan, state = AUTO_POLICY(
            FleetSnapshot(tuple(fleet), prices, time=60.0 * minute, **snapshot_fields), state
        )
        assert json.loads(json.dumps(state)) == state
        yield plan


def test_terminates_slow_instance_but_ignores_slow_phase():
    steady, slow_phase = ([[rate + minute] * 5 for minute in range(5)] for rate in (1000, 300))
    assert not any(
        plan.swaps or plan.terminations for plan in iter_minute_plans(steady + slow_phase)
    )
    *_, last = iter_minute_plans([[1000 + minute] * 4 + [600 + minute] for minute in range(5)])
    assert [termination.instance_id for termination in last.terminations] == ["i-4"]


def test_interruptions_raise_effective_pool_cost():
    interruptions = tuple(Interruption("c5.xlarge", "a", 600.0 * index) for index in range(6))
    zones = [
        next(iter_minute_plans([[9]], missing_instance_count=1, interruptions=history))
        .launches[0]
        .zone
        for history in ((), interruptions)
    ]
    assert zones == ["a", "b"]


def test_steady_interruptions_of_large_fleet_cause_no_churn():
    overrides = {
        "instances": 100,
        "surge": None,
        "work": 30 * PAPER_SCENARIO.scenario.work,
        "tasks": 10**6,
    }
    result, _ = simulate_run(PAPER_SCENARIO, 0, interruptions_per_hour=0.2, **overrides)
    assert result.interruptions > 15 and result.swaps < 2 * result.interruptions


@pytest.mark.parametrize(("change_time", "expects_swaps"), [("00:20", True), ("00:58", False)])
def test_changes_zone_only_if_saving_repays_boot(tmp_path, change_time, expects_swaps):
    prices = "time,zone,type,price\n2023-06-01,a,c.fast,1\n2023-06-01,b,c.fast,1.2\n"
    resolved = create_scenario(
        tmp_path, {"prices.csv": prices + f"2023-06-01T{change_time},b,c.fast,0.8\n"}, surge=4
    )
    assert simulate_run(resolved, 0)[0].swaps == 4 * expects_swaps


def test_defers_launches_until_first_rates_despite_long_boot(tmp_path):
    resolved = create_market(tmp_path, 0.5, {"c6a": 4}, instances=60, boot='"5m"')
    launched = [
        event.type.partition(".")[0] for event in list_launch_events(simulate_run(resolved, 0)[1])
    ]
    assert len(launched) - launched.count("c6a") < 12 < launched.count("c6a")


@pytest.mark.parametrize("interval", ['"1m"', '"1h"'])
def test_does_not_defer_launches_for_long_tasks(tmp_path, interval):
    _, entries = simulate_run(create_market(tmp_path, 4, tasks=72, interval=interval), 0)
    assert 0 < list_launch_events(entries)[11].time - entries[0].time <= 300


def test_no_swap_when_no_work_remains():
    fleet = tuple(
        InstanceSnapshot(instance_type, f"{instance_type}.xlarge", "a", 1.0, rate, 0.1)
        for instance_type, rate in (("c5", 9), ("m5", 1))
    )
    progress = JobProgress(completed_tasks=2, total_tasks=2, units=2, seconds_left=0)
    assert not AUTO_POLICY(FleetSnapshot(fleet, progress=progress), {})[0].swaps


@pytest.mark.parametrize(("seconds_left", "expects_swaps"), [(4000.0, True), (320.0, False)])
def test_faster_type_repays_long_boot_although_it_shortens_job(seconds_left, expects_swaps):
    """On the fast type the longer job has 500 s to go, and a boot takes 300 s."""
    rates = {"c5.xlarge": 800.0, "m5.xlarge": 100.0}
    types = ["c5.xlarge", *["m5.xlarge"] * 99]
    fleet = (
        InstanceSnapshot(
            f"i-{index}", instance_type, "a", 1.0, rates[instance_type], 1.0, busy_fraction=1
        )
        for index, instance_type in enumerate(types)
    )
    progress = JobProgress(
        completed_tasks=1, total_tasks=2, units=10_000 * seconds_left, seconds_left=seconds_left
    )
    plan, _ = AUTO_POLICY(FleetSnapshot(tuple(fleet), progress=progress, boot_seconds=300), {})
    assert len(plan.swaps) == 99 * expects_swaps


@pytest.mark.long
@pytest.mark.parametrize("surge", [0, 3])
def test_full_pool_causes_no_repeated_replacement(tmp_path, surge):
    capacity = '{"c6a.*" = 1}'
    resolved = create_market(tmp_path, 12, {"c6a": 1.5}, capacity=capacity, surge=surge)
    _, entries = simulate_run(resolved, 0)
    late_launches = [
        event for event in list_launch_events(entries) if event.time - entries[0].time > 7200
    ]
    assert len(late_launches) < (8 if surge else 48)


def test_fleet_shrinks_as_task_queue_empties(tmp_path):
    resolved = create_scenario(tmp_path, types='["c.fast"]', tasks=5)
    shrinking, kept = simulate_run(resolved, 0)[0], simulate_run(resolved, 0, policy="none")[0]
    assert shrinking.seconds == pytest.approx(kept.seconds) and shrinking.final_fleet == {
        "c.fast": 1
    }
    assert shrinking.cost < 0.67 * kept.cost


def test_learns_speeds_without_job_progress():
    harness = FleetHarness(policy="auto", head=False, instances=6)
    harness.speeds["m.fair"] = 160
    harness.run_minutes(40)
    assert (
        harness.list_worker_pools() == ["m.fair@a"] * 6
        and len(harness.list_launched_workers()) <= 12
    )


def test_weight_speed_trades_cost_for_time(tmp_path):
    resolved = create_market(tmp_path, scaling=0.8)
    default_result, weighted_result = (
        simulate_run(resolved, 0)[0],
        simulate_run(resolved, 0, weight_speed=0.5)[0],
    )
    assert (
        weighted_result.seconds < default_result.seconds / 3
        and weighted_result.cost > default_result.cost
    )


def test_deadline_selects_cheapest_feasible_fleet(tmp_path):
    resolved = create_market(tmp_path, scaling=0.8, families=["c6i"])
    results = {hours: simulate_run(resolved, 0, deadline=3600 * hours)[0] for hours in (2, 6, 12)}
    assert results[2].cost > 1.05 * results[6].cost > 1.05**2 * results[12].cost
    assert results[12].excess < 0.1
    assert all(result.seconds < 3600 * hours for hours, result in results.items())


def test_probe_meets_deadline_that_initial_estimate_misses(tmp_path):
    resolved = create_market(
        tmp_path, speed_factors={"c7g": 0.1}, price_factors={"c7g": 0.8}, deadline='"3h"'
    )
    result, entries = simulate_run(resolved, 0, instances=8)
    assert (
        list_launch_events(entries)[0].type.startswith("c7g")
        and "cannot" in list_warnings(entries)[0][1]
    )
    assert result.seconds < 3 * 3600 and "c7g" not in get_final_families(result)


def test_tenth_of_fleet_probes_initially_under_deadline(tmp_path):
    _, entries = simulate_run(create_market(tmp_path, 4, instances=25, deadline='"6h"'), 0)
    first = [event.reason.startswith("A probe") for event in list_launch_events(entries[:1])]
    assert (len(first), sum(first)) == (25, 2)


def test_waits_for_spot_then_falls_back_to_on_demand(tmp_path):
    result, entries = simulate_run(create_scenario(tmp_path, no_capacity=1, deadline='"3h"'), 0)
    assert result.state == "done" and 2 * 3600 < result.seconds < 3 * 3600
    assert not any(event.spot for event in list_launch_events(entries))


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [({"deadline": '"30m"'}, "deadline cannot"), ({"max_cost": 2}, "max_cost cannot")],
)
def test_warns_early_of_infeasible_deadline_or_budget(tmp_path, settings, phrase):
    elapsed_seconds, text = list_warnings(
        simulate_run(create_scenario(tmp_path, **settings), 0)[1]
    )[0]
    assert phrase in text and elapsed_seconds <= 300


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.integers(1, 20),
    st.sampled_from([None, 0]),
    st.sampled_from([0.0, 3.0]),
    st.sampled_from([None, 600.0, 7200.0]),
    st.sampled_from([None, 100]),
    st.sampled_from([7, 20000]),
)
def test_finishes_any_job_within_fleet_limits(seed, size, surge, rate, deadline, quota, tasks):
    work = PAPER_SCENARIO.scenario.work * size / 30 / (1 if tasks > 7 else 20)
    overrides = {
        "instances": size,
        "surge": surge,
        "deadline": deadline,
        "quota": quota,
        "tasks": tasks,
    }
    resolved = replace(
        PAPER_SCENARIO, scenario=replace(PAPER_SCENARIO.scenario, work=work, **overrides)
    )
    result, entries = simulate_run(resolved, seed, interruptions_per_hour=rate, no_capacity=0.2)
    assert result.state == "done"
    assert (
        max(sum(sample.instance_count for sample in entry.types) for entry in entries)
        <= size + resolved.scenario.max_surge
    )


@pytest.mark.parametrize(
    "settings",
    [{"tasks": 24}, {"surge": 0}, {"interval": '"1h"'}, {"quota": 64}, {"slots": '"vcpus"'}],
    ids=lambda settings: next(iter(settings)),
)
def test_meets_deadline_that_is_feasible_on_demand(tmp_path, settings):
    result, _ = simulate_run(create_market(tmp_path, scaling=0.9, deadline='"150m"', **settings), 0)
    assert result.state == "done" and result.seconds < 9000


def test_waiting_for_unavailable_spot_causes_no_churn(tmp_path):
    result, entries = simulate_run(create_scenario(tmp_path, no_capacity=1, deadline='"20h"'), 0)
    assert result.seconds < 20 * 3600 and len(list_launch_events(entries)) <= 3 * 4


@pytest.mark.long
def test_wrong_prior_is_corrected_on_long_job(tmp_path):
    speeds = create_market(tmp_path, speed_factors={"c7g": 3}).phases[0][1]
    table = "type,speed\n" + "".join(
        f"{instance_type},{speed}\n" for instance_type, speed in speeds.items()
    )
    resolved = create_market(
        tmp_path, 10, {"c6a": 2}, prior='"last.csv"', files={"last.csv": table}
    )
    assert get_final_families(simulate_run(resolved, 0)[0]) == {"c6a"}


def test_unresponsive_instance_is_not_replaced():
    busy_instance = InstanceSnapshot(
        "i-0", "c5.xlarge", "a", 1.0, 9.0, 0.1, age_seconds=900, busy_fraction=1
    )
    unresponsive_instance = InstanceSnapshot("i-1", "d2.xlarge", "a", 9.0, age_seconds=900)
    for progress in (
        None,
        JobProgress(completed_tasks=8, total_tasks=10, units=8, running_tasks=2),
    ):
        plan, _ = AUTO_POLICY(
            FleetSnapshot((busy_instance, unresponsive_instance), progress=progress), {}
        )
        assert "i-1" not in str((plan.swaps, plan.terminations))
