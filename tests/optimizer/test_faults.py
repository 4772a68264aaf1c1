"""Injects a fault at each provider or store call. No instance may leak or be launched twice."""

import contextlib

import pytest

from spits_optimizer.model import JobProgress
from spits_optimizer.provider import ProviderError
from spits_optimizer.reconcile.reconciler import STATE_LOCK_SECONDS, LockHeldError
from tests.optimizer.harness import FleetHarness


class ProcessKilled(BaseException):
    """Simulates the death of the reconciler's process."""


class FaultInjector:
    """Wraps the provider and the store of one process, and injects `fault` at one call."""

    def __init__(self, harness, fault_call_index, fault):
        self.harness = harness
        self.fault_call_index = fault_call_index
        self.fault = fault
        self.called_methods = []
        self.faulted_method = None
        self.is_killed = False

    def create_proxy(self, target):
        injector = self

        class FaultProxy:
            def __getattr__(self, name):
                method = getattr(target, name)
                return lambda *args: injector.intercept_call(name, lambda: method(*args))

        return FaultProxy()

    def intercept_call(self, method_name, call_method):
        if self.is_killed:
            raise ProcessKilled
        self.called_methods.append(method_name)
        if len(self.called_methods) - 1 != self.fault_call_index:
            return call_method()
        self.faulted_method = method_name
        if self.fault == "concurrent iteration":
            with contextlib.suppress(LockHeldError):
                self.harness.reconcile_once()
            return call_method()
        if self.fault == "stall until lock expires":
            self.harness.advance_clock(int(STATE_LOCK_SECONDS) + 10)
            self.harness.reconcile_once()
            return call_method()
        if self.fault.endswith("after"):
            with contextlib.suppress(ProviderError):
                call_method()
        self.is_killed = self.fault.startswith("kill")
        raise ProcessKilled if self.is_killed else ProviderError("InternalError.")


def run_fleet_lifecycle(fault_call_index, fault, listing_lag_seconds, surge):
    """Run a start with a capacity error, swaps, a duplicated interruption notice and the teardown.

    Returns the harness, the injector and the workers' types just before the job ends.
    """
    harness = FleetHarness(listing_lag_seconds, surge=surge, cooldown=0)
    harness.provider.capacity["m.fair", "a"] = 0
    injector = FaultInjector(harness, fault_call_index, fault)

    def reconcile_with_faults(*notices):
        injector.is_killed = False
        reconciler = harness.create_reconciler(
            injector.create_proxy(harness.provider), injector.create_proxy(harness.store)
        )
        with contextlib.suppress(ProcessKilled, ProviderError):
            reconciler.reconcile_once(notices)

    for minute in range(26):
        reconcile_with_faults()
        if minute == 13:
            interrupted_id = harness.list_workers()[0].id
            reconcile_with_faults((interrupted_id, "interruption"))
            reconcile_with_faults((interrupted_id, "interruption"))
        if minute == 15:
            harness.provider.end_instance(interrupted_id, "interrupted")
        if minute == 21:
            final_types = [worker.type for worker in harness.list_workers()]
            harness.progress = JobProgress("done")
        harness.advance_clock(60)
    return harness, injector, final_types


def select_all_calls(called_methods):
    return range(len(called_methods))


def select_critical_calls(called_methods):
    """Select each launch and termination, their adjacent calls, and each method's first call."""
    indexes = {called_methods.index(name) for name in called_methods}
    for index, name in enumerate(called_methods):
        if name in ("launch_instances", "terminate_instances"):
            indexes |= {index - 1, index, index + 1}
    return sorted(indexes)


@pytest.mark.long
@pytest.mark.parametrize("select_calls", [select_critical_calls, select_all_calls])
@pytest.mark.parametrize(("listing_lag_seconds", "surge"), [(0, 2), (90, 2), (90, 0)])
@pytest.mark.parametrize(
    "fault",
    [
        "kill before",
        "kill after",
        "error before",
        "error after",
        "concurrent iteration",
        "stall until lock expires",
    ],
)
def test_no_instance_is_leaked_or_launched_twice(fault, listing_lag_seconds, surge, select_calls):
    _, fault_free_injector, _ = run_fleet_lifecycle(None, fault, listing_lag_seconds, surge)
    faulted_methods = set()
    for index in select_calls(fault_free_injector.called_methods):
        harness, injector, final_types = run_fleet_lifecycle(
            index, fault, listing_lag_seconds, surge
        )
        faulted_methods.add(injector.faulted_method)
        location = f"at call {index}, {injector.faulted_method}"
        assert final_types == ["c.fast"] * 3, location
        assert harness.peak_worker_count <= 3 + surge, location
        assert len(harness.list_launched_workers()) == 3 + 2 + 1, location
        harness.advance_clock(60)
        last_entry = harness.reconcile_once()
        # The reconciler must have terminated them, because the run lease has not expired yet.
        assert not harness.provider.list_running_instances(), location
        assert not harness.store.read_state().instances, location
        assert 0.999 < last_entry.cost / harness.compute_actual_cost() < 1.1, location
        recorded_ids = sorted(event.instance for event in harness.list_events("launched"))
        assert recorded_ids == [worker.id for worker in harness.list_launched_workers()], location
    assert faulted_methods >= {
        "acquire_lock",
        "save_state",
        "get_heartbeats",
        "list_instances",
        "launch_instances",
        "terminate_instances",
    }
