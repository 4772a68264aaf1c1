"""Assignment of tasks to Workers, as leases of id ranges.

Every task that has been read and is not terminal is either in a queue here, or held by at least one
Worker. `_requeue_ranges` is the only way back into a queue.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.id_ranges import IdRange, IdRangeSet
from spits.manager.failure_tracker import MAX_WORKER_LOSSES, FailureTracker
from spits.manager.task_queue import TaskQueue
from spits.manager.worker_state import (
    DEFAULT_BATCH_SECONDS,
    Lease,
    WorkerState,
    compute_batch_seconds,
)
from spits.wire.messages import (
    AssignLease,
    AttemptFailure,
    CancelLease,
    Heartbeat,
    LeaseFinished,
    LeaseTruncated,
    RevokeLease,
    WorkerStateSync,
)

DELIVERY_TIMEOUT_SECONDS = 30.0
"""A result that has not reached a live Committer after this long is computed again."""

_COALESCING_WORKER_THRESHOLD = 50
_MAX_COALESCING_DELAY_SECONDS = 1.0
_MIN_STRAGGLER_SECONDS = 1.0
_STRAGGLER_FACTOR = 1.5


class WorkerCommand(Struct, frozen=True):
    worker: str
    body: AssignLease | RevokeLease | CancelLease
    tasks: list[Any] | None = None


class FailTask(Struct, frozen=True):
    """Mark this task as permanently failed."""

    id: int
    task: Any
    attempts: int
    worker: str
    failure: AttemptFailure


class Scheduler:
    def __init__(
        self, lease_ids: Iterator[int], retries: int, speculate: bool, retries_exceptions: bool
    ) -> None:
        self.queue = TaskQueue()
        self.workers: dict[str, WorkerState] = {}
        self.decisions: list[WorkerCommand | FailTask] = []
        """The decisions since the caller last emptied this list."""
        self._lease_ids = lease_ids
        self._speculate = speculate
        self._retries_exceptions = retries_exceptions
        self._failures = FailureTracker(retries)
        self._workers_with_credit: dict[str, WorkerState] = {}
        self._blocked_workers: dict[str, WorkerState] = {}
        """Workers with credit that cannot accept a lease, as when results are undelivered."""
        self._retry_ids = IdRangeSet()
        self._isolation_ids = IdRangeSet()
        """Suspected poison tasks that wait for an exclusive lease."""
        self._duplicated_ids = IdRangeSet()
        """Tasks that may have two leases. For any other task, no second lease is searched for."""
        self._slot_count = 0
        self._batch_size = 1
        self._burst_started_at: float | None = None
        self._task_seconds: float | None = None
        self._unread_count: int | None = None

    @property
    def prefetch_count(self) -> int:
        """The number of tasks to read ahead."""
        return max(1, 2 * self._slot_count) * self._batch_size

    @property
    def coalescing_delay(self) -> float:
        """Seconds for which Workers may buffer messages.

        It grows with the number of Workers, so that the total message rate does not.
        """
        excess_count = max(0, len(self.workers) - _COALESCING_WORKER_THRESHOLD)
        return min(_MAX_COALESCING_DELAY_SECONDS, excess_count * 0.001)

    def add_tasks(self, tasks: list[Any], unread_count: int | None) -> None:
        if len(self.queue.terminal_ids) == self.queue.task_count:
            self._burst_started_at = None  # a new burst of work, which may be short
        self._unread_count = unread_count
        self._requeue_ranges([self.queue.add_chunk(tasks)])

    def mark_terminal(self, id_range: IdRange) -> None:
        self.queue.mark_terminal(id_range)
        self._failures.clear_range(id_range)
        for task_ids in (self._retry_ids, self._isolation_ids, self._duplicated_ids):
            if task_ids:
                task_ids.remove_range(id_range)

    def unblock_workers(self) -> None:
        """Make the Workers that were blocked eligible again, after results became durable."""
        self._workers_with_credit |= self._blocked_workers
        self._blocked_workers = {}

    def sync_worker(self, name: str, state: WorkerStateSync, now: float) -> None:
        """Adopt the leases and results that the Worker reports, and requeue those that it lacks."""
        worker = self.workers.setdefault(name, WorkerState(name))
        previous_ranges, previous_leases = worker.list_held_ranges(), worker.leases
        worker.leases = {}
        for lease_id, id_range in state.leases.items():
            is_exclusive = lease_id in previous_leases and previous_leases[lease_id].is_exclusive
            worker.leases[lease_id] = Lease(lease_id, id_range, is_exclusive)
        worker.undelivered.clear()
        worker.undelivered.extend((id_range, now) for id_range in state.undelivered)
        self._failures.record_worker_rejoined(name)
        for id_range in worker.list_held_ranges():
            self._duplicated_ids.add_range(id_range)
            for task_ids in (self.queue.pending_ids, self._retry_ids, self._isolation_ids):
                task_ids.remove_range(id_range)
        isolation_ranges = self._isolation_ids.list_ranges()
        self._isolation_ids = IdRangeSet()
        self._requeue_ranges(previous_ranges + isolation_ranges + worker.list_held_ranges())

    def remove_worker(self, name: str, is_lost: bool) -> None:
        worker = self.workers.pop(name)
        self._workers_with_credit.pop(name, None)
        self._blocked_workers.pop(name, None)
        self._slot_count -= worker.slot_count
        if is_lost and not worker.is_draining:
            leases = list(worker.leases.values())
            leased_ranges = [lease.id_range for lease in leases]
            exclusive_id = leases[0].id_range[0] if leases and leases[0].is_exclusive else None
            self._failures.prune_losses(self.queue.terminal_ids)
            if self._failures.record_worker_lost(name, leased_ranges, exclusive_id):
                assert exclusive_id is not None
                cause = f"It crashed {MAX_WORKER_LOSSES} machines, as the only task on each."
                failure = AttemptFailure(exclusive_id, ErrorInfo(cause))
                self._fail_task(name, failure, MAX_WORKER_LOSSES)
        self._requeue_ranges(worker.list_held_ranges())

    def handle_heartbeat(
        self, name: str, heartbeat: Heartbeat, now: float, committer_ready_at: float | None
    ) -> None:
        """Update the Worker's state, cancel its obsolete leases and requeue overdue results.

        `committer_ready_at` is when the Committer last became ready, or None if it is lost.
        """
        worker, terminal_ids = self.workers[name], self.queue.terminal_ids
        self._slot_count += heartbeat.ready_slot_count - worker.slot_count
        worker.slot_count, worker.is_draining = heartbeat.ready_slot_count, heartbeat.is_draining
        worker.record_lease_starts(now)
        self._workers_with_credit[name] = worker
        for lease in worker.leases.values():
            if terminal_ids.contains_range(lease.id_range):
                self.decisions.append(WorkerCommand(name, CancelLease(lease.id)))
        if worker.suspended_at is not None and now - worker.suspended_at > DELIVERY_TIMEOUT_SECONDS:
            worker.suspended_at = None
        worker.prune_delivered(terminal_ids)
        if committer_ready_at is None or not worker.undelivered:
            return
        if now - max(committer_ready_at, worker.undelivered[0][1]) > DELIVERY_TIMEOUT_SECONDS:
            overdue_ranges = [id_range for id_range, _ in worker.undelivered]
            worker.undelivered.clear()
            worker.suspended_at = now
            self._requeue_ranges(overdue_ranges)

    def finish_lease(self, name: str, message: LeaseFinished, now: float) -> None:
        worker = self.workers[name]
        start, stop = worker.leases[message.lease_id].id_range
        if message.completed_count:
            worker.undelivered.append(((start, start + message.completed_count), now))
        if message.is_partial:
            worker.leases[message.lease_id].id_range = (start + message.completed_count, stop)
            return
        del worker.leases[message.lease_id]
        worker.update_batch_size(message, self._get_batch_seconds(now))
        worker.record_lease_starts(now)
        self._workers_with_credit[name] = worker
        self._batch_size = worker.batch_size
        self._task_seconds = worker.task_seconds or self._task_seconds
        failure = message.failure
        if failure and failure.task_id is not None and self._is_unfinished(failure.task_id):
            task_id = failure.task_id
            self._failures.record_task_failure(task_id, name)
            # If another copy is still running, this failure may be specific to its host.
            is_final = self._failures.has_exhausted_retries(task_id) or (
                failure.is_exception and not self._retries_exceptions
            )
            if is_final and task_id not in self._find_held_ids([(task_id, task_id + 1)]):
                self._fail_task(name, failure, len(self._failures.failed_workers_by_task[task_id]))
        self._requeue_ranges([(start + message.completed_count, stop)])

    def truncate_lease(self, name: str, message: LeaseTruncated) -> None:
        lease = self.workers[name].leases[message.lease_id]
        start, stop = lease.id_range
        lease.id_range = (start, message.stop_id)
        self._requeue_ranges([(message.stop_id, stop)])

    def assign_leases(self, now: float) -> None:
        """Assign queued tasks. Every idle slot gets a lease before any Worker gets one to queue."""
        if not (self.queue.pending_ids or self._retry_ids or self._isolation_ids):
            return
        reserved_worker = self._assign_exclusive_leases(now) if self._isolation_ids else None
        eligible_workers, coalescing_delay = [], self.coalescing_delay
        for worker in list(self._workers_with_credit.values()):
            if len(worker.leases) >= worker.get_lease_limit(coalescing_delay):
                del self._workers_with_credit[worker.name]
            elif not worker.can_accept_lease(self.queue.terminal_ids):
                self._blocked_workers[worker.name] = self._workers_with_credit.pop(worker.name)
            elif worker is not reserved_worker:
                eligible_workers.append(worker)
        for is_prefetch in (False, True):
            round_workers = eligible_workers
            while round_workers:  # round-robin: one lease per Worker in each iteration
                assigned_workers = []
                for worker in round_workers:
                    if is_prefetch:
                        lease_limit = worker.get_lease_limit(coalescing_delay)
                    else:
                        lease_limit = worker.slot_count
                    if len(worker.leases) < lease_limit and self._assign_next_lease(worker, now):
                        assigned_workers.append(worker)
                round_workers = assigned_workers

    def rebalance_leases(self, now: float, may_speculate: bool) -> None:
        """If no task is pending, give idle slots queued leases and copies of stragglers."""
        if self.queue.pending_ids:
            return
        idle_slots = [
            worker
            for worker in self._workers_with_credit.values()
            if worker.can_accept_lease(self.queue.terminal_ids) and not worker.is_failing
            for _ in range(worker.slot_count - len(worker.leases))
        ]
        if not idle_slots:
            return
        queued = [
            (worker, lease)
            for worker in self.workers.values()
            for lease in worker.list_queued_leases()
        ]
        queued.sort(key=lambda pair: not pair[1].is_revoked)
        for worker, lease in queued[: len(idle_slots)]:
            if not lease.is_revoked:
                lease.is_revoked = True
                self.decisions.append(WorkerCommand(worker.name, RevokeLease(lease.id)))
        if may_speculate and self._speculate and len(idle_slots) > len(queued):
            self._speculate_on_stragglers(idle_slots[len(queued) :], now)

    def _speculate_on_stragglers(self, idle_slots: list[WorkerState], now: float) -> None:
        if (typical_task_seconds := self._task_seconds) is None:
            return
        idle_slots.sort(
            key=lambda worker: worker.task_seconds or typical_task_seconds, reverse=True
        )
        stragglers = [
            (lease.started_at, lease.id_range)
            for worker in self.workers.values()
            for lease in worker.list_running_leases()
            if lease.started_at is not None and now - lease.started_at > _MIN_STRAGGLER_SECONDS
        ]
        for started_at, id_range in sorted(stragglers):
            parts = self.queue.terminal_ids.get_missing_ranges(
                (id_range[0], min(id_range[1], self.queue.task_count))
            )
            excluded_sets = (
                self._duplicated_ids,
                self._failures.failed_ids,
                self._failures.suspected_poison_ids,
            )
            if not parts or any(task_ids.intersect_range(id_range) for task_ids in excluded_sets):
                continue
            start, stop = parts[0]
            task_seconds = idle_slots[-1].task_seconds or typical_task_seconds
            expected_seconds = task_seconds * (stop - start)
            if now - started_at > _STRAGGLER_FACTOR * expected_seconds:
                leased_range = self._assign_lease(idle_slots.pop(), (start, stop), now)
                self._duplicated_ids.add_range(leased_range)
                if not idle_slots:
                    return

    def _assign_next_lease(self, worker: WorkerState, now: float) -> bool:
        """Assign a retry or the next pending batch to `worker`. Return False if there is none."""
        if (task_id := self._select_retry(worker)) is not None:
            self._retry_ids.remove_range((task_id, task_id + 1))
            self._assign_lease(worker, (task_id, task_id + 1), now)
            return True
        # A Worker on which every task fails must not turn the whole job into retries.
        if not self.queue.pending_ids or (worker.is_failing and self._retry_ids):
            return False
        batch_size = worker.get_batch_size(self._get_batch_seconds(now))
        self._assign_lease(worker, self.queue.pop_pending_range(batch_size), now)
        return True

    def _select_retry(self, worker: WorkerState) -> int | None:
        """Return a task to retry on `worker`, unless it failed there and another can run it."""
        for id_range in self._retry_ids.list_ranges():
            for task_id in range(*id_range):
                failed_workers = self._failures.failed_workers_by_task[task_id]
                if worker.name not in failed_workers or all(
                    other.name in failed_workers
                    or not other.can_accept_lease(self.queue.terminal_ids)
                    for other in self.workers.values()
                ):
                    return task_id
        return None

    def _assign_exclusive_leases(self, now: float) -> WorkerState | None:
        """Assign suspected poison tasks to Workers that have no lease.

        If any such tasks remain, return the Worker that must get no new lease until it is empty.
        """
        active_workers = [
            worker
            for worker in self.workers.values()
            if worker.slot_count and not worker.is_draining
        ]
        for worker in active_workers:
            if (
                self._isolation_ids
                and not worker.leases
                and worker.can_accept_lease(self.queue.terminal_ids)
            ):
                task_id = self._isolation_ids.get_first_range()[0]
                self._isolation_ids.remove_range((task_id, task_id + 1))
                self._assign_lease(worker, (task_id, task_id + 1), now, is_exclusive=True)
        if self._isolation_ids and active_workers:
            return min(active_workers, key=lambda worker: worker.slot_count)
        return None

    def _assign_lease(
        self, worker: WorkerState, id_range: IdRange, now: float, is_exclusive: bool = False
    ) -> IdRange:
        """Lease `id_range` to `worker`, up to the end of its chunk, and return the leased range."""
        tasks = self.queue.get_tasks(id_range)
        lease = Lease(next(self._lease_ids), (id_range[0], id_range[0] + len(tasks)), is_exclusive)
        if len(worker.leases) < worker.slot_count:
            lease.started_at = now
        worker.leases[lease.id] = lease
        seconds = 2 * max(DEFAULT_BATCH_SECONDS, self._get_batch_seconds(now))
        self.decisions.append(
            WorkerCommand(worker.name, AssignLease(lease.id, lease.id_range, seconds), tasks)
        )
        return lease.id_range

    def _get_batch_seconds(self, now: float) -> float:
        if self._burst_started_at is None:
            self._burst_started_at = now
        remaining_seconds = None
        if self._unread_count is not None and self._task_seconds and self._slot_count:
            remaining_count = self._unread_count + len(self.queue.pending_ids)
            remaining_seconds = remaining_count * self._task_seconds / self._slot_count
        return compute_batch_seconds(remaining_seconds, now - self._burst_started_at)

    def _requeue_ranges(self, id_ranges: list[IdRange]) -> None:
        """Queue the tasks of `id_ranges` that are neither terminal nor held by a Worker."""
        task_count, terminal_ids = self.queue.task_count, self.queue.terminal_ids
        parts = [
            part
            for start, stop in id_ranges
            for part in terminal_ids.get_missing_ranges((start, min(stop, task_count)))
        ]
        held_ids = self._find_held_ids(parts)
        for part in parts:
            self._duplicated_ids.remove_range(part)
            for released_range in held_ids.get_missing_ranges(part):
                self._enqueue_range(released_range)

    def _enqueue_range(self, id_range: IdRange) -> None:
        for part in self._failures.suspected_poison_ids.intersect_range(id_range):
            self._isolation_ids.add_range(part)
        for unsuspected_range in self._failures.suspected_poison_ids.get_missing_ranges(id_range):
            for part in self._failures.failed_ids.intersect_range(unsuspected_range):
                self._retry_ids.add_range(part)
            for part in self._failures.failed_ids.get_missing_ranges(unsuspected_range):
                self.queue.pending_ids.add_range(part)

    def _find_held_ids(self, id_ranges: list[IdRange]) -> IdRangeSet:
        """Return a set that includes each task of `id_ranges` that some Worker still holds."""
        if not (self._duplicated_ids and any(map(self._duplicated_ids.intersect_range, id_ranges))):
            return IdRangeSet()
        return IdRangeSet(
            id_range for worker in self.workers.values() for id_range in worker.list_held_ranges()
        )

    def _is_unfinished(self, task_id: int) -> bool:
        return task_id < self.queue.task_count and task_id not in self.queue.terminal_ids

    def _fail_task(self, worker_name: str, failure: AttemptFailure, attempts: int) -> None:
        task_id = failure.task_id
        if task_id is not None and self._is_unfinished(task_id):
            task = self.queue.get_tasks((task_id, task_id + 1))[0]
            self.decisions.append(FailTask(task_id, task, attempts, worker_name, failure))
            self.mark_terminal((task_id, task_id + 1))
