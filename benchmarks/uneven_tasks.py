"""Compare a run's makespan with an ideal greedy schedule, when tasks or workers are uneven."""

import time
from functools import partial

from benchmark_inputs import scale_count
from contenders import PEER_NAMES, measure_seconds, print_measurements
from workloads import build_workload

# By workload name: the task count, and each worker's slowdown factor.
CASES = {"heavy tail": (300, (1, 1)), "turning slow": (1000, (1, 1)), "slow worker": (400, (1, 10))}


def measure_sleep_overhead_seconds():
    start_time = time.monotonic()
    for _ in range(100):
        time.sleep(0.001)
    return (time.monotonic() - start_time) / 100 - 0.001


def compute_greedy_makespan(durations, slowdown_factors):
    """Return the makespan if tasks go, in order and with no delay, to the first free worker."""
    sleep_overhead_seconds = measure_sleep_overhead_seconds()
    finish_times = [0.0] * len(slowdown_factors)
    for duration in durations:
        worker_index = finish_times.index(min(finish_times))
        task_seconds = duration * slowdown_factors[worker_index] + sleep_overhead_seconds
        finish_times[worker_index] += task_seconds
    return max(finish_times)


def measure_relative_overhead(contender, workload_name):
    full_task_count, slowdown_factors = CASES[workload_name]
    task_count = scale_count(full_task_count)
    elapsed_seconds = measure_seconds(contender, workload_name, task_count)
    _, durations = build_workload(workload_name, task_count)
    return elapsed_seconds / compute_greedy_makespan(durations, slowdown_factors) - 1


def main():
    contenders = ("spits run", "spits.map", "spits.Executor", *PEER_NAMES)
    for workload_name in CASES:
        measurers = {
            name: partial(measure_relative_overhead, name, workload_name) for name in contenders
        }
        print_measurements(f"Time beyond the greedy schedule: {workload_name}", "+.1%", measurers)


if __name__ == "__main__":
    main()
