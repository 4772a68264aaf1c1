"""Advances each instance through its stages: booting, working, draining and ending."""

from spits.units import format_count, format_duration
from spits_optimizer.reconcile.budget import HEAD_FLUSH_SECONDS, RECONCILE_INTERVAL_SECONDS
from spits_optimizer.reconcile.context import ReconcileContext
from spits_optimizer.reconcile.observe import (
    MAX_METRIC_AGE_SECONDS,
    MIN_HEALTHY_SECONDS,
    record_failed_boot,
)
from spits_optimizer.state import Backoff, InstanceRecord

_INTERRUPTION_MARGIN_SECONDS = 180.0
"""How long past the notice period to wait for an announced interruption."""
_EXTRA_DRAIN_TASK_DURATIONS = 2
"""The additional drain time, in mean task durations, of an instance with all slots busy."""


def update_instance_stages(context: ReconcileContext) -> None:
    state, unresponsive_ids = context.state, []
    for instance_id in list(state.instances):
        instance = state.instances[instance_id]  # An earlier step may have replaced the record.
        if instance.is_head:
            _terminate_superseded_head(context, instance)
        elif instance.stage == "booting":
            _update_booting_worker(context, instance)
        elif instance.stage == "draining":
            _update_draining_worker(context, instance)
        elif instance.stage == "working":
            heartbeat = context.heartbeats.get(instance_id)
            if heartbeat is None:
                unresponsive_ids.append(instance_id)
            elif heartbeat.stopped:
                context.schedule_termination(instance, "Its Worker has stopped.")
                if context.now - instance.stage_started_at < MIN_HEALTHY_SECONDS:
                    record_failed_boot(context, instance)
            elif state.failed_boot_count and _has_booted_since_last_failure(context, instance):
                state.failed_boot_count, state.boot_backoff = 0, Backoff()
    _warn_if_head_unresponsive(context)
    if unresponsive_ids:
        subject = format_count(len(unresponsive_ids), "instance")
        context.add_warning(
            f"{subject}, such as {unresponsive_ids[0]}, stopped reporting, "
            "and will not be scored or swapped until heartbeats resume."
        )
    _scale_down(context)


def _terminate_superseded_head(context: ReconcileContext, head: InstanceRecord) -> None:
    state = context.state
    if head.id != state.head_id and context.now - (state.started_at or 0) > HEAD_FLUSH_SECONDS:
        context.schedule_termination(head, "A newer head has replaced it.")


def _warn_if_head_unresponsive(context: ReconcileContext) -> None:
    if context.progress or (head := context.get_head()) is None:
        return
    if context.now - head.stage_started_at > context.fleet.boot_timeout + MAX_METRIC_AGE_SECONDS:
        context.add_warning(
            f"The head, {head.id}, reports no progress, and the fleet is still being billed."
        )


def _has_booted_since_last_failure(context: ReconcileContext, worker: InstanceRecord) -> bool:
    is_newer = worker.launched_at >= context.state.last_failed_boot_at
    return is_newer and context.now - worker.stage_started_at >= MIN_HEALTHY_SECONDS


def _update_booting_worker(context: ReconcileContext, worker: InstanceRecord) -> None:
    state, boot_timeout = context.state, context.fleet.boot_timeout
    heartbeat = context.heartbeats.get(worker.id)
    if heartbeat and not heartbeat.stopped:
        if worker.stage_started_at == worker.launched_at:  # False for an adopted instance.
            booted_at = min(context.now - RECONCILE_INTERVAL_SECONDS / 2, heartbeat.time)
            boot_seconds = max(booted_at - worker.launched_at, 0)
            state.boot_seconds += (boot_seconds - state.boot_seconds) / 4
        context.record_event("working", "It sent its first heartbeat.", worker)
        context.update_instance(
            worker, stage="working", stage_started_at=context.now, replaces=None
        )
        if worker.replaces and (replaced := state.instances.get(worker.replaces)):
            context.drain_instance(replaced, f"Its replacement, {worker.id}, is working.")
    elif heartbeat:
        context.schedule_termination(worker, "Its Worker stopped before it started working.")
        record_failed_boot(context, worker)
    elif context.metrics_available and context.now - worker.stage_started_at > boot_timeout:
        reason = f"It sent no heartbeat within boot_timeout = {format_duration(boot_timeout)}."
        context.schedule_termination(worker, reason)
        record_failed_boot(context, worker)


def _update_draining_worker(context: ReconcileContext, worker: InstanceRecord) -> None:
    drain_seconds = context.now - worker.stage_started_at
    if worker.notice == "interruption":
        # Let the provider terminate it, because an interrupted instance may not be billed.
        if drain_seconds > context.billing.preemption_notice_seconds + _INTERRUPTION_MARGIN_SECONDS:
            context.schedule_termination(worker, "The announced interruption did not occur.")
        return
    heartbeat = context.heartbeats.get(worker.id)
    has_drained = heartbeat.stopped if heartbeat else context.metrics_available
    busy_fraction = (heartbeat.busy_fraction if heartbeat else None) or 0.0
    if has_drained:
        context.schedule_termination(worker, f"{worker.stop_reason} It has drained.")
    elif drain_seconds > _get_drain_timeout(context, busy_fraction):
        reason = f"{worker.stop_reason} Waiting longer would cost more than redoing its tasks."
        context.schedule_termination(worker, reason)


def _get_drain_timeout(context: ReconcileContext, busy_fraction: float) -> float:
    """Return how many seconds an instance may take to drain.

    The whole instance is billed, so a single straggler gets only one mean task duration. If most
    slots are still busy, the instance is slow and terminating it would lose much work.
    """
    if not context.progress or context.progress.task_seconds is None:
        return context.fleet.drain_timeout
    task_durations = 1 + _EXTRA_DRAIN_TASK_DURATIONS * min(busy_fraction, 1.0)
    directive_delay = 1.5 * RECONCILE_INTERVAL_SECONDS
    return task_durations * context.progress.task_seconds + directive_delay


def _scale_down(context: ReconcileContext) -> None:
    """Drain workers beyond `instances`: booting ones first, then by lowest rate per dollar."""
    workers = context.get_active_workers()
    surplus_count = len(workers) - context.fleet.instances
    if surplus_count <= 0:
        return

    def get_priority(worker: InstanceRecord) -> tuple[bool, float, str]:
        heartbeat = context.heartbeats.get(worker.id)
        rate = heartbeat.rate_mean if heartbeat else None
        return worker.stage == "working", (rate or 0) / worker.price, worker.id

    reason = f"The fleet has more than instances = {context.fleet.instances}."
    for worker in sorted(workers, key=get_priority)[:surplus_count]:
        context.drain_instance(worker, reason)
