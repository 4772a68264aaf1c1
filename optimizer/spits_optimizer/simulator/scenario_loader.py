"""Loads a scenario and the files that it refers to, and validates them against each other."""

import logging
import statistics
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

import polars as pl

from spits.decoding import add_file_location, format_suggestion, read_toml, resolve_setting_path
from spits.errors import InvalidSettingError, UsageError
from spits.units import format_duration
from spits_optimizer.config import load_prior_speeds
from spits_optimizer.model import format_pool_name
from spits_optimizer.providers.aws.instance_types import counts_toward_quota, infer_architecture
from spits_optimizer.simulator.readers.availability import (
    read_availability_trace,
    read_spot_advisor,
)
from spits_optimizer.simulator.readers.instance_tables import (
    read_boot_times,
    read_catalog,
    read_speeds,
)
from spits_optimizer.simulator.readers.prices import get_region_id, read_prices
from spits_optimizer.simulator.resolved_scenario import Pool, PriceHistory, ResolvedScenario
from spits_optimizer.simulator.scenario import MAX_RUN_SECONDS, Scenario, format_time

_BUILT_IN_SCENARIOS = {"paper": Path(__file__).parent / "paper" / "scenario.toml"}
_DEFAULT_ZONES = ("zone-a", "zone-b", "zone-c", "zone-d", "zone-e")
_DEFAULT_START_TIME = datetime(2020, 1, 1, tzinfo=UTC).timestamp()
_STALE_PRICE_WARNING_SECONDS = 30 * 86400


def load_scenario(name_or_path: str) -> ResolvedScenario:
    path = _BUILT_IN_SCENARIOS.get(name_or_path, Path(name_or_path))
    if not path.exists():
        raise UsageError(f"{name_or_path} is neither a file nor a built-in scenario (paper).")
    scenario = load_prior_speeds(read_toml(Scenario, path), path)
    with add_file_location(path):
        return _ScenarioResolver(path, scenario).resolve_scenario()


class _ScenarioResolver:
    def __init__(self, path: Path, scenario: Scenario) -> None:
        self._path, self._scenario = path, scenario

    def resolve_scenario(self) -> ResolvedScenario:
        scenario = self._scenario
        catalog_path = self._resolve_path(scenario.catalog, "catalog")
        specs, on_demand_prices = read_catalog(catalog_path, scenario.region)
        base_speeds = read_speeds(self._resolve_path(scenario.speeds, "speeds"))
        speeds_by_phase = self._load_phase_speeds(base_speeds)
        prices = self._load_prices()
        # Each key completes the error message "... matches no type with".
        types_by_requirement = {
            "an entry in the catalog": set(specs),
            f"the arch {scenario.arch}": {
                name for name in specs if scenario.arch in (None, infer_architecture(name))
            },
            "a speed in each table of speeds": set(base_speeds).intersection(
                *speeds_by_phase.values()
            ),
        }
        if prices is None:
            requirement = "a Price in the catalog, to generate spot prices from"
            types = self._select_types(types_by_requirement | {requirement: set(on_demand_prices)})
            start_time, price_history = scenario.start or _DEFAULT_START_TIME, None
            pools = [(name, zone) for name in types for zone in scenario.zones or _DEFAULT_ZONES]
        else:
            types_by_requirement["both those and spot prices"] = set(prices["type"].unique())
            prices = prices.filter(pl.col("type").is_in(self._select_types(types_by_requirement)))
            start_time = self._resolve_start_time(prices)
            price_history = _build_price_history(prices, start_time)
            types_by_requirement["a price at the start"] = {
                name for (name, _), (times, _) in price_history.items() if times[0] <= start_time
            }
            types = self._select_types(types_by_requirement)
            pools = [pool for pool in sorted(price_history) if pool[0] in types]
            price_history = {pool: price_history[pool] for pool in pools}
        traces = {
            pattern: read_availability_trace(self._resolve_path(file_name, "availability", pattern))
            for pattern, file_name in scenario.availability.items()
        }
        resolved = ResolvedScenario(
            scenario=scenario,
            start_time=start_time,
            specs={name: specs[name] for name in types},
            on_demand_prices={
                name: on_demand_prices[name] for name in types if name in on_demand_prices
            },
            pools=pools,
            price_history=price_history,
            phases=[
                (start_fraction, {name: speeds[name] for name in types})
                for start_fraction, speeds in sorted(speeds_by_phase.items())
            ],
            boot_durations=self._load_boot_durations(),
            advisor_interruption_rates=self._load_advisor_rates(types),
            traces=_expand_pool_patterns("availability", traces, pools),
            capacity=_expand_pool_patterns("capacity", scenario.capacity, pools),
        )
        _validate_feasibility(resolved)
        return resolved

    def _resolve_path(self, file_name: str, *key_path: str | int) -> Path:
        return resolve_setting_path(self._path.parent, file_name, *key_path)

    def _load_phase_speeds(self, base_speeds: dict[str, float]) -> dict[float, dict[str, float]]:
        """Return the speeds by type, for each fraction of the work at which a phase starts."""
        speeds_by_phase = {0.0: base_speeds}
        for index, phase in enumerate(self._scenario.phases):
            speeds = base_speeds
            if phase.speeds:
                speeds = read_speeds(self._resolve_path(phase.speeds, "phases", index, "speeds"))
            speeds_by_phase[phase.after] = {
                name: speed * phase.factor for name, speed in speeds.items()
            }
        return speeds_by_phase

    def _load_boot_durations(self) -> list[float]:
        boot = self._scenario.boot
        if isinstance(boot, str):
            return read_boot_times(self._resolve_path(boot, "boot"))
        return [boot]

    def _load_prices(self) -> pl.DataFrame | None:
        """Read the prices of the scenario's zones, which must be in one region."""
        scenario = self._scenario
        if scenario.prices is None:
            return None
        prices = read_prices(self._resolve_path(scenario.prices, "prices"))
        priced_zones: list[str] = prices["zone"].unique().sort().to_list()
        for zone in scenario.zones:
            if zone not in priced_zones:
                suggestion = format_suggestion(zone, priced_zones)
                raise InvalidSettingError(f"zones: the prices have no {zone}.{suggestion}", "zones")
        zones = list(scenario.zones) or priced_zones
        if scenario.region:
            region_id = get_region_id(scenario.region)
            zones = [zone for zone in zones if get_region_id(zone) in (region_id, "")]
        if len({get_region_id(zone) for zone in zones}) != 1:
            examples = ", ".join({get_region_id(zone): zone for zone in priced_zones}.values())
            advice = f"None is in {scenario.region}" if scenario.region else "Choose one `region`"
            raise InvalidSettingError(
                f"the prices are of zones such as {examples}. {advice}.", "region"
            )
        return prices.filter(pl.col("zone").is_in(zones))

    def _select_types(self, types_by_requirement: Mapping[str, set[str]]) -> list[str]:
        """Return the candidate types that meet every requirement.

        Raises InvalidSettingError if a pattern in `types` or `initial` matches none of them.
        """
        scenario = self._scenario
        all_types = set[str]().union(*types_by_requirement.values())
        for key, patterns in (("types", scenario.types), ("initial", scenario.initial)):
            for pattern in patterns:
                matches = {name for name in all_types if fnmatchcase(name, pattern)}
                for requirement, types in types_by_requirement.items():
                    matches &= types
                    if not matches:
                        raise InvalidSettingError(
                            f'{key}: "{pattern}" matches no type with {requirement}.', key
                        )
        return sorted(
            filter(scenario.is_candidate, set.intersection(*types_by_requirement.values()))
        )

    def _resolve_start_time(self, prices: pl.DataFrame) -> float:
        """Validate `start`, or default to the first time at which every type has a price."""
        time, start_time = pl.col("time"), self._scenario.start
        if start_time is None:
            return prices.select(time.min().over("type").max()).item() or _DEFAULT_START_TIME
        first_time, last_time = prices.select(first=time.min(), last=time.max()).row(0)
        if last_time and not first_time <= start_time <= last_time + _STALE_PRICE_WARNING_SECONDS:
            time_range = f"{format_time(first_time)} to {format_time(last_time)}"
            error = InvalidSettingError(
                f"start is outside the prices, which run from {time_range}.", "start"
            )
            if start_time < first_time:
                raise error
            logging.getLogger("spits").warning("%s: %s The last ones are used.", self._path, error)
        return start_time

    def _load_advisor_rates(self, types: list[str]) -> dict[str, float]:
        """Read Spot Advisor's interruption rates. An unlisted type gets the highest listed rate."""
        scenario = self._scenario
        if not scenario.spot_advisor:
            return {}
        path = self._resolve_path(scenario.spot_advisor, "spot_advisor")
        rates = read_spot_advisor(path, scenario.region)
        max_rate = max(rates.values(), default=0)
        return {name: rates.get(name, max_rate) for name in types}


