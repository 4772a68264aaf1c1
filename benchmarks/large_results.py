"""Measure the throughput of 8 MiB NumPy results, to the caller and to the journal."""

import os
import tempfile
import time
from functools import partial

from benchmark_inputs import scale_count
from contenders import measure_seconds, print_measurements

TASK_COUNTS = {
    "spits.map": 600,
    "spits run": 400,
    "Pool": 150,
    "Dask": 600,
    "Ray": 600,
    "Parsl": 40,
}
RESULT_SIZE_BYTES = 2**23
RESULT_SIZE_MB = RESULT_SIZE_BYTES / 1e6


def measure_result_throughput(contender):
    task_count = scale_count(TASK_COUNTS[contender])
    return task_count * RESULT_SIZE_MB / measure_seconds(contender, "arrays", task_count)


def measure_disk_throughput():
    """Write as many bytes as `spits run`, with early writeback like the journal, and one fsync."""
    block_count = scale_count(TASK_COUNTS["spits run"])
    block = os.urandom(RESULT_SIZE_BYTES)
    start_time = time.monotonic()
    with tempfile.TemporaryFile(dir="/tmp", buffering=0) as file:
        for _ in range(block_count):
            file.write(block)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())
        return block_count * RESULT_SIZE_MB / (time.monotonic() - start_time)


def main():
    measurers = {name: partial(measure_result_throughput, name) for name in TASK_COUNTS}
    print_measurements("MB/s", ",.0f", measurers | {"the disk": measure_disk_throughput})


if __name__ == "__main__":
    main()
