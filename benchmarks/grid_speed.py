"""Measure the time to simulate one strategy on a Standard Workload Format log, on one core.

python benchmarks/grid_speed.py LCG-2005.swf.gz
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark_inputs import require_data, scale_count

from spits_apps.grid.grid_loader import load_grid
from spits_apps.grid.replication import GridReplication
from spits_apps.grid.strategy_names import STRATEGY_NAMES

GRID_NAME = "uneven-sites"
TARGET_SECONDS = 3.0
SEED_COUNT = scale_count(5)


def measure_command_seconds(log_path: Path) -> float:
    arguments = f"-m spits grid run {GRID_NAME} --replications 1 --workers 1 --log".split()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *arguments, log_path, "--dir", Path(directory, "run")]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start_time


def main(log_path: Path) -> int:
    require_data(log_path, "LCG log")
    # Compile the engine, or load it from Numba's cache.
    GridReplication(load_grid(), (0,)).evaluate_strategy({"fastest": 1})
    start_time = time.perf_counter()
    grid = load_grid(GRID_NAME, log_path)
    load_seconds = time.perf_counter() - start_time
    print(f"{grid.job_count:,} jobs on {len(grid.clusters)} sites, read in {load_seconds:.2f} s")
    print(
        "Seconds to draw, simulate and measure a replication: "
        f"median and most of {SEED_COUNT} seeds"
    )
    weights_by_strategy = {name: {name: 1} for name in STRATEGY_NAMES}
    weights_by_strategy["all combined"] = dict.fromkeys(STRATEGY_NAMES, 1)
    max_seconds = 0.0
    for strategy, weights in weights_by_strategy.items():
        durations = []
        for seed in range(SEED_COUNT):
            start_time = time.perf_counter()
            GridReplication(grid, (seed,)).evaluate_strategy(weights)
            durations.append(time.perf_counter() - start_time)
        print(f"{strategy:14}{statistics.median(durations):6.2f}{max(durations):6.2f}")
        max_seconds = max(max_seconds, *durations)
    command_seconds = measure_command_seconds(log_path)
    print(f"The whole of `spits grid run`, with start-up: {command_seconds:.2f} s")
    total_seconds = load_seconds + max_seconds
    print(f"Slowest, with reading: {total_seconds:.2f} s; the target is {TARGET_SECONDS:g} s")
    return int(total_seconds >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
