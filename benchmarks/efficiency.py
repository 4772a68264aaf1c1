"""Measure the fraction of two cores that is spent in short tasks."""

import time
from functools import partial

import psutil
from benchmark_inputs import scale_count
from contenders import PEER_NAMES, measure_seconds, print_measurements

CORE_COUNT = 2
MAX_ATTEMPTS = 6
MAX_STEAL_FRACTION = 0.01


def measure_efficiency(contender, task_milliseconds):
    """Return the tasks' CPU time as a fraction of the cores' elapsed time.

    A hypervisor's steal time can exceed the runtime's overhead, so a measurement with more than
    `MAX_STEAL_FRACTION` is repeated. The attempt with the lowest steal fraction is used.
    """
    task_count = scale_count(8_000 // task_milliseconds)
    attempts = []
    for _ in range(MAX_ATTEMPTS):
        initial_steal_seconds, start_time = psutil.cpu_times().steal, time.monotonic()
        elapsed_seconds = measure_seconds(contender, f"{task_milliseconds} ms", task_count)
        steal_seconds = psutil.cpu_times().steal - initial_steal_seconds
        steal_fraction = steal_seconds / CORE_COUNT / (time.monotonic() - start_time)
        attempts.append((steal_fraction, elapsed_seconds))
        if steal_fraction <= MAX_STEAL_FRACTION:
            break
    _, elapsed_seconds = min(attempts)
    return task_count * task_milliseconds / (1000 * CORE_COUNT) / elapsed_seconds


def main():
    contenders = ("spits run", "spits.map", "spits.Executor", *PEER_NAMES, "two bare processes")
    for milliseconds in (1, 10):
        measurers = {name: partial(measure_efficiency, name, milliseconds) for name in contenders}
        print_measurements(f"Efficiency with tasks of {milliseconds} ms", ".1%", measurers)


if __name__ == "__main__":
    main()
