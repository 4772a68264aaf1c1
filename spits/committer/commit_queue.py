"""Durable results that wait for commit(): the reorder buffer and the backpressure limits."""

from typing import Any

from msgspec import Struct

from spits.id_ranges import IdRange

MAX_QUEUED_BYTES = 32 * 2**20
_MAX_QUEUED_TASKS = 200_000
_MAX_QUEUED_BATCHES = 10_000
_MAX_OUT_OF_ORDER_BYTES = 4 * 2**30
_MAX_OUT_OF_ORDER_BATCHES = 100_000


class ResultRecord(Struct, frozen=True):
    """One batch's results. `content` is opaque to the state machine."""

    id_range: IdRange
    units: list[float] | None
    size_bytes: int
    content: Any

    def sum_units(self, id_range: IdRange) -> float:
        if self.units is None:
            return id_range[1] - id_range[0]
        return sum(self.units[id_range[0] - self.id_range[0] : id_range[1] - self.id_range[0]])


class CommitBatch(Struct, frozen=True):
    """Call commit() for this part of a record."""

    record: ResultRecord
    id_range: IdRange


class CommitFailure(Struct, frozen=True):
    """Pass a failed task's output to the job, at the task's position among ordered commits."""

    output: bytes


class StopOrderedCommits(Struct, frozen=True):
    """Ordered commits stop at this failed task."""

    task_id: int


CommitInstruction = CommitBatch | CommitFailure | StopOrderedCommits


class CommitQueue:
    def __init__(self, ordered: bool = False, allow_failures: float = 0) -> None:
        self._is_ordered = ordered
        self._remaining_failure_count = allow_failures
        self._next_task_id = 0
        self._is_stopped = False
        self._out_of_order: dict[int, CommitBatch | None] = {}
        """The reorder buffer, by first task id. None marks a permanently failed task."""
        self._failure_outputs: dict[int, bytes] = {}
        self._out_of_order_bytes = 0
        self._queued_batch_count = self._queued_bytes = self._queued_task_count = 0

    @property
    def is_commit_queue_full(self) -> bool:
        """Whether too many results are queued, because commit() is slower than the Workers."""
        return (
            self._queued_bytes > MAX_QUEUED_BYTES
            or self._queued_task_count > _MAX_QUEUED_TASKS
            or self._queued_batch_count > _MAX_QUEUED_BATCHES
        )

    @property
    def is_reorder_buffer_full(self) -> bool:
        """Whether too many results are waiting for an earlier task."""
        return (
            self._out_of_order_bytes > _MAX_OUT_OF_ORDER_BYTES
            or len(self._out_of_order) > _MAX_OUT_OF_ORDER_BATCHES
        )

    def add_batch(self, commit: CommitBatch) -> list[CommitInstruction]:
        # Drop the units: they have been counted, and would stay in memory after a spill.
        record = commit.record
        commit = CommitBatch(
            ResultRecord(record.id_range, None, record.size_bytes, record.content), commit.id_range
        )
        if not self._is_ordered:
            self._update_queue_totals(commit, 1)
            return [commit]
        if not self._is_stopped:
            self._out_of_order[commit.id_range[0]] = commit
            self._out_of_order_bytes += record.size_bytes
        return self._pop_in_order()

    def skip_task(self, task_id: int, output: bytes = b"") -> list[CommitInstruction]:
        if self._is_ordered and not self._is_stopped:
            self._out_of_order[task_id] = None
            self._failure_outputs[task_id] = output
        return self._pop_in_order()

    def mark_committed(self, commit: CommitBatch) -> None:
        self._update_queue_totals(commit, -1)

    def _pop_in_order(self) -> list[CommitInstruction]:
        """Remove from the reorder buffer, and return, everything that is next in task order."""
        instructions: list[CommitInstruction] = []
        while self._next_task_id in self._out_of_order:
            if commit := self._out_of_order.pop(self._next_task_id):
                self._out_of_order_bytes -= commit.record.size_bytes
                self._next_task_id = commit.id_range[1]
                self._update_queue_totals(commit, 1)
                instructions.append(commit)
            elif self._remaining_failure_count:
                self._remaining_failure_count -= 1
                if output := self._failure_outputs.pop(self._next_task_id):
                    instructions.append(CommitFailure(output))
                self._next_task_id += 1
            else:
                self._is_stopped, self._out_of_order, self._out_of_order_bytes = True, {}, 0
                instructions.append(StopOrderedCommits(self._next_task_id))
        return instructions

    def _update_queue_totals(self, commit: CommitBatch, sign: int) -> None:
        """Add `commit` to the queue's totals if `sign` is 1, or subtract it if `sign` is -1."""
        self._queued_batch_count += sign
        self._queued_bytes += sign * commit.record.size_bytes
        self._queued_task_count += sign * (commit.id_range[1] - commit.id_range[0])
