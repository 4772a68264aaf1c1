import math
from dataclasses import replace

import pytest

from spits_optimizer.config import FleetConfig
from spits_optimizer.model import (
    InstanceTypeSpec,
    JobProgress,
    LaunchAction,
    ScalingPlan,
    SwapAction,
    TerminateAction,
)
from spits_optimizer.provider import ConfigurationError, ProviderError, QuotaExceededError
from spits_optimizer.providers.in_memory import InMemoryProvider, InMemoryStateStore
from spits_optimizer.reconcile.reconciler import DryRunReconciler, Reconciler
from tests.optimizer.harness import FleetHarness

INITIAL_POOLS = ["c.fast@a", "m.fair@a", "r.slow@a"]


def start_working_fleet(**settings):
    """Return a harness whose initial instances are all working, before any swap."""
    harness = FleetHarness(**settings | {"policy": "none"})
    harness.run_minutes(2 + harness.provider.listing_lag_seconds // 60)
    harness.update_settings(policy=settings.get("policy", "batch"))
    return harness


def find_worker_id(harness, instance_type):
    return next(
        instance.id for instance in harness.list_workers() if instance.type == instance_type
    )


def test_fleet_starts_with_initial_types_and_ranks_by_measured_work_per_dollar():
    harness = FleetHarness()
    harness.reconcile_once()
    assert harness.list_worker_pools() == INITIAL_POOLS
    harness.run_minutes(10)
    assert harness.list_worker_pools() == ["c.fast@a"] * 3
    assert len(harness.list_launched_workers()) == 5
    assert harness.peak_worker_count == 4
    assert all("units per dollar" in event.reason for event in harness.list_events("launched")[3:])


def test_initial_types_are_cycled():
    harness = FleetHarness(instances=5, initial=("r.slow", "m.fair"))
    harness.reconcile_once()
    assert harness.list_worker_pools() == ["m.fair@a"] * 2 + ["r.slow@a"] * 3


def test_swapped_instance_works_until_replacement_heartbeat_and_is_replaced_once():
    harness = start_working_fleet(policy="single", surge=3, interval=600)
    replaced_id = find_worker_id(harness, "r.slow")
    harness.boot_seconds, harness.drain_seconds = 300, 100
    harness.update_settings(interval=60)
    harness.run_minutes(5)
    assert replaced_id in find_worker_id(harness, "r.slow")
    assert harness.store.read_directives().drain_ids == ()
    harness.run_minutes(2)
    assert replaced_id in harness.store.read_directives().drain_ids
    assert harness.provider.actual_instances[replaced_id].state == "up"
    harness.run_minutes(1)
    assert harness.provider.actual_instances[replaced_id].state == "ended"
    assert [event.replaces for event in harness.list_events("launched")].count(replaced_id) == 1


@pytest.mark.parametrize(("busy_fraction", "minutes"), [(None, 6), (1 / 64, 6), (1.0, 13)])
def test_drain_times_out_when_redoing_tasks_is_cheaper(busy_fraction, minutes):
    harness = start_working_fleet(policy="single")
    replaced_id = find_worker_id(harness, "r.slow")
    harness.drain_seconds, harness.busy_fraction = 10_000, busy_fraction
    harness.progress = replace(harness.progress, task_seconds=200)
    harness.run_minutes(minutes)
    assert harness.provider.actual_instances[replaced_id].state == "up"
    harness.run_minutes(1)
    assert "redoing" in harness.list_events("ended")[0].reason


def test_zero_surge_terminates_before_launching():
    harness = start_working_fleet(surge=0)
    harness.reconcile_once()
    assert harness.list_worker_pools() == ["c.fast@a"] * 3
    assert harness.peak_worker_count == 3


def test_swaps_wait_for_interval_but_replacements_do_not():
    harness = FleetHarness(policy="single", interval=300)
    harness.run_minutes(3)
    harness.provider.end_instance(find_worker_id(harness, "m.fair"), "interrupted")
    harness.run_minutes(2)
    assert harness.list_worker_pools() == ["c.fast@a", "c.fast@a", "r.slow@a"]
    harness.reconcile_once()
    assert len(harness.list_workers()) == 4


def test_capacity_error_falls_back_to_next_zone_then_next_type_in_one_iteration():
    harness = start_working_fleet(
        instances=4, initial=("c.fast", "m.fair", "r.slow", "r.slow"), surge=4, batch=0.5
    )
    harness.provider.capacity = {("c.fast", "a"): 1, ("c.fast", "b"): 1}
    harness.reconcile_once()
    assert [(worker.type, worker.zone) for worker in harness.list_launched_workers()[4:]] == [
        ("c.fast", "b"),
        ("m.fair", "a"),
    ]
    harness.provider.capacity = {}
    harness.run_minutes(4)
    assert len(harness.list_launched_workers()) == 6
    harness.run_minutes(15)
    assert {instance.type for instance in harness.list_workers()} == {"c.fast"}


def test_fleet_warns_and_recovers_when_no_pool_has_capacity():
    harness = FleetHarness(policy="none")
    harness.provider.capacity = dict.fromkeys(harness.provider.prices, 0)
    assert "3 instances short" in harness.run_minutes(1).warnings[0]
    harness.provider.capacity = {}
    harness.run_minutes(6)
    assert harness.list_worker_pools() == INITIAL_POOLS


def test_known_quota_is_respected_and_filled_with_smaller_types():
    harness = FleetHarness(quota=12, policy="none")
    assert "quota" in harness.run_minutes(3).warnings[0]
    assert harness.list_worker_pools() == ["c.fast@a", "r.slow@a"]


def test_swap_exceeding_quota_is_deferred():
    harness = start_working_fleet(quota=20)
    assert "quota" in harness.run_minutes(2).deferred_actions[0]
    assert harness.list_worker_pools() == INITIAL_POOLS


def test_quota_error_backs_off_all_launches_and_warns(monkeypatch):
    harness, attempts = FleetHarness(quota=100, policy="none"), []
    harness.provider.external_vcpus = 100
    launch = harness.provider.launch_instances
    monkeypatch.setattr(
        harness.provider, "launch_instances", lambda request: attempts.append(1) or launch(request)
    )
    assert "quota" in harness.run_minutes(60).warnings[0]
    assert len(attempts) == 5
    harness.provider.external_vcpus = 0
    harness.run_minutes(35)
    assert len(harness.list_workers()) == 3


def test_interruption_notice_launches_one_replacement_and_leaves_termination_to_provider():
    harness = start_working_fleet(policy="none")
    interrupted_id = find_worker_id(harness, "c.fast")
    for _ in range(2):
        harness.reconcile_once(
            (interrupted_id, "interruption"), ("i-of-another-run", "interruption")
        )
    assert harness.list_worker_pools() == sorted([*INITIAL_POOLS, "c.fast@b"])
    assert harness.store.read_directives().drain_ids == (interrupted_id,)
    harness.run_minutes(2)
    assert harness.provider.actual_instances[interrupted_id].state == "up"
    harness.provider.end_instance(interrupted_id, "interrupted")
    harness.run_minutes(2)
    assert len(harness.list_launched_workers()) == 4
    assert len(harness.store.read_state().interruptions) == 1


def test_rebalance_notice_swaps_into_another_pool():
    harness = start_working_fleet(policy="none")
    at_risk_id = find_worker_id(harness, "m.fair")
    harness.reconcile_once((at_risk_id, "rebalance"))
    harness.reconcile_once((at_risk_id, "rebalance"))
    assert harness.store.read_directives().drain_ids == ()
    harness.run_minutes(4)
    assert harness.list_worker_pools() == ["c.fast@a", "m.fair@b", "r.slow@a"]
    assert len(harness.list_launched_workers()) == 4


def test_repeatedly_interrupted_pool_backs_off_exponentially():
    harness = FleetHarness(instances=1, types=("c.fast",), policy="cheapest")
    for _ in range(240):
        harness.run_minutes(1)
        for instance in harness.list_workers():
            if instance.zone == "a":
                harness.provider.end_instance(instance.id, "interrupted")
    assert (
        len([instance for instance in harness.list_launched_workers() if instance.zone == "a"]) <= 8
    )


def test_oscillating_prices_cause_no_churn():
    harness = FleetHarness(instances=1, types=("c.fast",), policy="cheapest")
    for minute in range(60):
        harness.provider.prices["c.fast", "a"] = 1.0 if minute % 4 < 2 else 1.2
        harness.run_minutes(1)
    assert 2 <= len(harness.list_launched_workers()) <= 7


def test_swap_within_same_pool_is_rejected():
    harness = start_working_fleet()
    swap = SwapAction(find_worker_id(harness, "m.fair"), "m.fair", "a", "why not", gain=9)
    entry = harness.create_reconciler(
        policy=lambda _, policy_state: (ScalingPlan((swap,)), policy_state)
    ).reconcile_once()
    assert "in the same pool" in entry.deferred_actions[0]
    assert len(harness.list_launched_workers()) == 3


def test_swap_must_repay_boot_time_before_job_ends():
    harness = start_working_fleet(surge=3)
    harness.progress = JobProgress(seconds_left=150)
    harness.advance_clock(10)
    assert "would not repay" in harness.reconcile_once().deferred_actions[0]
    assert [event.replaces for event in harness.list_events("launched")[3:]] == [
        find_worker_id(harness, "r.slow")
    ]


def test_broken_image_keeps_healthy_workers_and_limits_launches():
    harness = start_working_fleet(instances=12, surge=3, boot_timeout=300)
    healthy_ids = {instance.id for instance in harness.list_workers()}
    harness.boot_fails_from = harness.now
    harness.run_minutes(240)
    assert healthy_ids <= {instance.id for instance in harness.list_workers()}
    assert len(harness.list_launched_workers()) - 12 <= 12
    assert any(
        "check the image" in warning
        for entry in harness.store.read_history()
        for warning in entry.warnings
    )
    harness.boot_fails_from = math.inf
    harness.run_minutes(90)
    assert harness.list_worker_pools() == ["c.fast@a"] * 12


def test_persistent_boot_failure_terminates_fleet():
    harness = FleetHarness(boot_timeout=300)
    harness.boot_fails_from = 1
    assert harness.run_minutes(35).phase == "no_boot"
    assert harness.provider.list_running_instances() == []
    assert len(harness.list_launched_workers()) == 5


def test_metrics_outage_causes_no_swap_or_termination():
    harness = start_working_fleet(boot_timeout=300)
    harness.metrics_available = False
    harness.advance_clock(310)
    harness.provider.end_instance(find_worker_id(harness, "m.fair"), "interrupted")
    assert all(
        phrase in str(harness.run_minutes(30).warnings)
        for phrase in ("stopped reporting", "no progress")
    )
    assert len(harness.list_launched_workers()) == 4
    assert len(harness.list_workers()) == 3


def test_unlisted_new_instance_is_not_replaced():
    harness = FleetHarness(listing_lag_seconds=240, policy="none")
    harness.run_minutes(10)
    assert harness.list_worker_pools() == INITIAL_POOLS
    assert len(harness.list_launched_workers()) == 3


def test_instances_are_adopted_after_state_loss():
    harness = start_working_fleet(policy="none")
    harness.store = type(harness.store)()
    harness.run_minutes(2)
    assert set(harness.store.read_state().instances) == {
        instance.id for instance in harness.provider.list_running_instances()
    }
    assert len(harness.list_launched_workers()) == 3
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())


