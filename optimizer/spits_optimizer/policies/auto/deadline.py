"""Selects the candidates that meet the deadline, and decides between spot and on-demand."""

from typing import NamedTuple

from spits.units import format_duration
from spits_optimizer.policies.auto.candidates import CandidateEvaluator, LaunchCandidate

_SPEED_MARGIN = 0.03
_ON_DEMAND_RELEASE_FACTOR = 0.85
"""Discounts the expected spot time when waiting for spot would terminate on-demand instances."""
_FAILURE_DETECTION_SECONDS = 180.0
"""The time to detect a lost fleet and to free the capacity for its replacement."""


class DeadlineDecision(NamedTuple):
    candidates: list[LaunchCandidate]
    """The permitted candidates, best first. An empty list means waiting for spot capacity."""
    is_urgent: bool = False
    """Instances outside `candidates` must be replaced, even if that saves no money."""
    warning: str | None = None

    @property
    def is_infeasible(self) -> bool:
        """The estimates predict a missed deadline. Only an unmeasured type could still meet it."""
        return self.warning is not None


def filter_by_deadline(
    evaluator: CandidateEvaluator, spot_availability: float, has_waited: bool
) -> DeadlineDecision:
    """Decide which candidates may be launched.

    `spot_availability` is the expected fraction of the remaining time with spot capacity.
    On-demand instances are terminated to wait for spot at most once, which `has_waited` records.
    """
    snapshot = evaluator.snapshot
    seconds_left = snapshot.seconds_to_deadline
    if seconds_left is None:
        return DeadlineDecision(evaluator.spot_candidates)
    if evaluator.remaining_units is None or not evaluator.measured_types:
        # While the job's size is unknown, the slack is assumed to be zero.
        return DeadlineDecision(evaluator.spot_candidates or evaluator.on_demand_candidates)
    changeover_seconds = snapshot.boot_seconds + evaluator.task_seconds + _FAILURE_DETECTION_SECONDS
    running_types = {(instance.type, instance.spot) for instance in snapshot.instances}

    def has_enough_slack(candidate: LaunchCandidate) -> bool:
        """Require one changeover for a fallback from spot, and two for a change of type."""
        unmeasured_margin = 0 if candidate.type in evaluator.measured_types else 2 * _SPEED_MARGIN
        remaining_seconds = evaluator.estimate_remaining_seconds(candidate.type)
        slack_seconds = seconds_left - remaining_seconds * (1 + _SPEED_MARGIN + unmeasured_margin)
        changeover_count = 1 if candidate.spot else 0
        if (candidate.type, candidate.spot) not in running_types:
            changeover_count += 2
        return slack_seconds >= changeover_count * changeover_seconds

    spot = list(filter(has_enough_slack, evaluator.spot_candidates))
    on_demand = list(filter(has_enough_slack, evaluator.on_demand_candidates))
    if spot and not (on_demand and on_demand[0].log_utility > spot[0].log_utility):
        candidates = spot
        if _is_delayed_by_quota(evaluator, spot[0].type, seconds_left - 2 * changeover_seconds):
            candidates = spot + on_demand  # The instances beyond the spot quota are on demand.
        return DeadlineDecision(candidates, is_urgent=_is_behind_schedule(evaluator, seconds_left))
    if not on_demand:
        return _select_fastest(evaluator, seconds_left)
    if not evaluator.spot_candidates:
        required_seconds = evaluator.estimate_remaining_seconds(on_demand[0].type)
        has_on_demand = any(not instance.spot for instance in snapshot.instances)
        expected_spot_seconds = spot_availability * (seconds_left - 3 * changeover_seconds)
        if has_on_demand:
            expected_spot_seconds *= _ON_DEMAND_RELEASE_FACTOR
        may_wait = not (has_on_demand and has_waited)
        if may_wait and required_seconds * (1 + _SPEED_MARGIN) < expected_spot_seconds:
            return DeadlineDecision([])
    is_urgent = _is_behind_schedule(evaluator, seconds_left - changeover_seconds)
    return DeadlineDecision(on_demand, is_urgent)


def _is_delayed_by_quota(
    evaluator: CandidateEvaluator, instance_type: str, seconds_left: float
) -> bool:
    """Return True if the quota limits a fleet of `instance_type` enough to make the job late."""
    snapshot = evaluator.snapshot
    quota_vcpus = evaluator.pool_selector.get_quota_vcpus(instance_type)
    if not quota_vcpus:
        return False
    launchable_count = max(0, snapshot.free_vcpus or 0) // quota_vcpus
    if launchable_count >= snapshot.missing_instance_count:
        return False
    fleet_rate = sum(evaluator.estimate_speed(instance.type) for instance in snapshot.instances)
    fleet_rate += launchable_count * evaluator.estimate_speed(instance_type)
    return (evaluator.remaining_units or 0) * (1 + _SPEED_MARGIN) > fleet_rate * seconds_left


def _is_behind_schedule(evaluator: CandidateEvaluator, seconds_left: float) -> bool:
    """Return True if a full fleet of the current types would not finish in `seconds_left`."""
    instances = evaluator.snapshot.instances
    if not instances:
        return False
    current_rate = sum(evaluator.estimate_speed(instance.type) for instance in instances)
    full_fleet_rate = current_rate * evaluator.fleet_size / len(instances)
    return (evaluator.remaining_units or 0) * (1 + _SPEED_MARGIN) > full_fleet_rate * seconds_left


def _select_fastest(evaluator: CandidateEvaluator, seconds_left: float) -> DeadlineDecision:
    """Select the fastest candidates, on-demand first if they can still meet the deadline."""
    candidates = evaluator.spot_candidates + evaluator.on_demand_candidates
    if not candidates:
        return DeadlineDecision([])
    min_seconds = min(
        evaluator.estimate_remaining_seconds(candidate.type) for candidate in candidates
    )
    fastest = [
        candidate
        for candidate in candidates
        if evaluator.estimate_remaining_seconds(candidate.type) <= min_seconds * 1.02
    ]
    if min_seconds <= seconds_left:
        fastest.sort(key=lambda candidate: candidate.spot)
        return DeadlineDecision(fastest, is_urgent=True)
    warning = (
        f"The deadline cannot be met: the fastest fleet needs {format_duration(min_seconds)}, and "
        f"{format_duration(max(0.0, seconds_left))} is left; raise `instances`."
    )
    fastest.sort(key=lambda candidate: -candidate.log_utility)
    return DeadlineDecision(fastest, is_urgent=True, warning=warning)