def _build_price_history(prices: pl.DataFrame, start_time: float) -> PriceHistory:
    """Group by pool the prices that can apply to a run from `start_time`."""
    time = pl.col("time")
    last_change_time = (
        time.filter(time <= start_time).max().over("type", "zone").fill_null(start_time)
    )
    prices = prices.filter(time.is_between(last_change_time, start_time + MAX_RUN_SECONDS))
    rows = prices.group_by("type", "zone").agg("time", "price").iter_rows()
    return {(instance_type, zone): (times, values) for instance_type, zone, times, values in rows}


def _expand_pool_patterns[Value](
    key: str, values_by_pattern: Mapping[str, Value], pools: list[Pool]
) -> dict[Pool, Value]:
    """Return the setting `key` by pool. Where patterns overlap, the later one applies.

    A pattern is a zone, a type or `type@zone`, with wildcards.
    """
    values_by_pool: dict[Pool, Value] = {}
    for pattern, value in values_by_pattern.items():
        matches = [
            pool
            for pool in pools
            if any(fnmatchcase(name, pattern) for name in (*pool, format_pool_name(*pool)))
        ]
        if not matches:
            zones = ", ".join(sorted({zone for _, zone in pools}))
            raise InvalidSettingError(
                f'{key}: "{pattern}" is no candidate type or zone ({zones}).', key, pattern
            )
        values_by_pool |= dict.fromkeys(matches, value)
    return values_by_pool


def _validate_feasibility(resolved: ResolvedScenario) -> None:
    """Raise InvalidSettingError if no policy could finish the job."""
    scenario, quota = resolved.scenario, resolved.scenario.quota
    max_speed = max(speed for _, speeds in resolved.phases for speed in speeds.values())
    min_seconds = scenario.work / max_speed / scenario.instances
    if min_seconds > MAX_RUN_SECONDS:
        raise InvalidSettingError(
            f"the fastest fleet would take {format_duration(min_seconds)}, past the limit of 90 "
            "days. Check that `work` and the speeds are in the same unit.",
            "work",
        )
    if quota is not None and all(
        spec.vcpus > quota and counts_toward_quota(spec.type) for spec in resolved.specs.values()
    ):
        raise InvalidSettingError(f"no candidate type fits in a quota of {quota} vCPUs.", "quota")
    first_report_seconds = statistics.median(resolved.boot_durations) + scenario.metric_delay + 60
    if first_report_seconds > scenario.boot_timeout:
        raise InvalidSettingError(
            f"`boot` and `metric_delay` need a boot_timeout over {first_report_seconds:.0f}s.",
            "boot",
        )
