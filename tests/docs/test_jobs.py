"""Single-machine job examples. They must not need moto, because .ci/wheel also runs them."""

import shutil
from pathlib import Path

import pytest

from tests.docs.code_blocks import get_code_block
from tests.processes import read_lines


def run_script(sandbox, source):
    sandbox.write_file("example.py", source)
    return sandbox.start_python("example.py").assert_exit_status().out


def test_readme_job_and_commands(sandbox):
    sandbox.write_file("divisors.py", get_code_block("README.md", "class Divisors"))
    run, status, resume = sandbox.run_each_line(
        get_code_block("README.md", "spits run divisors.py")
    )
    assert len(run.out.splitlines()) == 20 and "100003 [1, 100003]" in run.out.splitlines()
    assert "20/20" in status.out and "[1, " not in resume.out


def test_tutorial_counts_primes_and_resumes(sandbox):
    source = get_code_block("docs/getting-started/first-job.md", "class Primes")
    sandbox.write_file("primes.py", source)
    commands = get_code_block("docs/getting-started/first-job.md", "spits run")
    run, resume = sandbox.run_each_line(commands)
    assert run.out == resume.out == "9592\n"


def test_installation_check_estimates_pi(sandbox):
    command = get_code_block("docs/getting-started/installation.md", "spits pi")
    assert "3.14" in sandbox.start_shell(command).assert_exit_status().out


def test_resume_with_allow_failures_finishes_failed_run(sandbox):
    sandbox.write_file("inverse.py", get_code_block("docs/how-to/run-a-job.md", "class Inverse"))
    run, resume = get_code_block("docs/how-to/run-a-job.md", "spits run").splitlines()
    assert "ZeroDivisionError" in sandbox.start_shell(run).assert_exit_status(1).err
    assert sandbox.start_shell(resume).assert_exit_status().out == "1.5\n"


def test_job_with_input_and_output(sandbox):
    sandbox.write_file("a.md", "12345")
    run_script(sandbox, get_code_block("docs/how-to/write-a-job.md", "class Lengths"))
    assert read_lines("lengths.txt") == ["a.md 5"]


def test_map(sandbox):
    assert (
        run_script(sandbox, get_code_block("docs/how-to/write-a-job.md", "spits.map"))
        == "[1, 1, 4, 27, 256]\n"
    )


def test_executor(sandbox):
    assert (
        run_script(sandbox, get_code_block("docs/how-to/executor.md", "spits.Executor"))
        == "42 [32, 9]\n"
    )


@pytest.mark.long
def test_joblib(sandbox):
    assert run_script(sandbox, get_code_block("docs/how-to/executor.md", "joblib")) == "{'C': 1}\n"


def test_thread_pool_engine(sandbox):
    assert (
        run_script(sandbox, get_code_block("docs/how-to/existing-clusters.md", "engine=threads"))
        == "[2, 1, 0, 1]\n"
    )


def test_gpu_job_falls_back_to_cpus(sandbox, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = run_script(sandbox, get_code_block("docs/how-to/task-resources.md", "class Train"))
    assert sorted(output.splitlines()) == [f"{task} cpu" for task in range(4)]


@pytest.mark.long
def test_exec_runs_command_per_item(sandbox):
    sandbox.write_file("a b.log", "z\ny\n")
    sandbox.write_file("files.txt", "a b.log\n")
    count, _ = sandbox.run_each_line(get_code_block("docs/how-to/run-commands.md", "spits exec"))
    assert count.out.split() == ["4", "a", "b.log"] and read_lines("sorted/a b.txt") == ["y", "z"]


@pytest.mark.long
def test_ncrs_from_python(sandbox):
    pytest.importorskip("segyio")
    from tests.ncrs.helpers import SMALL_SURVEY, read_sections

    SMALL_SURVEY.write_segy(Path("line.sgy"))
    run_script(sandbox, get_code_block("docs/apps/ncrs.md", "import Ncrs"))
    assert read_sections(Path("out"))["coherence"].max() > 0.5


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_job_binary(sandbox):
    sandbox.write_file("squares.c", get_code_block("docs/how-to/job-binaries.md", "#include"))
    assert (
        sandbox.start_shell(get_code_block("docs/how-to/job-binaries.md", "cc -shared"))
        .assert_exit_status()
        .out
        == "338350\n"
    )
