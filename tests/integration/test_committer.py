"""A Committer that is slow, waits for a straggler, or runs apart from the Job Manager."""

from pathlib import Path

import pytest

from spits.store.file_io import is_locked
from tests.processes import read_integers, read_lines, read_status, wait_until

LARGE_RESULT_JOB = """
import resource
class Job(SumJob):
    size, speculate = 600, False
    def work(self, task):
        append_line("ran", task)
        if task == 0 and self.ordered: wait_for_file("go")
        return bytes([task % 256]) * 2**20
    def commit(self, task, result):
        wait_for_file("go")
        assert result == bytes([task % 256]) * 2**20
        self.seen.append(task)
    def finish(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self.seen, peak / (2**20 if sys.platform == "darwin" else 2**10)
"""


@pytest.mark.long
def test_slow_committer_applies_backpressure_to_workers(sandbox):
    sandbox.write_job(LARGE_RESULT_JOB)
    run = sandbox.start_run()
    wait_until(lambda: read_status().get("waiting_for") == "commit() to catch up")
    wait_until(lambda: read_status()["workers"][0]["busy"] == 0)
    assert len(read_lines("ran")) < 100
    Path("go").touch()
    committed_tasks, peak_megabytes = run.assert_exit_status().summary["result"]
    assert sorted(committed_tasks) == list(range(600))
    assert peak_megabytes < 320


@pytest.mark.long
def test_ordered_results_spill_to_disk_behind_straggler(sandbox):
    sandbox.write_job(LARGE_RESULT_JOB + "    ordered = True")
    run = sandbox.start_run()
    wait_until(lambda: read_status()["computed"] == 599)
    Path("go").touch()
    committed_tasks, peak_megabytes = run.assert_exit_status().summary["result"]
    assert committed_tasks == list(range(600))
    assert peak_megabytes < 320


@pytest.mark.long
def test_remote_committer_can_restart_and_second_committer_is_rejected(sandbox):
    sandbox.write_job(
        """
        disable_batching()
        class Job(SumJob):
            speculate = False
            def work(self, task):
                append_line("ran", task)
                if task >= 6: wait_for_file("go")
                return task
            def begin(self):
                append_line("begun", 1)
                self.seen = []
        """
    )
    run = sandbox.start_run("--remote-committer")
    wait_until(Path("run/join.json").exists)
    command = ["committer", "--join", "run/join.json", "--dir"]
    committer = sandbox.start_spits(*command, "journal")
    wait_until(lambda: read_status()["computed"] == 6 and read_lines("begun"))
    sandbox.start_spits(*command, "journal").assert_usage_error("in use")
    sandbox.start_spits(*command, "other").assert_usage_error("another journal")
    committer.kill()
    wait_until(lambda: not is_locked(Path("journal/journal/lock")))  # its child exits later
    Path("go").touch()
    sandbox.start_spits(*command, "journal").assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 45
    assert sorted(read_integers("ran")) == list(range(10))
    assert len(read_lines("begun")) == 2