def test_scale_down_drains_least_efficient_workers():
    harness = start_working_fleet(policy="none")
    harness.update_settings(instances=1)
    harness.run_minutes(2)
    assert harness.list_worker_pools() == ["c.fast@a"]


def test_stopped_worker_is_terminated_and_replaced():
    harness = start_working_fleet(policy="none")
    harness.run_minutes(6)
    stopped_id = find_worker_id(harness, "m.fair")
    harness.provider.end_instance(stopped_id, "stopped")
    harness.reconcile_once()
    assert harness.provider.actual_instances[stopped_id].state == "ended"
    assert harness.list_worker_pools() == INITIAL_POOLS


def test_finished_job_terminates_workers_and_keeps_head_until_saved():
    harness = start_working_fleet()
    harness.progress = JobProgress("saving")
    harness.run_minutes(30)
    assert [instance.id for instance in harness.provider.list_running_instances()] == [
        harness.head_id
    ]
    harness.progress = JobProgress("done")
    assert harness.run_minutes(2).phase == "done"
    assert harness.provider.list_running_instances() == []
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())


def test_head_loss_terminates_workers_and_new_head_resumes_with_same_budget():
    harness = start_working_fleet(policy="none")
    harness.provider.end_instance(harness.head_id)
    assert harness.run_minutes(1).phase == "head_lost"
    assert harness.provider.list_running_instances() == []
    harness.run_minutes(200)
    harness.provider.add_head("t.head", "a")
    harness.run_minutes(3)
    assert harness.list_worker_pools() == INITIAL_POOLS
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())


