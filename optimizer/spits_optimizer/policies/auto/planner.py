"""Turns scored candidates into launches, swaps and terminations."""

import math
from collections import Counter

from spits.units import format_duration, format_quantity
from spits_optimizer.model import (
    InstanceSnapshot,
    LaunchAction,
    PolicyState,
    ScalingPlan,
    SwapAction,
    TerminateAction,
    format_pool_name,
)
from spits_optimizer.policies.auto.candidates import (
    DEFAULT_SPEED_WEIGHT,
    CandidateEvaluator,
    LaunchCandidate,
)
from spits_optimizer.policies.auto.deadline import DeadlineDecision
from spits_optimizer.policies.auto.probes import MEASUREMENT_SECONDS, TypeProbe, select_probes

_MIN_SAVING_FRACTION = 0.015
_UNCERTAINTY_PENALTY_STDDEVS = 0.5
"""Subtracted from an estimated advantage before it can justify a swap."""

_FULL_HYSTERESIS_VARIANCE = 0.1**2
_MIN_HYSTERESIS_SECONDS = 120.0
_MAX_HYSTERESIS_SECONDS = 1800.0

_INSTANCES_PER_INITIAL_PROBE = 10
"""Limits the probes under a deadline, until the job's size is known."""

_MIN_SECONDS_FOR_PRIOR_CHECK = 3600.0
_TERMINATE_FIRST_LOG_DEFICIT = 0.1
"""An instance this much worse than a measured type is terminated if `surge` allows no swap."""

_Replacement = tuple[InstanceSnapshot, str]
"""An instance to replace, and the reason."""


