"""Builds a policy's snapshot, and admits the part of its plan that the fleet's limits allow."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from spits.units import format_count, format_duration
from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    LaunchAction,
    PoolKey,
    ScalingPlan,
    SwapAction,
    format_pool_name,
)
from spits_optimizer.provider import LaunchRequest, Provider, get_on_demand_price
from spits_optimizer.reconcile import budget, phase
from spits_optimizer.reconcile.context import ReconcileContext
from spits_optimizer.state import InstanceRecord, LaunchReason, PendingLaunch

_DEFAULT_PAYBACK_SECONDS = 3600.0
"""A swap must repay its boot time within this period if the job's remaining time is unknown."""
_QUOTA_REJECTION_SECONDS = 1800.0
"""For this long after a quota backoff, only types smaller than the rejected one are launched."""
_PROGRESS_DELAY_SECONDS = 180.0
"""How long the head's report that the job is done may take to arrive."""
_MAX_ON_DEMAND_TYPES = 64
"""The first lookup of each on-demand price may be a separate API call."""


class AdmissionController:
    """Admission control for one planning round.

    The `_reserve_capacity` method decrements these limits for each admitted instance:

    - `_surge_capacity`: how many more workers may exist, under `instances` plus `surge`.
    - `_spare_hourly_budget`: the hourly cost that may be added.
    - `_free_vcpus`: the unused quota of each quota group whose limit is known.
    - `_half_open_launches`: after boot failures, how many trial launches are allowed (0 or 1).
      None if there is no such limit.
    """

    def __init__(
        self, context: ReconcileContext, provider: Provider, quotas: Mapping[str, int]
    ) -> None:
        self._context = context
        self._provider = provider
        state, fleet = context.state, context.fleet
        self._active_workers = context.get_active_workers()
        self._pending_instances = [
            launch.request
            for launch in state.pending_launches.values()
            for _ in range(launch.request.count)
        ]
        """One item for each requested instance whose launch has an unknown outcome."""
        self._shortfall = fleet.instances - len(self._active_workers) - len(self._pending_instances)
        self._at_risk_ids = [
            worker.id
            for worker in self._active_workers
            if worker.notice == "rebalance" and worker.stage == "working" and fleet.max_surge
        ]
        """Workers with a rebalance notice. The policy sees them as missing, so it replaces them."""
        workers: list[InstanceRecord | LaunchRequest]
        workers = [*context.get_workers(), *self._pending_instances]
        self._surge_capacity = fleet.instances + fleet.max_surge - len(workers)
        self._spare_hourly_budget = budget.get_spare_hourly_budget(context)
        self._free_vcpus = self._count_free_vcpus(quotas, workers)
        self._half_open_launches = self._count_half_open_launches()
        self._admitted: dict[tuple[PoolKey, float], list[LaunchReason]] = defaultdict(list)
        """By pool and price."""
        self._deferred_counts: Counter[str] = Counter()
        self._is_over_budget = False

    @property
    def missing_instance_count(self) -> int:
        return max(0, self._shortfall) + len(self._at_risk_ids)

    def build_snapshot(self, included_ids: set[str]) -> FleetSnapshot:
        """Build the policy's input. It shows `included_ids` even if they are being replaced."""
        context = self._context
        fleet, state, head = context.fleet, context.state, context.get_head()
        workers = {worker.id: worker for worker in self._active_workers}
        for instance_id in sorted(included_ids & state.instances.keys()):
            workers[instance_id] = state.instances[instance_id]
        unavailable_pools = context.get_pools_in_backoff()
        for instance_id in self._at_risk_ids:
            worker = workers.pop(instance_id)
            unavailable_pools.add(format_pool_name(worker.type, worker.zone))
        elapsed_seconds = context.now - (state.started_at or context.now)
        requested_count = state.launched_worker_count + len(self._pending_instances)
        return FleetSnapshot(
            instances=self._build_instance_snapshots(workers.values()),
            prices=tuple(
                price for price in context.spot_prices.values() if price.type in context.specs
            ),
            specs=tuple(context.specs.values()),
            pools_in_backoff=frozenset(unavailable_pools),
            missing_instance_count=self.missing_instance_count,
            initial_types=tuple(islice(cycle(fleet.initial or context.specs), fleet.instances)),
            is_starting=requested_count < fleet.instances,
            free_vcpus=min(self._free_vcpus.values(), default=None),
            time=context.now,
            progress=context.progress,
            cost=state.cost,
            interruptions=tuple(state.interruptions),
            target_size=fleet.instances,
            # With surge = 0, each swap frees its own capacity.
            launch_capacity=self._surge_capacity if fleet.max_surge else fleet.instances,
            pools_in_cooldown=frozenset(state.swapped_out_at),
            boot_seconds=state.boot_seconds,
            elapsed_seconds=elapsed_seconds,
            seconds_to_deadline=None
            if fleet.deadline is None
            else fleet.deadline - elapsed_seconds,
            remaining_budget_usd=None if fleet.max_cost is None else fleet.max_cost - state.cost,
            head_price=head.price if head else 0.0,
            hourly_overhead_usd=context.billing.hourly_overhead_usd,
            on_demand_prices={} if fleet.deadline is None else self._get_on_demand_prices(),
        )

    def admit_plan(self, plan: ScalingPlan) -> list[PendingLaunch]:
        """Apply `plan` to the state, and return its new pending launches.

        The caller must save the state before it sends them to the provider.
        """
        context, state = self._context, self._context.state
        for termination in plan.terminations:
            instance = state.instances.get(termination.instance_id)
            if instance and not instance.is_head:
                context.drain_instance(instance, termination.reason)
        self._admit_launches(plan)
        swappable = {worker.id: worker for worker in self._active_workers}
        for swap in plan.swaps:
            replaced = swappable.pop(swap.replaced_id, None)
            if replaced and (rejection := self._admit_swap(swap, replaced)):
                self._deferred_counts[f"swap deferred: {rejection}"] += 1
        context.deferred_actions = [
            f"{count} x {message}" for message, count in self._deferred_counts.items()
        ]
        if self._is_over_budget and not (
            self._admitted or self._pending_instances or context.get_workers()
        ):
            phase.set_phase(context, "budget", phase.describe_exhausted_budget(context))
        launches = []
        for (pool, price), reasons in self._admitted.items():
            token = os.urandom(16).hex()
            request = LaunchRequest(token, pool.type, pool.zone, pool.preemptible, len(reasons))
            state.pending_launches[token] = PendingLaunch(
                request, price, context.now, tuple(reasons)
            )
            launches.append(state.pending_launches[token])
        return launches

    def _count_free_vcpus(
        self, quotas: Mapping[str, int], workers: Iterable[InstanceRecord | LaunchRequest]
    ) -> dict[str, int]:
        context, state = self._context, self._context.state
        free_vcpus = dict(quotas)
        for worker in workers:
            if (group := self._get_quota_group(worker)) and group in free_vcpus:
                free_vcpus[group] -= context.specs[worker.type].vcpus
        rejected_vcpus = state.rejected_vcpus
        if rejected_vcpus and context.now < state.quota_backoff.until + _QUOTA_REJECTION_SECONDS:
            # Other runs share the quota, but its remainder may be enough for a smaller type.
            smaller = [spec.vcpus for spec in context.specs.values() if spec.vcpus < rejected_vcpus]
            if smaller:
                limit = max(smaller)
                for group in {*quotas, *context.quota_groups.values()}:
                    free_vcpus[group] = min(free_vcpus.get(group, limit), limit)
        return free_vcpus

    def _count_half_open_launches(self) -> int | None:
        """After boot failures, allow one instance at a time until one boots successfully."""
        state = self._context.state
        if not state.boot_backoff.failure_count:
            return None
        has_trial = self._pending_instances or any(
            worker.stage == "booting" or worker.launched_at >= state.last_failed_boot_at
            for worker in self._active_workers
        )
        return 0 if has_trial else 1

    def _build_instance_snapshots(
        self, workers: Iterable[InstanceRecord]
    ) -> tuple[InstanceSnapshot, ...]:
        context, snapshots = self._context, []
        for worker in workers:
            rate_mean = rate_stddev = busy_fraction = None
            if heartbeat := context.heartbeats.get(worker.id):
                rate_mean, rate_stddev = heartbeat.rate_mean, heartbeat.rate_stddev
                busy_fraction = 1.0 if heartbeat.busy_fraction is None else heartbeat.busy_fraction
            age_seconds = context.now - worker.launched_at
            snapshots.append(
                InstanceSnapshot(
                    worker.id,
                    worker.type,
                    worker.zone,
                    worker.price,
                    rate_mean,
                    rate_stddev,
                    worker.spot,
                    age_seconds,
                    busy_fraction,
                )
            )
        for index, request in enumerate(self._pending_instances):
            price = context.state.pending_launches[request.token].price
            # Policies break ties by id, and store ids in their state.
            placeholder_id = f"asked-{index}"
            snapshots.append(
                InstanceSnapshot(
                    placeholder_id, request.type, request.zone, price, spot=request.spot
                )
            )
        return tuple(snapshots)

    def _get_on_demand_prices(self) -> dict[str, float]:
        """Look up the running types first, then those with the lowest spot price per vCPU."""
        context, specs = self._context, self._context.specs
        pools = [pool for pool in context.spot_prices.values() if pool.type in specs]
        pools.sort(key=lambda pool: pool.price / specs[pool.type].vcpus)
        running_types = [worker.type for worker in context.get_workers() if worker.type in specs]
        ranked_types = dict.fromkeys([*running_types, *(pool.type for pool in pools)])
        prices = {}
        with context.suppress_provider_errors():
            for instance_type in islice(ranked_types, _MAX_ON_DEMAND_TYPES):
                if price := get_on_demand_price(self._provider, instance_type):
                    prices[instance_type] = price
        return prices

    def _admit_launches(self, plan: ScalingPlan) -> None:
        replaced_ids: list[str | None] = [*[None] * self._shortfall, *self._at_risk_ids]
        for launch, replaced_id in zip(plan.launches, replaced_ids, strict=False):
            rejection: str | None
            if self._finishes_before_boot():
                rejection = "the job will finish before the instance could boot."
            else:
                rejection = self._reserve_capacity(launch, LaunchReason(launch.reason, replaced_id))
            if rejection:
                self._deferred_counts[f"launch deferred: {rejection}"] += 1
        for warning in plan.warnings:
            self._context.add_warning(warning)
        unplanned_count = self._shortfall - len(plan.launches)
        if unplanned_count > 0 and plan.wait_reason:
            self._deferred_counts[f"launch deferred: {plan.wait_reason}"] = unplanned_count
        elif unplanned_count > 0:
            self._warn_of_shortfall(unplanned_count)

    def _admit_swap(self, swap: SwapAction, replaced: InstanceRecord) -> str | None:
        """Admit `swap`, or return the reason for rejecting it."""
        context, swapped_out_at = self._context, self._context.state.swapped_out_at
        if replaced.stage != "working":
            return "the instance is still booting."
        if (swap.type, swap.zone, swap.spot) == (replaced.type, replaced.zone, replaced.spot):
            return "the replacement is in the same pool."
        if swap.spot and swapped_out_at.keys() & {
            swap.type,
            format_pool_name(swap.type, swap.zone),
        }:
            return f"{swap.type} was swapped out less than `cooldown` ago."
        if rejection := self._check_payback(swap):
            return rejection
        freed = replaced if context.fleet.max_surge == 0 else None
        if rejection := self._reserve_capacity(swap, LaunchReason(swap.reason, replaced.id), freed):
            return rejection
        if replaced.spot and swap.spot:
            if replaced.type != swap.type:
                swapped_out_at[replaced.type] = context.now
            else:
                swapped_out_at[format_pool_name(replaced.type, replaced.zone)] = context.now
        if freed:
            context.schedule_termination(freed, "With surge = 0, it ends before it is replaced.")
        return None

    def _finishes_before_boot(self) -> bool:
        context, state = self._context, self._context.state
        seconds_left = context.progress.seconds_left if context.progress else None
        if seconds_left is None or seconds_left >= state.boot_seconds:
            return False
        # Workers may have exited because the job is done, before the head has reported that.
        has_recent_exit = any(
            context.now - time < _PROGRESS_DELAY_SECONDS for time in state.terminated_at.values()
        )
        return has_recent_exit or any(
            worker.stage == "working" and worker.id in context.heartbeats
            for worker in self._active_workers
        )

    def _check_payback(self, swap: SwapAction) -> str | None:
        """Return a rejection reason unless `swap` repays the cost of booting the new instance.

        After its boot, the new instance saves `gain - 1` times its price.
        """
        if swap.gain is None:
            return None
        context, boot_seconds = self._context, self._context.state.boot_seconds
        seconds_left = context.progress.seconds_left if context.progress else None
        if seconds_left is None:
            seconds_left = _DEFAULT_PAYBACK_SECONDS
        seconds_left = min(seconds_left, budget.get_remaining_seconds(context))
        working_seconds = seconds_left - boot_seconds
        if working_seconds > 0 and working_seconds * (swap.gain - 1) > boot_seconds:
            return None
        return (
            f"it would not repay a {format_duration(boot_seconds)} boot in "
            f"{format_duration(seconds_left)}."
        )

    def _reserve_capacity(
        self,
        action: LaunchAction | SwapAction,
        reason: LaunchReason,
        freed: InstanceRecord | None = None,
    ) -> str | None:
        """Admit one instance, or return the reason for rejecting it.

        `freed` is an instance that is terminated before this one is launched.
        """
        context = self._context
        price = budget.get_price(context, self._provider, action)
        if price is None:
            return f"{action.type} has no known price."
        added_cost = price - freed.price if freed else price + context.billing.hourly_overhead_usd
        added_vcpus = self._count_added_vcpus(action, freed)
        if self._surge_capacity + bool(freed) <= 0:
            return "`instances` and `surge` allow no more instances until others have ended."
        if self._half_open_launches is not None and (self._half_open_launches == 0 or freed):
            return "instances have failed to boot, so only one is launched at a time."
        if any(vcpus > max(0, self._free_vcpus[group]) for group, vcpus in added_vcpus.items()):
            return "it would exceed the spot vCPU quota. Raise the quota, or set surge = 0."
        if added_cost > self._spare_hourly_budget:
            self._is_over_budget = True
            return (
                f"{action.type} adds ${added_cost:.2f}/h, and the budget leaves "
                f"${max(0, self._spare_hourly_budget):.2f}/h for the next "
                f"{budget.RUN_LEASE_SECONDS + budget.SHUTDOWN_GRACE_SECONDS:.0f} s."
            )
        if not freed:
            self._surge_capacity -= 1
        self._spare_hourly_budget -= added_cost
        if self._half_open_launches:
            self._half_open_launches -= 1
        for group, vcpus in added_vcpus.items():
            self._free_vcpus[group] -= vcpus
        self._admitted[PoolKey(action.type, action.zone, action.spot), price].append(reason)
        return None

    def _count_added_vcpus(
        self, action: LaunchAction | SwapAction, freed: InstanceRecord | None
    ) -> dict[str, int]:
        """Return the net change in the use of each quota group whose limit is known."""
        specs, added_vcpus = self._context.specs, {}
        if (group := self._get_quota_group(action)) and group in self._free_vcpus:
            added_vcpus[group] = specs[action.type].vcpus
        if freed and (group := self._get_quota_group(freed)) and group in self._free_vcpus:
            added_vcpus[group] = added_vcpus.get(group, 0) - specs[freed.type].vcpus
        return added_vcpus

    def _get_quota_group(
        self, instance: InstanceRecord | LaunchRequest | LaunchAction | SwapAction
    ) -> str | None:
        return self._context.quota_groups.get(instance.type) if instance.spot else None

    def _warn_of_shortfall(self, missing_count: int) -> None:
        min_vcpus = min(spec.vcpus for spec in self._context.specs.values())
        cause = "every pool of `types` is in backoff or has no price"
        for group, free_vcpus in self._free_vcpus.items():
            if free_vcpus < min_vcpus:
                cause = f"the account's spot vCPU quota is used up; request an increase of {group}"
        self._context.add_warning(
            f"The fleet is {format_count(missing_count, 'instance')} short: {cause}."
        )
