"""Retry counts, and detection of poison tasks, which crash the host that runs them."""

from collections import Counter

from spits.id_ranges import IdRange, IdRangeSet

MAX_WORKER_LOSSES = 3


class FailureTracker:
    """Attributes failures to tasks.

    An exception, crash or timeout always counts against its task. The loss of a Worker counts only
    if the task had an exclusive lease there. A task that was on two lost Workers is a suspected
    poison task, and gets only exclusive leases from then on.
    """

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self.failed_workers_by_task: dict[int, list[str]] = {}
        """For each non-terminal task that has failed, the Worker of each failed attempt."""
        self.failed_ids = IdRangeSet()
        self.suspected_poison_ids = IdRangeSet()
        self._task_ids_by_lost_worker: dict[str, IdRangeSet] = {}
        self._lost_task_ids = IdRangeSet()
        self._exclusive_task_by_lost_worker: dict[str, int] = {}

    def record_task_failure(self, task_id: int, worker_name: str) -> None:
        self.failed_workers_by_task.setdefault(task_id, []).append(worker_name)
        self.failed_ids.add_range((task_id, task_id + 1))

    def has_exhausted_retries(self, task_id: int) -> bool:
        return len(self.failed_workers_by_task.get(task_id, ())) > self._retries

    def record_worker_lost(
        self, worker_name: str, leased_ranges: list[IdRange], exclusive_task_id: int | None
    ) -> bool:
        """Record that `worker_name` was lost while it held `leased_ranges`.

        Returns True if `exclusive_task_id` has now been the only task on `MAX_WORKER_LOSSES` lost
        Workers.
        """
        self.record_worker_rejoined(worker_name)
        self._task_ids_by_lost_worker[worker_name] = IdRangeSet(leased_ranges)
        self._record_lost_tasks(self._task_ids_by_lost_worker[worker_name])
        if exclusive_task_id is None:
            return False
        self._exclusive_task_by_lost_worker[worker_name] = exclusive_task_id
        loss_counts = Counter(self._exclusive_task_by_lost_worker.values())
        return loss_counts[exclusive_task_id] >= MAX_WORKER_LOSSES

    def record_worker_rejoined(self, worker_name: str) -> None:
        """Undo the loss of `worker_name`: it was paused or partitioned, so no task crashed it."""
        self._exclusive_task_by_lost_worker.pop(worker_name, None)
        id_ranges = self._task_ids_by_lost_worker.pop(worker_name, IdRangeSet()).list_ranges()
        if any(map(self.suspected_poison_ids.intersect_range, id_ranges)):
            self._lost_task_ids, self.suspected_poison_ids = IdRangeSet(), IdRangeSet()
            for task_ids in self._task_ids_by_lost_worker.values():
                self._record_lost_tasks(task_ids)
        else:
            for id_range in id_ranges:
                self._lost_task_ids.remove_range(id_range)

    def clear_range(self, id_range: IdRange) -> None:
        if self.failed_ids:
            for part in self.failed_ids.intersect_range(id_range):
                self.failed_ids.remove_range(part)
                for task_id in range(*part):
                    del self.failed_workers_by_task[task_id]
        if self._lost_task_ids:
            self.suspected_poison_ids.remove_range(id_range)
            self._lost_task_ids.remove_range(id_range)

    def prune_losses(self, terminal_ids: IdRangeSet) -> None:
        """Drop the records of lost Workers whose tasks are all terminal."""
        for worker_name, task_ids in list(self._task_ids_by_lost_worker.items()):
            if all(map(terminal_ids.contains_range, task_ids.list_ranges())):
                del self._task_ids_by_lost_worker[worker_name]
                self._exclusive_task_by_lost_worker.pop(worker_name, None)

    def _record_lost_tasks(self, task_ids: IdRangeSet) -> None:
        for id_range in task_ids.list_ranges():
            for part in self._lost_task_ids.intersect_range(id_range):
                self.suspected_poison_ids.add_range(part)
            self._lost_task_ids.add_range(id_range)