def test_stopped_head_is_kept_and_fleet_resumes_when_it_restarts():
    harness = start_working_fleet(policy="none")
    harness.provider.end_instance(harness.head_id, "stopped")
    assert harness.run_minutes(200).phase == "head_lost"
    assert not harness.list_workers()
    head = harness.provider.actual_instances[harness.head_id]
    assert head.state == "stopped"
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())
    harness.provider.actual_instances[harness.head_id] = replace(
        head, state="up", launched_at=harness.now, ended_at=None
    )
    assert harness.run_minutes(10).phase == "running"
    assert harness.list_worker_pools() == INITIAL_POOLS


def test_estimated_price_is_reported_and_corrected():
    harness = FleetHarness()
    prices, harness.provider.on_demand_prices = harness.provider.on_demand_prices, {}
    assert "is counted at" in harness.run_minutes(5).warnings[0]
    harness.provider.on_demand_prices = prices | {"t.head": 4.0}
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())


def test_nothing_is_launched_before_head_exists():
    harness = FleetHarness(max_cost_per_day=50.0)
    harness.update_settings(head=True)
    assert harness.run_minutes(3).phase == "waiting"
    assert harness.list_launched_workers() == []


def test_auto_scaling_group_instance_suspends_launches_and_is_never_terminated():
    harness = start_working_fleet()
    autoscaled = harness.provider.add_instance("r.slow", "a", spot=True)
    harness.provider.actual_instances[autoscaled.id] = replace(autoscaled, scaling_group="web")
    assert "Auto Scaling group web" in harness.run_minutes(3).warnings[0]
    assert len(harness.list_launched_workers()) == 4
    harness.provider.end_instance(harness.head_id)
    harness.reconcile_once()
    assert [instance.id for instance in harness.provider.list_running_instances()] == [
        autoscaled.id
    ]


