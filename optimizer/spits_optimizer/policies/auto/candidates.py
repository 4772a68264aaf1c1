"""Scores the pools in which instances can be launched, and estimates the job's remaining time."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    JobProgress,
    PoolKey,
    format_pool_name,
)
from spits_optimizer.policies.auto.pool_statistics import InterruptionRateEstimator
from spits_optimizer.policies.auto.speed_filter import SpeedFilter
from spits_optimizer.policies.auto.speed_model import fit_speed_posterior
from spits_optimizer.policies.pool_selector import PoolSelector
from spits_optimizer.providers.aws.instance_types import (
    PREEMPTION_NOTICE_SECONDS,
    get_family_features,
)

DEFAULT_SPEED_WEIGHT = 0.04
"""At this weight, twice the speed justifies about 3% more cost."""

_MIN_UNKNOWN_REMAINING_SECONDS = 1800.0
_MAX_RANKED_TYPES = 64
_MAX_PRIOR_TYPES = 32
_SLOW_INSTANCE_LOG_DEFICIT = 0.12
_ZERO_RATE_LOG_PENALTY = 3


@dataclass(frozen=True, slots=True)
class LaunchCandidate:
    type: str
    zone: str
    spot: bool
    price: float
    log_utility: float
    """Log speed minus weighted log cost: a candidate that is higher by 0.01 is 1% better."""


class CandidateEvaluator:
    def __init__(
        self,
        snapshot: FleetSnapshot,
        speed_filter: SpeedFilter,
        hours_by_pool: Mapping[str, float],
        speed_weight: float,
        prior_speeds: Mapping[str, float],
    ) -> None:
        """`hours_by_pool` has the recent instance-hours of each pool."""
        self.snapshot = snapshot
        self.speed_filter = speed_filter
        self.speed_weight = speed_weight
        self.pool_selector = PoolSelector(snapshot)
        self.fleet_size = (
            snapshot.target_size or len(snapshot.instances) + snapshot.missing_instance_count or 1
        )
        self.measured_types = speed_filter.get_type_estimates()
        progress = snapshot.progress
        self.task_seconds = (progress.task_seconds if progress else None) or 0.0
        self.remaining_units = _estimate_remaining_units(progress)
        self._log_cost_cache: dict[tuple[str, str, float, bool], float] = {}
        self._interruption_rates = InterruptionRateEstimator(snapshot.interruptions, hours_by_pool)
        vcpus_by_type = self._select_types()
        prior_types = [
            instance_type for instance_type in prior_speeds if instance_type in vcpus_by_type
        ]
        prior_types.sort(key=lambda instance_type: -prior_speeds[instance_type])
        fastest_prior_speeds = {
            instance_type: prior_speeds[instance_type]
            for instance_type in prior_types[:_MAX_PRIOR_TYPES]
        }
        self.posterior = fit_speed_posterior(
            vcpus_by_type, self.measured_types, fastest_prior_speeds
        )
        self.spot_candidates = self._build_spot_candidates(vcpus_by_type)
        self.on_demand_candidates = self._build_on_demand_candidates(vcpus_by_type)

    def estimate_speed(self, instance_type: str) -> float:
        """Return units per second in the job's current phase. It requires a measured type."""
        return math.exp(self.posterior.get_mean(instance_type) + self.speed_filter.common_effect)

    def estimate_remaining_seconds(self, instance_type: str) -> float:
        """Return the job's remaining time on a full fleet of `instance_type`.

        A job of unknown size is assumed to be half done.
        """
        if self.remaining_units is None or not self.measured_types:
            return max(_MIN_UNKNOWN_REMAINING_SECONDS, self.snapshot.elapsed_seconds)
        return self.remaining_units / (self.fleet_size * self.estimate_speed(instance_type))

    def get_instance_utility(self, instance: InstanceSnapshot) -> float:
        """Return the log utility at the type's speed, unless `instance` is significantly slower."""
        log_speed = self.posterior.get_mean(instance.type)
        if estimate := self.speed_filter.get_instance_estimate(instance.id):
            instance_log_speed, variance = estimate
            deficit = log_speed - instance_log_speed
            if deficit > _SLOW_INSTANCE_LOG_DEFICIT and deficit > 3 * math.sqrt(variance):
                log_speed -= deficit
        elif instance.rate_mean == 0:
            log_speed -= _ZERO_RATE_LOG_PENALTY
        return log_speed - self._get_log_cost(
            instance.type, instance.zone, instance.price, instance.spot
        )

    @property
    def swap_overhead_seconds(self) -> float:
        """The billed idle time of one swap: a boot, and a drain with ever fewer busy slots."""
        return self.snapshot.boot_seconds + self.task_seconds / 2

    def _get_log_cost(self, instance_type: str, zone: str, price: float, spot: bool) -> float:
        """Return the weighted log of `price` plus interruption losses, overhead and head cost."""
        key = instance_type, zone, price, spot
        if key in self._log_cost_cache:
            return self._log_cost_cache[key]
        if spot and (
            rate := self._interruption_rates.estimate_rate(format_pool_name(instance_type, zone))
        ):
            lost_task_seconds = max(0.0, self.task_seconds - PREEMPTION_NOTICE_SECONDS) / 2
            price *= 1 + rate * (self.snapshot.boot_seconds + lost_task_seconds) / 3600
        price += self.snapshot.hourly_overhead_usd + self.snapshot.head_price / self.fleet_size
        log_cost = self._log_cost_cache[key] = (1 - self.speed_weight) * math.log(price)
        return log_cost

    def _select_types(self) -> dict[str, int]:
        """Return the vCPUs of the types to model: those used so far, and the best by the prior.

        The best two types of every family rank before the third of any family.
        """
        selector, snapshot = self.pool_selector, self.snapshot
        prices = snapshot.on_demand_prices | {
            pool.type: pool.price for pool in selector.cheapest_pools.values()
        }

        def get_prior_utility(instance_type: str) -> float:
            log_vcpus = math.log(selector.get_vcpus(instance_type))
            log_speed = log_vcpus + get_family_features(instance_type).log_coremark
            log_price = math.log(prices[instance_type] + snapshot.hourly_overhead_usd)
            return log_speed - (1 - self.speed_weight) * log_price

        counts_by_family: Counter[str] = Counter()
        leading_types, other_types = [], []
        for instance_type in sorted(prices, key=lambda name: (-get_prior_utility(name), name)):
            family = get_family_features(instance_type).family
            counts_by_family[family] += 1
            if counts_by_family[family] <= 2:
                leading_types.append(instance_type)
            else:
                other_types.append(instance_type)
        selected_types = [*self.measured_types, *(instance.type for instance in snapshot.instances)]
        selected_types += (leading_types + other_types)[:_MAX_RANKED_TYPES]
        if prices:
            # The extreme sizes show how the job scales, and a deadline may require the largest.
            selected_types.append(min(prices, key=selector.get_vcpus))
            selected_types.append(max(prices, key=selector.get_vcpus))
        return {
            instance_type: selector.get_vcpus(instance_type) for instance_type in selected_types
        }

    def _build_spot_candidates(self, vcpus_by_type: Mapping[str, int]) -> list[LaunchCandidate]:
        """Return the best available spot pool of each type, best first."""
        candidates: dict[str, LaunchCandidate] = {}
        for pool in self.pool_selector.available_pools:
            incumbent = candidates.get(pool.type)
            # Without interruptions, the first pool of a type is its best: it is the cheapest.
            if pool.type not in vcpus_by_type or (incumbent and not self.snapshot.interruptions):
                continue
            log_cost = self._get_log_cost(pool.type, pool.zone, pool.price, True)
            log_utility = self.posterior.get_mean(pool.type) - log_cost
            if incumbent is None or log_utility > incumbent.log_utility:
                candidates[pool.type] = LaunchCandidate(
                    pool.type, pool.zone, True, pool.price, log_utility
                )
        return _sort_best_first(candidates)

    def _build_on_demand_candidates(
        self, vcpus_by_type: Mapping[str, int]
    ) -> list[LaunchCandidate]:
        """Return each type on demand in its first zone that is not in backoff, best first."""
        snapshot = self.snapshot
        if not snapshot.on_demand_prices:
            return []
        candidates: dict[str, LaunchCandidate] = {}
        for pool in snapshot.prices:
            price = snapshot.on_demand_prices.get(pool.type)
            if not price or pool.type not in vcpus_by_type or pool.type in candidates:
                continue
            pool_name = PoolKey(pool.type, pool.zone, preemptible=False).name
            if {pool.type, pool_name} & snapshot.pools_in_backoff:
                continue
            log_cost = self._get_log_cost(pool.type, pool.zone, price, False)
            log_utility = self.posterior.get_mean(pool.type) - log_cost
            candidates[pool.type] = LaunchCandidate(pool.type, pool.zone, False, price, log_utility)
        return _sort_best_first(candidates)


def _sort_best_first(candidates: Mapping[str, LaunchCandidate]) -> list[LaunchCandidate]:
    return sorted(
        candidates.values(), key=lambda candidate: (-candidate.log_utility, candidate.type)
    )


def _estimate_remaining_units(progress: JobProgress | None) -> float | None:
    if progress is None or progress.total_tasks is None:
        return None
    if not progress.completed_tasks or not progress.units:
        return None
    return progress.units * max(0.0, progress.total_tasks / progress.completed_tasks - 1)
