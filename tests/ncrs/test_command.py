"""End-to-end tests of `spits ncrs` and `spits demo`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from spits_apps.ncrs.job import Ncrs
from spits_apps.ncrs.sections import DirectoryLock
from spits_apps.ncrs.synthetic import Diffractor, Plane, Survey
from tests.ncrs.helpers import QUICK_SEARCH, create_job, read_directory, run_job_inline
from tests.processes import read_status, wait_until

OUTPUT_DIRECTORY = Path("out")
SURVEY = Survey(
    (Plane(200, 10), Diffractor(300, 400)), 24, offsets=range(50, 850, 50), sample_count=150
)


@pytest.fixture(scope="module")
def line_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("line") / "line.sgy"
    SURVEY.write_segy(path)
    return path


@pytest.fixture(scope="module")
def expected_files(line_path):
    """The output of the job when run in one process, without the runtime."""
    job = create_job(line_path)
    run_job_inline(job)
    return read_directory(job.output)


def start_ncrs(sandbox, line_path, *options, workers=1, **environment):
    run_options = ["--dir", "run", "--workers", workers, "--json"]
    command = ["ncrs", line_path, "-o", "out", *options, *run_options]
    return sandbox.start_spits(*command, env=os.environ | environment)


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.long
def test_output_bytes_do_not_depend_on_the_number_of_workers(
    sandbox, line_path, expected_files, workers
):
    summary = start_ncrs(sandbox, line_path, workers=workers).assert_exit_status().summary
    assert read_directory(OUTPUT_DIRECTORY) == expected_files
    trace_count = sum(
        16 * (min(midpoint + 8, 23) - max(midpoint - 8, 0) + 1) for midpoint in range(24)
    )
    assert summary["units"] == 11 * trace_count * 31 * 31 * 150


@pytest.mark.long
def test_output_bytes_do_not_depend_on_a_worker_being_killed(sandbox, line_path, expected_files):
    def is_first_trace_written():
        partial = OUTPUT_DIRECTORY / "stack.sgy.partial"
        return partial.exists() and any(partial.read_bytes()[3840:4240])

    run = start_ncrs(sandbox, line_path)
    (worker,) = wait_until(lambda: is_first_trace_written() and read_status()["workers"])
    psutil.Process(worker["pid"]).kill()
    assert not (OUTPUT_DIRECTORY / "stack.sgy").exists(), (
        "the run finished before the Worker was killed"
    )
    run.assert_exit_status()
    assert read_directory(OUTPUT_DIRECTORY) == expected_files


@pytest.mark.long
def test_output_bytes_do_not_depend_on_the_processor(sandbox, line_path, expected_files):
    cache = Path("numba").absolute()
    start_ncrs(
        sandbox, line_path, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(cache)
    ).assert_exit_status()
    assert read_directory(OUTPUT_DIRECTORY) == expected_files
    assert any(b"generic" in index.read_bytes() for index in cache.rglob("*.nbi"))


@pytest.mark.long
def test_command_line_passes_every_search_option(sandbox, line_path):
    options = {"method": "crs", "window": 7, "midpoint_aperture": 50, "max_offset": 600}
    options |= {
        "v0": 1800,
        "min_velocity": 1700,
        "max_velocity": 3000,
        "max_angle": 40,
        **QUICK_SEARCH,
    }
    options |= {"min_midpoint": 100, "max_midpoint": 200, "min_time": 0.1, "max_time": 0.3}
    start_ncrs(
        sandbox,
        line_path,
        *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()),
    ).assert_exit_status()
    run_job_inline(job := Ncrs(line_path, output="from-python", **options))
    assert read_directory(OUTPUT_DIRECTORY) == read_directory(job.output)


def test_invalid_input_prints_one_line_and_exits_with_status_2(sandbox):
    Path("notes.sgy").write_text("Not seismic data.\n" * 500)
    (message,) = start_ncrs(sandbox, "notes.sgy").assert_exit_status(2).err.splitlines()
    assert "notes.sgy" in message and "truncated" in message


@pytest.mark.long
@pytest.mark.parametrize("command", ["ncrs", "demo"])
def test_locked_directory_is_rejected_until_lock_holder_exits(sandbox, line_path, command):
    OUTPUT_DIRECTORY.mkdir()
    holder_code = (
        "from spits_apps.ncrs.sections import DirectoryLock;"
        "lock = DirectoryLock('out'); print(); input()"
    )
    inputs = [line_path] if command == "ncrs" else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder_code], **pipes) as holder:
        holder.stdout.readline()
        run = sandbox.start_spits(command, *inputs, "-o", OUTPUT_DIRECTORY).assert_exit_status(2)
        holder.kill()
    (message,) = run.err.splitlines()
    assert "another run is writing to it" in message
    assert not read_directory(OUTPUT_DIRECTORY)
    DirectoryLock(OUTPUT_DIRECTORY).release()


@pytest.mark.long
def test_each_note_is_printed_once_to_stderr(sandbox, line_path):
    run = start_ncrs(
        sandbox, line_path, "--max-velocity", 1900, "--midpoint-aperture", 0
    ).assert_exit_status()
    notes = run.summary["result"]["notes"]
    assert "the method was cmp" in notes[0] and "--max-velocity" in notes[1]
    assert [text for text in run.err.splitlines() if text in notes] == notes


def test_importing_commands_loads_no_heavy_dependency():
    code = "import sys, spits_apps.ncrs.job, spits_infra.demo.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "segyio", "matplotlib"} & set(loaded)


@pytest.mark.long
def test_demo_is_accurate_and_overwrites_previous_output(sandbox):
    directory = Path("spits-demo")
    directory.mkdir()
    for name in ("demo-line.sgy", "stack.sgy", "sections.png"):
        (directory / name).write_text("from a previous run")
    output = sandbox.start_spits("demo").assert_exit_status().out
    median_errors = re.findall(r"velocity ([\d.]+)% .* angle ([\d.]+) ", output)
    assert len(median_errors) == 4
    assert all(float(velocity) < 1 and float(angle) < 1 for velocity, angle in median_errors)
    assert Path(re.search("The picture is (.*)", output)[1]).read_bytes().startswith(b"\x89PNG")
    report = (directory / "report.html").read_text()
    assert "simulated" in output and "simulated" in report and "data:image/png" in report
