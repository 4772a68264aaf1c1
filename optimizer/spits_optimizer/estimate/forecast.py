"""A Monte Carlo forecast of a job's cost and time, from task durations measured locally.

Each simulation samples the total work, and the instance speeds from the `auto` policy's prior.
"""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import spits
from spits.errors import UsageError
from spits.units import format_duration
from spits_optimizer.config import FleetConfig
from spits_optimizer.estimate.price_sources import PriceCatalog
from spits_optimizer.policies.auto.speed_model import (
    FAMILY_VARIANCE,
    PROCESSOR_VARIANCE,
    TYPE_VARIANCE,
    UNKNOWN_FAMILY_VARIANCE,
    VENDOR_VARIANCE,
)
from spits_optimizer.providers.aws.config import build_billing_terms
from spits_optimizer.providers.aws.instance_types import get_family_features
from spits_optimizer.simulator.oracle import compute_pareto_points
from spits_optimizer.simulator.resolved_scenario import ResolvedScenario
from spits_optimizer.simulator.run import SimulationResult, simulate_run
from spits_optimizer.simulator.scenario import MAX_RUN_SECONDS, Scenario

SIMULATION_COUNT = 30
_BOOT_SECONDS = 90.0
_INTERRUPTIONS_PER_HOUR = 0.002

# The uncertainty of the local machine's log speed per CPU, without and with a reference family.
_UNKNOWN_MACHINE_STDDEV = 0.3
_KNOWN_MACHINE_STDDEV = 0.08

Percentiles = tuple[float, float, float]
"""The 10th, 50th and 90th percentiles."""


@dataclass(frozen=True)
class Forecast:
    """The field names are JSON keys of `spits estimate`."""

    cpu_seconds: float
    cost: Percentiles
    seconds: Percentiles
    on_demand_cost: Percentiles | None
    within_max_cost: float | None
    """A fraction of the simulations, like the next two fields. None if the limit is not set."""
    within_deadline: float | None
    within_max_time: float | None


def compute_forecast(
    fleet: FleetConfig,
    catalog: PriceCatalog,
    task_count: int,
    sampled_task_seconds: Sequence[float],
    setup_seconds: float,
    head_price: float,
    reference_family: str | None,
) -> Forecast:
    """Forecast the job. `reference_family` is the EC2 family that the local machine resembles."""
    sample_size = len(sampled_task_seconds)
    mean_seconds = max(statistics.fmean(sampled_task_seconds), 1e-6)
    cpu_seconds = task_count * mean_seconds
    relative_stddev = (
        statistics.stdev(sampled_task_seconds) / mean_seconds if sample_size > 1 else 1.0
    )
    sampling_stddev = relative_stddev * math.sqrt((1 - sample_size / task_count) / sample_size)
    machine_stddev = _KNOWN_MACHINE_STDDEV if reference_family else _UNKNOWN_MACHINE_STDDEV
    log_work_stddev = math.hypot(sampling_stddev, machine_stddev)
    boot_seconds = _BOOT_SECONDS + setup_seconds
    base_scenario = _build_scenario(fleet, catalog, task_count, boot_seconds, head_price)
    overhead_usd = build_billing_terms(fleet).hourly_overhead_usd
    vcpus_by_type = {name: spec.vcpus for name, spec in catalog.specs.items()}
    scenarios = []
    for seed in range(SIMULATION_COUNT):
        # Stratified sampling gives stable percentiles from few simulations.
        z_score = statistics.NormalDist().inv_cdf((seed + 0.5) / SIMULATION_COUNT)
        scenario = replace(base_scenario, work=cpu_seconds * math.exp(log_work_stddev * z_score))
        speeds = _sample_speeds(
            vcpus_by_type, dict(scenario.prior_speeds), reference_family, random.Random(seed)
        )
        scenarios.append(_resolve_scenario(scenario, catalog, speeds, overhead_usd, boot_seconds))
    runs = list(spits.map(_simulate_scenario, enumerate(scenarios)))
    longest_task_fraction = max(sampled_task_seconds) / cpu_seconds
    results = []
    for (result, _), resolved in zip(runs, scenarios, strict=True):
        if result.state != "done":
            raise spits.JobFailed(f"A simulated run of the job did not finish: {result.state}.")
        results.append(_extend_to_longest_task(result, resolved, longest_task_fraction))
    costs = [result.cost for result in results]
    durations = [result.seconds for result in results]
    on_demand_costs = [cost for _, cost in runs if cost]
    return Forecast(
        cpu_seconds=cpu_seconds,
        cost=_compute_percentiles(costs),
        seconds=_compute_percentiles(durations),
        on_demand_cost=_compute_percentiles(on_demand_costs) if on_demand_costs else None,
        within_max_cost=_compute_fraction_within(costs, fleet.max_cost),
        within_deadline=_compute_fraction_within(durations, fleet.deadline),
        within_max_time=_compute_fraction_within(durations, fleet.max_time),
    )


