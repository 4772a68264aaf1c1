"""The cost and time of single-pool fleets at the true speeds: the oracle and the Pareto front."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from spits_optimizer.simulator.provider import SPEED_INTERVAL_SECONDS
from spits_optimizer.simulator.random_streams import (
    MarketRandomStreams,
    PricePath,
    build_constant_price_path,
)
from spits_optimizer.simulator.resolved_scenario import ResolvedScenario
from spits_optimizer.simulator.scenario import MAX_RUN_SECONDS


@dataclass(frozen=True)
class FleetPoint:
    """The field names are JSON keys of `spits sim pareto`."""

    type: str
    market: str
    zone: str | None
    seconds: float
    cost: float
    on_front: bool


class _SinglePoolFleet(NamedTuple):
    cost: float
    seconds: float
    type: str
    zone: str | None


def compute_oracle_cost(resolved: ResolvedScenario, streams: MarketRandomStreams) -> float:
    """Return the lowest cost of a full fleet in one spot pool.

    It includes the boot time and the head, and ignores capacity, the quota and interruptions.
    """
    return min(fleet.cost for fleet in _iter_spot_fleets(resolved, streams))


def compute_pareto_points(resolved: ResolvedScenario, seed: int) -> list[FleetPoint]:
    """Evaluate each type on demand and in its cheapest spot zone, with one front per market."""
    cheapest_by_type: dict[str, _SinglePoolFleet] = {}
    for fleet in sorted(_iter_spot_fleets(resolved, MarketRandomStreams(resolved, seed))):
        cheapest_by_type.setdefault(fleet.type, fleet)
    spot_fleets = list(cheapest_by_type.values())
    on_demand_fleets = []
    for fleet in spot_fleets:
        if fleet.type in resolved.on_demand_prices:
            price_path = build_constant_price_path(resolved.on_demand_prices[fleet.type])
            cost = _compute_fleet_cost(resolved, price_path, fleet.seconds)
            on_demand_fleets.append(fleet._replace(cost=cost, zone=None))
    points = []
    for market, fleets in (("spot", spot_fleets), ("on-demand", sorted(on_demand_fleets))):
        front = get_pareto_front((fleet.seconds, fleet.cost) for fleet in fleets)
        points += [
            FleetPoint(instance_type, market, zone, seconds, cost, (seconds, cost) in front)
            for cost, seconds, instance_type, zone in fleets
        ]
    return points


def get_pareto_front(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the non-dominated (seconds, cost) points, fastest first."""
    front, min_cost = [], math.inf
    for seconds, cost in sorted(points):
        if cost < min_cost:
            front.append((seconds, cost))
            min_cost = cost
    return front


def _iter_spot_fleets(
    resolved: ResolvedScenario, streams: MarketRandomStreams
) -> Iterator[_SinglePoolFleet]:
    seconds_by_type = {
        instance_type: _compute_run_seconds(resolved, streams, instance_type)
        for instance_type in resolved.specs
    }
    for (instance_type, zone), price_path in streams.price_paths.items():
        if price_path.get_price(resolved.start_time) is not None:
            seconds = seconds_by_type[instance_type]
            cost = _compute_fleet_cost(resolved, price_path, seconds)
            yield _SinglePoolFleet(cost, seconds, instance_type, zone)


def _compute_fleet_cost(resolved: ResolvedScenario, price_path: PricePath, seconds: float) -> float:
    """Return the cost of the workers and the head, extrapolated beyond `MAX_RUN_SECONDS`."""
    scenario, start_time = resolved.scenario, resolved.start_time
    end_time = start_time + min(seconds, MAX_RUN_SECONDS)
    worker_cost = price_path.compute_cost(start_time, end_time)
    head_cost = build_constant_price_path(scenario.head_price).compute_cost(start_time, end_time)
    return (scenario.instances * worker_cost + head_cost) * max(1.0, seconds / MAX_RUN_SECONDS)


def _compute_run_seconds(
    resolved: ResolvedScenario, streams: MarketRandomStreams, instance_type: str
) -> float:
    scenario, seconds = resolved.scenario, resolved.mean_boot_seconds
    slot_count = scenario.instances * resolved.get_slot_count(instance_type)
    # The last wave of tasks takes as long as a full one, although some slots are idle.
    padding_factor = math.ceil(scenario.tasks / slot_count) * slot_count / scenario.tasks
    end_fractions = [start_fraction for start_fraction, _ in resolved.phases[1:]] + [1.0]
    for (start_fraction, speeds), end_fraction in zip(resolved.phases, end_fractions, strict=True):
        work = (end_fraction - start_fraction) * scenario.work * padding_factor
        mean_rate = scenario.instances * speeds[instance_type]
        if not scenario.drift:
            seconds += work / mean_rate
            continue
        # The drift cancels over each whole period.
        period_count = work // (mean_rate * scenario.drift_period)
        work -= period_count * mean_rate * scenario.drift_period
        seconds += period_count * scenario.drift_period
        while work > 0:
            rate = mean_rate * streams.get_drift_factor(
                instance_type, resolved.start_time + seconds
            )
            seconds += min(SPEED_INTERVAL_SECONDS, work / rate)
            work -= rate * SPEED_INTERVAL_SECONDS
    return seconds
