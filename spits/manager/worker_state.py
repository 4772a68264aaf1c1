"""The scheduler's record of one Worker: its leases, its batch size and its credit."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from spits.id_ranges import IdRange, IdRangeSet
from spits.serialization import MAX_BATCH_BYTES
from spits.wire.messages import LeaseFinished

DEFAULT_BATCH_SECONDS = 0.05
"""The target duration of a batch at the start of a run of unknown length."""

MAX_BATCH_SIZE = 20_000

_MIN_BATCH_SECONDS = 0.01
_MAX_BATCH_SECONDS = 0.25
_REMAINING_TIME_FRACTION = 1 / 4
_ELAPSED_TIME_FRACTION = 1 / 30
_MAX_BATCH_GROWTH_FACTOR = 8
_FAILING_THRESHOLD = 8
"""The number of consecutive failures at which a Worker counts as failing."""


def compute_batch_seconds(remaining_seconds: float | None, elapsed_seconds: float) -> float:
    """Return the target duration of a batch.

    Long batches amortize the cost of their messages, and short ones balance the load at the end of
    a run. The target follows `remaining_seconds` if that is known, and otherwise `elapsed_seconds`.
    """
    if remaining_seconds is None:
        seconds = max(DEFAULT_BATCH_SECONDS, _ELAPSED_TIME_FRACTION * elapsed_seconds)
    else:
        seconds = max(_MIN_BATCH_SECONDS, _REMAINING_TIME_FRACTION * remaining_seconds)
    return min(seconds, _MAX_BATCH_SECONDS)


class Lease(Struct, gc=False):
    id: int
    id_range: IdRange
    is_exclusive: bool = False
    """Whether no other lease may run on the Worker at the same time."""
    started_at: float | None = None
    is_revoked: bool = False


@dataclass(slots=True, eq=False)
class WorkerState:
    name: str
    slot_count: int = 0
    is_draining: bool = False
    leases: dict[int, Lease] = field(default_factory=dict)
    """The running leases, then the queued ones: a Worker starts leases in assignment order."""
    undelivered: deque[tuple[IdRange, float]] = field(default_factory=deque)
    """Completed ranges that are not yet known to be durable, each with its completion time."""
    suspended_at: float | None = None
    """When the delivery of its results timed out. It gets no lease while this is set."""
    task_seconds: float | None = None
    batch_size: int = 1
    consecutive_failure_count: int = 0

    @property
    def is_failing(self) -> bool:
        return self.consecutive_failure_count >= _FAILING_THRESHOLD

    def get_lease_limit(self, coalescing_delay: float) -> int:
        """Return the Worker's credit: one lease per slot, and up to one more per slot to queue.

        The queued leases cover a round trip and twice the `coalescing_delay`.
        """
        if self.task_seconds is None or not self.slot_count:
            return self.slot_count
        latency_seconds = DEFAULT_BATCH_SECONDS + 2 * coalescing_delay
        lease_seconds = max(self.batch_size * self.task_seconds, latency_seconds)
        return self.slot_count + math.ceil(self.slot_count * latency_seconds / lease_seconds - 1e-9)

    def get_batch_size(self, batch_seconds: float) -> int:
        size_limit = int(batch_seconds / (self.task_seconds or batch_seconds))
        return max(1, min(self.batch_size, size_limit))

    def prune_delivered(self, terminal_ids: IdRangeSet) -> None:
        while self.undelivered and terminal_ids.contains_range(self.undelivered[0][0]):
            self.undelivered.popleft()

    def can_accept_lease(self, terminal_ids: IdRangeSet) -> bool:
        """Return True if the Worker may get a lease.

        The limit on undelivered results bounds the Worker's memory use.
        """
        self.prune_delivered(terminal_ids)
        first_lease = next(iter(self.leases.values()), None)
        return (
            self.slot_count > 0
            and not self.is_draining
            and self.suspended_at is None
            and not (first_lease and first_lease.is_exclusive)
            and len(self.undelivered) < 2 * self.slot_count + 4
        )

    def list_running_leases(self) -> list[Lease]:
        return list(islice(self.leases.values(), self.slot_count))

    def list_queued_leases(self) -> list[Lease]:
        return list(islice(self.leases.values(), self.slot_count, None))

    def record_lease_starts(self, now: float) -> None:
        queued_count = max(0, len(self.leases) - self.slot_count)
        for lease in islice(reversed(self.leases.values()), queued_count, None):
            if lease.started_at is not None:
                break
            lease.started_at = now

    def list_held_ranges(self) -> list[IdRange]:
        leased_ranges = [lease.id_range for lease in self.leases.values()]
        return leased_ranges + [id_range for id_range, _ in self.undelivered]

    def update_batch_size(self, message: LeaseFinished, batch_seconds: float) -> None:
        """Update the estimated task duration and the batch size from a finished lease."""
        if message.completed_count:
            self.consecutive_failure_count = 0
            observed_seconds = max(message.seconds / message.completed_count, 1e-9)
            self.task_seconds = (observed_seconds + (self.task_seconds or observed_seconds)) / 2
            size_limit = min(
                batch_seconds / self.task_seconds,
                MAX_BATCH_BYTES * message.completed_count / max(message.size_bytes, 1),
                max(self.batch_size, _MAX_BATCH_GROWTH_FACTOR * message.completed_count),
                MAX_BATCH_SIZE,
            )
            self.batch_size = max(1, int(size_limit))
        if message.failure:
            self.consecutive_failure_count += 1
            # A failure ends its batch, so most of a large batch would be sent only to be released.
            self.batch_size = max(1, min(self.batch_size, 2 * message.completed_count))
