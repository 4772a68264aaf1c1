"""A fleet on the in-memory provider, whose instances boot, report metrics and follow directives."""

import math
from dataclasses import replace

from spits_optimizer.config import FleetConfig
from spits_optimizer.model import InstanceTypeSpec, JobProgress
from spits_optimizer.provider import InstanceHeartbeat
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.aws.instance_types import get_spot_quota_group
from spits_optimizer.providers.in_memory import InMemoryProvider, InMemoryStateStore
from spits_optimizer.reconcile.reconciler import Reconciler

NOON = 1_800_000_000 // 86400 * 86400 + 43200.0
SPECS = [
    InstanceTypeSpec("c.fast", 8),
    InstanceTypeSpec("m.fair", 8),
    InstanceTypeSpec("r.slow", 4),
    InstanceTypeSpec("t.head", 2),
]
PRICES = {"c.fast": 1.0, "m.fair": 1.0, "r.slow": 0.4}
SPEEDS = {"c.fast": 100.0, "m.fair": 70.0, "r.slow": 10.0}
ZONE_PRICE_FACTORS = {"a": 1.0, "b": 1.1}
DEFAULT_SETTINGS = {
    "instances": 3,
    "types": tuple(PRICES),
    "max_cost": 1000.0,
    "policy": "batch",
    "batch": 1.0,
}


class FleetHarness:
    """Simulates a fleet with EC2's billing and quota rules, on a clock that the test advances."""

    def __init__(self, listing_lag_seconds=0, quota=None, **settings):
        self.fleet = FleetConfig(**DEFAULT_SETTINGS | settings)
        self.now = NOON
        spot_prices = {
            (instance_type, zone): price * factor
            for instance_type, price in PRICES.items()
            for zone, factor in ZONE_PRICE_FACTORS.items()
        }
        self.provider = InMemoryProvider(
            lambda: self.now,
            SPECS,
            spot_prices,
            {"t.head": 0.2},
            quota,
            listing_lag_seconds,
            billing=build_billing_terms(self.fleet),
            get_quota_group=get_spot_quota_group,
        )
        self.store = InMemoryStateStore()
        has_head = settings.get("head", self.fleet.max_cost_per_day is None)
        self.head_id = self.provider.add_head("t.head", "a").id if has_head else None
        self.now += listing_lag_seconds
        self.speeds = dict(SPEEDS)
        self.boot_seconds = 50
        self.drain_seconds = 20
        self.progress = JobProgress(seconds_left=10_000)
        self.boot_fails_from = math.inf
        """Instances launched at or after this time never boot."""
        self.metrics_available = True
        self.busy_fraction = None
        self.peak_worker_count = 0
        self._drain_started_at = {}

    def create_reconciler(self, provider=None, store=None, policy=None):
        provider = provider or self.provider
        store = store or self.store
        return Reconciler(self.fleet, provider, provider, store, lambda: self.now, policy)

    def reconcile_once(self, *notices):
        entry = self.create_reconciler().reconcile_once(notices)
        self.peak_worker_count = max(self.peak_worker_count, len(self.list_workers()))
        return entry

    def run_minutes(self, minutes):
        """Run one reconcile iteration a minute, and return the last history entry."""
        for _ in range(minutes):
            entry = self.reconcile_once()
            self.advance_clock(60)
        return entry

    def advance_clock(self, seconds):
        for _ in range(seconds // 10):
            self.now += 10
            self.peak_worker_count = max(self.peak_worker_count, len(self.list_workers()))
            for instance in self.provider.list_running_instances():
                self.simulate_agent(instance)

    def simulate_agent(self, instance):
        """Do what the agent on `instance` would do now: power off, or report its metrics."""
        if directives := self.store.read_directives():
            if instance.id in directives.drain_ids:
                self._drain_started_at.setdefault(instance.id, self.now)
            lease_expires_at = max(directives.lease_expires_at, instance.launched_at + 60)
            if self.now > lease_expires_at + self.drain_seconds:
                self.provider.end_instance(instance.id)
                return
        if not self.metrics_available:
            return
        heartbeats = self.provider.reported_heartbeats
        has_booted = (
            self.now >= instance.launched_at + self.boot_seconds
            and instance.launched_at < self.boot_fails_from
        )
        if instance.is_head:
            self.provider.reported_progress[instance.id] = replace(self.progress, time=self.now)
        elif self.now >= self._drain_started_at.get(instance.id, math.inf) + self.drain_seconds:
            heartbeats[instance.id] = InstanceHeartbeat(self.now, stopped=True)
        elif has_booted:
            speed = self.speeds[instance.type]
            heartbeats[instance.id] = InstanceHeartbeat(
                self.now, rate_mean=speed, rate_stddev=speed / 100, busy_fraction=self.busy_fraction
            )

    def update_settings(self, **settings):
        self.fleet = replace(self.fleet, **settings)

    def list_workers(self):
        running = self.provider.list_running_instances()
        return [instance for instance in running if not instance.is_head]

    def list_worker_pools(self):
        return sorted(f"{worker.type}@{worker.zone}" for worker in self.list_workers())

    def list_launched_workers(self):
        """List every worker ever launched, including those that have ended."""
        instances = self.provider.actual_instances.values()
        return [instance for instance in instances if not instance.is_head]

    def list_events(self, kind):
        history = self.store.read_history()
        return [event for entry in history for event in entry.events if event.kind == kind]

    def compute_actual_cost(self, since=0):
        """Compute the cost from the instances' real lifetimes. Prices must not have changed."""
        provider, total_usd = self.provider, 0
        for instance in provider.actual_instances.values():
            if instance.spot:
                price = provider.prices[instance.type, instance.zone]
            else:
                price = provider.on_demand_prices[instance.type]
            billed_until = self.now
            if instance.ended_at:
                billed_until = max(instance.ended_at, instance.launched_at + 60)
            billed_seconds = max(0, billed_until - max(instance.launched_at, since))
            total_usd += (price + provider.billing.hourly_overhead_usd) * billed_seconds / 3600
        return total_usd
