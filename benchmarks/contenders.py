"""One map interface to SPITS and its peers, each with two workers and one task per item.

Every measurement runs in a new process. Except for `spits run` over TCP, that process is in a
network namespace that has only a loopback interface. `make install` installs the peers.

Each `start_*` context manager yields a function `(function, items) -> results`.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

from workloads import build_workload, burn_cpu, create_array, is_start_time_returned, return_item

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
SPITS_COMMAND = (sys.executable, "-P", "-m", "spits")
PEER_NAMES = ("Pool", "Dask", "Ray", "Parsl")

_NETWORK_NAMESPACE_PREFIX = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_MAX_RESULTS_IN_FLIGHT = 16
_MEASUREMENT_FILE_NAME = "measurement"

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages have compiled bytecode


@contextlib.contextmanager
def start_pool():
    import multiprocessing

    with multiprocessing.Pool(2) as pool:
        yield lambda function, items: pool.imap(function, items, chunksize=1)


@contextlib.contextmanager
def start_process_pool_executor():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as executor:
        yield partial(_map_with_executor, executor)


@contextlib.contextmanager
def start_dask():
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, dashboard_address=None, direct_to_workers=True
    ) as client:

        def map_items(function, items):
            if function is create_array:
                submit_item = partial(client.submit, function, pure=False)
                return _map_with_window(submit_item, client.gather, items)
            return client.gather(client.map(function, list(items), pure=False))

        yield map_items


@contextlib.contextmanager
def start_ray():
    import ray

    def map_items(function, items):
        remote_function = ray.remote(function)
        if function is create_array:
            return _map_with_window(remote_function.remote, ray.get, items)
        return ray.get([remote_function.remote(item) for item in items])

    with ray.init(num_cpus=2, include_dashboard=False):
        yield map_items


@contextlib.contextmanager
def start_parsl():
    import parsl
    from parsl.executors import HighThroughputExecutor

    def map_items(function, items):
        app = parsl.python_app(function)
        return _iterate_results([app(item) for item in items])

    executor = HighThroughputExecutor(max_workers_per_node=2, address="127.0.0.1")
    with parsl.load(parsl.Config(executors=[executor])):
        yield map_items


@contextlib.contextmanager
def start_spits_map():
    import spits

    yield lambda function, items: spits.map(function, items, workers=2)


@contextlib.contextmanager
def start_spits_executor():
    import spits

    with spits.Executor(2) as executor:
        yield partial(_map_with_executor, executor)


@contextlib.contextmanager
def start_bare_processes():
    """Start the upper-bound baseline, in which each process gets half of the items in one chunk."""
    import multiprocessing

    with multiprocessing.Pool(2) as pool:

        def map_items(function, items):
            items = list(items)
            return pool.map(function, items, chunksize=len(items) // 2 + 1)

        yield map_items


def _map_with_executor(executor, function, items):
    return _iterate_results([executor.submit(function, item) for item in items])


def _map_with_window(submit_item, get_result, items):
    """Yield results with a bounded number in flight, so that their memory is reused."""
    items = iter(items)
    futures = deque(map(submit_item, islice(items, _MAX_RESULTS_IN_FLIGHT)))
    while futures:
        yield get_result(futures.popleft())
        futures.extend(map(submit_item, islice(items, 1)))


def _iterate_results(futures):
    """Yield results in order and drop each future, as a program that consumes them would."""
    futures.reverse()
    while futures:
        yield futures.pop().result()


_STARTER_BY_CONTENDER = {
    "two bare processes": start_bare_processes,
    "Pool": start_pool,
    "ProcessPoolExecutor": start_process_pool_executor,
    "Dask": start_dask,
    "Ray": start_ray,
    "Parsl": start_parsl,
    "spits.map": start_spits_map,
    "spits.Executor": start_spits_executor,
}


def _measure_in_process(contender, workload_name, task_count):
    """Return the elapsed seconds, or for "cold" the monotonic time of the first result."""
    start_contender = _STARTER_BY_CONTENDER[contender]
    if workload_name == "cold":
        with start_contender() as map_items:
            next(iter(map_items(return_item, [0])))
            return time.monotonic()
    function, items = build_workload(workload_name, task_count)
    with start_contender() as map_items:
        if contender != "spits.map":  # no warm-up: it starts new processes in every call
            list(map_items(burn_cpu, [0.05] * 8))
            list(map_items(create_array, range(4 if function is create_array else 0)))
        start_time = time.monotonic()
        results = map_items(function, items)
        if is_start_time_returned(function):
            # islice() stops at the last result, which excludes the shutdown after it.
            start_time = min(islice(results, len(items)))
        else:
            assert sum(1 for _ in results) == task_count
        return time.monotonic() - start_time


def build_run_command(workload_name, task_count, worker_count, run_flags=()):
    """Return the `spits run` command for a workload. Its run directory is `./run`."""
    job_path = str(BENCHMARK_DIRECTORY / "workload_job.py")
    flags = ["--dir", "run", "--workers", str(worker_count), *run_flags]
    return [*SPITS_COMMAND, "run", job_path, *flags, "--", workload_name, str(task_count)]


def _measure_spits_run(workload_name, task_count, directory, environment, use_tcp):
    if use_tcp:
        command = build_run_command(workload_name, task_count, worker_count=0)
    else:
        run_command = build_run_command(workload_name, task_count, worker_count=2)
        command = [*_NETWORK_NAMESPACE_PREFIX, *run_command]
    process_options = {"stderr": subprocess.DEVNULL, "cwd": directory, "env": environment}
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, **process_options) as process:
        if use_tcp:
            while not Path(directory, "run/join.json").exists():
                time.sleep(0.002)
            worker_command = [*SPITS_COMMAND, "worker", "--join", "run/join.json", "--slots", "2"]
            subprocess.run(worker_command, **process_options)
        first_task_time, first_commit_time, end_time = json.loads(process.stdout.read())
    if workload_name == "cold":
        return first_commit_time - start_time
    return end_time - (first_task_time or start_time)


def measure_seconds(contender, workload_name, task_count=1):
    """Return the seconds until the last result of a workload.

    Timing starts at the first task if the tasks return their start time, and otherwise at the map
    call. At that call a peer is already warm, whereas `spits.map` and `spits run` have yet to start
    their processes. The workload "cold" is timed from process creation to the first result.
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        environment = os.environ | {
            "BENCHMARK_SCRATCH": directory,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(BENCHMARK_DIRECTORY),
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "TMPDIR": directory,
        }
        if contender.startswith("spits run"):
            use_tcp = "TCP" in contender
            return _measure_spits_run(workload_name, task_count, directory, environment, use_tcp)
        arguments = [contender, workload_name, str(task_count)]
        command = [*_NETWORK_NAMESPACE_PREFIX, sys.executable, __file__, *arguments]
        start_time = time.monotonic()
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(f"{contender} failed:\n{process.stderr[-2000:]}")
        measurement = float(Path(directory, _MEASUREMENT_FILE_NAME).read_text())
        return measurement - start_time if workload_name == "cold" else measurement


def print_measurements(title, format_spec, measurers):
    """Call the functions of `measurers` round-robin, $ROUNDS times, and print median and range.

    Command-line arguments select among the keys of `measurers` by prefix.
    """
    prefixes = tuple(sys.argv[1:]) or ""
    samples_by_name = {name: [] for name in measurers if name.startswith(prefixes)}
    for _ in range(int(os.getenv("ROUNDS", 3))):
        for name, samples in samples_by_name.items():
            samples.append(measurers[name]())
    print(title)
    for name, samples in samples_by_name.items():
        median_text = format(statistics.median(samples), format_spec)
        range_text = f"{min(samples):{format_spec}} to {max(samples):{format_spec}}"
        print(f"  {name:24}{median_text:>12}   ({range_text})", flush=True)


if __name__ == "__main__":
    measurement = _measure_in_process(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    Path(_MEASUREMENT_FILE_NAME).write_text(str(measurement))