def test_plan_can_launch_on_demand_and_terminate():
    harness = start_working_fleet(policy="none")
    harness.provider.on_demand_prices["c.fast"] = 3.0
    plan = ScalingPlan(
        (),
        (LaunchAction("c.fast", "b", "deadline", spot=False),),
        (TerminateAction(find_worker_id(harness, "r.slow"), "slow"),),
    )
    for _ in range(2):
        harness.create_reconciler(
            policy=lambda _, policy_state: (plan, policy_state)
        ).reconcile_once()
        harness.advance_clock(60)
    assert [(worker.type, worker.spot) for worker in harness.list_workers()] == [
        ("c.fast", True),
        ("m.fair", True),
        ("c.fast", False),
    ]
    assert harness.list_events("launched")[-1].price == 3.0


def test_pause_suspends_launches_but_renews_run_lease():
    harness = start_working_fleet()
    harness.create_reconciler().set_paused(True)
    harness.run_minutes(30)
    assert harness.list_worker_pools() == INITIAL_POOLS
    assert len(harness.list_launched_workers()) == 3
    harness.create_reconciler().set_paused(False)
    harness.run_minutes(8)
    assert harness.list_worker_pools() == ["c.fast@a"] * 3


def test_dry_run_reports_actions_without_applying_them():
    harness = start_working_fleet()
    before = (
        harness.store.read_state(),
        harness.store.read_history(),
        dict(harness.provider.actual_instances),
    )
    entry = DryRunReconciler(
        harness.fleet, harness.provider, harness.provider, harness.store, lambda: harness.now
    ).reconcile_once()
    assert [event.replaces for event in entry.events] == [find_worker_id(harness, "r.slow")]
    assert (
        harness.store.read_state(),
        harness.store.read_history(),
        harness.provider.actual_instances,
    ) == before


def test_every_iteration_appends_history_entry():
    harness = start_working_fleet()
    harness.run_minutes(3)
    history = harness.store.read_history()
    assert [(entry.number, entry.format) for entry in history] == [
        (number, 1) for number in range(1, 6)
    ]
    assert [(sample.type, sample.units_per_dollar) for sample in history[1].types][2] == (
        "r.slow",
        90_000,
    )


def test_adopted_instance_is_charged_from_approximate_tag_time():
    harness = FleetHarness(max_cost=5.0, max_time=7200)
    harness.now += 3 * 86400
    assert harness.run_minutes(5).phase == "running"
    assert harness.list_workers()


