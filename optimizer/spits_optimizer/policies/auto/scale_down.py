"""Shrinks the fleet as the task queue empties."""

import math
from dataclasses import replace

from spits_optimizer.model import FleetSnapshot, ScalingPlan, TerminateAction

_FIRST_REPORT_TIMEOUT_SECONDS = 180.0


def terminate_idle_instances(snapshot: FleetSnapshot) -> ScalingPlan | None:
    """Plan the termination of idle instances once every task has started, or return None.

    From then on, an idle instance could only receive speculative executions.
    """
    queued_count = _count_queued_tasks(snapshot)
    if queued_count is None or queued_count > 0:
        return None
    if not any(instance.busy_fraction for instance in snapshot.instances):
        return None
    # An instance without a heartbeat is assumed to be booting up to this age, and busy after it.
    max_booting_age = 2 * snapshot.boot_seconds + _FIRST_REPORT_TIMEOUT_SECONDS
    reason = "every remaining task is already running."
    terminations = tuple(
        TerminateAction(instance.id, reason.capitalize())
        for instance in snapshot.instances
        if instance.busy_fraction == 0
        or (instance.busy_fraction is None and (instance.age_seconds or 0) < max_booting_age)
    )
    return ScalingPlan(terminations=terminations, wait_reason=reason)


def limit_launches_to_queued_tasks(plan: ScalingPlan, snapshot: FleetSnapshot) -> ScalingPlan:
    """Return `plan` without the launches for which there are no queued tasks."""
    queued_count = _count_queued_tasks(snapshot)
    running_count = snapshot.progress.running_tasks if snapshot.progress else None
    busy_count = sum(bool(instance.busy_fraction) for instance in snapshot.instances)
    if queued_count is None or not busy_count or not running_count:
        return plan
    booting_count = sum(instance.busy_fraction is None for instance in snapshot.instances)
    max_launches = max(0, math.ceil(queued_count * busy_count / running_count) - booting_count)
    if len(plan.launches) <= max_launches:
        return plan
    return replace(
        plan, launches=plan.launches[:max_launches], wait_reason="too few tasks are left."
    )


def _count_queued_tasks(snapshot: FleetSnapshot) -> float | None:
    progress = snapshot.progress
    if progress is None or progress.total_tasks is None or not progress.running_tasks:
        return None
    return progress.total_tasks - progress.completed_tasks - progress.running_tasks
