import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import read_status, wait_until

GREETER_JOB = '''
class Greeter(SumJob):
    """Greets."""
    unit = "letters"

    def __init__(self, name: str = "world", times=2, loud: bool = False,
                 out: spits.Output | None = None):
        self.name, self.size, self.loud, self.out = name, times, loud, out
    def work(self, task):
        print("task output")
        spits.count(len(self.name))
        return self.name.upper() if self.loud else self.name
    def finish(self):
        if self.out: self.out.write_text("written")
        return self.seen
'''
INPUT_OUTPUT_JOB = "class A(SumJob):\n def __init__(self, a: spits.Input, b: spits.Output): pass"


def test_constructor_parameters_become_options_and_stdout_contains_only_json(sandbox):
    sandbox.write_job(GREETER_JOB)
    run = sandbox.start_run(
        "--", "--name", "[b]$(x)", "--times", 3, "--loud", "-o", "new/out.txt"
    ).assert_exit_status()
    summary = run.summary
    assert (summary["state"], summary["committed"], summary["failed"]) == ("done", 3, 0)
    assert (summary["units"], summary["result"]) == (21, ["[B]$(X)"] * 3)
    assert summary["seconds"] > 0
    assert summary["units_per_second"] > 0
    assert run.err.count("task output") == 3
    assert Path("new/out.txt").read_text() == "written"
    assert sandbox.start_spits("status", "run", "--json").assert_exit_status().summary == summary
    command = sandbox.start_spits("status", "run")
    assert "Greeter done: 3/3 tasks" in command.assert_exit_status().out


def test_run_without_options_creates_run_directory_and_prints_result(sandbox):
    sandbox.write_job("class Job(SumJob): pass", name="random.py")
    assert sandbox.start_spits("run", "random.py:Job").assert_exit_status().out == "45\n"
    [run_directory] = Path("spits-runs").iterdir()
    assert read_status(run_directory)["state"] == "done"


def test_help_lists_commands_and_job_options(sandbox):
    sandbox.write_job(GREETER_JOB)
    help_text = sandbox.start_spits("--help").assert_exit_status().out
    assert all(word in help_text for word in ("run", "resume", "worker", "status", "ncrs", "demo"))
    command = sandbox.start_spits("run", "job.py", "--", "--help")
    assert "--times" in command.assert_exit_status().out
    assert not Path("spits-runs").exists()


def test_help_imports_no_heavy_library(sandbox):
    command = sandbox.start_python("-X", "importtime", "-m", "spits", "--help")
    assert command.wait() == 0
    imported_modules = {line.rpartition("|")[2].strip() for line in command.err.splitlines()}
    assert "cyclopts" in imported_modules
    assert not imported_modules & {
        "numpy",
        "numba",
        "zmq",
        "matplotlib",
        "boto3",
        "fastapi",
        "polars",
    }


