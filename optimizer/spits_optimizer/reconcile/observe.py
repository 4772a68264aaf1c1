"""Synchronizes the state with the provider's instances and offers, and reads the metrics."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from spits.units import format_duration
from spits_optimizer.config import FleetConfig
from spits_optimizer.model import (
    InstanceTypeSpec,
    Interruption,
    PoolKey,
    SpotPrice,
    format_pool_name,
)
from spits_optimizer.provider import MetricsSource, OfferQuery, Provider, ProviderInstance
from spits_optimizer.reconcile import budget
from spits_optimizer.reconcile.context import SECONDS_PER_DAY, ReconcileContext
from spits_optimizer.state import EventKind, InstanceRecord, PendingLaunch, PreemptionNotice

MAX_LISTING_LAG_SECONDS = 600.0
"""An instance that is absent from `list_instances` for longer than this does not exist."""
MAX_METRIC_AGE_SECONDS = 300.0
"""Allows for a source that rounds timestamps down to the minute and publishes two minutes late."""
MIN_HEALTHY_SECONDS = 300.0
"""An instance that has worked for this long counts as having booted successfully."""

_TERMINATED_RETENTION_SECONDS = 2 * 3600.0
_INTERRUPTION_RETENTION_SECONDS = 6 * 3600.0
_MAX_STORED_INTERRUPTIONS = 1000
_FAILED_BOOTS_BEFORE_BACKOFF = 3


def observe_fleet(
    context: ReconcileContext, provider: Provider, metrics: MetricsSource
) -> set[str]:
    """Update `context` from `provider` and `metrics`.

    Returns the ids of instances that were already terminated, but are listed as up or stopped.
    """
    listed = _exclude_autoscaled(context, provider.list_instances())
    if listed and listed[0].billing:
        context.billing = listed[0].billing
    with context.suppress_provider_errors():
        _read_offers(context, provider, listed)
    budget.accrue_cost(context, provider)
    _resolve_pending_launches(context, listed)
    _adopt_unknown_instances(context, provider, listed)
    _sync_instance_states(context, {instance.id: instance for instance in listed})
    with context.suppress_provider_errors():
        _read_progress(context, metrics)
    with context.suppress_provider_errors():
        _read_heartbeats(context, metrics)
    _expire_history(context)
    context.observed_workers = context.get_workers()
    return {
        instance.id
        for instance in listed
        if instance.id in context.state.terminated_at and instance.state in ("up", "stopped")
    }


def handle_notice(context: ReconcileContext, instance_id: str, notice: PreemptionNotice) -> None:
    """Apply a preemption notice. Duplicates and notices for other runs' instances are ignored."""
    instance = context.state.instances.get(instance_id)
    if instance is None or instance.is_head or instance.notice in (notice, "interruption"):
        return
    instance = context.update_instance(instance, notice=notice)
    if notice == "rebalance":
        context.record_event("notice", "The provider reports a high interruption risk.", instance)
        pool = PoolKey(instance.type, instance.zone)
        context.back_off_pool(pool, "The provider expects interruptions in this pool.")
    else:
        delay = format_duration(context.billing.preemption_notice_seconds)
        context.record_event("notice", f"The provider will interrupt it within {delay}.", instance)
        _record_interruption(context, instance)
        context.drain_instance(instance, "It is being interrupted.")


def register_launched_instances(
    context: ReconcileContext, launch: PendingLaunch, launched: Sequence[ProviderInstance]
) -> None:
    state = context.state
    in_id_order = sorted(launched, key=lambda instance: instance.id)
    for instance, reason in zip(in_id_order, launch.launch_reasons, strict=False):
        if instance.id not in state.instances and instance.id not in state.terminated_at:
            record = _add_instance(
                context, instance, launch.price, instance.launched_at, replaces=reason.replaces
            )
            context.record_event("launched", reason.reason, record, instance.launched_at)


def record_failed_boot(context: ReconcileContext, instance: InstanceRecord) -> None:
    state = context.state
    state.failed_boot_count += 1
    state.last_failed_boot_at = context.now
    if state.failed_boot_count >= min(_FAILED_BOOTS_BEFORE_BACKOFF, context.fleet.instances):
        state.boot_backoff = state.boot_backoff.record_failure(
            context.now, initial_delay=120, max_delay=3600
        )
    # The type's backoff outlasts the fleet's, so that the next trial launch uses another type.
    start = max(context.now, state.boot_backoff.until)
    context.back_off_type(instance.type, "An instance failed to boot.", start)


