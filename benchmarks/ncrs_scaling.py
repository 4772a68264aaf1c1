"""Measure the speedup of `spits ncrs` with two workers over one.

    python benchmarks/ncrs_scaling.py

As a control, the same tasks also run in one and in two bare processes, without the runtime. That
ratio is the hardware's limit, which is well under 2 where two processors share a core.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark_inputs import SCALE, scale_count

from spits.job import set_unit_counter
from spits_apps.ncrs.job import Ncrs
from spits_apps.ncrs.search import compile_kernel
from spits_apps.ncrs.synthetic import Diffractor, Plane, Survey

SPITS = Path(sys.executable).with_name("spits")


def measure_rates(line_path: Path, workers: int) -> tuple[float, float, float]:
    """Return the rate while computing, the rate over the whole command, and the control's rate."""
    with tempfile.TemporaryDirectory() as directory:
        command = [SPITS, "ncrs", line_path, "-o", f"{directory}/out", "--dir", f"{directory}/run"]
        start = time.perf_counter()
        output = subprocess.check_output(
            [*command, "--workers", str(workers), "--json"], stderr=subprocess.DEVNULL
        )
        seconds = time.perf_counter() - start
    summary, control_rate = json.loads(output), measure_control_rate(line_path, workers)
    print(
        f"{workers} worker(s): {summary['units_per_second'] / 1e9:.2f}e9 interpolations/s "
        f"at W = {summary['result']['window']} while computing, {seconds:.1f} s in all; "
        f"bare processes {control_rate / 1e9:.2f}e9",
        flush=True,
    )
    return summary["units_per_second"], summary["units"] / seconds, control_rate


def measure_process_rate(line_path: Path) -> float:
    job, counts = Ncrs(line_path, output=line_path.with_name("unused")), []
    job.setup_worker()
    set_unit_counter(counts.append)
    start = time.perf_counter()
    for task in itertools.cycle(job.tasks()):
        job.work(task)
        if time.perf_counter() - start > 8 * SCALE:
            break
    return sum(counts) / (time.perf_counter() - start)


def measure_control_rate(line_path: Path, process_count: int) -> float:
    with multiprocessing.get_context("spawn").Pool(process_count) as pool:
        return sum(pool.map(measure_process_rate, [line_path] * process_count, chunksize=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compile_kernel()
    with tempfile.TemporaryDirectory() as directory:
        line_path = Path(directory) / "line.sgy"
        Survey(
            (Plane(500, 8), Diffractor(1200, 1100)),
            midpoint_count=scale_count(80),
            sample_count=750,
        ).write_segy(line_path)
        rounds = [
            (measure_rates(line_path, 1), measure_rates(line_path, 2))
            for _ in range(arguments.rounds)
        ]
    for index, label in enumerate(["while computing", "whole command", "bare processes"]):
        ratio = statistics.median(
            two_workers[index] / one_worker[index] for one_worker, two_workers in rounds
        )
        print(f"Two workers against one, {label}: {ratio:.2f} times")


if __name__ == "__main__":
    main()
