"""A benchmark workload as a job for `spits run`."""

import math
import time

from workloads import build_workload, is_start_time_returned

import spits


class WorkloadJob(spits.Job):
    def __init__(self, workload_name: str, task_count: int):
        self.workload_name = "nothing" if workload_name == "cold" else workload_name
        self.task_count = task_count
        self.function, _ = build_workload(self.workload_name, 0)
        self.has_start_times = is_start_time_returned(self.function)

    def tasks(self):
        _, items = build_workload(self.workload_name, self.task_count)
        return items

    def work(self, task):
        return self.function(task)

    def begin(self):
        self.first_task_time = math.inf
        self.first_commit_time = None

    def commit(self, task, result):
        self.first_commit_time = self.first_commit_time or time.monotonic()
        if self.has_start_times:
            self.first_task_time = min(self.first_task_time, result)

    def finish(self):
        """Return the times of the first task's start (or None), the first commit and the end."""
        first_task_time = self.first_task_time if self.has_start_times else None
        return first_task_time, self.first_commit_time, time.monotonic()
