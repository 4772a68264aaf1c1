"""The steps of a reconcile iteration that change the fleet: planning, launching and terminating."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from spits.units import format_count
from spits_optimizer.model import Policy, PoolKey
from spits_optimizer.provider import (
    ConfigurationError,
    InsufficientCapacityError,
    LaunchRejectedError,
    Provider,
    ProviderError,
    ProviderInstance,
    QuotaExceededError,
)
from spits_optimizer.reconcile import budget, observe
from spits_optimizer.reconcile.admission import AdmissionController
from spits_optimizer.reconcile.context import ReconcileContext
from spits_optimizer.state import LockLostError, PendingLaunch, StateStore

_LAUNCH_WINDOW_SECONDS = 40.0
"""No launch starts later than this into an iteration, so that it ends under the state lock."""
_MAX_PLANNING_ROUNDS = 40
_MAX_REJECTED_LAUNCHES = 3


class InstanceLauncher:
    """Launches and terminates instances for one iteration, saving the state before each change."""

    def __init__(
        self,
        context: ReconcileContext,
        provider: Provider,
        store: StateStore,
        lock_owner: str,
        clock: Callable[[], float],
    ) -> None:
        self._context = context
        self._provider = provider
        self._store = store
        self._lock_owner = lock_owner
        self._clock = clock
        self._rejected_launch_count = 0

    def apply_policy(self, policy: Policy) -> None:
        """Retry the launches whose outcome is unknown, then plan and launch with `policy`."""
        if self._check_launches_allowed():
            self._launch_all(list(self._context.state.pending_launches.values()), is_retry=True)
            self._run_planning_rounds(policy)

    def terminate_ending_instances(self, lingering_ids: Collection[str] = ()) -> None:
        """Terminate the instances in the stage `ending`, and `lingering_ids` once more."""
        context = self._context
        # An instance that is no longer listed may have been tagged for something else.
        ending = {
            instance.id: instance
            for instance in context.state.instances.values()
            if instance.stage == "ending" and not (instance.was_listed and instance.missing_since)
        }
        if ending:
            try:
                self._save_state()
            except LockLostError:
                raise
            except ProviderError as error:
                # Terminate anyway: the instances are being billed, and termination is idempotent.
                context.add_warning(str(error))
        if instance_ids := [*ending, *lingering_ids]:
            with context.suppress_provider_errors():
                for instance_id in self._provider.terminate_instances(instance_ids):
                    if instance := ending.get(instance_id):
                        context.remove_instance(instance, context.now, instance.stop_reason)

    def _check_launches_allowed(self) -> bool:
        """Return True if instances may be launched. Adds a warning if a backoff prevents it."""
        context, state = self._context, self._context.state
        if context.now < state.quota_backoff.until:
            minutes = (state.quota_backoff.until - context.now) / 60
            context.add_warning(
                "The account's vCPU quota was exceeded, so nothing is launched for "
                f"{minutes:.0f}m; request a quota increase."
            )
            return False
        if context.now < state.boot_backoff.until:
            minutes = (state.boot_backoff.until - context.now) / 60
            context.add_warning(
                f"{format_count(state.failed_boot_count, 'instance')} in a row failed to boot, so "
                f"nothing is launched for {minutes:.0f}m; check the image."
            )
            return False
        return context.launches_allowed and not state.paused and bool(context.spot_prices)

    def _is_planning_due(self) -> bool:
        fleet, state = self._context.fleet, self._context.state
        if state.last_planned_at is None:
            return True
        interval = fleet.interval
        is_starting = state.launched_worker_count < fleet.instances
        if fleet.policy == "auto" and (fleet.deadline or is_starting):
            interval = 0  # Neither a deadline nor the remaining initial launches can wait.
        # Without a tolerance for timer jitter, planning could slip by a whole iteration.
        tolerance = min(interval / 4, 15)
        return self._context.now - state.last_planned_at >= interval - tolerance

    def _run_planning_rounds(self, policy: Policy) -> None:
        """Call `policy` and launch its plan, repeatedly, until all launches succeed in full.

        A pool that rejects a launch enters backoff, so the next round tries another zone, and then
        another type. The next round also requests the remainder of a partial launch.
        """
        context, state = self._context, self._context.state
        initial_policy_state = state.policy_state
        is_due = self._is_planning_due()
        quotas: Mapping[str, int] = {}
        with context.suppress_provider_errors():
            quotas = self._provider.get_quotas()
        # The first round selects the instances to swap. Later rounds only change the replacements.
        swappable_ids: set[str] | None = None if is_due else set()
        for _ in range(_MAX_PLANNING_ROUNDS):
            admission = AdmissionController(context, self._provider, quotas)
            if not self._check_launches_allowed():
                return
            if not (is_due or admission.missing_instance_count):
                return
            snapshot = admission.build_snapshot(swappable_ids or set())
            plan, policy_state = policy(snapshot, initial_policy_state)
            if swappable_ids is None:
                swappable_ids = {swap.replaced_id for swap in plan.swaps}
            if is_due:
                state.last_planned_at, state.policy_state = context.now, policy_state
            swaps = tuple(swap for swap in plan.swaps if swap.replaced_id in swappable_ids)
            launches = admission.admit_plan(replace(plan, swaps=swaps))
            if not launches:
                return
            self._save_state()
            self.terminate_ending_instances()
            if self._launch_all(launches, is_retry=False):
                return

    def _launch_all(self, launches: list[PendingLaunch], is_retry: bool) -> bool:
        """Send `launches`, and return True if all of their instances were launched.

        `is_retry` means that an earlier iteration may already have sent them.
        """
        context, state, fleet = self._context, self._context.state, self._context.fleet
        pending_count = sum(launch.request.count for launch in state.pending_launches.values())
        max_workers = fleet.instances + fleet.max_surge
        if launches and len(context.get_workers()) + pending_count > max_workers:
            context.launches_allowed = False  # An instance that must end first has not ended.
        is_complete = True
        for launch in launches:
            context.launches_allowed &= self._clock() - context.now <= _LAUNCH_WINDOW_SECONDS
            if self._check_launches_allowed():
                is_complete &= self._send_launch(launch, is_retry)
            else:
                is_complete = False
                if not is_retry:
                    del state.pending_launches[launch.request.token]
        return is_complete

    def _send_launch(self, launch: PendingLaunch, is_retry: bool) -> bool:
        """Send one request, and return True if all of its instances were launched."""
        context, request = self._context, launch.request
        pool = PoolKey(request.type, request.zone, request.spot)
        launched: Sequence[ProviderInstance] = ()
        try:
            launched = self._provider.launch_instances(request)
        except QuotaExceededError:
            self._handle_quota_exceeded(pool)
        except InsufficientCapacityError as error:
            context.back_off_pool(pool, str(error))
        except ProviderError as error:
            launched_nothing = isinstance(error, LaunchRejectedError) or (
                isinstance(error, ConfigurationError) and not is_retry
            )
            if not launched_nothing:
                # The outcome is unknown. Keep the launch pending, and send only the same request.
                context.add_warning(str(error))
                context.launches_allowed = False
                return False
            self._handle_rejection(pool, error)
        del context.state.pending_launches[request.token]
        observe.register_launched_instances(context, launch, launched)
        return len(launched) == request.count

    def _handle_quota_exceeded(self, pool: PoolKey) -> None:
        context, state = self._context, self._context.state
        if not pool.preemptible:
            context.add_warning(
                "The account's on-demand vCPU quota is used up; request a quota increase."
            )
            context.back_off_pool(pool, "The on-demand quota is used up.")
        elif pool.type not in context.quota_groups:
            reason = "The separate vCPU quota of this instance family is used up."
            context.back_off_type(pool.type, reason, context.now)
        else:
            state.quota_backoff = state.quota_backoff.record_failure(
                context.now, initial_delay=120, max_delay=1800
            )
            state.rejected_vcpus = context.specs[pool.type].vcpus

    def _handle_rejection(self, pool: PoolKey, error: ProviderError) -> None:
        """Back off `pool`. Other pools are likely to give the same error, so try only a few."""
        context = self._context
        if not self._rejected_launch_count:
            context.add_warning(f"{str(error).rstrip('.')}, for {pool.type} in {pool.zone}.")
        context.back_off_pool(pool, str(error))
        self._rejected_launch_count += 1
        context.launches_allowed &= self._rejected_launch_count < _MAX_REJECTED_LAUNCHES

    def _save_state(self) -> None:
        budget.renew_run_lease(self._context)
        self._store.save_state(self._lock_owner, self._context.state)
