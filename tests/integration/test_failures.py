"""Tasks and jobs that fail."""

import json
import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.processes import read_integers, read_lines, read_status, wait_until


def read_failure_records():
    return [json.loads(line) for line in read_lines("run/failed.jsonl")]


@pytest.mark.parametrize(
    ("failing_statement", "phrases"),
    [
        ("raise ValueError('invalid task')", ["ValueError: invalid task", 'job.py", line']),
        ("sys.exit(4)", ["SystemExit: 4"]),
        ("os._exit(4)", ["exited with status 4"]),
        ("import ctypes; ctypes.string_at(0)", ["SIGSEGV", 'job.py", line']),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["SIGKILL", "out of memory", " MB"]),
        ("bytearray(2**50)", ["MemoryError"]),
        ("wait_for_file('never')", ["timeout of 1s"]),
        ("return (n for n in ())", ["result cannot be pickled", "generator"]),
        ("import numpy; return numpy.empty(2**30 + 1, 'u1')", ["limit of 1,073,741,824"]),
    ],
)
@pytest.mark.long
def test_only_failing_task_of_batch_fails_permanently(sandbox, failing_statement, phrases):
    sandbox.write_job(
        f"""
        class Job(SumJob):
            speculate = False
            def tasks(self): return (("task", n) for n in range(20_000))
            def work(self, task):
                if task[1] == 12_345:
                    append_line("attempts", 1)
                    {failing_statement}
                return 1
            def finish(self): append_line("finished", 1)
        """
    )
    run = sandbox.start_run("--task-timeout", "1s", "--retries", 1).assert_exit_status(1)
    summary = run.summary
    assert (summary["state"], summary["committed"], summary["failed"]) == ("failed", 19_999, 1)
    [record] = read_failure_records()
    assert (record["id"], record["repr"], record["attempts"]) == (12_345, "('task', 12345)", 2)
    assert all(phrase in record["error"] + record["traceback"] for phrase in phrases)
    assert phrases[0] in run.err
    assert len(read_lines("attempts")) == 2
    assert not read_lines("finished")


FLAKY_JOB = """
class Job(SumJob):
    unit = "attempts"
    def work(self, task):
        append_line("ran", task)
        spits.count(1)
        if task in (3, 7) and not os.path.exists("fixed"): raise OSError("not yet")
        if task == 5 and create_once("failed_once"): raise OSError("once")
        return task
    def commit(self, task, result):
        self.seen.append(result)
        append_line("committed", task)
"""


def test_tasks_are_retried_twice_and_resume_runs_only_failed_tasks(sandbox):
    sandbox.write_job(FLAKY_JOB)
    assert sandbox.start_run().assert_exit_status(1).summary["units"] == 8
    assert Counter(read_integers("ran")) == Counter([*range(10), 3, 3, 7, 7, 5])
    Path("ran").unlink()
    Path("fixed").touch()
    assert sandbox.start_resume().assert_exit_status().summary["result"] == 45
    assert sorted(read_integers("ran")) == [3, 7]
    assert not read_failure_records()


@pytest.mark.long
def test_job_finishes_if_failure_count_is_within_allow_failures(sandbox):
    sandbox.write_job(FLAKY_JOB)
    sandbox.start_run("--allow-failures", 1).assert_exit_status(1)
    summary = sandbox.start_resume("--allow-failures", 2).assert_exit_status().summary
    assert (summary["state"], summary["failed"], summary["result"]) == ("done", 2, 35)
    assert sorted(record["id"] for record in read_failure_records()) == [3, 7]


@pytest.mark.long
def test_ordered_commits_stop_at_first_failed_task_and_later_results_are_journaled(sandbox):
    sandbox.write_job(FLAKY_JOB + "    ordered = True")
    summary = sandbox.start_run().assert_exit_status(1).summary
    assert (summary["committed"], summary["computed"]) == (3, 8)
    assert read_integers("committed") == [0, 1, 2]
    Path("committed").unlink()
    sandbox.start_resume("--allow-failures", 2).assert_exit_status()
    assert read_integers("committed") == [0, 1, 2, 4, 5, 6, 8, 9]


