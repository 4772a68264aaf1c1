"""The policy `auto`: it estimates the job's speed on each type, and swaps only for a net saving.

The policy state is stored with the fleet state, so its keys cannot be renamed:

- `levels`: the encoded `SpeedFilter`.
- `thought`: the time of the last full planning round.
- `unsettled`: whether that round planned swaps or terminations.
- `warnings`: that round's warnings.
- `waited`: whether on-demand instances have been terminated to wait for spot capacity.
- `probed` and `leader`: see `AutoPlanner.state_updates`.
- `time`, `hours`, `spot_seconds`, `full_pools` and `first_work`: see `update_pool_statistics`.
"""

import math
from collections.abc import Mapping

from spits_optimizer.model import FleetSnapshot, PolicyState, ScalingPlan
from spits_optimizer.policies.auto.candidates import DEFAULT_SPEED_WEIGHT, CandidateEvaluator
from spits_optimizer.policies.auto.deadline import filter_by_deadline
from spits_optimizer.policies.auto.planner import AutoPlanner
from spits_optimizer.policies.auto.pool_statistics import (
    estimate_spot_availability,
    update_pool_statistics,
)
from spits_optimizer.policies.auto.scale_down import (
    limit_launches_to_queued_tasks,
    terminate_idle_instances,
)
from spits_optimizer.policies.auto.speed_filter import SpeedFilter

_MIN_TYPES_TO_TRUST_PRIOR = 4
_WARM_UP_SECONDS = 360.0
_STEADY_STATE_PLANNING_INTERVAL_SECONDS = 290.0


def plan_auto(
    snapshot: FleetSnapshot,
    state: PolicyState,
    speed_weight: float = DEFAULT_SPEED_WEIGHT,
    prior_speeds: Mapping[str, float] | None = None,
) -> tuple[ScalingPlan, PolicyState]:
    """Plan one round. `prior_speeds` are the speeds that an earlier run measured, by type."""
    speed_filter = SpeedFilter(state.get("levels", {}))
    speed_filter.update_estimates(snapshot.instances)
    state = (
        state | update_pool_statistics(snapshot, state) | {"levels": speed_filter.encode_state()}
    )
    if scale_down_plan := terminate_idle_instances(snapshot):
        return scale_down_plan, state
    if not _is_planning_due(snapshot, state):
        return ScalingPlan(warnings=tuple(state["warnings"])), state
    spot_availability = estimate_spot_availability(state)

    def build_planner(speeds: Mapping[str, float]) -> AutoPlanner:
        evaluator = CandidateEvaluator(snapshot, speed_filter, state["hours"], speed_weight, speeds)
        decision = filter_by_deadline(evaluator, spot_availability, has_waited="waited" in state)
        return AutoPlanner(evaluator, decision, state)

    planner = build_planner(prior_speeds or {})
    plan = planner.build_plan()
    if (
        prior_speeds
        and plan == ScalingPlan()
        and len(speed_filter.get_type_estimates()) < _MIN_TYPES_TO_TRUST_PRIOR
    ):
        # `prior_speeds` may come from a different job, and would then suppress the probes that
        # could refute them.
        plan = build_planner({}).plan_prior_check() or plan
    state |= planner.state_updates
    if plan.wait_reason and plan.terminations:
        state["waited"] = True
    state["thought"] = snapshot.time
    state["warnings"] = list(plan.warnings)
    state["unsettled"] = bool(plan.swaps or plan.terminations)
    return limit_launches_to_queued_tasks(plan, snapshot), state


def _is_planning_due(snapshot: FleetSnapshot, state: PolicyState) -> bool:
    """Return True while the fleet is changing or has a deadline, and otherwise periodically."""
    has_pending_changes = state.get("unsettled")
    if (
        has_pending_changes
        or snapshot.missing_instance_count
        or snapshot.seconds_to_deadline is not None
    ):
        return True
    if any((instance.age_seconds or 0) < _WARM_UP_SECONDS for instance in snapshot.instances):
        return True
    last_planned_at: float = state.get("thought", -math.inf)
    return snapshot.time - last_planned_at >= _STEADY_STATE_PLANNING_INTERVAL_SECONDS
