"""Statistics by instance and by instance type, from a fleet's history entries."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from spits_optimizer.model import InstanceSnapshot
from spits_optimizer.policies.auto.speed_filter import SpeedFilter
from spits_optimizer.state import HistoryEntry


@dataclass
class InstanceLifetime:
    id: str
    type: str
    launched_at: float
    working_at: float | None = None
    ended_at: float | None = None
    was_interrupted: bool = False


@dataclass(frozen=True)
class TypeMeasurement:
    type: str
    rate: float
    price: float

    @property
    def units_per_dollar(self) -> float:
        return 3600 * self.rate / self.price


def get_instance_lifetimes(entries: Sequence[HistoryEntry]) -> list[InstanceLifetime]:
    """Return the lifetimes of the worker instances, in launch order."""
    lifetimes: dict[str, InstanceLifetime] = {}
    for event in (event for entry in entries for event in entry.events if not event.head):
        if event.kind in ("launched", "adopted") and event.instance and event.type:
            lifetimes[event.instance] = InstanceLifetime(event.instance, event.type, event.time)
        elif lifetime := lifetimes.get(event.instance or ""):
            if event.kind == "working":
                lifetime.working_at = event.time
            elif event.kind in ("ended", "interrupted"):
                lifetime.ended_at = event.time
                lifetime.was_interrupted = event.kind == "interrupted"
    return list(lifetimes.values())


def count_swaps(entries: Sequence[HistoryEntry]) -> int:
    return sum(
        event.kind == "launched" and bool(event.replaces)
        for entry in entries
        for event in entry.events
    )


def get_type_measurements(entries: Sequence[HistoryEntry]) -> list[TypeMeasurement]:
    """Return each type's rate and mean price, in descending order of units per dollar.

    The rates are normalized, so that types which ran in different phases of the job are comparable.
    """
    speed_filter = SpeedFilter({})
    phase_factors, prices_by_type = [], defaultdict(list)
    for entry in entries:
        samples = [sample for sample in entry.types if sample.rate_mean]
        for sample in samples:
            prices_by_type[sample.type].append(sample.price)
        speed_filter.update_estimates(
            InstanceSnapshot(sample.type, sample.type, "", sample.price, sample.rate_mean)
            for sample in samples
        )
        if samples:
            phase_factors.append(math.exp(speed_filter.common_effect))
    measurements = [
        TypeMeasurement(
            name, math.exp(log_speed) * fmean(phase_factors), fmean(prices_by_type[name])
        )
        for name, (log_speed, _) in speed_filter.get_type_estimates().items()
    ]
    return sorted(measurements, key=lambda measurement: -measurement.units_per_dollar)


def format_measured_speeds_csv(entries: Sequence[HistoryEntry]) -> str | None:
    """Return a table for a later run's `prior` or a scenario's `speeds`, or None without rates."""
    rows = sorted(
        f"{measurement.type},{measurement.rate:.6g}\n"
        for measurement in get_type_measurements(entries)
    )
    return "".join(["type,speed\n", *rows]) if rows else None


def iter_new_warnings(entries: Sequence[HistoryEntry]) -> Iterator[tuple[float, str, str]]:
    """Yield the time, kind and text of each warning or deferral that the previous entry lacks."""
    previous_templates: set[str] = set()
    for entry in entries:
        messages = [("problem", text) for text in entry.warnings]
        messages += [("held", text) for text in entry.deferred_actions]
        # The numbers in a message change between iterations, so the comparison ignores them.
        messages_by_template = {
            re.sub(r"[\d.,]+[hms]?", "", text): (kind, text) for kind, text in messages
        }
        for template, (kind, text) in messages_by_template.items():
            if template not in previous_templates:
                yield entry.time, kind, text
        previous_templates = set(messages_by_template)