@pytest.mark.long
def test_installed_job_is_available_as_command(sandbox):
    run = sandbox.start_spits("pi", "--blocks", 20, "--size", 10_000, "--json")
    summary = run.assert_exit_status().summary
    assert summary["units"] == 200_000
    assert summary["result"] == pytest.approx(3.14159, abs=0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "arguments", "phrase"),
    [
        ("", "run missing.py", "missing.py: no such file"),
        ("", "run job.txt", "Give a Python file"),
        ("del SumJob", "run job.py", "has no job"),
        ("class A(SumJob): pass\nclass B(SumJob): pass", "run job.py", "job.py:A"),
        ("class A(SumJob): pass", "run job.py:C", 'no job "C"'),
        ("class A(spits.Job):\n def tasks(self): pass", "run job.py", "must define work()"),
        (GREETER_JOB, "run job.py -- --times many", "many"),
        (GREETER_JOB, "run job.py -- --nmae x", "--nmae"),
        (GREETER_JOB, "run job.py --wrokers 2", "--wrokers"),
        (GREETER_JOB, "run job.py --workers 99999", "from 0 to 1,024"),
        (GREETER_JOB, "run job.py --task-timeout soon", "not a duration"),
        (GREETER_JOB, "run job.py --listen a:b:c", "HOST:PORT"),
        (GREETER_JOB, "run job.py --dir .", "not empty"),
        (GREETER_JOB, "run job.py --dir job.py", "Cannot use"),
        ("class A(SumJob):\n def __init__(self, f: spits.Input): pass", "run job.py -- x", "input"),
        ("class A(SumJob): pass\nspits.run(A())", "run job.py", '__name__ == "__main__"'),
        (GREETER_JOB, "run job.py --name x", "go after --"),
        (INPUT_OUTPUT_JOB, "run job.py -- job.py job.py", "both an input and an output"),
        ("", "status nowhere", "not the directory of a run"),
        ("", "resume nowhere", "not a run directory"),
        ("", "worker --join job.py", "not a run's join.json"),
        ("", "worker --join nowhere", "No such file"),
        ("", "nonsense", "nonsense"),
    ],
)
def test_usage_error_prints_message_and_creates_no_run(sandbox, source, arguments, phrase):
    sandbox.write_job(source)
    sandbox.start_spits(*arguments.split()).assert_usage_error(phrase)
    assert not list(Path().glob("spits-runs/*"))


def test_error_in_job_file_shows_line_number(sandbox):
    sandbox.write_job("x = undefined")
    assert 'job.py", line 2' in sandbox.start_run().assert_exit_status(2).err


@pytest.mark.long
def test_progress_is_bar_on_terminal_and_plain_text_otherwise(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            def work(self, task):
                if task == 9: wait_for_file("go")
                return task
        """
    )
    without_terminal = sandbox.start_run()
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "spits", "run", "job.py", "--workers", "1"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, env=env) as on_terminal:
        screen = b""
        try:
            while b"9/10 tasks" not in screen:
                screen += os.read(master_fd, 65536)
            wait_until(lambda: "9/10 tasks" in without_terminal.err)
        finally:
            Path("go").touch()
            os.close(slave_fd)
        with pytest.raises((OSError, EOFError)):
            while True:
                if not os.read(master_fd, 65536):
                    raise EOFError
    os.close(master_fd)
    assert on_terminal.returncode == 0
    assert "━".encode() in screen
    assert b"1 Worker (1 slot)" in screen
    without_terminal.assert_exit_status()
    assert all(part in without_terminal.err for part in ("tasks/s", "left", "1 Worker (2 slots)"))
    assert "\x1b" not in without_terminal.err
    assert json.loads(without_terminal.out)["result"] == 45


def test_job_runs_without_memfd_create(sandbox):
    """Conda's builds of Python lack os.memfd_create."""
    sandbox.write_file("site/sitecustomize.py", "import os; vars(os).pop('memfd_create', None)")
    program = "import spits; print(len(*spits.map(bytes, [2**21], workers=1)))"
    env = os.environ | {"PYTHONPATH": os.path.abspath("site")}
    assert sandbox.start_python("-c", program, env=env).assert_exit_status().out == f"{2**21}\n"


@pytest.mark.long
def test_output_directory_may_contain_unreadable_file(sandbox):
    sandbox.write_job("class Job(SumJob):\n def __init__(self, out: spits.Output): pass")
    Path("unreadable").touch(mode=0)
    unprivileged_prefix = ()
    if os.getuid() == 0:
        unprivileged_prefix = ("setpriv", "--bounding-set=-dac_override,-dac_read_search")
    if sandbox.start_process("sh", "-c", "! cat unreadable", prefix=unprivileged_prefix).wait():
        pytest.skip("every file can be read here")
    run = sandbox.start_spits("run", "job.py", "--", "-o", ".", prefix=unprivileged_prefix)
    assert run.assert_exit_status().out == "45\n"
