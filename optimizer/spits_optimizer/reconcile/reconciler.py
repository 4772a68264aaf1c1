"""The reconciler. Each iteration observes the fleet, plans, applies the plan and saves the state.

An iteration is safe to repeat, to start concurrently, and to kill at any call. The state lock
serializes iterations. A launch is saved, with its idempotency token, before it is sent. The
provider's tags determine which instances belong to the run, so even a lost state leaks none.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from spits_optimizer.config import FleetConfig
from spits_optimizer.model import Policy
from spits_optimizer.policies import build_policy
from spits_optimizer.provider import (
    BillingTerms,
    ConfigurationError,
    LaunchRequest,
    MetricsSource,
    Offer,
    OfferQuery,
    Provider,
    ProviderError,
    ProviderInstance,
)
from spits_optimizer.providers.in_memory import InMemoryStateStore
from spits_optimizer.reconcile import budget, lifecycle, observe, phase
from spits_optimizer.reconcile.context import ReconcileContext
from spits_optimizer.reconcile.launcher import InstanceLauncher
from spits_optimizer.state import (
    FleetEvent,
    FleetState,
    HistoryEntry,
    PreemptionNotice,
    RequestedEndState,
    StateStore,
)

STATE_LOCK_SECONDS = 100.0

_LOCK_RETRY_DELAYS = (0.2, 0.5, 1, 2, 4, 8)


class LockHeldError(ProviderError):
    """Another reconcile iteration holds the state lock."""


class Reconciler:
    def __init__(
        self,
        fleet: FleetConfig,
        provider: Provider,
        metrics: MetricsSource,
        store: StateStore,
        clock: Callable[[], float] = time.time,
        policy: Policy | None = None,
        requested_end_state: RequestedEndState | None = None,
    ) -> None:
        self.fleet = fleet
        self.provider = provider
        self.metrics = metrics
        self.store = store
        self.clock = clock
        self.policy = policy or build_policy(fleet)
        self.requested_end_state = requested_end_state
        self._billing = BillingTerms()
        """The last observed terms, for an iteration that observes no instance and no offer."""

    def reconcile_once(self, notices: Sequence[tuple[str, PreemptionNotice]] = ()) -> HistoryEntry:
        """Run one iteration. `notices` has pairs of an instance id, of any run, and its notice."""
        with self._lock_state() as (lock_owner, state):
            # The clocks of two hosts may differ, and cost must never accrue backwards.
            now = max(self.clock(), state.reconciled_at or 0)
            context = ReconcileContext(
                self.fleet, state, now, self.requested_end_state, self._billing
            )
            if not state.iteration_count:
                state.boot_seconds = self.fleet.expected_boot
            lingering_ids = observe.observe_fleet(context, self.provider, self.metrics)
            self._billing = context.billing
            state.reconciled_at = now
            for instance_id, notice in notices:
                observe.handle_notice(context, instance_id, notice)
            phase.update_phase(context)
            if state.phase == "running":
                lifecycle.update_instance_stages(context)
            else:
                phase.tear_down_fleet(context)
            launcher = InstanceLauncher(context, self.provider, self.store, lock_owner, self.clock)
            launcher.terminate_ending_instances(lingering_ids)
            if state.phase == "running":
                launcher.apply_policy(self.policy)
            budget.renew_run_lease(context)
            entry = context.build_history_entry()
            self.store.save_state(lock_owner, state, entry)
            return entry

    def set_paused(self, paused: bool) -> None:
        """Pause or resume launches and swaps. The budget, run lease and teardown still apply."""
        with self._lock_state() as (lock_owner, state):
            if state.paused != paused:
                state.paused = paused
                reason = "Paused." if paused else "Resumed."
                state.events.append(FleetEvent("pause", self.clock(), reason))
                self.store.save_state(lock_owner, state)

    def validate_config(self) -> None:
        """Raise ProviderError if the provider cannot offer the configured instance types.

        An iteration only warns of these errors, because it must continue to enforce the budget.
        """
        offers = self.provider.list_offers(OfferQuery(self.fleet.types, include_prices=False))
        specs = {offer.spec.type: offer.spec for offer in offers}
        if type_error := observe.find_type_error(self.fleet, specs.values()):
            raise ConfigurationError(type_error)
        self.provider.list_offers(OfferQuery(tuple(specs)))

    def has_instance(self, instance_id: str) -> bool:
        return instance_id in self.store.read_state().instances or any(
            instance.id == instance_id for instance in self.provider.list_instances()
        )

    def retry_while_locked[Result](self, action: Callable[[], Result]) -> Result:
        """Call `action`, retrying for about 16 seconds while it raises LockHeldError."""
        for delay in _LOCK_RETRY_DELAYS:
            with contextlib.suppress(LockHeldError):
                return action()
            time.sleep(delay)
        return action()

    @contextlib.contextmanager
    def _lock_state(self) -> Iterator[tuple[str, FleetState]]:
        lock_owner = os.urandom(8).hex()
        state = self.store.acquire_lock(lock_owner, self.clock(), STATE_LOCK_SECONDS)
        if state is None:
            raise LockHeldError("Another reconcile iteration of this run holds the state lock.")
        try:
            yield lock_owner, state
        finally:
            with contextlib.suppress(ProviderError):  # An unreleased lock expires.
                self.store.release_lock(lock_owner)


class DryRunReconciler(Reconciler):
    """Reports what an iteration would do. It reads the provider and the store, but never writes."""

    def reconcile_once(self, notices: Sequence[tuple[str, PreemptionNotice]] = ()) -> HistoryEntry:
        provider = _DryRunProvider(self.provider, self.clock())
        store = InMemoryStateStore(self.store.read_state())
        reconciler = Reconciler(self.fleet, provider, self.metrics, store, self.clock, self.policy)
        return reconciler.reconcile_once(notices)


class _DryRunProvider:
    """Forwards reads to a provider, and simulates successful launches and terminations."""

    def __init__(self, provider: Provider, now: float) -> None:
        self._provider = provider
        self._now = now

    def list_offers(self, query: OfferQuery) -> Sequence[Offer]:
        return self._provider.list_offers(query)

    def get_quotas(self) -> Mapping[str, int]:
        return self._provider.get_quotas()

    def list_instances(self) -> Sequence[ProviderInstance]:
        return self._provider.list_instances()

    def launch_instances(self, request: LaunchRequest) -> Sequence[ProviderInstance]:
        instance_ids = (f"dry-run-{request.token[:6]}-{index}" for index in range(request.count))
        return [
            ProviderInstance(instance_id, request.type, request.zone, request.spot, self._now)
            for instance_id in instance_ids
        ]

    def terminate_instances(self, instance_ids: Collection[str]) -> Collection[str]:
        return instance_ids
