"""A resume does not repeat the side effects of a job without begin(), and retries failed tasks."""

import contextlib
import signal
import sqlite3
from pathlib import Path

import pytest

from tests.processes import read_integers, read_lines, read_status, wait_until

JOB_SOURCE = """
import sqlite3
disable_batching()
class Job(spits.Job):
    total, database = 0, None
    def tasks(self): return range(8)
    def work(self, number):
        if number >= 4: wait_for_file("go")
        return number
"""

APPEND_ROW = """
    def commit(self, number, result): append_line("rows", result)
"""
NUMBER_ROWS = """
    def commit(self, number, result):
        self.total += 1
        append_line("rows", self.total - 1)
"""
INSERT_ROW = """
    def commit(self, number, result):
        self.database = self.database or sqlite3.connect("rows.db", autocommit=True)
        self.database.execute("create table if not exists rows (value)")
        self.database.execute("insert into rows values (?)", [result])
    def finish(self): return "inserted"
"""
SUM_AND_REPLACE_FILES = """
    def commit(self, number, result):
        self.total += result
        Path(f"{number}.txt").write_text("replaced")
    def finish(self): return self.total
"""
SUM_AND_APPEND = """
    def commit(self, number, result):
        self.total += result
        append_line("rows", result)
    def finish(self): return self.total
"""


def interrupt_halfway(sandbox, methods, signal_number=signal.SIGINT):
    sandbox.write_job(JOB_SOURCE + methods)
    run = sandbox.start_run(workers=1)
    wait_until(lambda: read_status().get("committed") == 4)
    run.send_signal(signal_number)
    run.wait()
    Path("go").touch()


@pytest.mark.parametrize(
    ("methods", "signal_number"), [(APPEND_ROW, signal.SIGKILL), (NUMBER_ROWS, signal.SIGINT)]
)
def test_appended_rows_are_not_repeated(sandbox, methods, signal_number):
    interrupt_halfway(sandbox, methods, signal_number)
    assert sandbox.start_resume().assert_exit_status().summary["committed"] == 8
    assert sorted(read_integers("rows")) == list(range(8))


def test_deleted_rows_are_written_again(sandbox):
    interrupt_halfway(sandbox, APPEND_ROW)
    Path("rows").unlink()
    sandbox.start_resume().assert_exit_status()
    assert sorted(read_integers("rows")) == list(range(8))


def test_inserted_rows_are_not_repeated(sandbox):
    interrupt_halfway(sandbox, INSERT_ROW)
    assert sandbox.start_resume().assert_exit_status().summary["result"] == "inserted"
    with contextlib.closing(sqlite3.connect("rows.db")) as database:
        assert sorted(row[0] for row in database.execute("select * from rows")) == list(range(8))


def test_state_that_finish_needs_is_replayed(sandbox):
    interrupt_halfway(sandbox, SUM_AND_REPLACE_FILES)
    assert sandbox.start_resume().assert_exit_status().summary["result"] == 28


def test_state_with_side_effects_is_rejected_until_begin_is_defined(sandbox):
    interrupt_halfway(sandbox, SUM_AND_APPEND)
    sandbox.start_resume().assert_usage_error(
        "adds to", "rows", "Job.begin()", "--accept-changed-code"
    )
    assert len(read_lines("rows")) == 4
    sandbox.write_job(
        JOB_SOURCE + SUM_AND_APPEND + '    def begin(self): open("rows", "w").close()'
    )
    assert (
        sandbox.start_resume("--accept-changed-code").assert_exit_status().summary["result"] == 28
    )
    assert sorted(read_integers("rows")) == list(range(8))


def test_allowed_failures_are_retried_by_later_resume(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            def work(self, number):
                append_line("started", number)
                assert number != 3 or os.path.exists("fixed")
                return number
        """
    )
    run = sandbox.start_run("--allow-failures", 1, "--retries", 0, workers=1).assert_exit_status()
    assert run.summary["result"] == 42
    assert "To try them again: spits resume" in run.err
    Path("fixed").touch()
    summary = sandbox.start_resume().assert_exit_status().summary
    assert (summary["result"], summary["failed"]) == (45, 0)
    assert sorted(read_integers("started")) == sorted([*range(10), 3])


def test_bad_input_in_task_does_not_suggest_resume(sandbox):
    sandbox.write_job(
        "class Job(SumJob):\n def work(self, _): raise spits.UsageError('bad header')"
    )
    errors = sandbox.start_run(workers=1).assert_exit_status(1).err
    assert "bad header" in errors
    assert "resume" not in errors


CLOSURE_TOTAL = """
    def commit(self, number, result): add_value(result)
    def finish(self): return add_value(0)
def create_adder():
    total = 0
    def add_value(value):
        nonlocal total
        total += value
        return total
    return add_value
add_value = create_adder()
"""
LIBRARY_STATE = """
    def commit(self, number, result):
        import numpy
        numpy.set_printoptions(linewidth=numpy.get_printoptions()["linewidth"] + result)
    def finish(self):
        import numpy
        return numpy.get_printoptions()["linewidth"] - 75
"""
FILE_OPENED_ON_IMPORT = """
    def commit(self, number, result): print(result, file=ROWS, flush=True)
    def finish(self): return sum(map(int, Path("rows").read_text().split()))
ROWS = open("rows", "w")
"""
TRANSACTION_ENDED_BY_FINISH = """
    def commit(self, number, result): DATABASE.execute("insert into rows values (?)", [result])
    def finish(self):
        DATABASE.commit()
        return DATABASE.execute("select sum(value) from rows").fetchone()[0]
DATABASE = sqlite3.connect("rows.db")
if create_once("created"): DATABASE.execute("create table rows (value)")
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "methods",
    [CLOSURE_TOTAL, LIBRARY_STATE, FILE_OPENED_ON_IMPORT, TRANSACTION_ENDED_BY_FINISH],
    ids=["closure", "library", "file", "transaction"],
)
def test_state_outside_job_attributes_is_rebuilt(sandbox, methods):
    interrupt_halfway(sandbox, methods)
    assert sandbox.start_resume().assert_exit_status().summary["result"] == 28


@pytest.mark.long
def test_file_that_commit_reads_and_rewrites_is_not_replayed(sandbox):
    methods = """
    def commit(self, number, result):
        self.total += 1
        Path("rows").write_text(Path("rows").read_text() + f"{result}\\n")
    def finish(self): return self.total
    """
    Path("rows").touch()
    interrupt_halfway(sandbox, methods)
    sandbox.start_resume().assert_usage_error("adds to", "Job.begin()")
    assert len(read_lines("rows")) == 4


@pytest.mark.long
def test_ordered_job_is_rejected_when_retried_task_would_be_out_of_order(sandbox):
    methods = """
    ordered = True
    def work(self, number): return 1 // (number != 1 or os.path.exists("fixed")) * number
    """
    sandbox.write_job(JOB_SOURCE + methods + APPEND_ROW)
    sandbox.start_run("--allow-failures", 1, "--retries", 0, workers=1).assert_exit_status()
    Path("fixed").touch()
    sandbox.start_resume().assert_usage_error("task 1 belongs before", "Job.begin()")
    assert read_integers("rows") == [0, *range(2, 8)]
