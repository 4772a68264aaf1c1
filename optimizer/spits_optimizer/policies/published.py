"""The baseline and Algorithms 1 to 4 of Okita et al. (report IC-PFG-18-30, Unicamp, 2018).

Each algorithm ranks the instances by a score, and swaps the worst for the type of the best.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from spits.units import format_quantity
from spits_optimizer.config import BatchFraction
from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    PolicyState,
    ScalingPlan,
    SwapAction,
)
from spits_optimizer.policies.pool_selector import PoolSelector, describe_pool

_MAX_GAIN = 1e6


class InstanceScore(NamedTuple):
    mean: float
    stddev: float
    instance: InstanceSnapshot


def plan_baseline(snapshot: FleetSnapshot, state: PolicyState) -> tuple[ScalingPlan, PolicyState]:
    """Maintain the initial types and never swap. This is the policy `none`."""
    return ScalingPlan(launches=PoolSelector(snapshot).plan_launches()), state


def plan_single(snapshot: FleetSnapshot, state: PolicyState) -> tuple[ScalingPlan, PolicyState]:
    """Algorithm 1: swap the worst instance for the type of the best."""
    ranking = InstanceRanking(snapshot, _score_per_dollar(snapshot, require_stddev=False))
    return ranking.plan_swaps(1, require_significance=False), state


def plan_guarded(snapshot: FleetSnapshot, state: PolicyState) -> tuple[ScalingPlan, PolicyState]:
    """Algorithm 2: swap the worst instance if the best is significantly better."""
    return InstanceRanking(snapshot, _score_per_dollar(snapshot)).plan_swaps(1), state


def plan_batch(
    snapshot: FleetSnapshot, state: PolicyState, batch_fraction: BatchFraction = 0.5
) -> tuple[ScalingPlan, PolicyState]:
    """Algorithm 3: apply Algorithm 2 to each of the worst `batch_fraction` of the instances."""
    ranking = InstanceRanking(snapshot, _score_per_dollar(snapshot))
    return _plan_batch_swaps(ranking, state, batch_fraction)


def plan_weighted(
    snapshot: FleetSnapshot,
    state: PolicyState,
    batch_fraction: BatchFraction = 0.5,
    weight_cost: float = 0.5,
    weight_speed: float = 0.5,
) -> tuple[ScalingPlan, PolicyState]:
    """Algorithm 4: apply Algorithm 3 to a weighted sum of speed and units per dollar."""
    cost_scores = _score_per_dollar(snapshot)
    best_per_dollar = max((score.mean for score in cost_scores), default=0) or 1
    best_rate = max((score.instance.rate_mean or 0 for score in cost_scores), default=0) or 1
    # Equations 10 and 11, times a constant that makes the scores bit-identical to those of
    # Algorithm 3 when `weight_speed` is zero.
    total_weight = weight_cost + weight_speed
    cost_factor = weight_cost / total_weight
    speed_factor = weight_speed / total_weight * best_per_dollar / best_rate
    scores = [
        InstanceScore(
            cost_factor * mean + speed_factor * (instance.rate_mean or 0),
            cost_factor * stddev + speed_factor * (instance.rate_stddev or 0),
            instance,
        )
        for mean, stddev, instance in cost_scores
    ]

    def format_score(score: InstanceScore) -> str:
        scale = total_weight / best_per_dollar
        return f"{score.mean * scale:.3g} +/- {score.stddev * scale:.2g} on weighted cost and speed"

    return _plan_batch_swaps(InstanceRanking(snapshot, scores, format_score), state, batch_fraction)


def _score_per_dollar(snapshot: FleetSnapshot, require_stddev: bool = True) -> list[InstanceScore]:
    """Score the instances that have reported a rate, in units per dollar (Equations 7 and 8)."""
    return [
        InstanceScore(
            mean=3600 * instance.rate_mean / instance.price,
            stddev=3600 * (instance.rate_stddev or 0) / instance.price,
            instance=instance,
        )
        for instance in snapshot.instances
        if instance.rate_mean is not None
        and (instance.rate_stddev is not None or not require_stddev)
    ]


def is_significantly_better(candidate: InstanceScore, incumbent: InstanceScore) -> bool:
    """Return True if the one-sigma intervals neither overlap nor touch (Equation 9)."""
    lower_bound = candidate.mean - candidate.stddev
    upper_bound = incumbent.mean + incumbent.stddev
    return lower_bound > upper_bound and not math.isclose(lower_bound, upper_bound, rel_tol=1e-11)


def _format_units_per_dollar(score: InstanceScore) -> str:
    stddev = score.stddev if score.stddev > 1e-9 * score.mean else 0
    return f"{format_quantity(score.mean)} +/- {format_quantity(stddev)} units per dollar"


class InstanceRanking:
    def __init__(
        self,
        snapshot: FleetSnapshot,
        scores: list[InstanceScore],
        format_score: Callable[[InstanceScore], str] = _format_units_per_dollar,
    ) -> None:
        # Rounding makes scores that differ only by floating-point error compare as ties.
        self.worst_first = sorted(
            scores, key=lambda score: (float(f"{score.mean:.11e}"), score.instance.id)
        )
        self._pool_selector = PoolSelector(snapshot)
        self._snapshot = snapshot
        self._format_score = format_score
        self._best_by_type: dict[str, InstanceScore] = {}
        """In descending order of score."""
        for score in reversed(self.worst_first):
            self._best_by_type.setdefault(score.instance.type, score)
        launchable_scores = (
            score
            for instance_type, score in self._best_by_type.items()
            if instance_type in self._pool_selector.cheapest_pools
        )
        self.best = next(launchable_scores, None)
        """The highest score among the types that have an available pool."""

    def plan_swaps(self, batch_size: int, require_significance: bool = True) -> ScalingPlan:
        """Consider the worst `batch_size` instances for a swap, and launch any missing ones."""
        swaps = []
        if best := self.best:
            ranked_types = list(self._best_by_type)
            retained_types = ranked_types[: ranked_types.index(best.instance.type) + 1]
            swaps = [
                self._build_swap(score, best)
                for score in self.worst_first[:batch_size]
                if score.instance.type not in retained_types
                and (not require_significance or is_significantly_better(best, score))
            ]
        preferred_types = [] if self._snapshot.is_starting else self._list_preferred_types()
        return ScalingPlan(tuple(swaps), self._pool_selector.plan_launches(preferred_types))

    def _list_preferred_types(self) -> list[tuple[str, str]]:
        """List the (type, reason) pairs for new launches, best first."""
        preferred_types = [
            (instance_type, f"{instance_type} scores {self._format_score(score)}.")
            for instance_type, score in self._best_by_type.items()
        ]
        # Without rates, the type that earlier planning rounds chose is the best estimate.
        type_counts = Counter(instance.type for instance in self._snapshot.instances)
        for instance_type, _ in type_counts.most_common(1):
            reason = f"{instance_type} is the fleet's most common type."
            preferred_types.append((instance_type, reason))
        return preferred_types

    def _build_swap(self, score: InstanceScore, best: InstanceScore) -> SwapAction:
        replaced = score.instance
        pool = self._pool_selector.cheapest_pools[best.instance.type]
        reason = (
            f"{replaced.id} ({replaced.type}) scores {self._format_score(score)}, and "
            f"{best.instance.id} ({pool.type}) {self._format_score(best)}. {describe_pool(pool)}"
        )
        if score.mean:
            gain = min(best.mean / score.mean, _MAX_GAIN)
        else:
            gain = _MAX_GAIN if best.mean else 1.0
        return SwapAction(replaced.id, pool.type, pool.zone, reason, gain)


def _plan_batch_swaps(
    ranking: InstanceRanking, state: PolicyState, batch_fraction: BatchFraction
) -> tuple[ScalingPlan, PolicyState]:
    """Plan swaps for the worst `batch_fraction` of the ranked instances.

    With `grow`, the batch size doubles each planning round, and resets to 1 when the best type
    changes.
    """
    ranked_count = len(ranking.worst_first)
    if batch_fraction != "grow":
        # The epsilon is needed because 100 * 0.29 evaluates to just under 29.
        batch_size = max(math.floor(ranked_count * batch_fraction + 1e-9), 1)
        return ranking.plan_swaps(batch_size), state
    if ranking.best is None:
        return ranking.plan_swaps(0), state
    best_type = ranking.best.instance.type
    batch_size = min(2 * state["batch"], ranked_count) if state.get("best") == best_type else 1
    return ranking.plan_swaps(batch_size), {"best": best_type, "batch": batch_size}
