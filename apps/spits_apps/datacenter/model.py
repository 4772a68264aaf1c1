"""The `[model]` table of the settings: parameters of the scheduler and the machines."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from spits.errors import UsageError
from spits.units import format_duration
from spits_apps.datacenter.workload import MAX_PRIORITY
from spits_apps.simulation.distributions import parse_seconds
from spits_apps.simulation.options import make_range_validator

_MAX_DURATION_SECONDS = 366 * 86400.0


def make_duration_parser(min_seconds: float) -> Callable[[Any], float]:
    """Return a parser, for an `Annotated` field, of durations from `min_seconds` to a year."""

    def parse_value(value: Any) -> float:
        seconds = parse_seconds(value)
        if not min_seconds <= seconds <= _MAX_DURATION_SECONDS:
            raise UsageError(
                f"{reprlib.repr(value)} is not from {format_duration(min_seconds)} to 366d."
            )
        return seconds

    return parse_value


def _parse_priority_classes(value: Any) -> tuple[int, int]:
    match value:
        case [int(middle), int(top)] if 0 <= middle <= top <= MAX_PRIORITY + 1:
            return middle, top
    raise UsageError(
        "expected the minimum priorities of the middle and top classes, such as [2, 6]; "
        f"got {reprlib.repr(value)}."
    )


def _parse_usage_shares(value: Any) -> float | tuple[float, ...]:
    parse_share = make_range_validator(0, 10)
    if not isinstance(value, list):
        return parse_share(value)
    if len(value) != 3:
        raise UsageError(
            "expected one share, or three for the lowest, middle and top classes; "
            f"got {reprlib.repr(value)}."
        )
    return tuple(map(parse_share, value))


UsageShares = Annotated[float | tuple[float, ...], _parse_usage_shares]
Share = Annotated[float, make_range_validator(0, 1)]
DurationSeconds = Annotated[float, make_duration_parser(0)]


@dataclass(frozen=True)
class DatacenterModelConfig:
    """The fields are settings keys and JSON keys. Their defaults are the values of the thesis."""

    usable_cpu: Annotated[float, make_range_validator(0.001, 10)] = 1.0
    """The share of a machine's CPU that can be allocated to tasks."""
    usable_memory: Annotated[float, make_range_validator(0.001, 10)] = 0.489
    cpu_usage: UsageShares = 0.5
    """Usage as a share of the request, if the actual usage is unknown; optionally per class."""
    memory_usage: UsageShares = 0.5
    usage_delay: DurationSeconds = 300.0
    """The time from a task's start until its usage replaces its request."""
    priority_classes: Annotated[tuple[int, int], _parse_priority_classes] = (2, 6)
    """The minimum priorities of the middle and top classes."""
    lower_share: Share = 0.66
    """The share of lower classes' allocations that counts as free capacity."""
    prefer_free: bool = False
    """Search all machines for unallocated capacity before considering an eviction."""
    report_interval: DurationSeconds = 10.0
    """The period of a machine's usage reports to the scheduler."""
    pass_interval: Annotated[float, make_duration_parser(1)] = 400.0
    """The period of scheduling passes over all machines."""
    machine_pass_gap: DurationSeconds = 25.0
    """The minimum time between scheduling passes over one machine."""
    low_priority_chance: Annotated[float, make_range_validator(0.001, 1)] = 0.1
    """The probability that a pass tries a task of the lowest class."""
    latency: DurationSeconds = 0.0
    """The delay of a message between the scheduler and a machine."""


THESIS_MODEL = DatacenterModelConfig()
FITTED_MODEL = DatacenterModelConfig(
    usable_cpu=0.754,
    usable_memory=0.443,
    cpu_usage=0.366,
    memory_usage=0.493,
    usage_delay=358.0,
    priority_classes=(1, 6),
    lower_share=0.866,
    prefer_free=True,
)
"""Fitted to the first nine hours of Google's trace by calibration.py."""
MODELS_BY_NAME = {"fitted": FITTED_MODEL, "thesis": THESIS_MODEL}
