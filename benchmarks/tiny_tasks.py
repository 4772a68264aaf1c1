"""Measure the throughput of no-op tasks, in tasks per second."""

from functools import partial

from benchmark_inputs import scale_count
from contenders import measure_seconds, print_measurements

# Each count takes its contender a few seconds.
INTEGER_TASK_COUNTS = {
    "spits run": 10_000_000,
    "spits run, over TCP": 10_000_000,
    "spits.map": 10_000_000,
    "Pool": 100_000,
    "two bare processes": 10_000_000,
    "Dask": 3_000,
    "Ray": 10_000,
    "Parsl": 3_000,
    "spits.Executor": 200_000,
    "ProcessPoolExecutor": 40_000,
}
TUPLE_TASK_COUNTS = {"spits run": 2_000_000, "spits.map": 2_000_000, "Pool": 100_000}


def measure_task_rate(contender, workload_name, task_count):
    return task_count / measure_seconds(contender, workload_name, task_count)


def print_task_rates(title, workload_name, task_counts):
    measurers = {
        contender: partial(measure_task_rate, contender, workload_name, scale_count(task_count))
        for contender, task_count in task_counts.items()
    }
    print_measurements(title, ",.0f", measurers)


if __name__ == "__main__":
    print_task_rates("Tasks a second, each a number", "nothing", INTEGER_TASK_COUNTS)
    print_task_rates("Tasks a second, each a tuple with text", "text", TUPLE_TASK_COUNTS)
