"""Workers that join a run, leave it, and are lost."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.processes import read_integers, read_lines, read_status, wait_until

BLOCKING_JOB = """
class Job(SumJob):
    speculate = False
    def work(self, task):
        append_line("ran", task)
        if os.environ.get("BLOCK"):
            append_line("blocked", task)
            wait_for_file("go")
        return task
"""
BLOCK_ENV = {"BLOCK": "1"}


def start_blocked_worker(sandbox):
    """Start a Worker, and wait until its first task blocks on the file "go"."""
    worker = sandbox.start_worker(env=os.environ | BLOCK_ENV)
    wait_until(lambda: read_lines("blocked"))
    return worker


@pytest.mark.long
def test_worker_without_shared_files_downloads_code_and_inputs_once(sandbox):
    sandbox.write_file("src/helpers/__init__.py", "from helpers.deep import factor")
    sandbox.write_file("src/helpers/deep.py", "factor = 3")
    sandbox.write_file("src/lazy.py", "offset = 1")
    sandbox.write_file("src/unrelated.py", "secret = 1")
    sandbox.write_job(
        """
        import helpers
        class Job(SumJob):
            def __init__(self, table: spits.Input, directory: spits.Input):
                self.table, self.as_text, self.directory = table, str(table), directory
            def tasks(self): return sorted(self.directory.glob("*/*.txt"))
            def work(self, path):
                import lazy
                assert "cache" in path.parts and "cache" in Path(lazy.__file__).parts
                assert os.path.getsize(self.as_text) == 3_000_001
                last = self.table.read_bytes()[-1]
                return int(path.read_text()) * helpers.factor + lazy.offset + last
        """,
        name="src/job.py",
    )
    sandbox.write_file("data/directory/a/1.txt", "10")
    sandbox.write_file("data/directory/b/2.txt", "20")
    Path("data/table.bin").write_bytes(os.urandom(3_000_000) + b"\x05")
    Path("empty").mkdir()
    mount_script = 'mount --bind empty src && mount --bind empty data && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount_script, "sh"]
    if not shutil.which("unshare") or sandbox.start_python("-c", "", prefix=prefix).wait():
        pytest.skip("cannot hide files from a process here")
    copy_inodes = []
    for run_directory in ("first", "second"):
        options = ["--dir", run_directory, "--workers", 0, "--", "data/table.bin", "data/directory"]
        run = sandbox.start_spits("run", "src/job.py", *options)
        sandbox.start_worker(join=f"{run_directory}/join.json", prefix=prefix).assert_exit_status()
        assert run.assert_exit_status().out == "102\n"
        [copy] = (sandbox.root / "cache").rglob("table.bin")
        copy_inodes.append(copy.stat().st_ino)
    assert copy_inodes[0] == copy_inodes[1]
    assert not list(sandbox.root.glob("cache/**/unrelated.py"))


def test_worker_with_shared_files_downloads_nothing(sandbox):
    sandbox.write_file("sibling.txt", "4")
    sandbox.write_job(
        """
        class Job(SumJob):
            def __init__(self, file: spits.Input): self.file = file
            def work(self, task):
                sibling_path = Path(__file__).with_name("sibling.txt")
                return int(self.file.read_text()) + int(sibling_path.read_text())
        """
    )
    run = sandbox.start_run("--", "sibling.txt", workers=0)
    sandbox.start_worker().assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 80
    assert not (sandbox.root / "cache").exists()
    assert "already done" in sandbox.start_worker().assert_exit_status().err


@pytest.mark.long
def test_worker_reports_throughput_and_units_per_dollar(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            unit, size = "milliseconds", 2
            def work(self, task):
                while not os.path.exists("go"):
                    started_at = time.monotonic()
                    time.sleep(0.01)
                    spits.count((time.monotonic() - started_at) * 1000)
                return task
        """
    )
    run = sandbox.start_run(workers=0)
    worker = sandbox.start_worker("--price", 0.5, "--dir", "worker_status", slots=2)
    wait_until(lambda: read_status("worker_status").get("rate_mean"))
    command = sandbox.start_spits("status", "worker_status", "--json")
    worker_status = command.assert_exit_status().summary
    # Each of the 2 slots counts 1,000 units per second, whatever the speed of the host.
    assert worker_status["rate_mean"] == pytest.approx(2000, rel=0.25)
    assert worker_status["rate_stddev"] is not None
    assert worker_status["unit"] == "milliseconds"
    assert worker_status["units_per_dollar"] == pytest.approx(worker_status["rate_mean"] * 7200)
    wait_until(lambda: read_status()["workers"][0]["units_per_dollar"])
    command = sandbox.start_spits("status", "run")
    assert "milliseconds per dollar" in command.assert_exit_status().out
    Path("go").touch()
    run.assert_exit_status()
    worker.assert_exit_status()
    assert read_status("worker_status")["state"] == "stopped"


