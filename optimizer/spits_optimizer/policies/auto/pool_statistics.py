"""Usage statistics of the spot pools, and the interruption rates estimated from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from spits_optimizer.model import FleetSnapshot, Interruption, PolicyState, format_pool_name

_USAGE_HALF_LIFE_SECONDS = 4 * 3600.0
_PRIOR_AVAILABILITY = 1.0
_PRIOR_AVAILABILITY_WEIGHT_SECONDS = 6 * 3600.0
_BURST_SECONDS = 300
_PRIOR_INTERRUPTION_COUNT = 3
"""About this many interruptions make a pool's history outweigh the fleet-wide rate."""
_UNUSED_POOL_RATE_RATIO = 0.6
"""An unused pool's rate over the fleet-wide rate. At 0, every interruption would move the fleet."""


def update_pool_statistics(snapshot: FleetSnapshot, state: PolicyState) -> PolicyState:
    """Return these entries of the policy state, updated to `snapshot.time`.

    - `time`: the time of this update.
    - `hours`: exponentially decayed instance-hours, by pool.
    - `spot_seconds`: the seconds with at least one spot instance, and the total seconds.
    - `full_pools`: the instance count of each pool when it was last in backoff. A pool is removed
      once it exceeds that count.
    - `first_work`: when an instance was first observed to have booted, or None.
    """
    elapsed_seconds = max(0.0, snapshot.time - state.get("time", snapshot.time))
    counts_by_pool = Counter(
        format_pool_name(instance.type, instance.zone)
        for instance in snapshot.instances
        if instance.spot
    )
    spot_seconds, total_seconds = state.get("spot_seconds", (0.0, 0.0))
    if counts_by_pool:
        spot_seconds += elapsed_seconds
    full_pools = {
        pool: max_count
        for pool, max_count in state.get("full_pools", {}).items()
        if counts_by_pool[pool] <= max_count
    }
    full_pools |= {pool: counts_by_pool[pool] for pool in sorted(snapshot.pools_in_backoff)}
    first_boot_time = state.get("first_work")
    if first_boot_time is None and _has_booted_instance(snapshot):
        first_boot_time = snapshot.time
    return {
        "time": snapshot.time,
        "hours": _update_instance_hours(state.get("hours", {}), counts_by_pool, elapsed_seconds),
        "spot_seconds": [spot_seconds, total_seconds + elapsed_seconds],
        "full_pools": full_pools,
        "first_work": first_boot_time,
    }


def estimate_spot_availability(state: PolicyState) -> float:
    """Return the expected fraction of future time during which spot capacity is available."""
    spot_seconds, total_seconds = state["spot_seconds"]
    prior_spot_seconds = _PRIOR_AVAILABILITY * _PRIOR_AVAILABILITY_WEIGHT_SECONDS
    availability: float = (spot_seconds + prior_spot_seconds) / (
        total_seconds + _PRIOR_AVAILABILITY_WEIGHT_SECONDS
    )
    return availability


def _update_instance_hours(
    previous_hours: dict[str, float], counts_by_pool: Counter[str], elapsed_seconds: float
) -> dict[str, float]:
    decay = 0.5 ** (elapsed_seconds / _USAGE_HALF_LIFE_SECONDS)
    hours_by_pool = {pool: hours * decay for pool, hours in previous_hours.items() if hours > 1e-3}
    for pool, instance_count in counts_by_pool.items():
        hours_by_pool[pool] = hours_by_pool.get(pool, 0) + instance_count * elapsed_seconds / 3600
    return hours_by_pool


def _has_booted_instance(snapshot: FleetSnapshot) -> bool:
    return any(
        instance.busy_fraction is not None or instance.rate_mean is not None
        for instance in snapshot.instances
    )


class InterruptionRateEstimator:
    def __init__(
        self, interruptions: Iterable[Interruption], hours_by_pool: Mapping[str, float]
    ) -> None:
        """`hours_by_pool` has the recent instance-hours of each pool."""
        burst_sizes_by_pool: dict[str, Counter[float]] = defaultdict(Counter)
        for interruption in interruptions:
            pool = format_pool_name(interruption.type, interruption.zone)
            burst_sizes_by_pool[pool][interruption.time // _BURST_SECONDS] += 1
        self._counts_by_pool = {pool: sizes.total() for pool, sizes in burst_sizes_by_pool.items()}
        # The interruptions of one burst are correlated, so each of the largest burst is
        # discounted by adding an instance-hour.
        self._hours_by_pool = dict(hours_by_pool)
        for pool, sizes in burst_sizes_by_pool.items():
            self._hours_by_pool[pool] = hours_by_pool.get(pool, 0) + max(sizes.values())
        self._fleet_rate = 0.0
        if burst_sizes_by_pool:
            self._fleet_rate = sum(self._counts_by_pool.values()) / sum(
                self._hours_by_pool.values()
            )

    def estimate_rate(self, pool: str) -> float:
        """Return the expected interruptions per instance-hour in `pool`."""
        if not self._fleet_rate:
            return 0.0
        prior_count = _PRIOR_INTERRUPTION_COUNT * _UNUSED_POOL_RATE_RATIO
        prior_hours = _PRIOR_INTERRUPTION_COUNT / self._fleet_rate
        interruption_count = self._counts_by_pool.get(pool, 0) + prior_count
        return interruption_count / (self._hours_by_pool.get(pool, 0) + prior_hours)
