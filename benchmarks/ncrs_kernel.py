"""Measure the NCRS search on one core, compared with a plain C semblance loop.

    python benchmarks/ncrs_kernel.py

The SPITS figure is `Ncrs.work()`: reading the traces, building the gather, and the differential
evolution. The baseline is semblance.c, built with `gcc -O3`. The two alternate on the same
geometry, and both are timed in CPU seconds. For each gather shape, the sizes in the C source are
replaced before it is compiled.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmark_inputs import SCALE

from spits.job import set_unit_counter
from spits_apps.ncrs.job import Ncrs
from spits_apps.ncrs.synthetic import Survey

BASELINE_SOURCE = Path(__file__).with_name("semblance.c")
GATHER_SHAPES = [(3, 8), (21, 20), (21, 200)]  # midpoint count, and traces per midpoint
WINDOWS = [5, 11, 15, 21]
SPACING = 25
FIRST_TIME = 320 * 0.004


def build_baseline(source: str, midpoint_count: int, fold: int, directory: Path) -> Path:
    trace_count = midpoint_count * fold
    edits = {
        "TRACES = 420": f"TRACES = {trace_count}",
        "CANDIDATES = 60000": f"CANDIDATES = {60000 * 420 // trace_count}",
        "c / 992": f"c / {992 * 420 // trace_count}",
        "k / 20 - 10": f"k / {fold} - {midpoint_count // 2}",
        "(k % 20) * 50.0f": f"(k % {fold}) * {1000 / fold}f",
    }
    for old, new in edits.items():
        if source.count(old) != 1:
            raise SystemExit(f"{BASELINE_SOURCE} must contain {old!r} exactly once.")
        source = source.replace(old, new)
    program = directory / f"baseline-{trace_count}"
    command = ["gcc", "-O3", "-x", "c", "-", "-lm", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    return program


def measure_search_rate(job: Ncrs) -> float:
    counts: list[float] = []
    set_unit_counter(counts.append)
    start = time.process_time()
    while time.process_time() - start < 0.4 * SCALE:
        for task in job.tasks():
            job.work(task)
    return sum(counts) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("Medians, in 1e9 interpolations a second")
    print("traces   W      C  SPITS  ratio  (min to max)")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for midpoint_count, fold in GATHER_SHAPES:
            program = build_baseline(BASELINE_SOURCE.read_text(), midpoint_count, fold, directory)
            offsets = range(50, 2050, 2000 // fold)
            Survey((), midpoint_count, SPACING, offsets, sample_count=1500).write_segy(
                directory / "line.sgy"
            )
            centre = midpoint_count // 2 * SPACING
            for window in WINDOWS:
                job = Ncrs(
                    directory / "line.sgy",
                    output=directory / "out",
                    window=window,
                    midpoint_aperture=centre,
                    min_midpoint=centre,
                    max_midpoint=centre,
                    min_time=FIRST_TIME,
                    max_time=FIRST_TIME + min(4, 1200 / (midpoint_count * fold)),
                )
                job.setup_worker()
                rounds = [
                    (
                        float(subprocess.check_output([program, str(window)])),
                        measure_search_rate(job),
                    )
                    for _ in range(arguments.rounds)
                ]
                baseline_median, spits_median = (
                    statistics.median(rates) / 1e9 for rates in zip(*rounds, strict=True)
                )
                ratios = [rate / baseline for baseline, rate in rounds]
                print(
                    f"{midpoint_count * fold:6} {window:3} "
                    f"{baseline_median:6.2f} {spits_median:6.2f} "
                    f"{statistics.median(ratios):6.1f}  ({min(ratios):.1f} to {max(ratios):.1f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
