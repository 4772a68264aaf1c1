import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.optimizer.harness import NOON, FleetHarness


@settings(max_examples=60)
@given(
    max_cost=st.floats(0.1, 8),
    instances=st.integers(1, 12),
    surge=st.sampled_from([None, 0, 12]),
    optimizer_crash_minute=st.none() | st.integers(1, 60),
    interruption_minutes=st.sets(st.integers(0, 60), max_size=5),
)
def test_actual_cost_stays_under_max_cost(
    max_cost, instances, surge, optimizer_crash_minute, interruption_minutes
):
    harness = FleetHarness(max_cost=max_cost, instances=instances, surge=surge)
    for minute in range(2000):
        if optimizer_crash_minute is None or minute < optimizer_crash_minute:
            harness.reconcile_once()
        if minute in interruption_minutes and harness.list_workers():
            harness.provider.end_instance(harness.list_workers()[0].id, "interrupted")
        harness.advance_clock(60)
        if not harness.provider.list_running_instances():
            break
    assert not harness.provider.list_running_instances()
    assert harness.compute_actual_cost() <= max_cost
    assert harness.reconcile_once().cost == pytest.approx(harness.compute_actual_cost())


def test_most_of_budget_is_used():
    harness = FleetHarness(max_cost=5.0)
    assert harness.run_minutes(100).phase == "budget"
    assert 4.7 < harness.compute_actual_cost() <= 5


def test_run_lease_lasts_ten_minutes_or_until_budget_is_nearly_spent():
    harness = FleetHarness(max_cost=1.0, policy="none")
    assert harness.reconcile_once().lease_expires_at == harness.now + 600
    entry = harness.run_minutes(14)
    exhausted_at = entry.time + 3600 * (1 - entry.cost) / entry.cost_per_hour
    assert exhausted_at - 180 < entry.lease_expires_at < min(exhausted_at, entry.time + 600)


def test_launch_is_deferred_if_budget_cannot_cover_run_lease():
    harness = FleetHarness(max_cost=0.6, instances=9, types=("c.fast",))
    assert "the budget leaves $" in harness.reconcile_once().deferred_actions[0]
    assert len(harness.list_workers()) == 2


def test_price_increase_is_charged():
    harness = FleetHarness(
        instances=1, types=("c.fast",), policy="none", max_cost_per_day=99.0, disk_gb=73
    )
    harness.run_minutes(60)
    harness.reconcile_once()
    harness.provider.prices["c.fast", "a"] = 2.0
    harness.run_minutes(60)
    assert harness.reconcile_once().cost == pytest.approx(1 + 2 + 2 * (0.005 + 0.008))


def test_daily_limit_stops_headless_fleet_until_next_day():
    harness = FleetHarness(max_cost=None, max_cost_per_day=3.0)
    assert harness.run_minutes(719).phase == "budget"
    assert not harness.provider.list_running_instances()
    assert 2.7 < harness.compute_actual_cost() <= 3
    assert harness.run_minutes(5).phase == "running"
    assert harness.list_workers()
    harness.run_minutes(200)
    assert 2.7 < harness.compute_actual_cost(since=NOON + 43200) <= 3


def test_raising_max_cost_resumes_fleet():
    harness = FleetHarness(max_cost=1.0, head=False)
    assert harness.run_minutes(40).phase == "budget"
    harness.update_settings(max_cost=3.0)
    assert harness.run_minutes(2).phase == "running"
    assert len(harness.list_workers()) >= 3


def test_max_time_terminates_fleet():
    harness = FleetHarness(max_time=1800)
    assert harness.run_minutes(30).phase == "running"
    assert harness.run_minutes(2).phase == "time"
    assert not harness.provider.list_running_instances()
