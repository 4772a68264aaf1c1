"""A scenario with its files loaded: the simulation's ground truth, which policies cannot access."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from spits_optimizer.model import InstanceTypeSpec
from spits_optimizer.simulator.scenario import Scenario

Pool = tuple[str, str]
"""An instance type and a zone."""
PriceHistory = dict[Pool, tuple[list[float], list[float]]]
"""The times of each pool's price changes, and the new prices."""


@dataclass(frozen=True)
class AvailabilityTrace:
    """The number of available instances, sampled every `gap_seconds`."""

    gap_seconds: float
    counts: list[int]

    @cached_property
    def is_binary(self) -> bool:
        return max(self.counts) <= 1


@dataclass(frozen=True, kw_only=True)
class ResolvedScenario:
    scenario: Scenario
    start_time: float
    specs: dict[str, InstanceTypeSpec]
    """The candidate types."""
    on_demand_prices: dict[str, float]
    pools: list[Pool]
    price_history: PriceHistory | None
    """None if the prices are generated."""
    phases: list[tuple[float, dict[str, float]]]
    """For each phase, the completed fraction of the work at its start, and the speeds by type."""
    boot_durations: list[float]
    """In seconds. Each launch samples one."""
    advisor_interruption_rates: dict[str, float] = field(default_factory=dict)
    """Spot Advisor's interruptions per instance-hour, by type."""
    traces: dict[Pool, AvailabilityTrace] = field(default_factory=dict)
    capacity: dict[Pool, int] = field(default_factory=dict)

    def with_settings(self, **overrides: Any) -> Self:
        return replace(self, scenario=replace(self.scenario, **overrides))

    def get_slot_count(self, instance_type: str) -> int:
        slots = self.scenario.slots
        return self.specs[instance_type].vcpus if slots == "vcpus" else slots

    def get_interruption_rate(self, instance_type: str) -> float:
        """Return the interruptions per instance-hour."""
        advisor_rate = self.advisor_interruption_rates.get(instance_type, 0)
        return self.scenario.interruptions_per_hour + advisor_rate

    @property
    def mean_boot_seconds(self) -> float:
        return math.fsum(self.boot_durations) / len(self.boot_durations)