def test_tasks_of_killed_worker_are_reassigned_without_consuming_retries(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run("--retries", 0, workers=0)
    start_blocked_worker(sandbox).kill()
    sandbox.start_worker().assert_exit_status()
    assert (run.assert_exit_status().summary["result"], run.summary["failed"]) == (45, 0)
    assert "Its tasks are reassigned" in run.err


@pytest.mark.long
def test_frozen_worker_loses_tasks_and_rejoins_and_first_result_is_kept(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size, speculate = 2, False
            def work(self, task):
                worker_name = os.environ["WORKER_NAME"]
                append_line(worker_name, task)
                if task == 1: wait_for_file("end")
                elif worker_name == "frozen": wait_for_file("go")
                spits.count(100 if worker_name == "frozen" and task == 0 else 1)
                return task, worker_name
            def finish(self): return sorted(self.seen)
        """
    )
    run = sandbox.start_run(workers=0)
    frozen_worker = sandbox.start_worker(
        "--dir", "worker_status", env=os.environ | {"WORKER_NAME": "frozen"}
    )
    wait_until(lambda: read_lines("frozen"))
    frozen_worker.send_signal(signal.SIGSTOP)
    Path("go").touch()
    other_worker = sandbox.start_worker(slots=2, env=os.environ | {"WORKER_NAME": "other"})
    wait_until(lambda: read_status()["computed"] == 1 and len(read_status()["workers"]) == 1)
    frozen_worker.send_signal(signal.SIGCONT)
    wait_until(
        lambda: len(read_status()["workers"]) == 2 and read_status("worker_status")["tasks"] == 1
    )
    Path("end").touch()
    assert run.assert_exit_status().summary["result"] == [[0, "other"], [1, "other"]]
    assert run.summary["units"] == 2
    frozen_worker.assert_exit_status()
    other_worker.assert_exit_status()


@pytest.mark.long
def test_task_holding_gil_does_not_cause_heartbeat_timeout(sandbox):
    sandbox.write_job(
        """
        import ctypes
        class Job(SumJob):
            size = 1
            def work(self, task):
                append_line("ran", task)
                ctypes.PyDLL(None).sleep(6)  # PyDLL keeps the GIL; a Worker is lost after 4.5 s
                return 7
        """
    )
    run = sandbox.start_run(workers=1).assert_exit_status()
    assert (run.summary["result"], read_integers("ran")) == (7, [0])
    assert "no heartbeat" not in run.err


def test_sigterm_drains_worker_without_duplicating_tasks(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run(workers=0)
    worker = start_blocked_worker(sandbox)
    worker.terminate()
    wait_until(lambda: [entry["state"] for entry in read_status()["workers"]] == ["draining"])
    Path("go").touch()
    assert "Drained" in worker.assert_exit_status().err
    assert read_integers("ran") == [0]
    sandbox.start_worker().assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 45
    assert sorted(read_integers("ran")) == list(range(10))


@pytest.mark.long
def test_sigint_makes_worker_release_tasks_immediately(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run(workers=0)
    worker = start_blocked_worker(sandbox)
    worker.send_signal(signal.SIGINT)
    worker.assert_exit_status(130)
    sandbox.start_worker().assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 45
    assert "no heartbeat" not in run.err


@pytest.mark.long
def test_launcher_restarts_killed_local_worker(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run("--retries", 0, env=os.environ | BLOCK_ENV)
    wait_until(lambda: len(read_lines("blocked")) == 2)
    run.find_child_processes("worker.supervisor")[0].kill()
    wait_until(lambda: len(read_lines("blocked")) == 4)
    Path("go").touch()
    assert run.assert_exit_status().summary["result"] == 45


def test_speculative_execution_finishes_hung_task(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            speculate = True
            def work(self, task):
                if task == 6 and create_once("hung"): wait_for_file("never")
                return task
        """
    )
    assert sandbox.start_run().assert_exit_status().summary["result"] == 45


def test_worker_exits_after_reconnect_timeout(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run(workers=0)
    worker = sandbox.start_worker("--patience", "2s", env=os.environ | BLOCK_ENV)
    wait_until(lambda: read_lines("blocked"))
    run.kill()
    assert "did not respond for 2s" in worker.assert_exit_status(1).err


@pytest.mark.long
def test_worker_exits_on_setup_failure_and_run_continues(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            def setup_worker(self):
                if os.environ.get("BLOCK"): import not_installed_here
        """
    )
    run = sandbox.start_run(workers=0)
    worker = sandbox.start_worker(env=os.environ | BLOCK_ENV)
    assert "not_installed_here" in worker.assert_exit_status(1).err
    sandbox.start_worker().assert_exit_status()
    assert "not_installed_here" in run.assert_exit_status().err


@pytest.mark.long
def test_worker_raises_open_file_limit_for_its_slots(sandbox):
    sandbox.write_job(BLOCKING_JOB)
    run = sandbox.start_run(workers=0)
    ulimit_prefix = ("sh", "-c", 'ulimit -S -n 48 && exec "$@"', "sh")
    worker = sandbox.start_worker(slots=8, prefix=ulimit_prefix, env=os.environ | BLOCK_ENV)
    wait_until(lambda: len(read_lines("blocked")) == 8 or worker.poll() is not None)
    Path("go").touch()
    worker.assert_exit_status()
    run.assert_exit_status()