def test_workers_crashing_after_first_heartbeat_limit_launches():
    harness = FleetHarness(instances=8, head=False)
    for _ in range(120):
        harness.reconcile_once()
        harness.advance_clock(20)
        for instance in harness.list_workers():
            if harness.now - instance.launched_at >= 80:
                harness.provider.end_instance(instance.id)
        harness.advance_clock(40)
    assert len(harness.list_launched_workers()) <= 8 + 8


@pytest.mark.parametrize("policy", ["batch", "cheapest"])
@pytest.mark.parametrize("failure", ["no boot", "separate quota", "denied"])
def test_unusable_type_falls_back_to_other_types(monkeypatch, failure, policy):
    harness = FleetHarness(instances=1, types=("g.gpu", "m.fair"), policy=policy, head=False)
    harness.provider.specs["g.gpu"] = InstanceTypeSpec("g.gpu", 8)
    harness.provider.prices |= {("g.gpu", "a"): 0.5, ("g.gpu", "b"): 0.5}
    launch, simulate_agent = harness.provider.launch_instances, harness.simulate_agent

    def launch_or_fail(request):
        if request.type == "g.gpu" and failure != "no boot":
            raise (
                QuotaExceededError("No.")
                if failure == "separate quota"
                else ConfigurationError("No.")
            )
        return launch(request)

    monkeypatch.setattr(harness.provider, "launch_instances", launch_or_fail)
    monkeypatch.setattr(
        harness,
        "simulate_agent",
        lambda instance: instance.type == "g.gpu" or simulate_agent(instance),
    )
    harness.run_minutes(25)
    assert "m.fair@a" in harness.list_worker_pools()


def test_shared_quota_is_filled_with_smaller_type():
    harness = FleetHarness(instances=1, quota=100)
    harness.provider.external_vcpus = 94
    harness.run_minutes(4)
    assert harness.list_worker_pools() == ["r.slow@a"]


def test_headless_fleet_stays_headless_when_cost_limit_changes():
    harness = FleetHarness(max_cost=None, max_cost_per_day=50.0, policy="none")
    harness.run_minutes(15)
    harness.update_settings(max_cost=50.0, max_cost_per_day=None)
    assert harness.run_minutes(2).phase == "running"
    assert len(harness.list_launched_workers()) == len(harness.list_workers()) == 3


def test_exited_workers_not_replaced_when_remaining_time_below_boot_time():
    harness = FleetHarness(policy="none")
    harness.progress = JobProgress(seconds_left=20)
    harness.advance_clock(10)
    harness.run_minutes(10)
    for instance in harness.list_workers():
        harness.provider.end_instance(instance.id)
    harness.run_minutes(3)
    assert not harness.list_workers()
    harness.run_minutes(1)  # The job did not finish, so the workers are replaced.
    assert harness.list_worker_pools() == INITIAL_POOLS


def test_missing_spot_prices_cause_warning():
    harness = FleetHarness()
    harness.provider.prices.clear()
    assert "spot price" in harness.reconcile_once().warnings[0]


@pytest.mark.parametrize("failing_queries", ["all", "priced"])
def test_offer_lookup_failure_warns_and_still_accrues_overhead(monkeypatch, failing_queries):
    harness = start_working_fleet(policy="none")
    list_offers = harness.provider.list_offers

    def list_offers_or_fail(query):
        if query.include_prices or failing_queries == "all":
            raise ProviderError("The lookup was throttled.")
        return list_offers(query)

    monkeypatch.setattr(harness.provider, "list_offers", list_offers_or_fail)
    harness.run_minutes(15)
    entry = harness.reconcile_once()
    assert entry.warnings == ("The lookup was throttled.",)
    assert harness.list_worker_pools() == INITIAL_POOLS
    assert entry.cost == pytest.approx(harness.compute_actual_cost())


def test_quota_and_billing_rules_come_from_provider():
    """EC2's rules would exempt the type g.gpu from the quota, and add a disk and an address."""
    specs, prices = [InstanceTypeSpec("g.gpu", 8)], {("g.gpu", "a"): 0.5}
    provider = InMemoryProvider(lambda: 0.0, specs, prices, quota=16)
    fleet = FleetConfig(instances=3, types=("*",), policy="none", max_cost_per_day=100.0)
    reconciler = Reconciler(fleet, provider, provider, InMemoryStateStore(), lambda: 0.0)
    assert reconciler.reconcile_once().cost_per_hour == 2 * 0.5