@pytest.mark.long
def test_job_aborts_early_if_all_initial_tasks_fail(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size = 10**9
            def work(self, task): return tyop
        """
    )
    run = sandbox.start_run().assert_exit_status(1)
    assert "all failed" in run.err
    assert "NameError" in run.err
    assert run.summary["failed"] < 100


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "phrases"),
    [
        ("def tasks(self): yield 1; 1/0", ["tasks() failed: ZeroDivisionError", "in tasks"]),
        ("def tasks(self): return 5", ["tasks() failed", "not iterable"]),
        ("def tasks(self): yield (n for n in ())", ["cannot be pickled"]),
        ("def setup_worker(self): 1/0", ["setup_worker() failed", "in setup_worker"]),
        ("def setup_worker(self): os.abort()", ["setting up", "SIGABRT"]),
        ("def begin(self): 1/0", ["begin() failed", "in begin"]),
        (
            "def commit(self, task, result): 1/(task - 4)",
            ["commit() failed on task 4", "in commit"],
        ),
        ("def commit(self, task, result): os.abort()", ["killed by SIGABRT", "in commit"]),
        ("def finish(self): 1/0", ["finish() failed", "in finish"]),
        ("def finish(self): return (n for n in ())", ["finish() cannot be pickled"]),
        (
            "def work(self, task): return FailsToUnpickle() if task == 2 else 1",
            ["task 2 cannot be unpickled"],
        ),
    ],
)
def test_error_outside_work_names_failing_method(sandbox, method, phrases):
    sandbox.write_job(
        f"""
        class FailsToUnpickle:
            def __reduce__(self): return int, ("not a number",)
        class Job(SumJob):
            {method}
        """
    )
    run = sandbox.start_run().assert_exit_status(1)
    assert all(phrase in run.err for phrase in phrases), run.err
    assert run.summary["result"] is None
    assert phrases[0] in run.summary["error"]


@pytest.mark.long
def test_task_that_crashes_three_workers_fails_permanently(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            speculate = False
            def work(self, task):
                if task == 4:
                    os.kill(os.getppid(), signal.SIGKILL)
                    wait_for_file("never")
                return task
        """
    )
    assert sandbox.start_run("--allow-failures", 1).assert_exit_status().summary["result"] == 41
    [record] = read_failure_records()
    assert record["id"] == 4
    assert "crashed 3 machines" in record["error"]


INPUT_MODIFYING_JOB = """
class Job(SumJob):
    def __init__(self, directory: spits.Input): self.file = directory / "999.txt"
    def begin(self):
        super().begin()
        Path("begun").touch()
    def work(self, task):
        wait_for_file("begun")  # a Committer that loads the job later reports another error
        if task == 5 and create_once("modified"): self.file.write_text("100")
        return int(self.file.read_text())
"""


@pytest.mark.long
def test_results_are_discarded_if_input_changes_during_run(sandbox):
    sandbox.write_file("in/999.txt", "1")
    sandbox.write_job(INPUT_MODIFYING_JOB)
    run = sandbox.start_run("--", "in")
    assert "999.txt changed while the job ran" in run.assert_exit_status(1).err
    sandbox.write_file("in/999.txt", "1")
    assert sandbox.start_resume().assert_exit_status().summary["result"] == 10


@pytest.mark.long
def test_change_in_input_too_large_to_monitor_prevents_resume(sandbox):
    for number in range(1000):
        sandbox.write_file(f"in/{number}.txt", "1")
    sandbox.write_job(INPUT_MODIFYING_JOB)
    assert "spits resume" not in sandbox.start_run("--", "in").assert_exit_status(1).err
    sandbox.write_file("in/999.txt", "1")
    sandbox.start_resume().assert_usage_error("cannot be resumed", "999.txt changed")


@pytest.mark.long
@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_no_descendant_process_outlives_launcher(sandbox, signal_number):
    sandbox.write_job(
        """
        import ctypes, subprocess
        class Job(SumJob):
            def work(self, task):
                subprocess.Popen(["sleep", "600"])
                append_line("blocked", task)
                ctypes.PyDLL(None).sleep(600)
        """
    )
    hangup_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The suite may run under nohup.
    run = sandbox.start_run()
    signal.signal(signal.SIGHUP, hangup_handler)
    wait_until(lambda: len(read_lines("blocked")) == 2)
    assert len(sandbox.list_processes()) == 7
    run.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        run.assert_exit_status(-signal_number)
    else:
        assert (
            run.assert_exit_status(130).summary["state"] == read_status()["state"] == "interrupted"
        )
    sandbox.assert_no_leaks()
    command = sandbox.start_spits("status", "run", "--json")
    assert command.assert_exit_status().summary["state"] == "interrupted"
