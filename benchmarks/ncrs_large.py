"""Measure the time to the first result on a 1.3 GB line, and each process's peak memory.

    python benchmarks/ncrs_large.py

This is a cold start: the kernel is not compiled yet, the file is not in the page cache
(on Linux), and the clock stops only when status.json shows a finished task.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from spits_apps.ncrs.synthetic import Plane, Survey

SPITS = Path(sys.executable).with_name("spits")
FOLD, SAMPLE_COUNT = 60, 1500


def write_line(path: Path, gigabytes: float) -> None:
    midpoint_count = round(gigabytes * 1e9 / (FOLD * (240 + 4 * SAMPLE_COUNT)))
    Survey(
        (Plane(1500, 1),), midpoint_count, 12.5, range(100, 100 + 50 * FOLD, 50), SAMPLE_COUNT
    ).write_segy(path)
    print(
        f"{path.stat().st_size / 1e9:.2f} GB: "
        f"{midpoint_count * FOLD:,} traces of {SAMPLE_COUNT} samples"
    )
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def monitor_run(launcher: psutil.Popen, status_path: Path, seconds: float) -> None:
    start, first_task_seconds = time.perf_counter(), None
    peak_bytes: dict[str, int] = {}
    while (
        time.perf_counter() - start < (first_task_seconds or 120) + seconds
        and launcher.poll() is None
    ):
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                name = f"{process.pid} {' '.join(process.cmdline()[1:4])}"
                peak_bytes[name] = max(peak_bytes.get(name, 0), process.memory_full_info().uss)
        if (
            first_task_seconds is None
            and status_path.exists()
            and json.loads(status_path.read_text())["computed"]
        ):
            first_task_seconds = time.perf_counter() - start
        time.sleep(0.1)
    if first_task_seconds is None:
        raise SystemExit("No task finished.")
    summary = json.loads(status_path.read_text())
    print(f"First task finished {first_task_seconds:.1f} s after the command started")
    print(f"{summary['committed']:,} of {summary['total']:,} tasks done; private memory at most:")
    for name, peak in peak_bytes.items():
        print(f"{peak / 1e6:6.0f} MB  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.3)
    parser.add_argument("--seconds", type=float, default=30, help="how long to let it compute")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_line(directory / "line.sgy", arguments.gigabytes)
        command = [SPITS, "ncrs", "line.sgy", "-o", "out", "--dir", "run", "--workers", "2"]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")}
        with psutil.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.DEVNULL
        ) as run:
            try:
                monitor_run(run, directory / "run" / "status.json", arguments.seconds)
            finally:
                if run.poll() is None:
                    run.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
