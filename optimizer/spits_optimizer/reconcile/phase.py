"""Decides whether the fleet should be running, and tears it down if not."""

from spits.units import format_duration
from spits_optimizer.model import JobState
from spits_optimizer.reconcile import budget
from spits_optimizer.reconcile.context import SECONDS_PER_DAY, ReconcileContext
from spits_optimizer.reconcile.observe import MAX_LISTING_LAG_SECONDS
from spits_optimizer.state import Backoff, FleetEvent, FleetPhase

_MAX_BOOT_BACKOFFS = 3


def update_phase(context: ReconcileContext) -> None:
    state, head = context.state, context.get_head()
    if head and (head.id, head.launched_at) != (state.head_id, state.head_launched_at):
        state.head_id, state.head_launched_at = head.id, head.launched_at
        state.started_at = max(head.launched_at, context.now - MAX_LISTING_LAG_SECONDS)
        state.boot_backoff, state.failed_boot_count = Backoff(), 0
    elif _is_phase_final(context):
        return
    if state.started_at is None and not context.requires_head:
        state.started_at = context.now
    set_phase(context, *_select_phase(context))
    if state.phase == "waiting":
        context.add_warning(state.phase_reason)


def set_phase(context: ReconcileContext, phase: FleetPhase, reason: str) -> None:
    state = context.state
    state.phase_limits = _serialize_limits(context)
    if phase != state.phase or not state.iteration_count:
        state.phase, state.phase_since, state.phase_reason = phase, context.now, reason
        state.events.append(FleetEvent("phase", context.now, f"{phase}: {reason}"))


def describe_exhausted_budget(context: ReconcileContext) -> str:
    fleet, state = context.fleet, context.state
    amounts = [
        f"${cost:.2f} of {key} = {limit:g}"
        for key, limit, cost in (
            ("max_cost", fleet.max_cost, state.cost),
            ("max_cost_per_day", fleet.max_cost_per_day, state.cost_today),
        )
        if limit is not None
    ]
    return f"{' and '.join(amounts)} is spent, and the remainder is too small to continue."


def tear_down_fleet(context: ReconcileContext) -> None:
    """Stop the workers, then the head once it has saved the results or its flush time is over."""
    state, now, reason = context.state, context.now, context.state.phase_reason
    phase_seconds = now - state.phase_since
    has_saved = _get_job_state(context) in ("done", "failed")
    is_flush_over = state.phase != "saving" and phase_seconds >= budget.HEAD_FLUSH_SECONDS
    # The shutdown reserve pays for a drain, unless late iterations have already used it.
    reserve_seconds = budget.get_funded_seconds(context) + budget.SHUTDOWN_GRACE_SECONDS
    can_drain = (
        state.phase in ("budget", "time", "stopped")  # The job can be resumed.
        and phase_seconds < budget.RECONCILE_INTERVAL_SECONDS / 2
        and reserve_seconds > 1.5 * budget.RECONCILE_INTERVAL_SECONDS
    )
    for instance in list(state.instances.values()):
        if instance.is_head:
            if has_saved or is_flush_over:
                context.schedule_termination(instance, reason)
        elif can_drain:
            context.drain_instance(instance, reason)
        elif state.phase != "waiting" or now - instance.launched_at > MAX_LISTING_LAG_SECONDS:
            context.schedule_termination(instance, reason)


def _select_phase(context: ReconcileContext) -> tuple[FleetPhase, str]:
    """Return the phase that the fleet should be in, and the reason."""
    state, job_state = context.state, _get_job_state(context)
    if job_state == "done":
        return "done", "The job is done."
    if job_state == "failed":
        return "failed", "The job has failed."
    if context.requested_end_state == "stopped":
        return "stopped", "The run was asked to stop."
    if context.requires_head and context.get_head() is None:
        if state.head_id is None:
            reason = "No instance is tagged as the run's head; your own workers need head = false."
            return "waiting", reason
        return "head_lost", f"The head, {state.head_id}, is gone."
    if budget.get_funded_seconds(context) <= budget.RECONCILE_INTERVAL_SECONDS:
        return "budget", describe_exhausted_budget(context)
    if budget.get_remaining_seconds(context) <= 0:
        return "time", f"max_time = {format_duration(context.fleet.max_time or 0)} has elapsed."
    if job_state == "saving":
        return "saving", "The job has ended, and the head is saving its outputs."
    if (
        context.requires_head
        and state.boot_backoff.failure_count >= _MAX_BOOT_BACKOFFS
        and not any(worker.stage == "working" for worker in context.get_workers())
    ):
        return "no_boot", f"{state.failed_boot_count} consecutive instances failed to boot."
    return "running", "The fleet is within its limits."


def _get_job_state(context: ReconcileContext) -> JobState:
    if context.requested_end_state in ("done", "failed"):
        return context.requested_end_state
    return context.progress.state if context.progress else "running"


def _is_phase_final(context: ReconcileContext) -> bool:
    """Return True if only a new head can change the phase.

    A phase that a limit caused also ends when the limits change, or when a new day starts.
    """
    state = context.state
    if state.phase in ("budget", "time"):
        return state.phase_limits == _serialize_limits(context)
    if state.phase == "head_lost":
        # The head may have finished the job and powered off before its last metrics arrived.
        return context.requested_end_state not in ("done", "failed")
    return state.phase in ("done", "failed", "stopped", "no_boot")


def _serialize_limits(context: ReconcileContext) -> str:
    fleet = context.fleet
    day = context.now // SECONDS_PER_DAY if fleet.max_cost_per_day else None
    return repr((fleet.max_cost, fleet.max_cost_per_day, fleet.max_time, fleet.types, day))
