"""The simulated job: equal tasks, assigned greedily, with no event per task.

A worker starts a task on all its slots at once; such a group of tasks is a wave. Speeds are
constant between two events, so any number of waves is computed in one step. Only the last waves of
the job are simulated individually.
"""

from dataclasses import dataclass

_WAVE_COMPLETION_THRESHOLD = 1 - 1e-9


@dataclass(slots=True, eq=False)
class SimulatedWorker:
    slot_count: int
    speed: float
    """Units per second, with every slot busy."""
    running_count: int = 0
    wave_progress: float = 0.0
    """From 0 to 1."""
    is_draining: bool = False
    has_completed_task: bool = False


class SimulatedWorkload:
    def __init__(self, total_work: float, task_count: int, now: float) -> None:
        self.now = now
        self.task_count = self.queued_count = task_count
        self.work_per_task = total_work / task_count
        self.completed_count = 0
        self.lost_work = 0.0
        self.workers: dict[SimulatedWorker, None] = {}
        """An ordered set."""

    @property
    def is_finished(self) -> bool:
        return self.completed_count == self.task_count

    def get_task_rate(self) -> float:
        """Return the current throughput in tasks per second."""
        units_per_second = sum(
            worker.speed * worker.running_count / worker.slot_count for worker in self.workers
        )
        return units_per_second / self.work_per_task

    def get_wave_seconds(self, worker: SimulatedWorker) -> float:
        return worker.slot_count * self.work_per_task / worker.speed

    def get_remaining_wave_seconds(self, worker: SimulatedWorker) -> float:
        if not worker.running_count:
            return 0.0
        return (1 - worker.wave_progress) * self.get_wave_seconds(worker)

    def add_worker(self, worker: SimulatedWorker) -> None:
        self.workers[worker] = None
        self._start_wave(worker)

    def remove_worker(self, worker: SimulatedWorker) -> None:
        """Remove `worker` and requeue its running tasks, whose progress is lost."""
        del self.workers[worker]
        if worker.running_count:
            self.lost_work += worker.running_count * worker.wave_progress * self.work_per_task
            self.queued_count += worker.running_count
            for other_worker in self.workers:
                if not other_worker.running_count:
                    self._start_wave(other_worker)

    def advance_to(self, end_time: float) -> None:
        """Advance to `end_time`, or to the end of the job if that is earlier."""
        remaining_seconds, work_per_task = end_time - self.now, self.work_per_task
        while remaining_seconds > 0:
            busy_workers = [worker for worker in self.workers if worker.running_count]
            if not busy_workers:
                break
            # The queue cannot empty within `safe_seconds`, so the order of the waves is irrelevant.
            surplus_count = self.queued_count - sum([worker.slot_count for worker in busy_workers])
            total_speed = sum([worker.speed for worker in busy_workers])
            safe_seconds = surplus_count * work_per_task / total_speed
            step_seconds = remaining_seconds
            if safe_seconds < remaining_seconds:
                next_wave_seconds = min(map(self.get_remaining_wave_seconds, busy_workers))
                step_seconds = min(remaining_seconds, max(safe_seconds, next_wave_seconds))
            is_safe_step = step_seconds <= safe_seconds
            full_wave_task_count = 0
            for worker in busy_workers:
                slot_count = worker.slot_count
                progress = worker.wave_progress + step_seconds * worker.speed / (
                    slot_count * work_per_task
                )
                if progress < _WAVE_COMPLETION_THRESHOLD:
                    worker.wave_progress = progress
                    continue
                wave_count = int(progress) or 1
                worker.wave_progress = progress - wave_count if progress > wave_count else 0.0
                worker.has_completed_task = True
                if is_safe_step and worker.running_count == slot_count and not worker.is_draining:
                    full_wave_task_count += wave_count * slot_count
                else:
                    self._complete_waves(worker, wave_count)
            self.completed_count += full_wave_task_count
            self.queued_count -= full_wave_task_count
            remaining_seconds -= step_seconds
            if self.is_finished:
                end_time -= remaining_seconds
                break
        self.now = max(self.now, end_time)

    def _complete_waves(self, worker: SimulatedWorker, wave_count: int) -> None:
        further_task_count = 0
        if not worker.is_draining:
            further_wave_count = min(wave_count - 1, self.queued_count // worker.slot_count)
            further_task_count = further_wave_count * worker.slot_count
        self.completed_count += worker.running_count + further_task_count
        self.queued_count -= further_task_count
        self._start_wave(worker)
        if not worker.running_count:
            worker.wave_progress = 0.0

    def _start_wave(self, worker: SimulatedWorker) -> None:
        worker.running_count = (
            0 if worker.is_draining else min(worker.slot_count, self.queued_count)
        )
        self.queued_count -= worker.running_count