def find_type_error(fleet: FleetConfig, specs: Collection[InstanceTypeSpec]) -> str | None:
    """Return an error message if `specs` cannot satisfy the `types` and `initial` settings."""
    for key, patterns in (("types", fleet.types), ("initial", fleet.initial)):
        for pattern in patterns:
            if not any(fnmatchcase(spec.type, pattern) for spec in specs):
                return f'{key}: "{pattern}" matches no instance type of this region and `arch`.'
    eligible_types = {spec.type for spec in specs if fleet.meets_requirements(spec)}
    if not eligible_types or not eligible_types.issuperset(fleet.initial):
        subject = "A type of `initial` lacks" if eligible_types else "No type of `types` has"
        return (
            f"{subject} the {fleet.min_vcpus} vCPUs, {fleet.min_memory_gib:.3g} GiB and "
            f"{fleet.min_gpus} GPUs that one task needs."
        )
    return None


def _exclude_autoscaled(
    context: ReconcileContext, listed: Sequence[ProviderInstance]
) -> list[ProviderInstance]:
    """Omit instances that another autoscaler manages, and suspend launches while any is up."""
    for instance in listed:
        if instance.scaling_group and instance.state == "up":
            context.state.instances.pop(instance.id, None)
            if context.launches_allowed:
                context.launches_allowed = False
                context.add_warning(
                    f"{instance.id} belongs to the Auto Scaling group {instance.scaling_group}, so "
                    "it is not managed, and nothing is launched until it loses the run's tag."
                )
    return [instance for instance in listed if not instance.scaling_group]


def _read_offers(
    context: ReconcileContext, provider: Provider, listed: Sequence[ProviderInstance]
) -> None:
    """Read the candidate types, and the spot prices of those and of the running types."""
    fleet, state = context.fleet, context.state
    offers = provider.list_offers(OfferQuery(fleet.types, include_prices=False))
    if offers:
        context.billing = offers[0].billing
    specs = {offer.spec.type: offer.spec for offer in offers}
    eligible = sorted(
        (spec.vcpus, name) for name, spec in specs.items() if fleet.meets_requirements(spec)
    )
    for pattern in fleet.types:
        context.specs |= {name: specs[name] for _, name in eligible if fnmatchcase(name, pattern)}
    context.quota_groups = {
        offer.spec.type: offer.quota_group
        for offer in offers
        if offer.quota_group and offer.spec.type in context.specs
    }
    if type_error := find_type_error(fleet, specs.values()):
        # A fleet that has already launched workers continues with the valid types.
        context.launches_allowed &= state.launched_worker_count > 0
        context.add_warning(type_error)
    running_types = {
        instance.type
        for instance in listed
        if instance.spot and instance.id not in state.terminated_at
    }
    for offer in provider.list_offers(OfferQuery(tuple(running_types.union(context.specs)))):
        if offer.price is not None:
            instance_type, zone, _ = offer.pool
            pool_name = format_pool_name(instance_type, zone)
            context.spot_prices[pool_name] = SpotPrice(instance_type, zone, offer.price)
    if not context.spot_prices and not type_error:
        context.add_warning("No type of `types` has a spot price in the zones of `subnets`.")


def _resolve_pending_launches(
    context: ReconcileContext, listed: Sequence[ProviderInstance]
) -> None:
    """Complete each pending launch whose instances are all listed, or should be by now."""
    for token, launch in list(context.state.pending_launches.items()):
        launched = [instance for instance in listed if instance.token == token]
        is_expired = context.now - launch.requested_at > MAX_LISTING_LAG_SECONDS
        if len(launched) == launch.request.count or is_expired:
            del context.state.pending_launches[token]
            register_launched_instances(context, launch, launched)


def _adopt_unknown_instances(
    context: ReconcileContext, provider: Provider, listed: Sequence[ProviderInstance]
) -> None:
    state = context.state
    for instance in listed:
        if (
            instance.id in state.instances
            or instance.id in state.terminated_at
            or instance.token in state.pending_launches
            or (instance.is_head and instance.state == "stopped")
        ):
            continue
        if instance.token and not state.reconciled_at:  # The run launched it, then lost its state.
            tagged_at = 0.0
        else:  # It may be much older than its tag, and is not the run's cost before the tag.
            tagged_at = (state.reconciled_at or context.now) - MAX_LISTING_LAG_SECONDS
        charged_from = max(instance.launched_at, tagged_at)
        record = _add_instance(
            context, instance, 0.0, charged_from, price_estimated_since=charged_from
        )
        record = budget.resolve_estimated_price(context, provider, record)
        record = context.update_instance(record, stage_started_at=context.now)
        role = "the run's head" if instance.is_head else "one of the run's workers"
        context.record_event("adopted", f"It is tagged as {role}.", record, instance.launched_at)


