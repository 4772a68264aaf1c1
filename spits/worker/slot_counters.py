"""A slot's counters: four doubles in shared memory, which its supervisor reads.

They stay readable while a task holds the GIL, and after the slot has crashed. A crashing slot
writes its stack trace after them, in the same file.
"""

import math
import mmap
import os
import threading
from time import monotonic

from spits.processes import create_memory_file
from spits.throughput import SlotCounters

TASK_ID, STARTED_AT, UNITS, BUSY_SECONDS = range(4)
"""The indices of the counters."""
NO_TASK = -1.0
_COUNTERS_BYTES = 4 * 8
_MAX_CRASH_DUMP_BYTES = 20_000


def create_counters_file() -> int:
    fd = create_memory_file()
    os.write(fd, bytes(_COUNTERS_BYTES))
    return fd


def map_counters(fd: int) -> memoryview[float]:
    return memoryview(mmap.mmap(fd, _COUNTERS_BYTES)).cast("d")


def create_private_counters() -> memoryview[float]:
    """Return counters that are not shared, for a slot that no supervisor reads."""
    return memoryview(bytearray(_COUNTERS_BYTES)).cast("d")


def snapshot_counters(counters: memoryview[float]) -> SlotCounters:
    task_id, started_at, units, busy_seconds = counters
    return SlotCounters(
        None if task_id == NO_TASK else int(task_id), started_at, units, busy_seconds
    )


def restart_timeout(counters: memoryview[float]) -> None:
    counters[STARTED_AT] = monotonic()


def read_crash_dump(fd: int) -> str:
    return os.pread(fd, _MAX_CRASH_DUMP_BYTES, _COUNTERS_BYTES).decode(errors="replace")


class UnitCounter:
    """Accumulates spits.count() for each task of the running batch, and publishes the totals."""

    def __init__(self, counters: memoryview[float], units_are_tasks: bool) -> None:
        self._counters = counters
        self._default_task_units = 1.0 if units_are_tasks else 0.0
        self._lock = threading.Lock()
        self._units_by_task: dict[int, float] = {}
        self._total_units = self._busy_seconds = self._batch_started_at = 0.0

    def start_batch(self) -> None:
        self._units_by_task, self._batch_started_at = {}, monotonic()

    def add_units(self, units: float) -> None:
        units = float(units)
        if not 0 <= units < math.inf:
            raise ValueError(f"spits.count() takes a finite number, zero or more, not {units}")
        task_id = int(self._counters[TASK_ID])
        if task_id == NO_TASK:
            return
        with self._lock:
            self._total_units += units
            if task_id not in self._units_by_task:
                # A task's first call may count work that it has yet to do. Publishing now would
                # overstate the rate.
                self._units_by_task[task_id] = units
            else:
                self._units_by_task[task_id] += units
                self._publish_totals(self._busy_seconds + monotonic() - self._batch_started_at)

    def list_task_units(self, task_ids: range) -> list[float] | None:
        """Return the unit count of each task, or None if every task is one unit."""
        if self._default_task_units and not self._units_by_task:
            return None
        return [self._units_by_task.get(task_id, self._default_task_units) for task_id in task_ids]

    def finish_batch(self, completed_ids: range) -> float:
        """Add the batch to the published totals, and return its duration in seconds."""
        seconds = monotonic() - self._batch_started_at
        self._busy_seconds += seconds
        uncounted_task_count = len(completed_ids) - sum(
            task_id in completed_ids for task_id in self._units_by_task
        )
        self._total_units += self._default_task_units * uncounted_task_count
        self._publish_totals(self._busy_seconds)
        return seconds

    def _publish_totals(self, busy_seconds: float) -> None:
        self._counters[UNITS], self._counters[BUSY_SECONDS] = self._total_units, busy_seconds
