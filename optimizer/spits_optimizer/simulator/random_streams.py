"""The random streams and spot price paths that a seed determines.

Each stream is keyed by its subject and not by the order of the draws (common random numbers). Under
every policy, the third c5.9xlarge launched thus has the same boot time, speed and lifetime.
"""

import math
import random
from bisect import bisect_right

from spits_optimizer.providers.aws.instance_types import MINIMUM_BILLED_SECONDS
from spits_optimizer.simulator.resolved_scenario import Pool, ResolvedScenario

_PRICE_STEP_SECONDS = 6 * 3600.0


class PricePath:
    """A pool's price in USD per hour, as a step function. The last price applies indefinitely."""

    def __init__(self, times: list[float], prices: list[float]) -> None:
        self._times, self._prices = times, prices

    def get_price(self, time: float) -> float | None:
        """Return the price at `time`, or None before the pool's first price."""
        index = self._count_steps_until(time)
        return self._prices[index - 1] if index else None

    def get_next_change_time(self, time: float) -> float:
        index = self._count_steps_until(time)
        return self._times[index] if index < len(self._times) else math.inf

    def compute_cost(self, start_time: float, end_time: float) -> float:
        """Return the cost of one instance in USD, billed by the second with a minimum duration."""
        end_time = max(end_time, start_time + MINIMUM_BILLED_SECONDS)
        price_integral = 0.0
        while start_time < end_time:
            step_end_time = min(end_time, self.get_next_change_time(start_time))
            price_integral += (self.get_price(start_time) or 0) * (step_end_time - start_time)
            start_time = step_end_time
        return price_integral / 3600

    def _count_steps_until(self, time: float) -> int:
        return bisect_right(self._times, time)


class _RandomWalkPricePath(PricePath):
    """A lazily generated geometric random walk, capped at `max_price`."""

    def __init__(
        self,
        start_time: float,
        initial_price: float,
        max_price: float,
        log_stddev: float,
        rng_key: str,
    ) -> None:
        super().__init__([start_time], [min(initial_price, max_price)])
        self._max_price, self._log_stddev, self._rng_key = max_price, log_stddev, rng_key

    def _count_steps_until(self, time: float) -> int:
        while self._times[-1] <= time:
            self._times.append(self._times[-1] + _PRICE_STEP_SECONDS)
        step_count = super()._count_steps_until(time)
        while len(self._prices) < step_count:
            rng = random.Random(f"{self._rng_key} {len(self._prices)}")
            factor = rng.lognormvariate(0, self._log_stddev)
            self._prices.append(min(self._prices[-1] * factor, self._max_price))
        return step_count


def build_constant_price_path(price: float) -> PricePath:
    return PricePath([-math.inf], [price])


class MarketRandomStreams:
    def __init__(self, resolved: ResolvedScenario, seed: int) -> None:
        self._resolved, self._seed = resolved, seed
        self._drift_offsets_by_family: dict[str, float] = {}
        self.price_paths = {pool: self._build_price_path(pool) for pool in resolved.pools}
        trace_durations = (
            len(trace.counts) * trace.gap_seconds for trace in resolved.traces.values()
        )
        max_offset_seconds = max(trace_durations, default=0)
        self.trace_offset_seconds = self.create_rng("traces").uniform(0, max_offset_seconds)
        """Common to all availability traces, because they were recorded simultaneously."""

    def create_rng(self, *key: object) -> random.Random:
        return random.Random(repr((self._seed, *key)))

    def get_drift_factor(self, instance_type: str, time: float) -> float:
        """Return a sinusoidal speed factor. Its offset differs by family, so rankings change."""
        scenario, family = self._resolved.scenario, instance_type.partition(".")[0]
        if not scenario.drift:
            return 1.0
        if family not in self._drift_offsets_by_family:
            self._drift_offsets_by_family[family] = self.create_rng("drift", family).random()
        cycles = (time - self._resolved.start_time) / scenario.drift_period
        cycles += self._drift_offsets_by_family[family]
        return 1 + scenario.drift * math.sin(math.tau * cycles)

    def is_out_of_capacity(self, pool: Pool, time: float) -> bool:
        probability = self._resolved.scenario.no_capacity
        hour = (time - self._resolved.start_time) // 3600
        return probability > 0 and self.create_rng("capacity", pool, hour).random() < probability

    def _build_price_path(self, pool: Pool) -> PricePath:
        resolved, scenario = self._resolved, self._resolved.scenario
        if resolved.price_history is not None:
            return PricePath(*resolved.price_history[pool])
        on_demand_price, spread = resolved.on_demand_prices[pool[0]], scenario.price_spread
        factor = self.create_rng("price", pool).lognormvariate(-(spread**2) / 2, spread)
        return _RandomWalkPricePath(
            resolved.start_time,
            initial_price=on_demand_price * scenario.spot_fraction * factor,
            max_price=on_demand_price,
            log_stddev=scenario.price_drift,
            rng_key=repr((self._seed, pool)),
        )
