"""Fleet and policy settings that apply to every provider. Field names are settings keys."""

import fnmatch
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from spits.decoding import (
    Duration,
    add_file_location,
    encode,
    get_field_types,
    resolve_setting_path,
)
from spits.errors import InvalidSettingError, UsageError
from spits_optimizer.model import InstanceTypeSpec

MAX_INSTANCES = 2000
"""Keeps a fleet's state, which is stored as one document, under 400 kB."""

PolicyName = Literal["auto", "none", "single", "guarded", "batch", "weighted", "cheapest"]
BatchFraction = float | Literal["grow"]


def parse_batch_fraction(value: Any) -> BatchFraction:
    text = str(value).strip().lower()
    if text == "grow":
        return "grow"
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction <= 1:
        raise UsageError(f'"{value}" is not a fraction of the fleet. Write 0.5, 50% or grow.')
    return fraction


def parse_speeds(value: Any) -> tuple[tuple[str, float], ...]:
    """Parse a table of speeds by instance type, or the string `type=speed,type=speed`."""
    try:
        if isinstance(value, dict):
            pairs = list(value.items())
        else:
            pairs = [item.split("=") for item in value.split(",")]
        speeds = tuple((name.strip().lower(), float(speed)) for name, speed in pairs)
        if all(0 < speed < 1e100 for _, speed in speeds):
            return speeds
    except AttributeError, TypeError, ValueError:
        pass
    raise UsageError("each type needs a speed above 0, as in c5.4xlarge=1.4e9,m5.4xlarge=1.1e9.")


@dataclass(frozen=True, kw_only=True)
class PolicyOptions:
    policy: PolicyName = "auto"
    batch: Annotated[BatchFraction, parse_batch_fraction] = 0.5
    weight_cost: float | None = None
    weight_speed: float | None = None
    prior_speeds: Annotated[tuple[tuple[str, float], ...], parse_speeds] = ()

    def __post_init__(self) -> None:
        if not (min(self.weights) >= 0 and 0 < sum(self.weights) < 1e300):
            raise InvalidSettingError(
                "weight_cost and weight_speed must be zero or more, and not both zero.",
                "weight_speed" if self.weights[0] > 0 else "weight_cost",
            )

    @property
    def weights(self) -> tuple[float, float]:
        """`weight_cost` and `weight_speed`, with their defaults."""
        cost_weight = 0.5 if self.weight_cost is None else self.weight_cost
        speed_weight = 0.5 if self.weight_speed is None else self.weight_speed
        return cost_weight, speed_weight


@dataclass(frozen=True, kw_only=True)
class FleetConfig(PolicyOptions):
    """The reconciler's settings. The manual's settings reference describes each key."""

    instances: int
    types: tuple[str, ...]
    initial: tuple[str, ...] = ()
    min_vcpus: int = 0
    min_memory_gib: float = 0.0
    min_gpus: int = 0
    surge: int | None = None
    interval: Duration = 60.0
    max_cost: float | None = None
    max_cost_per_day: float | None = None
    max_time: Duration | None = None
    deadline: Duration | None = None
    prior: str | None = None
    head: bool | None = None
    disk_gb: float = 30.0
    head_disk_gb: float | None = None
    expected_boot: Duration = 90.0
    boot_timeout: Duration = 900.0
    drain_timeout: Duration = 600.0
    cooldown: Duration = 600.0
    dry_run: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("instances", "surge"):
            if not 0 <= (getattr(self, key) or 0) <= MAX_INSTANCES:
                raise InvalidSettingError(f"{key} must be from 0 to {MAX_INSTANCES:,}.", key)
        for key in (
            "max_cost",
            "max_cost_per_day",
            "max_time",
            "deadline",
            "disk_gb",
            "head_disk_gb",
            "boot_timeout",
        ):
            value = getattr(self, key)
            if value is not None and value <= 0:
                raise InvalidSettingError(f"{key} must be more than zero.", key)
        if self.requires_budget and self.max_cost is None and self.max_cost_per_day is None:
            raise InvalidSettingError(
                "max_cost is missing: set it to the spending limit in USD, or set "
                "max_cost_per_day for a fleet of your own workers.",
                "max_cost",
            )
        self._validate_types()

    def _validate_types(self) -> None:
        if not self.types:
            raise InvalidSettingError(
                'types is empty. List the candidates, as ["c5.*", "m5.12xlarge"].', "types"
            )
        for index, pattern in enumerate(self.types):
            if not re.fullmatch(r"[a-z0-9.*?-]{1,64}", pattern):
                raise InvalidSettingError(
                    f'types: {pattern!r} is not like "c5.4xlarge" or "c5.*".', "types", index
                )
        for index, instance_type in enumerate(self.initial):
            if "*" in instance_type or "?" in instance_type or not self.is_candidate(instance_type):
                raise InvalidSettingError(
                    f"initial: {instance_type!r} must be one exact type that `types` covers.",
                    "initial",
                    index,
                )

    @property
    def requires_budget(self) -> bool:
        return True

    @property
    def max_surge(self) -> int:
        """How many workers may exist in addition to `instances`."""
        return math.ceil(self.instances / 4) if self.surge is None else self.surge

    def is_candidate(self, instance_type: str) -> bool:
        return any(fnmatch.fnmatchcase(instance_type, pattern) for pattern in self.types)

    def meets_requirements(self, spec: InstanceTypeSpec) -> bool:
        """Return True if `spec` meets the `min_*` settings. An unknown memory size passes."""
        has_enough_memory = not 0 < spec.memory_gib < self.min_memory_gib
        return spec.vcpus >= self.min_vcpus and has_enough_memory and spec.gpus >= self.min_gpus


def load_prior_speeds[Config: FleetConfig](fleet: Config, settings_path: Path) -> Config:
    """Return `fleet` with the speeds of its `prior` file added to `prior_speeds`."""
    if fleet.prior is None:
        return fleet
    from spits_optimizer.simulator.readers.instance_tables import read_speeds

    with add_file_location(settings_path):
        speeds = read_speeds(resolve_setting_path(settings_path.parent, fleet.prior, "prior"))
    return replace(fleet, prior_speeds=tuple((speeds | dict(fleet.prior_speeds)).items()))


def encode_fleet_config(fleet: FleetConfig) -> dict[str, Any]:
    """Return the settings table that `decode` converts back to `fleet`."""
    table = {key: value for key, value in encode(fleet).items() if value is not None}
    for key, field_type in get_field_types(FleetConfig).items():
        if key in table and field_type in (Duration, Duration | None):
            table[key] = f"{table[key]:.3f}s"
    lists = {key: list(value) for key, value in table.items() if isinstance(value, tuple)}
    return table | lists | {"prior_speeds": dict(fleet.prior_speeds)}
