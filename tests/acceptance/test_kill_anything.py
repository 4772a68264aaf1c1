"""The output contains every task exactly once after dozens of SIGKILLs of random processes."""

import contextlib
import os
import random
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.processes import read_integers, read_lines, wait_until

KILL_COUNT = int(os.environ.get("SPITS_KILLS", 36))
TASK_COUNT = 50 * KILL_COUNT

JOB_SOURCE = f"""
class Job(spits.Job):
    def tasks(self): return range({TASK_COUNT})
    def work(self, task):
        if task == {TASK_COUNT - 1}: wait_for_file("kills_done")
        if not os.path.exists("kills_done"): time.sleep(0.01)
        append_line("ran", task)
        return task
    def begin(self): Path("out.txt").write_text("")
    def commit(self, task, result): append_line("out.txt", result)
"""


@pytest.mark.long
@pytest.mark.timeout(30 * KILL_COUNT)
def test_every_task_is_in_the_output_exactly_once(sandbox):
    rng, kill_counts = random.Random(int(os.environ.get("SPITS_SEED", 0))), Counter()
    sandbox.write_job(JOB_SOURCE)
    # A killed slot looks like a crash of its task, and the last task is always running.
    run = sandbox.start_run("--retries", KILL_COUNT, workers=1)
    joined_worker = sandbox.start_worker()

    def restart_exited_processes():
        nonlocal run, joined_worker
        if run.poll() is not None:
            assert run.returncode in (1, -9) and "Traceback" not in run.err, run.err
            run = sandbox.start_resume()
        if joined_worker.poll() is not None:
            joined_worker = sandbox.start_worker()

    def get_processes_by_role():
        restart_exited_processes()
        processes = {
            "manager": [psutil.Process(run.pid)],
            "committer": run.find_child_processes("committer.process"),
            "local worker": run.find_child_processes("worker.supervisor"),
            "joined worker": [psutil.Process(joined_worker.pid)],
            "slot": (
                run.find_child_processes("worker.slot_main")
                + joined_worker.find_child_processes("worker.slot_main")
            )[:1],
        }
        return processes | {"everything": sandbox.list_processes()}

    def has_started_tasks(task_count):
        restart_exited_processes()
        return len(read_lines("ran")) >= task_count

    wait_until(Path("run/run.json").exists)
    for role in rng.sample(list(get_processes_by_role()) * (KILL_COUNT // 6), KILL_COUNT):
        if rng.random() < 0.7:  # otherwise kill during the recovery from the previous kill
            target_count = len(read_lines("ran")) + rng.randint(1, 30)
            wait_until(lambda: has_started_tasks(target_count))  # noqa: B023
        for process in wait_until(lambda: get_processes_by_role()[role]):  # noqa: B023
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        kill_counts[role] += 1
    Path("kills_done").touch()
    wait_until(lambda: run.poll() == 0 or restart_exited_processes(), timeout_seconds=120)

    assert sorted(read_integers("out.txt")) == list(range(TASK_COUNT))
    assert (run.summary["committed"], kill_counts.total()) == (TASK_COUNT, KILL_COUNT)
    joined_worker.kill()
