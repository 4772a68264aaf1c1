"""The schema of a grid file. Field names are its TOML keys."""

import reprlib
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from spits.errors import UsageError
from spits_apps.grid.duration_distributions import DurationSetting
from spits_apps.grid.model import MAX_JOBS, MAX_NODES
from spits_apps.grid.strategy_names import StrategyWeights, validate_weights
from spits_apps.simulation.distributions import (
    AmountDistribution,
    DurationDistribution,
    create_constant,
)
from spits_apps.simulation.options import make_range_validator

MAX_CLUSTERS = 1000
MIN_POSITIVE_VALUE = 1e-6
_MAX_VALUE = 1e9


def _parse_cluster_name(value: Any) -> str:
    if not (isinstance(value, str) and value.isprintable() and 1 <= len(value.strip()) <= 60):
        raise UsageError(f"{reprlib.repr(value)} is not a name of 1 to 60 printable characters.")
    return value.strip()


def _parse_weights_table(value: Any) -> StrategyWeights:
    if not isinstance(value, dict):
        raise UsageError(
            f"expected a table of strategy names and weights; got {reprlib.repr(value)}."
        )
    return validate_weights(value)


PositiveCount = Annotated[int, make_range_validator(1, MAX_NODES, integer=True)]
PositiveFloat = Annotated[float, make_range_validator(MIN_POSITIVE_VALUE, _MAX_VALUE)]
ClusterName = Annotated[str, _parse_cluster_name]


@dataclass(frozen=True, kw_only=True)
class ClusterDefaults:
    """The `[defaults]` table: the keys that a `[[cluster]]` inherits if it omits them."""

    cores: PositiveCount | None = None
    speed: PositiveFloat | None = None
    spares: Annotated[int, make_range_validator(0, MAX_NODES, integer=True)] | None = None
    standby: Literal["hot", "cold"] | None = None
    repair_lines: PositiveCount | None = None
    mtbf: DurationSetting | None = None
    mttr: DurationSetting | None = None
    uplink_mbps: PositiveFloat | None = None


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(ClusterDefaults):
    name: ClusterName
    nodes: PositiveCount
    share: Annotated[float, make_range_validator(0, _MAX_VALUE)] = 1.0


@dataclass(frozen=True)
class LinkSettings:
    between: list[ClusterName]
    mbps: PositiveFloat


@dataclass(frozen=True)
class SiteSettings:
    """The `[sites]` table: how clusters are derived from the sites (partitions) of a log."""

    peak_share: Annotated[float, make_range_validator(MIN_POSITIVE_VALUE, 1000)] = 1.0
    speed: AmountDistribution = field(default=create_constant(1))
    reliability: AmountDistribution = field(default=create_constant(1))
    seed: Annotated[int, make_range_validator(0, 2**32, integer=True)] = 0


@dataclass(frozen=True)
class GridLoadSettings:
    """The `[load]` table: a log, or the distributions of a synthetic workload."""

    log: str | None = None
    jobs: Annotated[int, make_range_validator(1, MAX_JOBS, integer=True)] | None = None
    offered: Annotated[float, make_range_validator(MIN_POSITIVE_VALUE, 100)] | None = None
    interarrival: DurationDistribution | None = None
    runtime: DurationDistribution | None = None
    width: AmountDistribution | None = None
    input_mb: AmountDistribution = field(default=create_constant(0))
    output_mb: AmountDistribution = field(default=create_constant(0))
    warm_up: Annotated[float, make_range_validator(0, 0.9)] | None = None


@dataclass(frozen=True)
class GridSettings:
    cluster: tuple[ClusterSettings, ...] = ()
    link: tuple[LinkSettings, ...] = ()
    defaults: ClusterDefaults = field(default=ClusterDefaults())
    sites: SiteSettings | None = None
    load: GridLoadSettings = field(default=GridLoadSettings())
    weights: Annotated[StrategyWeights, _parse_weights_table] | None = None
    requeue: Literal["same", "anywhere"] = "same"
    attempts: Annotated[int, make_range_validator(1, 10_000, integer=True)] = 100
