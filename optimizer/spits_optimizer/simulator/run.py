"""One simulated run: the production reconciler and a policy, on a `SimulatedProvider`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spits_optimizer.model import JobProgress, Policy
from spits_optimizer.providers.in_memory import InMemoryStateStore
from spits_optimizer.reconcile.budget import RECONCILE_INTERVAL_SECONDS
from spits_optimizer.reconcile.reconciler import Reconciler
from spits_optimizer.report.history import count_swaps
from spits_optimizer.simulator.oracle import compute_oracle_cost
from spits_optimizer.simulator.provider import SimulatedProvider
from spits_optimizer.simulator.resolved_scenario import ResolvedScenario
from spits_optimizer.simulator.scenario import MAX_RUN_SECONDS
from spits_optimizer.state import HistoryEntry, PreemptionNotice

_MIN_STALL_TIMEOUT_SECONDS = 3 * 86400.0


@dataclass(frozen=True)
class SimulationResult:
    """The field names are JSON keys of `spits sim run`. Costs are in USD."""

    state: str
    """`done`, or why the job did not finish: `budget`, `time`, `no_boot` or `stalled`."""
    cost: float
    seconds: float
    swaps: int
    interruptions: int
    oracle: float
    """The result of `compute_oracle_cost`."""
    excess: float | None
    """`cost / oracle - 1`, or None if the job did not finish."""
    work_done: float
    """As a fraction of the job, like `work_lost`."""
    work_lost: float
    final_fleet: dict[str, int]
    """The instance count by type, most common first."""


def simulate_run(
    resolved: ResolvedScenario, seed: int, custom_policy: Policy | None = None, /, **overrides: Any
) -> tuple[SimulationResult, list[HistoryEntry]]:
    """Simulate the scenario, with `overrides` for its settings and `custom_policy` if not None."""
    return _FleetSimulation(resolved.with_settings(**overrides), seed, custom_policy).run_to_end()


class _FleetSimulation:
    def __init__(self, resolved: ResolvedScenario, seed: int, policy: Policy | None) -> None:
        self._resolved = resolved
        self._provider = provider = SimulatedProvider(resolved, seed, self._queue_notice)
        self._store = InMemoryStateStore()
        self._reconciler = Reconciler(
            resolved.scenario, provider, provider, self._store, lambda: provider.now, policy
        )
        self._pending_notices: list[tuple[str, PreemptionNotice]] = []
        self._last_progress_time = resolved.start_time
        self._last_completed_count = 0
        min_slot_speed = min(
            speeds[instance_type] / resolved.get_slot_count(instance_type)
            for _, speeds in resolved.phases
            for instance_type in resolved.specs
        )
        max_task_seconds = provider.workload.work_per_task / min_slot_speed
        self._stall_timeout_seconds = _MIN_STALL_TIMEOUT_SECONDS + 2 * max_task_seconds
        self._stop_reason: str | None = None
        self._last_nonempty_fleet: Counter[str] = Counter()

    def run_to_end(self) -> tuple[SimulationResult, list[HistoryEntry]]:
        provider, workload = self._provider, self._provider.workload
        provider.schedule_event(self._resolved.start_time, self._reconcile_periodically)
        while not (workload.is_finished or self._stop_reason):
            provider.process_next_event()
        elapsed_seconds = provider.now - self._resolved.start_time
        final_fleet = Counter(
            instance.type for instance in provider.list_running_instances() if not instance.is_head
        )
        lost_fraction = workload.lost_work / self._resolved.scenario.work
        if workload.is_finished:
            self._record_completion()
        for instance in provider.list_running_instances():
            provider.end_instance(instance.id)
        entries = self._store.read_history()
        oracle_cost = compute_oracle_cost(self._resolved, provider.random_streams)
        result = SimulationResult(
            state=self._stop_reason or "done",
            cost=provider.cost_usd,
            seconds=elapsed_seconds,
            swaps=count_swaps(entries),
            interruptions=provider.interruption_count,
            oracle=oracle_cost,
            excess=provider.cost_usd / oracle_cost - 1 if workload.is_finished else None,
            work_done=workload.completed_count / workload.task_count,
            work_lost=lost_fraction,
            final_fleet=dict((final_fleet or self._last_nonempty_fleet).most_common()),
        )
        return result, entries

    def _record_completion(self) -> None:
        """Reconcile immediately, because real workers exit as soon as the job finishes."""
        provider, workload = self._provider, self._provider.workload
        progress = JobProgress(
            state="done",
            completed_tasks=workload.completed_count,
            total_tasks=workload.task_count,
            units=self._resolved.scenario.work,
            time=provider.now,
        )
        provider.reported_progress = {
            instance.id: progress
            for instance in provider.list_running_instances()
            if instance.is_head
        }
        self._reconciler.reconcile_once()

    def _reconcile_periodically(self) -> None:
        provider = self._provider
        entry = self._reconcile_once()
        fleet = +Counter({sample.type: sample.instance_count for sample in entry.types})
        if fleet:
            self._last_nonempty_fleet = fleet
        if provider.workload.completed_count > self._last_completed_count:
            self._last_progress_time = provider.now
        self._last_completed_count = provider.workload.completed_count
        stall_time = min(
            self._last_progress_time + self._stall_timeout_seconds,
            self._resolved.start_time + MAX_RUN_SECONDS,
        )
        if entry.phase != "running" and not provider.list_running_instances():
            self._stop_reason = entry.phase
        elif provider.now > stall_time:
            self._stop_reason = "stalled"
        next_time = provider.now + min(self._resolved.scenario.interval, RECONCILE_INTERVAL_SECONDS)
        # The indirection makes the iteration run after all other events at `next_time`.
        provider.schedule_event(
            next_time, provider.schedule_event, next_time, self._reconcile_periodically
        )

    def _queue_notice(self, instance_id: str) -> None:
        """Queue a preemption notice. Simultaneous notices share one reconcile iteration."""
        if not self._pending_notices:
            self._provider.schedule_event(self._provider.now, self._reconcile_pending_notices)
        self._pending_notices.append((instance_id, "interruption"))

    def _reconcile_pending_notices(self) -> None:
        notices, self._pending_notices = self._pending_notices, []
        self._reconcile_once(notices)

    def _reconcile_once(self, notices: Sequence[tuple[str, PreemptionNotice]] = ()) -> HistoryEntry:
        entry = self._reconciler.reconcile_once(notices)
        for event in entry.events:
            if event.kind == "draining" and event.instance:
                self._provider.drain_instance(event.instance)
        return entry
