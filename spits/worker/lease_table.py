"""Which lease runs in which slot, and which leases are queued. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.id_ranges import IdRange
from spits.throughput import SlotCounters
from spits.units import format_duration
from spits.wire.messages import AttemptFailure, LeaseFinished, LeaseTruncated, RunBatch

_CANCEL_GRACE_SECONDS = 1.0
"""How long a cancelled batch may run before its slot is restarted, which repeats the setup."""


class StartBatch(Struct, frozen=True):
    slot: int
    batch: RunBatch
    payload: Any


class RestartSlot(Struct, frozen=True):
    """Kill the slot's process if it is alive, and start another. The old one sends nothing more."""

    slot: int


@dataclass(slots=True)
class LocalLease:
    lease_id: int
    id_range: IdRange
    payload: Any
    seconds: float
    started_at: float = 0.0
    cancelled_at: float | None = None

    def build_failure_message(self, task_id: int | None, error: ErrorInfo) -> LeaseFinished:
        """Return the message that releases the whole lease, and counts a failure for one task."""
        start, stop = self.id_range
        if stop - start == 1:
            task_id = start
        return LeaseFinished(self.lease_id, failure=AttemptFailure(task_id, error))


class LeaseTable:
    def __init__(self) -> None:
        self.idle_slots: list[int] = []
        self.running: dict[int, LocalLease] = {}
        """By slot index."""
        self.queued: dict[int, LocalLease] = {}
        """By lease id, in the order of assignment."""

    @property
    def ready_slot_count(self) -> int:
        return len(self.idle_slots) + len(self.running)

    def list_leases(self) -> list[LocalLease]:
        return [*self.running.values(), *self.queued.values()]

    def start_batches(self, wall_time: float) -> list[StartBatch]:
        instructions = []
        while self.idle_slots and self.queued:
            slot = self.idle_slots.pop()
            lease = self.queued.pop(next(iter(self.queued)))
            lease.started_at = wall_time
            self.running[slot] = lease
            instructions.append(
                StartBatch(slot, RunBatch(lease.id_range, wall_time + lease.seconds), lease.payload)
            )
        return instructions

    def mark_idle(self, slot: int) -> None:
        self.running.pop(slot, None)
        self.idle_slots.append(slot)

    def remove_slot(self, slot: int) -> None:
        self.running.pop(slot, None)
        if slot in self.idle_slots:
            self.idle_slots.remove(slot)

    def cancel_lease(self, lease_id: int, wall_time: float) -> None:
        for lease in self.running.values():
            if lease.lease_id == lease_id and lease.cancelled_at is None:
                lease.cancelled_at = wall_time

    def check_running_leases(
        self,
        slot_counters: Sequence[SlotCounters],
        wall_time: float,
        task_timeout: float | None,
        resumed_at: float = 0.0,
    ) -> list[tuple[int, LeaseFinished | LeaseTruncated]]:
        """Return a `LeaseFinished` for each slot to restart, and a `LeaseTruncated` if it is late.

        `task_timeout` counts from `resumed_at` at the earliest, which excludes a pause of the host.
        """
        messages: list[tuple[int, LeaseFinished | LeaseTruncated]] = []
        for slot, lease in self.running.items():
            task_id = slot_counters[slot].task_id
            task_started_at = max(slot_counters[slot].started_at, lease.started_at, resumed_at)
            is_late = wall_time > lease.started_at + lease.seconds
            if (
                lease.cancelled_at is not None
                and wall_time - lease.cancelled_at > _CANCEL_GRACE_SECONDS
            ):
                messages.append((slot, LeaseFinished(lease.lease_id)))
            elif task_timeout is not None and wall_time - task_started_at > task_timeout:
                cause = f"It exceeded the task timeout of {format_duration(task_timeout)}."
                messages.append((slot, lease.build_failure_message(task_id, ErrorInfo(cause))))
            elif is_late and task_id is not None and task_id + 1 < lease.id_range[1]:
                # After its deadline a slot starts no further task, so the rest can be released.
                lease.id_range = (lease.id_range[0], task_id + 1)
                messages.append((slot, LeaseTruncated(lease.lease_id, task_id + 1)))
        return messages
