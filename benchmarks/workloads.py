"""The task functions and items that the runtime benchmarks give to every contender.

`burn_cpu` and the sleep functions return their start time, so that a measurement can exclude
start-up.
"""

import os
import random
import time

_slowdown_factor = None


def return_item(item):
    return item


def burn_cpu(cpu_seconds):
    """Consume `cpu_seconds` of CPU time, so that a runtime's CPU overhead delays the task."""
    start_time, end_cpu_time = time.monotonic(), time.thread_time() + cpu_seconds
    while time.thread_time() < end_cpu_time:
        pass
    return start_time


def sleep_for_duration(seconds):
    start_time = time.monotonic()
    time.sleep(seconds)
    return start_time


def sleep_with_straggler(seconds):
    """Sleep for `seconds`, or ten times as long in the first process that calls this function."""
    global _slowdown_factor
    if _slowdown_factor is None:
        try:
            os.mkdir(os.path.join(os.environ["BENCHMARK_SCRATCH"], "slow"))
            _slowdown_factor = 10
        except FileExistsError:
            _slowdown_factor = 1
    return sleep_for_duration(seconds * _slowdown_factor)


def create_array(item):
    """Return an array of 8 MiB."""
    import numpy as np

    return np.full(2**20, float(item))


def is_start_time_returned(function):
    return function not in (return_item, create_array)


def build_workload(name, task_count):
    """Return the task function and the items of the workload `name`."""
    match name:
        case "nothing":
            return return_item, range(task_count)
        case "text":
            return return_item, ((index, "text") for index in range(task_count))
        case "arrays":
            return create_array, range(task_count)
        case "1 ms":
            return burn_cpu, [0.001] * task_count
        case "10 ms":
            return burn_cpu, [0.01] * task_count
        case "heavy tail":
            rng = random.Random(task_count)
            durations = [min(0.004 * rng.paretovariate(1.1), 2) for _ in range(task_count)]
            return sleep_for_duration, durations
        case "turning slow":
            return sleep_for_duration, [0.001] * task_count + [0.25] * 24
        case "slow worker":
            return sleep_with_straggler, [0.01] * task_count
    raise ValueError(f"Unknown workload {name!r}.")
