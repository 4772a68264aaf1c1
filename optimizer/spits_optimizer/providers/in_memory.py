"""A provider and a state store in memory, for the simulator, the demo, dry runs and tests."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Literal

from spits_optimizer.model import InstanceTypeSpec, JobProgress, PoolKey
from spits_optimizer.provider import (
    ANY_ZONE,
    BillingTerms,
    InstanceHeartbeat,
    InsufficientCapacityError,
    LaunchRequest,
    Offer,
    OfferQuery,
    ProviderError,
    ProviderInstance,
    QuotaExceededError,
)
from spits_optimizer.state import FleetState, HistoryEntry, InstanceDirectives, LockLostError

_ENDED_INSTANCE_RETENTION_SECONDS = 3600.0
_DEFAULT_BILLING = BillingTerms()


class InMemoryProvider:
    """A `Provider` and `MetricsSource` with idempotency tokens, capacity, a quota and listing lag.

    `prices` has the spot prices by instance type and zone. `quota` limits the vCPUs of the spot
    instances in each quota group. By default, `get_quota_group` puts all types in one group.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        specs: Iterable[InstanceTypeSpec],
        prices: Mapping[tuple[str, str], float],
        on_demand_prices: Mapping[str, float] | None = None,
        quota: int | None = None,
        listing_lag_seconds: float = 0.0,
        *,
        billing: BillingTerms = _DEFAULT_BILLING,
        get_quota_group: Callable[[str], str | None] = lambda instance_type: "spot-vcpus",
    ) -> None:
        self.specs = {spec.type: spec for spec in specs}
        self.prices = dict(prices)
        self.on_demand_prices = dict(on_demand_prices or {})
        self.billing = billing
        self.capacity: dict[tuple[str, str], int] = {}
        """The maximum number of running instances in each spot pool. Other pools are unlimited."""
        self.quota = quota
        self.external_vcpus = 0
        """The part of the quota that other runs are using."""
        self.listing_lag_seconds = listing_lag_seconds
        self.actual_instances: dict[str, ProviderInstance] = {}
        """Every instance ever launched, in its current state regardless of the listing lag."""
        self.reported_heartbeats: dict[str, InstanceHeartbeat] = {}
        self.reported_progress: dict[str, JobProgress] = {}
        """By head id."""
        self._clock = clock
        self._get_quota_group = get_quota_group
        self._listed_ids: dict[str, None] = {}
        self._requests_by_token: dict[tuple[str, str], tuple[LaunchRequest, list[str]]] = {}
        """Each request and the ids of its instances, by token and zone."""
        self._instance_numbers = count(1)
        self._offer_cache: dict[tuple[str, str, bool], Offer] = {}

    def list_offers(self, query: OfferQuery) -> Sequence[Offer]:
        if not query.include_prices:
            return [
                self._get_offer(instance_type, ANY_ZONE, query.preemptible, None)
                for instance_type in self.specs
                if query.matches_type(instance_type)
            ]
        instance_types = dict.fromkeys(query.exact_types)
        if len(instance_types) < len(query.type_patterns):
            instance_types |= dict.fromkeys(filter(query.matches_type, self.specs))
        if query.preemptible:
            return [
                self._get_offer(instance_type, zone, True, price)
                for (instance_type, zone), price in self.prices.items()
                if instance_type in instance_types
            ]
        return [
            self._get_offer(instance_type, ANY_ZONE, False, self.on_demand_prices[instance_type])
            for instance_type in instance_types
            if instance_type in self.on_demand_prices
        ]

    def get_quotas(self) -> Mapping[str, int]:
        if self.quota is None:
            return {}
        return dict.fromkeys(filter(None, map(self._get_quota_group, self.specs)), self.quota)

    def list_instances(self) -> Sequence[ProviderInstance]:
        visible_time, listed = self._clock() - self.listing_lag_seconds, []
        for instance_id in list(self._listed_ids):
            instance = self.actual_instances[instance_id]
            if instance.ended_at is not None and instance.ended_at > visible_time:
                instance = replace(instance, state="up", ended_at=None)
            if (
                instance.ended_at
                and instance.state != "stopped"
                and visible_time - instance.ended_at > _ENDED_INSTANCE_RETENTION_SECONDS
            ):
                del self._listed_ids[instance_id]
            elif instance.launched_at <= visible_time:
                listed.append(instance)
        return listed

    def launch_instances(self, request: LaunchRequest) -> Sequence[ProviderInstance]:
        key = request.token, request.zone  # As in EC2, a token is scoped to its zone.
        if key not in self._requests_by_token:
            instance_ids = [
                self.add_instance(request.type, request.zone, request.spot, request.token).id
                for _ in range(self._get_launchable_count(request))
            ]
            self._requests_by_token[key] = request, instance_ids
        original_request, instance_ids = self._requests_by_token[key]
        if original_request != request:
            raise ProviderError(
                "IdempotentParameterMismatch: the token was used for another request."
            )
        return [self.actual_instances[instance_id] for instance_id in instance_ids]

    def terminate_instances(self, instance_ids: Collection[str]) -> Collection[str]:
        visible_time, terminated_ids = self._clock() - self.listing_lag_seconds, []
        for instance_id in instance_ids:
            instance = self.actual_instances.get(instance_id)
            if instance and instance.launched_at <= visible_time:
                self.end_instance(instance_id)
                terminated_ids.append(instance_id)
        return terminated_ids

    def get_heartbeats(
        self, instance_ids: Collection[str], now: float
    ) -> dict[str, InstanceHeartbeat]:
        return {
            instance_id: self.reported_heartbeats[instance_id]
            for instance_id in instance_ids
            if instance_id in self.reported_heartbeats
        }

    def get_progress(self, head_id: str, now: float) -> JobProgress | None:
        return self.reported_progress.get(head_id)

    def list_running_instances(self) -> list[ProviderInstance]:
        """List the instances that are up, regardless of the listing lag."""
        instances = map(self.actual_instances.__getitem__, self._listed_ids)
        return [instance for instance in instances if instance.state == "up"]

    def add_instance(
        self, instance_type: str, zone: str, spot: bool, token: str | None = None
    ) -> ProviderInstance:
        """Add an instance with the run's tag, ignoring the capacity and the quota."""
        instance_id = f"i-{next(self._instance_numbers):06}"
        instance = ProviderInstance(
            instance_id, instance_type, zone, spot, self._clock(), token=token, billing=self.billing
        )
        self.actual_instances[instance_id] = instance
        self._listed_ids[instance_id] = None
        return instance

    def add_head(self, instance_type: str, zone: str) -> ProviderInstance:
        head = replace(self.add_instance(instance_type, zone, spot=False), is_head=True)
        self.actual_instances[head.id] = head
        return head

    def end_instance(
        self, instance_id: str, state: Literal["stopped", "ended", "interrupted"] = "ended"
    ) -> None:
        instance = self.actual_instances[instance_id]
        if instance.state in ("up", "stopped"):
            ended_at = instance.ended_at or self._clock()
            self.actual_instances[instance_id] = replace(instance, state=state, ended_at=ended_at)

    def _get_offer(
        self, instance_type: str, zone: str, preemptible: bool, price: float | None
    ) -> Offer:
        """Return a cached offer if its price is current: a simulation lists offers very often."""
        key = instance_type, zone, preemptible
        offer = self._offer_cache.get(key)
        if offer is None or offer.price != price:
            spec = self.specs.get(instance_type) or InstanceTypeSpec(instance_type, vcpus=0)
            quota_group = self._get_quota_group(instance_type) if preemptible else None
            offer = Offer(PoolKey(*key), spec, price, quota_group, self.billing)
            self._offer_cache[key] = offer
        return offer

    def _get_launchable_count(self, request: LaunchRequest) -> int:
        """Return how many of the requested instances can be launched. Raises if none can."""
        launchable_count, pool = request.count, (request.type, request.zone)
        if not request.spot:
            return launchable_count
        running = [instance for instance in self.list_running_instances() if instance.spot]
        if self.quota is not None and (quota_group := self._get_quota_group(request.type)):
            used_vcpus = sum(
                self.specs[instance.type].vcpus
                for instance in running
                if self._get_quota_group(instance.type) == quota_group
            )
            free_vcpus = self.quota - self.external_vcpus - used_vcpus
            launchable_count = min(launchable_count, free_vcpus // self.specs[request.type].vcpus)
            if launchable_count < 1:
                raise QuotaExceededError("The account's spot vCPU quota is used up.")
        if pool in self.capacity:
            running_count = sum((instance.type, instance.zone) == pool for instance in running)
            launchable_count = min(launchable_count, self.capacity[pool] - running_count)
        if launchable_count < 1 or pool not in self.prices:
            raise InsufficientCapacityError(
                f"There is no capacity for {request.type} in {request.zone}."
            )
        return launchable_count


class InMemoryStateStore:
    def __init__(self, state: FleetState | None = None) -> None:
        self._state = state
        self._history: list[HistoryEntry] = []
        self._lock_owner: str | None = None
        self._lock_expires_at = 0.0
        self._mutex = threading.Lock()

    def acquire_lock(self, owner: str, now: float, ttl_seconds: float) -> FleetState | None:
        with self._mutex:
            if self._lock_owner not in (None, owner) and now <= self._lock_expires_at:
                return None
            self._lock_owner, self._lock_expires_at = owner, now + ttl_seconds
            return self.read_state()

    def save_state(self, owner: str, state: FleetState, entry: HistoryEntry | None = None) -> None:
        with self._mutex:
            if self._lock_owner != owner:
                raise LockLostError
            self._state = state.copy()
            if entry:
                self._history.append(entry)

    def release_lock(self, owner: str) -> None:
        with self._mutex:
            if self._lock_owner == owner:
                self._lock_owner = None

    def read_state(self) -> FleetState:
        return self._state.copy() if self._state else FleetState()

    def read_directives(self) -> InstanceDirectives | None:
        return self._state.build_directives() if self._state else None

    def read_history(self, max_entries: int | None = None) -> list[HistoryEntry]:
        return self._history[-max_entries:] if max_entries else self._history.copy()
