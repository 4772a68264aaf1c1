"""The mutable context of one reconcile iteration: state, observations and cost accounting."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spits_optimizer.config import FleetConfig
from spits_optimizer.model import InstanceTypeSpec, JobProgress, PoolKey, SpotPrice
from spits_optimizer.provider import BillingTerms, InstanceHeartbeat, ProviderError
from spits_optimizer.state import (
    Backoff,
    EventKind,
    FleetEvent,
    FleetState,
    HistoryEntry,
    InstanceRecord,
    InstanceStage,
    InstanceTypeSample,
    RequestedEndState,
)

SECONDS_PER_DAY = 86400

_INITIAL_BACKOFF_SECONDS = 300.0
_MAX_POOL_BACKOFF_SECONDS = 3600.0
_MAX_TYPE_BACKOFF_SECONDS = 6 * 3600.0
"""Longer than for a pool, because a failure of a whole instance type is likely to persist."""


class ReconcileContext:
    def __init__(
        self,
        fleet: FleetConfig,
        state: FleetState,
        now: float,
        requested_end_state: RequestedEndState | None,
        billing: BillingTerms,
    ) -> None:
        self.fleet = fleet
        self.state = state
        self.now = now
        self.requested_end_state = requested_end_state
        self.billing = billing
        self.specs: dict[str, InstanceTypeSpec] = {}
        """The candidate instance types."""
        self.quota_groups: dict[str, str] = {}
        """The quota group of each candidate type whose spot instances have one."""
        self.spot_prices: dict[str, SpotPrice] = {}
        """By pool name."""
        self.heartbeats: dict[str, InstanceHeartbeat] = {}
        """By instance id, without stale heartbeats."""
        self.progress: JobProgress | None = None
        self.metrics_available = False
        """If False, a missing heartbeat may be a metrics outage rather than an instance failure."""
        self.observed_workers: list[InstanceRecord] = []
        """The workers before this iteration launched or terminated any."""
        self.launches_allowed = True
        self.warnings: list[str] = []
        self.deferred_actions: list[str] = []

    @property
    def requires_head(self) -> bool:
        """The `head` setting. By default, a fleet that has started keeps its initial choice."""
        if self.fleet.head is not None:
            return self.fleet.head
        if self.state.started_at is None:
            return self.fleet.max_cost_per_day is None
        return self.state.head_id is not None

    def get_workers(self) -> list[InstanceRecord]:
        return [instance for instance in self.state.instances.values() if not instance.is_head]

    def get_active_workers(self) -> list[InstanceRecord]:
        """Return the workers that count toward the fleet's size.

        These are booting or working, and have no replacement that is requested or booting.
        """
        replaced_ids = {
            instance.replaces
            for instance in self.state.instances.values()
            if instance.replaces and instance.stage == "booting"
        }
        for launch in self.state.pending_launches.values():
            replaced_ids.update(
                reason.replaces for reason in launch.launch_reasons if reason.replaces
            )
        return [
            worker
            for worker in self.get_workers()
            if worker.stage in ("booting", "working") and worker.id not in replaced_ids
        ]

    def get_head(self) -> InstanceRecord | None:
        """Return the newest head that is not ending."""
        heads = [
            instance
            for instance in self.state.instances.values()
            if instance.is_head and instance.stage != "ending"
        ]
        return max(heads, key=lambda head: head.launched_at, default=None)

    def get_hourly_cost(self) -> float:
        """Return the fleet's cost in USD per hour, assuming that all pending launches succeeded."""
        state, overhead = self.state, self.billing.hourly_overhead_usd
        pending_cost = sum(
            (launch.price + overhead) * launch.request.count
            for launch in state.pending_launches.values()
        )
        return pending_cost + sum(
            instance.price + overhead for instance in state.instances.values()
        )

    def update_instance(self, instance: InstanceRecord, **changes: Any) -> InstanceRecord:
        updated = self.state.instances[instance.id] = replace(instance, **changes)
        return updated

    def drain_instance(self, instance: InstanceRecord, reason: str) -> None:
        if instance.stage == "booting":
            self.schedule_termination(instance, reason)
        elif instance.stage == "working":
            self.record_event("draining", reason, self._set_stage(instance, "draining", reason))

    def schedule_termination(self, instance: InstanceRecord, reason: str) -> None:
        """Mark `instance` as ending. The launcher terminates it after saving the state."""
        if instance.stage != "ending":
            self._set_stage(instance, "ending", reason)

    def remove_instance(
        self, instance: InstanceRecord, ended_at: float, reason: str, kind: EventKind = "ended"
    ) -> None:
        """Remove an ended instance, and correct its cost, which was accrued up to `now`."""
        billed_until = max(ended_at, instance.launched_at + self.billing.minimum_billed_seconds)
        self.add_cost(instance.price, self.now, billed_until)
        del self.state.instances[instance.id]
        self.state.terminated_at[instance.id] = self.now
        self.record_event(kind, reason, instance, ended_at)

    def add_cost(
        self, total_price: float, start: float, stop: float, instance_count: int = 1
    ) -> None:
        """Charge `total_price` and the overhead from `start` to `stop`; a refund if reversed."""
        cost_per_second = (total_price + instance_count * self.billing.hourly_overhead_usd) / 3600
        midnight = self.now // SECONDS_PER_DAY * SECONDS_PER_DAY
        self.state.cost += cost_per_second * (stop - start)
        self.state.cost_today += cost_per_second * (max(stop, midnight) - max(start, midnight))

    def back_off_pool(self, pool: PoolKey, reason: str) -> None:
        if message := self._start_backoff(pool.name, reason, self.now, _MAX_POOL_BACKOFF_SECONDS):
            event = FleetEvent(
                "barred", self.now, message, type=pool.type, zone=pool.qualified_zone
            )
            self.state.events.append(event)

    def back_off_type(self, instance_type: str, reason: str, start: float) -> None:
        """Back off all pools of `instance_type`, counting the delay from `start`."""
        if message := self._start_backoff(instance_type, reason, start, _MAX_TYPE_BACKOFF_SECONDS):
            self.state.events.append(FleetEvent("barred", self.now, message, type=instance_type))

    def get_pools_in_backoff(self) -> set[str]:
        """Return the names of the pools and types in backoff, and of the pools of those types."""
        names = {
            name for name, backoff in self.state.pool_backoffs.items() if self.now < backoff.until
        }
        if self.specs.keys() <= names:  # If every type fails, the types are not the cause.
            return names
        return names | {name for name, price in self.spot_prices.items() if price.type in names}

    def record_event(
        self, kind: EventKind, reason: str, instance: InstanceRecord, time: float | None = None
    ) -> None:
        event = FleetEvent(
            kind=kind,
            time=self.now if time is None else time,
            reason=reason,
            instance=instance.id,
            type=instance.type,
            zone=instance.zone,
            spot=instance.spot,
            price=instance.price,
            replaces=instance.replaces,
            head=instance.is_head,
        )
        self.state.events.append(event)

    def add_warning(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    @contextlib.contextmanager
    def suppress_provider_errors(self) -> Iterator[None]:
        """Convert a ProviderError to a warning, so that the budget and the teardown still apply."""
        try:
            yield
        except ProviderError as error:
            self.add_warning(str(error))

    def build_history_entry(self) -> HistoryEntry:
        """Count this iteration, and move the state's events into its history entry."""
        state, workers = self.state, self.get_workers()
        worker_counts = Counter(worker.type for worker in workers)
        # Include the workers that ended in this iteration, whose rates may explain why they did.
        all_workers = {worker.id: worker for worker in (*self.observed_workers, *workers)}
        workers_by_type: dict[str, list[InstanceRecord]] = defaultdict(list)
        for worker in all_workers.values():
            workers_by_type[worker.type].append(worker)
        events, state.events = tuple(state.events), []
        state.iteration_count += 1
        return HistoryEntry(
            number=state.iteration_count,
            time=self.now,
            phase=state.phase,
            cost=state.cost,
            cost_per_hour=self.get_hourly_cost(),
            lease_expires_at=state.lease_expires_at,
            progress=self.progress,
            types=tuple(
                self._build_type_sample(workers_by_type[name], worker_counts[name])
                for name in sorted(workers_by_type)
            ),
            events=events,
            deferred_actions=tuple(self.deferred_actions),
            warnings=tuple(self.warnings),
        )

    def _build_type_sample(
        self, workers: list[InstanceRecord], instance_count: int
    ) -> InstanceTypeSample:
        rates, prices = [], []
        for worker in workers:
            heartbeat = self.heartbeats.get(worker.id)
            if heartbeat and heartbeat.rate_mean is not None:
                rates.append(heartbeat.rate_mean)
                prices.append(worker.price)
        return InstanceTypeSample(
            type=workers[0].type,
            instance_count=instance_count,
            price=sum(worker.price for worker in workers) / len(workers),
            rate_mean=sum(rates) / len(rates) if rates else None,
            units_per_dollar=3600 * sum(rates) / sum(prices) if rates else None,
        )

    def _start_backoff(self, name: str, reason: str, start: float, max_delay: float) -> str | None:
        """Start a backoff and return its event message, or None if one is already active."""
        previous = self.state.pool_backoffs.get(name, Backoff())
        if self.now < previous.until:
            return None
        backoff = previous.record_failure(start, _INITIAL_BACKOFF_SECONDS, max_delay)
        self.state.pool_backoffs[name] = backoff
        return f"{reason} {name} is in backoff for {(backoff.until - self.now) / 60:.0f}m."

    def _set_stage(
        self, instance: InstanceRecord, stage: InstanceStage, reason: str
    ) -> InstanceRecord:
        return self.update_instance(
            instance, stage=stage, stage_started_at=self.now, stop_reason=reason, replaces=None
        )
