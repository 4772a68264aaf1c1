"""The settings of a scenario file, which the simulator's documentation describes."""

import re
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from spits.decoding import Duration
from spits.errors import InvalidSettingError, UsageError
from spits.units import parse_duration
from spits_optimizer.config import MAX_INSTANCES, FleetConfig

MAX_RUN_SECONDS = 90 * 86400.0


def format_time(seconds: float) -> str:
    """Format a Unix time in ISO 8601, as in a scenario's `start`."""
    return f"{datetime.fromtimestamp(seconds, UTC):%FT%TZ}"


def _parse_time(value: Any) -> float:
    try:
        parsed = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else value)
    except ValueError, TypeError:
        raise UsageError(f'"{value}" is not a time like 2023-06-01T00:00:00Z.') from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def _parse_boot(value: Any) -> float | str:
    is_file_name = isinstance(value, str) and re.search(r"\.[a-zA-Z]{2,4}$", value)
    return str(value) if is_file_name else parse_duration(str(value))


def _parse_slots(value: Any) -> int | Literal["vcpus"]:
    if value == "vcpus" or (type(value) is int and 1 <= value <= 10_000):
        return value  # type: ignore[no-any-return]
    raise UsageError(f'{value!r} is neither a whole number from 1 to 10,000 nor "vcpus".')


def _parse_task_count(value: Any) -> int:
    if type(value) in (int, float) and 1 <= value <= 1e15 and value == int(value):
        return int(value)
    raise UsageError(f"{value!r} is not a whole number from 1 to 1e15.")


@dataclass(frozen=True, kw_only=True)
class WorkloadPhase:
    after: float
    """The completed fraction of the work at which the phase starts."""
    factor: float = 1.0
    speeds: str | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.after < 1 and 1e-6 <= self.factor <= 1e6):
            raise UsageError("phases: `after` must be from 0 to under 1, and `factor` above 0.")


@dataclass(frozen=True, kw_only=True)
class Scenario(FleetConfig):
    types: tuple[str, ...] = ("*",)
    head: bool | None = True

    catalog: str
    speeds: str
    work: float
    tasks: Annotated[int, _parse_task_count] = 10**9
    slots: Annotated[int | Literal["vcpus"], _parse_slots] = 1
    boot: Annotated[float | str, _parse_boot] = 60.0
    head_price: float = 0.0
    metric_delay: Duration = 20.0

    prices: str | None = None
    start: Annotated[float, _parse_time] | None = None
    region: str | None = None
    arch: Literal["x86_64", "arm64"] | None = None
    zones: tuple[str, ...] = ()
    spot_fraction: float = 1 / 3
    price_spread: float = 0.06
    price_drift: float = 0.003

    noise: float = 0.0
    drift: float = 0.0
    drift_period: Duration = 1800.0
    phases: tuple[WorkloadPhase, ...] = ()

    interruptions_per_hour: float = 0.0
    spot_advisor: str | None = None
    availability: dict[str, str] = field(default_factory=dict)
    capacity: dict[str, int] = field(default_factory=dict)
    no_capacity: float = 0.0
    quota: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, min_value, max_value in (
            ("instances", 1, MAX_INSTANCES),
            ("work", 1e-9, 1e100),
            ("head_price", 0, 1e6),
            ("interval", 1, MAX_RUN_SECONDS),
            ("metric_delay", 0, 86400),
            ("spot_fraction", 0.001, 1),
            ("price_spread", 0, 1),
            ("price_drift", 0, 1),
            ("noise", 0, 0.5),
            ("drift", 0, 0.95),
            ("drift_period", 120, 1e9),
            ("interruptions_per_hour", 0, 60),
            ("no_capacity", 0, 1),
            ("quota", 0, 1e9),
        ):
            if (value := getattr(self, name)) is not None and not min_value <= value <= max_value:
                raise InvalidSettingError(
                    f"{name} must be from {min_value:g} to {max_value:g}, not {value:g}.", name
                )
        if self.dry_run or not self.head:
            raise InvalidSettingError(
                "a scenario always has a head, and is never a dry_run.",
                "dry_run" if self.dry_run else "head",
            )
        for pattern, count in self.capacity.items():
            if count < 0:
                raise InvalidSettingError(
                    f"capacity must be zero or more, not {count}.", "capacity", pattern
                )

    @property
    def requires_budget(self) -> bool:
        return False
