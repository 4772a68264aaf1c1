"""Measure peak memory at up to ten million tasks, and the rate at which a resume replays them."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmark_inputs import scale_count
from contenders import BENCHMARK_DIRECTORY, SPITS_COMMAND, build_run_command


def read_peak_rss_kib(pid):
    status_text = Path(f"/proc/{pid}/status").read_text()
    return int(status_text.split("VmHWM:")[1].split()[0])


def measure_command(command, directory):
    """Run `command`. Return its elapsed seconds, and the peak RSS in MB of its largest process."""
    start_time = time.monotonic()
    peak_rss_kib = 0
    with psutil.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as root_process:
        while root_process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):  # a process has exited
                for process in (root_process, *root_process.children(recursive=True)):
                    peak_rss_kib = max(peak_rss_kib, read_peak_rss_kib(process.pid))
            time.sleep(0.05)
    assert root_process.returncode == 0
    return time.monotonic() - start_time, peak_rss_kib * 1024 / 1e6


def print_row(workload_name, task_count):
    run_command = build_run_command(workload_name, task_count, worker_count=2)
    map_script = BENCHMARK_DIRECTORY / "contenders.py"
    map_command = [sys.executable, map_script, "spits.map", workload_name, str(task_count)]
    with tempfile.TemporaryDirectory() as directory:
        _, run_mb = measure_command(run_command, directory)
        _, map_mb = measure_command(map_command, directory)
        Path(directory, "run/status.json").unlink()  # so that the resume replays the journal
        resume_seconds, resume_mb = measure_command([*SPITS_COMMAND, "resume", "run"], directory)
    print(
        f"{workload_name:7}{task_count:11,}{run_mb:7.0f}{map_mb:10.0f}{resume_mb:13.0f}"
        f"{task_count / resume_seconds:20,.0f}"
    )


def main():
    print("task      tasks   run, MB   map, MB   resume, MB   replayed a second")
    for workload_name in ("nothing", "text"):
        for task_count in map(scale_count, (1_000_000, 10_000_000)):
            print_row(workload_name, task_count)


if __name__ == "__main__":
    main()