def _build_scenario(
    fleet: FleetConfig,
    catalog: PriceCatalog,
    task_count: int,
    boot_seconds: float,
    head_price: float,
) -> Scenario:
    """Convert `fleet` without its cost and time limits, so that every simulation can finish."""
    settings = {field.name: getattr(fleet, field.name) for field in fields(FleetConfig)}
    settings |= {
        "max_cost": None,
        "max_cost_per_day": None,
        "max_time": None,
        "types": tuple(catalog.specs),
        "initial": tuple(name for name in fleet.initial if name in catalog.specs),
        "head": True,
        "dry_run": False,
        "boot_timeout": fleet.boot_timeout + boot_seconds,
    }
    return Scenario(
        **settings,
        catalog="",
        speeds="",
        work=1,
        tasks=task_count,
        slots="vcpus",
        noise=0.03,
        head_price=head_price,
        interruptions_per_hour=_INTERRUPTIONS_PER_HOUR,
    )


def _sample_speeds(
    vcpus_by_type: Mapping[str, int],
    prior_speeds: Mapping[str, float],
    reference_family: str | None,
    rng: random.Random,
) -> dict[str, float]:
    """Sample each type's speed, in CPUs of `reference_family` or else of a typical machine.

    `prior_speeds`, from an earlier run, fix the ratios among the types that they cover.
    """
    effects: dict[str, float] = {}

    def sample_effect(key: str, variance: float) -> float:
        return effects.setdefault(key, rng.gauss(0, math.sqrt(variance)))

    def sample_log_cpu_speed(instance_type: str) -> float:
        features = get_family_features(instance_type)
        shared_effect = sample_effect(f"vendor {features.cpu_vendor}", VENDOR_VARIANCE)
        shared_effect += sample_effect(f"processor {features.processor}", PROCESSOR_VARIANCE)
        family_variance = FAMILY_VARIANCE + UNKNOWN_FAMILY_VARIANCE * features.is_unknown_family
        family_effect = sample_effect(features.family, family_variance)
        return features.log_coremark + shared_effect + family_effect

    local_log_speed = sample_log_cpu_speed(reference_family) if reference_family else 0.0
    log_speeds = {}
    for name, vcpus in vcpus_by_type.items():
        log_speed = math.log(vcpus) + sample_log_cpu_speed(name)
        log_speeds[name] = (
            log_speed + sample_effect(f"type {name}", TYPE_VARIANCE) - local_log_speed
        )
    prior_log_speeds = {
        name: math.log(prior_speeds[name]) for name in log_speeds if name in prior_speeds
    }
    if prior_log_speeds:
        offsets = [log_speeds[name] - log_speed for name, log_speed in prior_log_speeds.items()]
        unit_offset = sum(offsets) / len(offsets)
        log_speeds |= {
            name: log_speed + unit_offset for name, log_speed in prior_log_speeds.items()
        }
    return {name: math.exp(log_speed) for name, log_speed in log_speeds.items()}


def _resolve_scenario(
    scenario: Scenario,
    catalog: PriceCatalog,
    speeds: dict[str, float],
    hourly_overhead_usd: float,
    boot_seconds: float,
) -> ResolvedScenario:
    """Combine `scenario` with `speeds` and with constant prices that include the overhead."""
    min_seconds = scenario.work / max(speeds.values()) / scenario.instances
    if min_seconds > MAX_RUN_SECONDS / 2:
        raise UsageError(
            f"The job may take over {format_duration(min_seconds)} on this fleet, which is too "
            "long to simulate. Raise `instances`."
        )
    price_history = {
        (pool.type, pool.zone): ([0.0], [pool.price + hourly_overhead_usd])
        for pool in catalog.spot_prices
    }
    return ResolvedScenario(
        scenario=scenario,
        start_time=0.0,
        specs=catalog.specs,
        on_demand_prices={
            name: price + hourly_overhead_usd for name, price in catalog.on_demand_prices.items()
        },
        pools=sorted(price_history),
        price_history=price_history,
        phases=[(0.0, speeds)],
        boot_durations=[boot_seconds],
    )


def _extend_to_longest_task(
    result: SimulationResult, resolved: ResolvedScenario, longest_task_fraction: float
) -> SimulationResult:
    """Extend `result` to the end of the longest task, which needs one instance and the head.

    The simulation itself assumes equal tasks. `longest_task_fraction` is a fraction of the work.
    """
    instance_type = next(iter(result.final_fleet))
    _, speeds = resolved.phases[0]
    task_work = longest_task_fraction * resolved.scenario.work
    task_seconds = task_work * resolved.get_slot_count(instance_type) / speeds[instance_type]
    extra_seconds = max(0.0, resolved.mean_boot_seconds + task_seconds - result.seconds)
    price = min(
        prices[0]
        for (pool_type, _), (_, prices) in (resolved.price_history or {}).items()
        if pool_type == instance_type
    )
    cost = result.cost + (price + resolved.scenario.head_price) * extra_seconds / 3600
    return replace(result, cost=cost, seconds=result.seconds + extra_seconds)


def _simulate_scenario(task: tuple[int, ResolvedScenario]) -> tuple[SimulationResult, float | None]:
    """Return the result for a seed and a scenario, and the lowest on-demand cost if known."""
    seed, resolved = task
    points = compute_pareto_points(resolved, seed)
    on_demand_costs = [point.cost for point in points if point.market == "on-demand"]
    result, _ = simulate_run(resolved, seed)
    return result, min(on_demand_costs, default=None)


def _compute_percentiles(values: Sequence[float]) -> Percentiles:
    deciles = statistics.quantiles(values, n=10, method="inclusive")
    return deciles[0], deciles[4], deciles[8]


def _compute_fraction_within(values: Sequence[float], limit: float | None) -> float | None:
    return None if limit is None else sum(value <= limit for value in values) / len(values)
