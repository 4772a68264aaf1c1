"""Estimates a Worker's throughput: slots x units / busy slot-seconds, over recent windows.

It uses only the standard library, so that workers without the runtime can measure the same way.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

WINDOW_SECONDS = 3.0
_WINDOW_COUNT = 20


class SlotCounters(NamedTuple):
    """A snapshot of one slot's cumulative counters."""

    task_id: int | None = None
    started_at: float = 0.0
    """The time at which task `task_id` started."""
    units: float = 0.0
    busy_seconds: float = 0.0
    """The busy time that `units` took. Work not yet reported is in neither."""


class ThroughputEstimator:
    def __init__(self, slot_count: int) -> None:
        self.mean: float | None = None
        self.stddev: float | None = None
        self._previous_counters = [SlotCounters()] * slot_count
        self._windows: deque[tuple[float, float]] = deque(maxlen=_WINDOW_COUNT)
        self._window_end: float | None = None

    def reset_slot(self, slot_index: int) -> None:
        self._previous_counters[slot_index] = SlotCounters()

    def record_counters(self, counters: Sequence[SlotCounters], now: float) -> None:
        if self._window_end is None:
            if any(slot.task_id is not None or slot.busy_seconds for slot in counters):
                self._window_end = now + WINDOW_SECONDS
            return
        if now < self._window_end:
            return
        self._window_end = now + WINDOW_SECONDS
        pairs = list(zip(counters, self._previous_counters, strict=True))
        self._previous_counters = list(counters)
        seconds = sum(new.busy_seconds - old.busy_seconds for new, old in pairs)
        if seconds <= 0:
            return
        units = sum(new.units - old.units for new, old in pairs)
        self._windows.append((len(counters) * units / seconds, seconds))
        if self.mean is None and any(
            slot.task_id is not None and not slot.busy_seconds for slot in counters
        ):
            return  # A slot has not reported yet, so the estimate would reflect only short tasks.
        # Without weights, the windows in which short tasks ended would be overrepresented.
        total_weight = sum(weight for _, weight in self._windows)
        self.mean = mean = sum(rate * weight for rate, weight in self._windows) / total_weight
        variance = sum((rate - mean) ** 2 * weight for rate, weight in self._windows) / total_weight
        self.stddev = math.sqrt(variance)


def compute_units_per_dollar(rate: float | None, price: float | None) -> float | None:
    """`rate` is in units per second, and `price` in USD per hour."""
    return rate * 3600 / price if rate is not None and price else None