def _add_instance(
    context: ReconcileContext,
    instance: ProviderInstance,
    price: float,
    charged_from: float,
    replaces: str | None = None,
    price_estimated_since: float | None = None,
) -> InstanceRecord:
    record = InstanceRecord(
        id=instance.id,
        type=instance.type,
        zone=instance.zone,
        spot=instance.spot,
        price=price,
        launched_at=instance.launched_at,
        is_head=instance.is_head,
        stage="working" if instance.is_head else "booting",
        stage_started_at=charged_from,
        replaces=replaces,
        price_estimated_since=price_estimated_since,
    )
    context.state.instances[record.id] = record
    if not record.is_head:
        context.state.launched_worker_count += 1
    context.add_cost(price, charged_from, context.now)
    return record


def _sync_instance_states(context: ReconcileContext, listed: dict[str, ProviderInstance]) -> None:
    state, now = context.state, context.now
    reconciled_at = state.reconciled_at or now
    # An instance with an unknown end time ran at most until it shut down after the lease expired.
    shutdown_at = max(reconciled_at, state.lease_expires_at) + budget.SHUTDOWN_GRACE_SECONDS
    latest_end = min(now, shutdown_at)
    for record in list(state.instances.values()):
        instance = listed.get(record.id)
        if instance is None:
            if record.missing_since is None:
                context.update_instance(
                    record, missing_since=max(reconciled_at, record.launched_at)
                )
            elif now - record.missing_since > MAX_LISTING_LAG_SECONDS:
                ended_at = min(latest_end, record.missing_since + 2 * MAX_LISTING_LAG_SECONDS)
                reason = "It is no longer listed with the run's tag."
                context.remove_instance(record, ended_at, reason)
                del state.terminated_at[
                    record.id
                ]  # If it reappears, adopt it; do not terminate it.
        elif instance.state == "up":
            if record.missing_since is not None or not record.was_listed:
                context.update_instance(record, was_listed=True, missing_since=None)
        else:
            _handle_ended_instance(context, record, instance, instance.ended_at or latest_end)


def _handle_ended_instance(
    context: ReconcileContext, record: InstanceRecord, instance: ProviderInstance, ended_at: float
) -> None:
    kind: EventKind = "ended"
    reason = record.stop_reason or "It ended by itself."
    ended_early = (
        record.stage == "booting" or ended_at - record.stage_started_at < MIN_HEALTHY_SECONDS
    )
    if instance.state == "interrupted":
        kind, reason = "interrupted", "The provider interrupted it."
        if record.notice != "interruption":
            _record_interruption(context, record)
    elif (
        ended_early
        and instance.token
        and not record.stop_reason
        and context.state.phase == "running"
    ):
        reason = "It ended by itself, before or soon after its first heartbeat."
        record_failed_boot(context, record)
    context.remove_instance(record, ended_at, reason, kind)
    if record.is_head and instance.state == "stopped":
        # Its disk may contain the results, so it must not be terminated.
        del context.state.terminated_at[record.id]


def _record_interruption(context: ReconcileContext, instance: InstanceRecord) -> None:
    context.state.interruptions.append(Interruption(instance.type, instance.zone, context.now))
    pool = PoolKey(instance.type, instance.zone)
    context.back_off_pool(pool, "An instance was interrupted in this pool.")


def _read_progress(context: ReconcileContext, metrics: MetricsSource) -> None:
    head = context.get_head()
    progress = metrics.get_progress(head.id, context.now) if head else None
    if progress is None:
        return
    # A report that the job has ended never becomes stale.
    if context.now - progress.time <= MAX_METRIC_AGE_SECONDS or progress.state != "running":
        context.progress = progress


def _read_heartbeats(context: ReconcileContext, metrics: MetricsSource) -> None:
    if workers := context.get_workers():
        heartbeats = metrics.get_heartbeats([worker.id for worker in workers], context.now)
        oldest_time = context.now - MAX_METRIC_AGE_SECONDS
        context.heartbeats = {
            instance_id: heartbeat
            for instance_id, heartbeat in heartbeats.items()
            if heartbeat.time >= oldest_time
        }
    expects_heartbeats = any(worker.stage != "booting" for worker in workers)
    context.metrics_available = (
        bool(context.heartbeats or context.progress) or not expects_heartbeats
    )


def _expire_history(context: ReconcileContext) -> None:
    state, now = context.state, context.now
    state.terminated_at = {
        instance_id: time
        for instance_id, time in state.terminated_at.items()
        if now - time < _TERMINATED_RETENTION_SECONDS
    }
    state.pool_backoffs = {
        name: backoff
        for name, backoff in state.pool_backoffs.items()
        if now - backoff.until < SECONDS_PER_DAY
    }
    state.swapped_out_at = {
        name: time
        for name, time in state.swapped_out_at.items()
        if now - time < context.fleet.cooldown
    }
    state.interruptions = [
        interruption
        for interruption in state.interruptions
        if now - interruption.time < _INTERRUPTION_RETENTION_SECONDS
    ][-_MAX_STORED_INTERRUPTIONS:]
