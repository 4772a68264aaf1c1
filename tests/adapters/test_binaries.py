import shutil
import subprocess
from pathlib import Path

import pytest

from tests.processes import read_lines, read_status, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STAGES_OUTPUT = "stage 0: 5\nstage 1: 5\nstage 2: 60\n"


def start_binary_job(sandbox, flags, fault, *options, workers=2):
    """Compile stages.c with `flags`, and start a run of five tasks with `fault` injected."""
    source = Path(__file__).with_name("stages.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", "job.so"], check=True)
    return sandbox.start_spits(
        "run", "./job.so", "--dir", "run", "--workers", workers, *options, "--", 5, fault
    )


@pytest.mark.long
@pytest.mark.parametrize("metrics_flags", [[], ["-DMETRICS"]])
def test_both_interface_versions_run_with_and_without_stages(sandbox, metrics_flags):
    summary = (
        start_binary_job(sandbox, metrics_flags, "none", "--json").assert_exit_status().summary
    )
    assert (summary["result"], summary["committed"], read_lines("finalized")) == ("30", 5, ["5"])
    shutil.rmtree("run")
    command = start_binary_job(sandbox, [*metrics_flags, "-DSTAGES"], "none").assert_exit_status()
    assert command.out == STAGES_OUTPUT


@pytest.mark.parametrize(
    ("flags", "fault", "expected_message"),
    [
        ([], "crash", "SIGSEGV"),
        ([], "status", "spits_worker_run returned 9"),
        ([], "manager", "job manager of job.so was killed by SIGABRT"),
        (["-DSTAGES"], "crash", "SIGSEGV"),
    ],
)
@pytest.mark.long
def test_fault_in_binary_fails_the_run_and_resume_completes_it(
    sandbox, flags, fault, expected_message
):
    command = start_binary_job(sandbox, flags, fault).assert_exit_status(1)
    assert expected_message in command.err
    assert "5" not in read_lines("finalized")
    Path("fixed").touch()
    Path("ran").unlink()
    resumed = sandbox.start_spits("resume", "run").assert_exit_status()
    assert resumed.out == (STAGES_OUTPUT if flags else "30\n")
    assert read_lines("ran") == ["5"] * (2 if fault == "manager" else 1)


@pytest.mark.long
def test_worker_serves_all_stages_and_run_survives_killed_worker_and_manager(sandbox):
    command = start_binary_job(sandbox, ["-DSTAGES"], "block", workers=0)
    first_worker = sandbox.start_worker()
    wait_until(lambda: read_lines("waiting"))
    first_worker.kill()
    second_worker = sandbox.start_worker()
    wait_until(lambda: len(read_lines("waiting")) == 2 and read_status()["computed"] >= 11)
    command.kill()
    command.wait()
    Path("fixed").touch()
    assert sandbox.start_spits("resume", "run").assert_exit_status().out == STAGES_OUTPUT
    second_worker.assert_exit_status()
    assert read_lines("ran").count("3") == 3


@pytest.mark.long
def test_invalid_shared_library_is_a_usage_error(sandbox):
    sandbox.write_file("empty.c", "int other;")
    subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", "module"], check=True)
    sandbox.start_spits("run", "module").assert_usage_error("is not a SPITS job")
    sandbox.write_file("text.so", "hello")
    sandbox.start_spits("run", "text.so").assert_usage_error("cannot be loaded")
