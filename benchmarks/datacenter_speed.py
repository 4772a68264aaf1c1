"""Time and peak memory of `prepare` and of one replication, each in a fresh process.

python benchmarks/datacenter_speed.py TRACE_DIR
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark_inputs import require_data, scale_count

REPEAT_COUNT = scale_count(3)
SINGLE_THREAD_ENVIRONMENT = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def run_step(step, trace_directory, workload_directory):
    """Run `step` in this process, and print the peak memory in megabytes."""
    if step == "prepare":
        from spits_apps.datacenter.trace.prepare import prepare_workload

        prepare_workload(Path(trace_directory), Path(workload_directory))
    else:
        from spits_apps.datacenter.jobs import DatacenterRun
        from spits_apps.datacenter.settings import resolve_source

        workload_input, scenarios = resolve_source(Path(workload_directory), None, [{}])
        DatacenterRun(workload_input, scenarios, replication_count=1, seed=0).simulate_task((0, 0))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6)


def measure_step(step, trace_directory, scratch_directory):
    """Run `step` in a subprocess. Return its seconds, start-up included, and peak megabytes."""
    command = [sys.executable, __file__, step, trace_directory, f"{scratch_directory}/workload"]
    environment = os.environ | SINGLE_THREAD_ENVIRONMENT | {"NUMBA_CACHE_DIR": scratch_directory}
    start_time = time.perf_counter()
    peak_megabytes = float(subprocess.check_output(command, env=environment))
    return time.perf_counter() - start_time, peak_megabytes


def run_benchmark(trace_directory):
    for table in ("task_events", "machine_events"):
        require_data(Path(trace_directory, table), "Google trace")
    with tempfile.TemporaryDirectory() as scratch_directory:
        for label, step, repeat_count in [
            ("prepare", "prepare", REPEAT_COUNT),
            ("the first replication, which compiles", "replicate", 1),
            ("a replication", "replicate", REPEAT_COUNT),
        ]:
            measurements = [
                measure_step(step, trace_directory, scratch_directory) for _ in range(repeat_count)
            ]
            seconds, megabytes = zip(*measurements, strict=True)
            print(f"{label}: {statistics.median(seconds):.1f} s, {max(megabytes):,.0f} MB at most")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        run_step(*sys.argv[1:])
    elif len(sys.argv) == 2:
        run_benchmark(sys.argv[1])
    else:
        sys.exit(__doc__)
