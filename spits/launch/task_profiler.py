"""Times a random sample of a job's tasks on this machine, without committing their results."""

import copy
import itertools
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from spits.bundling.bundle import JobFile
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job, MapJob
from spits.launch.attempt import RunAttempt
from spits.launch.map_results import iter_result_batches
from spits.launch.run_spec import MapInput, prepare_new_run
from spits.settings import RunSettings
from spits.task_resources import get_requirements
from spits.worker.host_resources import allocate_slots

_MAX_SAMPLE_SIZE = 400
_MIN_TIMED_TASKS = 3
_COUNT_TIMEOUT_SECONDS = 30.0
_LONG_TASK_SECONDS = 60


@dataclass(frozen=True)
class TaskProfile:
    task_count: int
    """The number of tasks in the whole job."""
    task_seconds: list[float]
    """The duration of each sampled task, measured with every CPU busy."""
    setup_seconds: float


class _TaskTimer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_set_up = False

    def __call__(self, task: Any) -> tuple[float, float | None]:
        """Return the task's duration and, from a slot's first call, that of `setup_worker()`."""
        setup_seconds = None
        if not self._is_set_up:
            started_at = time.perf_counter()
            self._job.setup_worker()
            setup_seconds = time.perf_counter() - started_at
            self._is_set_up = True
        started_at = time.perf_counter()
        self._job.work(task)
        return time.perf_counter() - started_at, setup_seconds


def profile_tasks(job: Job, job_file: JobFile | None, duration_seconds: float) -> TaskProfile:
    """Time tasks for `duration_seconds`, or until enough have finished if that takes longer."""
    try:
        task_count, sample = _sample_tasks(job.tasks())
    except Exception as error:
        raise capture_error(error, "tasks() failed").to_exception() from None
    if not task_count:
        raise UsageError(f"{type(job).__name__} has no tasks.")
    slot_count = min(len(allocate_slots(get_requirements(job), None)), task_count)
    timer_job = MapJob(_TaskTimer(job), unpack_arguments=False, speculate=False)
    timer_job.task_cores = job.task_cores
    settings = RunSettings(workers=slot_count, retries=0)
    spec = prepare_new_run(
        timer_job, settings, None, job_file, MapInput(type(job).__name__, sample)
    )
    warm_timings: list[float] = []
    cold_timings: list[tuple[float, float]] = []
    with RunAttempt(spec) as attempt:
        deadline = time.monotonic() + duration_seconds
        # Reading results in completion order would bias the sample towards short tasks.
        batches = iter_result_batches(attempt, reraises_exceptions=False)
        for task_seconds, setup_seconds in itertools.chain.from_iterable(batches):
            if setup_seconds is None:
                warm_timings.append(task_seconds)
            else:
                cold_timings.append((task_seconds, setup_seconds))
            # A slot's first task may compile or load data, which is negligible only if it is long.
            usable_count = len(warm_timings)
            if task_seconds > _LONG_TASK_SECONDS:
                usable_count += len(cold_timings)
            if usable_count >= _MIN_TIMED_TASKS and time.monotonic() > deadline:
                break
    timings = warm_timings
    if len(warm_timings) < _MIN_TIMED_TASKS:
        timings = warm_timings + [task_seconds for task_seconds, _ in cold_timings]
    mean_seconds = sum(timings) / len(timings)
    start_up_seconds = min(
        setup_seconds + max(0.0, task_seconds - mean_seconds)
        for task_seconds, setup_seconds in cold_timings
    )
    return TaskProfile(task_count, timings, start_up_seconds)


def _sample_tasks(tasks: Iterable[Any]) -> tuple[int, list[Any]]:
    """Return the number of tasks and a shuffled sample, by reservoir sampling for an iterator."""
    generator = random.Random(0)
    if isinstance(tasks, Sequence):
        indices = generator.sample(range(len(tasks)), min(len(tasks), _MAX_SAMPLE_SIZE))
        return len(tasks), [tasks[index] for index in indices]
    sample: list[Any] = []
    task_count, deadline = 0, time.monotonic() + _COUNT_TIMEOUT_SECONDS
    for task_count, task in enumerate(tasks, 1):
        # Tasks are copied because the iterator may yield one mutable object repeatedly.
        if task_count <= _MAX_SAMPLE_SIZE:
            sample.append(copy.deepcopy(task))
        elif (index := int(generator.random() * task_count)) < _MAX_SAMPLE_SIZE:
            sample[index] = copy.deepcopy(task)
        if time.monotonic() > deadline:
            raise UsageError(
                f"tasks() had not ended after {task_count:,} tasks and "
                f"{_COUNT_TIMEOUT_SECONDS:.0f}s, so the job's size is not known. Make it return a "
                "list or a range."
            )
    generator.shuffle(sample)
    return task_count, sample