class AutoPlanner:
    def __init__(
        self, evaluator: CandidateEvaluator, decision: DeadlineDecision, state: PolicyState
    ) -> None:
        self.state_updates: PolicyState = {
            key: state[key] for key in ("probed", "leader") if key in state
        }
        """`probed`: the time of the last probes. `leader`: the best type, and since when."""
        self._evaluator = evaluator
        self._decision = decision
        self._snapshot = evaluator.snapshot
        self._candidates = decision.candidates
        self._first_boot_time: float | None = state.get("first_work")
        self._full_pools = state["full_pools"]
        self._unmeasured_count = sum(
            instance.type not in evaluator.measured_types and instance.rate_mean is None
            for instance in self._snapshot.instances
        )
        is_deadline_tight = decision.is_urgent and not decision.is_infeasible
        self._may_probe = not is_deadline_tight and self._is_probe_due(state.get("probed"))

    def build_plan(self) -> ScalingPlan:
        warnings: tuple[str, ...] = (self._decision.warning,) if self._decision.warning else ()
        if not self._candidates:
            return self._plan_spot_wait(warnings)
        best = self._apply_hysteresis(self._select_best_candidate())
        replacements = self._select_replacements(best)
        probes = self._select_probes(best)
        wait_reason = self._get_wait_reason(best, probes)
        launches = self._plan_launches(best, probes, fill_fleet=not wait_reason)
        launched_types = {launch.type for launch in launches}
        swap_probes = [probe for probe in probes if probe.candidate.type not in launched_types]
        launch_capacity = self._snapshot.launch_capacity - len(launches)
        swaps, terminations = self._plan_swaps(best, replacements, swap_probes, launch_capacity)
        warnings += self._get_budget_warnings(best)
        return ScalingPlan(swaps, launches, terminations, warnings, wait_reason)

    def plan_prior_check(self) -> ScalingPlan | None:
        """Plan only probes, for a full fleet that has measured few types on a long job."""
        evaluator, snapshot = self._evaluator, self._snapshot
        best = self._find_best_measured_candidate()
        if (
            not (best and self._may_probe)
            or snapshot.missing_instance_count
            or self._unmeasured_count
        ):
            return None
        if evaluator.estimate_remaining_seconds(best.type) < _MIN_SECONDS_FOR_PRIOR_CHECK:
            return None
        candidates = [candidate for candidate in self._candidates if candidate.spot == best.spot]
        max_count = min(snapshot.launch_capacity, evaluator.fleet_size)
        probes = select_probes(evaluator, candidates, best, max_count, requires_swap=True)
        swaps, _ = self._plan_swaps(best, [], probes, snapshot.launch_capacity)
        return ScalingPlan(swaps) if swaps else None

    def _find_best_measured_candidate(self) -> LaunchCandidate | None:
        for candidate in self._candidates:
            if candidate.type in self._evaluator.measured_types:
                return candidate
        return None

    def _get_uncertainty_penalty(self, first_type: str, second_type: str) -> float:
        stddev = self._evaluator.posterior.get_difference_stddev(first_type, second_type)
        return _UNCERTAINTY_PENALTY_STDDEVS * stddev

    def _select_best_candidate(self) -> LaunchCandidate:
        """Maximize log utility minus the uncertainty relative to the best measured candidate."""
        measured = self._find_best_measured_candidate()
        if measured is None or (self._decision.is_urgent and not self._candidates[0].spot):
            return self._candidates[0]
        return max(
            (
                candidate
                for candidate in self._candidates
                if candidate.log_utility >= measured.log_utility
            ),
            key=lambda candidate: (
                candidate.log_utility - self._get_uncertainty_penalty(candidate.type, measured.type)
            ),
            default=measured,
        )

    def _apply_hysteresis(self, best: LaunchCandidate) -> LaunchCandidate:
        """Return the fleet's majority type instead of `best` until `best` has led for long enough.

        The required time grows with the variance of the job's speed.
        """
        evaluator, now = self._evaluator, self._snapshot.time
        leading_type, leading_since = self.state_updates.get("leader", ("", 0.0))
        if leading_type != best.type:
            leading_since = now
        self.state_updates["leader"] = [best.type, leading_since]
        volatility = min(
            1.0, evaluator.speed_filter.common_effect_variance / _FULL_HYSTERESIS_VARIANCE
        )
        remaining_seconds = evaluator.estimate_remaining_seconds(best.type)
        required_seconds = volatility * min(_MAX_HYSTERESIS_SECONDS, remaining_seconds / 4)
        if (
            required_seconds < _MIN_HYSTERESIS_SECONDS
            or now - leading_since >= required_seconds
            or self._decision.is_urgent
        ):
            return best
        counts_by_type = Counter(instance.type for instance in self._snapshot.instances)
        for candidate in self._candidates:
            if 2 * counts_by_type[candidate.type] > evaluator.fleet_size:
                return candidate
        return best

    def _is_probe_due(self, last_probed_at: float | None) -> bool:
        """Require results from the last probes, and an interval of half the elapsed run time."""
        snapshot = self._snapshot
        if last_probed_at is None or last_probed_at == snapshot.time:
            return True
        return (
            not self._unmeasured_count
            and snapshot.time - last_probed_at >= snapshot.elapsed_seconds / 2
        )

    def _select_probes(self, best: LaunchCandidate) -> list[TypeProbe]:
        if not self._may_probe:
            return []
        evaluator, snapshot = self._evaluator, self._snapshot
        if snapshot.seconds_to_deadline is not None and not evaluator.measured_types:
            max_count = evaluator.fleet_size // _INSTANCES_PER_INITIAL_PROBE
        else:
            # One instance remains on `best`, as the reference for the common time effect.
            max_count = max(evaluator.fleet_size - 1, 1 if evaluator.measured_types else 0)
        candidates = self._candidates
        if self._decision.is_infeasible:
            candidates = evaluator.spot_candidates + evaluator.on_demand_candidates
        probes = select_probes(
            evaluator,
            [candidate for candidate in candidates if candidate.spot == best.spot],
            best,
            max_count - self._unmeasured_count,
            requires_swap=snapshot.missing_instance_count < evaluator.fleet_size / 2,
        )
        if probes:
            self.state_updates["probed"] = snapshot.time
        return probes

    def _plan_launches(
        self, best: LaunchCandidate, probes: list[TypeProbe], fill_fleet: bool
    ) -> tuple[LaunchAction, ...]:
        """Launch one `best` if the fleet has none, then `probes`, then `best` if `fill_fleet`."""
        snapshot, selector = self._snapshot, self._evaluator.pool_selector
        requests = [(probe.candidate, _describe_probe(probe)) for probe in probes]
        best_request = best, f"{self._describe_candidate(best)}, and none is known to be better."
        if not any(instance.type == best.type for instance in snapshot.instances):
            requests.insert(0, best_request)
        if fill_fleet:
            requests += [best_request] * snapshot.missing_instance_count
        launches = []
        free_vcpus = max(0, snapshot.free_vcpus or 0)
        for requested, reason in requests[: snapshot.missing_instance_count]:
            for candidate in (requested, *self._candidates):
                quota_vcpus = selector.get_quota_vcpus(candidate.type, candidate.spot)
                if quota_vcpus > free_vcpus:
                    continue
                free_vcpus -= quota_vcpus
                if candidate is not requested:
                    reason = f"{self._describe_candidate(candidate)}, and fits the quota."
                launches.append(
                    LaunchAction(candidate.type, candidate.zone, reason, candidate.spot)
                )
                break
        return tuple(launches)

    def _get_wait_reason(self, best: LaunchCandidate, probes: list[TypeProbe]) -> str | None:
        """Return a reason to defer the other initial launches until the first rates, or None.

        They are deferred if the expected cost of booting the wrong type exceeds that of the delay.
        """
        evaluator, snapshot = self._evaluator, self._snapshot
        is_overdue = (
            self._first_boot_time is not None
            and snapshot.time > self._first_boot_time + MEASUREMENT_SECONDS
        )
        has_rates = evaluator.measured_types and not (
            snapshot.is_starting and self._unmeasured_count
        )
        if has_rates or is_overdue or snapshot.seconds_to_deadline is not None:
            return None
        running_types = {instance.type for instance in snapshot.instances}
        alternative_count = len(probes) + max(0, len(running_types) - 1)
        wasted_seconds = snapshot.boot_seconds * alternative_count / (alternative_count + 1)
        delay_weight = evaluator.speed_weight + snapshot.head_price / (
            evaluator.fleet_size * best.price
        )
        if wasted_seconds <= delay_weight * (snapshot.boot_seconds + MEASUREMENT_SECONDS):
            return None
        return "the first instances will soon show which type is best."

    def _select_replacements(self, best: LaunchCandidate) -> list[_Replacement]:
        """Select the instances that `best` should replace, worst first."""
        evaluator, decision = self._evaluator, self._decision
        if not evaluator.measured_types:
            return []
        payback_seconds = self._estimate_payback_seconds(best)
        swap_seconds = evaluator.swap_overhead_seconds
        allowed_types = {(candidate.type, candidate.spot) for candidate in self._candidates}
        penalties_by_type: dict[str, float] = {}
        selected: list[tuple[float, InstanceSnapshot, str]] = []
        for instance in self._snapshot.instances:
            if instance.busy_fraction is None and instance.rate_mean is None:
                continue  # It is booting, or has sent no recent heartbeat.
            is_measured = instance.type in evaluator.measured_types
            if (
                decision.is_urgent
                and (is_measured or not decision.is_infeasible)
                and (instance.type, instance.spot) not in allowed_types
                and self._is_slower_or_less_reliable(instance, best)
            ):
                reason = f"The deadline requires it. {self._describe_candidate(best)}."
                selected.append((1.0, instance, reason))
                continue
            if not is_measured and instance.rate_mean != 0:
                continue
            if decision.is_urgent and best.spot and not instance.spot:
                continue
            if instance.type not in penalties_by_type:
                penalties_by_type[instance.type] = self._get_uncertainty_penalty(
                    best.type, instance.type
                )
            advantage = best.log_utility - evaluator.get_instance_utility(instance)
            saving = -math.expm1(min(50, penalties_by_type[instance.type] - advantage))
            if saving > _MIN_SAVING_FRACTION and saving * payback_seconds > swap_seconds:
                reason = (
                    f"{self._describe_candidate(best)}: {math.expm1(advantage):.0%} better than "
                    f"{instance.id} ({instance.type}), which repays "
                    f"{format_duration(swap_seconds)} of swap overhead in the "
                    f"{format_duration(payback_seconds)} left."
                )
                selected.append((saving, instance, reason))
        selected.sort(key=lambda entry: (-entry[0], entry[1].id))
        return [(instance, reason) for _, instance, reason in selected]

    def _is_slower_or_less_reliable(
        self, instance: InstanceSnapshot, best: LaunchCandidate
    ) -> bool:
        estimate_speed = self._evaluator.estimate_speed
        is_slower = estimate_speed(instance.type) < estimate_speed(best.type)
        return is_slower or (instance.spot and not best.spot)

    def _estimate_payback_seconds(self, best: LaunchCandidate) -> float:
        """Return the job's remaining time if the fleet starts moving to `best` now."""
        seconds_on_best = self._evaluator.estimate_remaining_seconds(best.type)
        progress = self._snapshot.progress
        current_seconds = progress.seconds_left if progress else None
        if current_seconds is None:
            return seconds_on_best
        if current_seconds <= seconds_on_best:
            return current_seconds
        # Until the swaps complete, the job proceeds at the current rate.
        delay = self._evaluator.swap_overhead_seconds * (1 - seconds_on_best / current_seconds)
        return min(current_seconds, seconds_on_best + delay)

    def _plan_swaps(
        self,
        best: LaunchCandidate,
        replacements: list[_Replacement],
        probes: list[TypeProbe],
        launch_capacity: int,
    ) -> tuple[tuple[SwapAction, ...], tuple[TerminateAction, ...]]:
        """Swap the worst instances for `probes`, and the other `replacements` for `best`."""
        evaluator, snapshot = self._evaluator, self._snapshot
        worst_first = [instance for instance, _ in replacements]
        if probes:
            replaced_ids = {instance.id for instance in worst_first}
            retained = [
                instance
                for instance in snapshot.instances
                if instance.rate_mean and instance.id not in replaced_ids
            ]
            worst_first += sorted(retained, key=evaluator.get_instance_utility)
        requests = [
            (instance, probe.candidate, _describe_probe(probe))
            for instance, probe in zip(worst_first, probes, strict=False)
            if instance.type != probe.candidate.type
        ]
        probe_swap_ids = {instance.id for instance, _, _ in requests}
        requests += [
            (instance, best, reason)
            for instance, reason in replacements
            if instance.id not in probe_swap_ids
        ]
        may_terminate_first = (
            snapshot.seconds_to_deadline is None and best.type in evaluator.measured_types
        )
        swaps, terminations, requested_pools = [], [], set[str]()
        for instance, target, reason in requests:
            pool = format_pool_name(target.type, target.zone)
            if target.spot and {target.type, pool} & snapshot.pools_in_cooldown:
                continue
            is_same_pool = (
                instance.type == target.type
                and instance.zone == target.zone
                and instance.spot == target.spot
            )
            # A single swap tests whether a full pool has capacity again.
            was_full = target.spot and pool in self._full_pools
            if (
                launch_capacity > 0
                and not is_same_pool
                and not (was_full and pool in requested_pools)
            ):
                launch_capacity -= 1
                requested_pools.add(pool)
                swaps.append(
                    SwapAction(instance.id, target.type, target.zone, reason, None, target.spot)
                )
            elif was_full and not is_same_pool:
                continue
            elif target is best and may_terminate_first:
                deficit = best.log_utility - evaluator.get_instance_utility(instance)
                if deficit > _TERMINATE_FIRST_LOG_DEFICIT:
                    terminations.append(TerminateAction(instance.id, reason))
        return tuple(swaps), tuple(terminations)

    def _plan_spot_wait(self, warnings: tuple[str, ...]) -> ScalingPlan:
        """Launch nothing, and terminate the on-demand instances if the deadline permits waiting."""
        if self._snapshot.seconds_to_deadline is None or not self._evaluator.on_demand_candidates:
            return ScalingPlan(warnings=warnings)
        reason = "there is time to wait for spot."
        terminations = tuple(
            TerminateAction(instance.id, reason.capitalize())
            for instance in self._snapshot.instances
            if not instance.spot and instance.rate_mean is not None
        )
        return ScalingPlan(terminations=terminations, warnings=warnings, wait_reason=reason)

    def _get_budget_warnings(self, best: LaunchCandidate) -> tuple[str, ...]:
        evaluator, snapshot = self._evaluator, self._snapshot
        budget_usd = snapshot.remaining_budget_usd
        if evaluator.remaining_units is None or not evaluator.measured_types or budget_usd is None:
            return ()
        worker_price = best.price + snapshot.hourly_overhead_usd
        fleet_price = evaluator.fleet_size * worker_price + snapshot.head_price
        required_usd = fleet_price * evaluator.estimate_remaining_seconds(best.type) / 3600
        if required_usd <= budget_usd:
            return ()
        qualifier = " at these weights" if evaluator.speed_weight > DEFAULT_SPEED_WEIGHT else ""
        return (
            f"max_cost cannot be met{qualifier}: the rest of the job needs about "
            f"${required_usd:,.2f}, and ${max(0.0, budget_usd):,.2f} is left.",
        )

    def _describe_candidate(self, candidate: LaunchCandidate) -> str:
        evaluator = self._evaluator
        location = f"in {candidate.zone}" if candidate.spot else "on demand"
        subject = f"{candidate.type} {location}, at ${candidate.price:.4g}/h,"
        if not evaluator.measured_types:
            return f"{subject} ranks high in the prior"
        units_per_dollar = 3600 * evaluator.estimate_speed(candidate.type) / candidate.price
        verb = "does" if candidate.type in evaluator.measured_types else "should do"
        return f"{subject} {verb} {format_quantity(units_per_dollar)} units per dollar"


def _describe_probe(probe: TypeProbe) -> str:
    candidate = probe.candidate
    return (
        f"A probe of {candidate.type} in {candidate.zone}, at ${candidate.price:.4g}/h: its "
        f"measurement is expected to save {probe.expected_saving:.1%} of the remaining cost."
    )
