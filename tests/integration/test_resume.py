import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from tests.processes import read_integers, read_lines, read_status, wait_until

BLOCKING_JOB = """
from weights import WEIGHT
disable_batching()
class Job(SumJob):
    speculate = False
    def __init__(self, table: spits.Input = "table.txt"): self.table = table
    def tasks(self):
        count = int(os.environ.get("COUNT", 10))
        return ({"n": n, "tags": {"a", "b", os.environ.get("TAG", "c")}} for n in range(count))
    def work(self, task):
        append_line("ran", task["n"])
        if task["n"] >= 6: wait_for_file("go")
        return task["n"] * WEIGHT
"""


def start_blocking_run(sandbox, *arguments, **options):
    """Start a run of 10 tasks. Tasks 6 to 9 block until the file "go" exists."""
    sandbox.write_file("weights.py", "WEIGHT = 1")
    sandbox.write_file("table.txt", "abc")
    sandbox.write_job(BLOCKING_JOB)
    return sandbox.start_run(*arguments, **options)


@pytest.fixture
def interrupted_sandbox(sandbox):
    """A sandbox with an interrupted run: tasks 0 to 5 are durable, and all 10 are logged."""
    run = start_blocking_run(sandbox, workers=5)
    wait_until(lambda: read_status()["computed"] == 6 and read_status()["total"] == 10)
    run.send_signal(signal.SIGINT)
    assert "spits resume" in run.assert_exit_status(130).err
    Path("ran").unlink()
    Path("go").touch()
    return sandbox


def snapshot_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def test_resume_from_any_directory_runs_only_missing_tasks_and_is_idempotent(interrupted_sandbox):
    resumed = interrupted_sandbox.start_spits(
        "resume", Path("run").absolute(), "--json", cwd="/"
    ).assert_exit_status()
    assert (resumed.summary["result"], resumed.summary["committed"]) == (45, 10)
    assert sorted(read_integers("ran")) == [6, 7, 8, 9]
    before = snapshot_files(".")
    assert interrupted_sandbox.start_resume().assert_exit_status().summary == resumed.summary
    interrupted_sandbox.start_run().assert_usage_error("already holds a run", "spits resume")
    assert snapshot_files(".") == before


@pytest.mark.long
def test_resume_names_changed_tasks_inputs_or_code_and_modifies_nothing(interrupted_sandbox):
    before = snapshot_files("run")
    interrupted_sandbox.start_resume(env=os.environ | {"TAG": "z"}).assert_usage_error(
        "sequence differs", "task 0", "'z'"
    )
    interrupted_sandbox.start_resume(env=os.environ | {"COUNT": "7"}).assert_usage_error(
        "ends early, after 7"
    )
    interrupted_sandbox.start_resume(env=os.environ | {"COUNT": "11"}).assert_usage_error(
        "had 10 tasks and now has more"
    )
    interrupted_sandbox.write_file("table.txt", "abd")
    interrupted_sandbox.start_resume().assert_usage_error("table.txt has changed")
    interrupted_sandbox.write_file("table.txt", "abc")
    interrupted_sandbox.write_file("weights.py", "WEIGHT = 2")
    interrupted_sandbox.start_resume().assert_usage_error("weights.py", "--accept-changed-code")
    assert snapshot_files("run") == before
    assert not read_lines("ran")
    resumed = interrupted_sandbox.start_resume("--accept-changed-code")
    assert resumed.assert_exit_status().summary["result"] == 15 + 2 * 30


@pytest.mark.long
def test_moved_run_directory_resumes_with_stored_code(interrupted_sandbox):
    shutil.move("run", "moved")
    for name in ("job.py", "weights.py", "prelude.py", "moved/keys.json", "moved/status.json"):
        Path(name).unlink()
    command = interrupted_sandbox.start_spits("resume", "moved", "--workers", 1)
    assert command.assert_exit_status().out == "45\n"


@pytest.mark.long
def test_corrupt_journal_records_are_recomputed(interrupted_sandbox):
    [segment] = Path("run/journal").glob("*.seg")
    segment.write_bytes(segment.read_bytes()[:-3] + b"xyzSPJ")
    resumed = interrupted_sandbox.start_resume().assert_exit_status()
    assert resumed.summary["result"] == 45
    assert "damaged" in resumed.err
    assert 4 < len(read_integers("ran")) < 10


@pytest.mark.long
def test_newer_format_is_rejected(interrupted_sandbox):
    run_info = json.loads(Path("run/run.json").read_text())
    assert run_info["format"] == 2
    Path("run/run.json").write_text(json.dumps({"format": 3}))
    interrupted_sandbox.start_resume().assert_usage_error("format 3", "format 2")


@pytest.mark.long
def test_locked_run_directory_is_rejected(sandbox):
    run = start_blocking_run(sandbox)
    wait_until(lambda: read_lines("ran"))
    sandbox.start_resume().assert_usage_error("in use")
    Path("go").touch()
    assert run.assert_exit_status().summary["result"] == 45


@pytest.mark.long
def test_workers_keep_running_tasks_across_resume(sandbox):
    run = start_blocking_run(sandbox, workers=0)
    worker = sandbox.start_worker(slots=2)
    wait_until(lambda: read_status()["computed"] == 6 and {6, 7} <= set(read_integers("ran")))
    run.kill()
    resumed = sandbox.start_resume()
    wait_until(lambda: "joined" in resumed.err)
    Path("go").touch()
    assert resumed.assert_exit_status().summary["result"] == 45
    assert sorted(read_integers("ran")) == list(range(10))
    worker.assert_exit_status()


@pytest.mark.long
def test_worker_with_stale_code_is_rejected_and_reloads(sandbox):
    run = start_blocking_run(sandbox, workers=0)
    worker = sandbox.start_worker()
    wait_until(lambda: read_status()["computed"] == 6)
    run.send_signal(signal.SIGINT)
    run.assert_exit_status(130)
    sandbox.write_file("weights.py", "WEIGHT = 2")
    Path("go").touch()
    resumed = sandbox.start_resume("--accept-changed-code")
    assert resumed.assert_exit_status().summary["result"] == 75
    assert "has loaded version" in worker.assert_exit_status().err


LARGE_RESULT_JOB = """
class Job(SumJob):
    size = 40
    def work(self, task):
        append_line("ran", task)
        return bytes([task]) * 100_000
    def commit(self, task, result): self.seen.append(result[-1])
"""


@pytest.mark.long
def test_file_size_limit_stops_run_and_resume_finishes_it(sandbox):
    sandbox.write_job(LARGE_RESULT_JOB)
    run = sandbox.start_run(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2)
    )
    assert "Cannot store results" in run.assert_exit_status(1).err
    assert sandbox.start_resume().assert_exit_status().summary["result"] == sum(range(40))


@pytest.mark.long
def test_full_disk_stops_run_and_resume_finishes_it(sandbox):
    sandbox.write_job(LARGE_RESULT_JOB)
    Path("disk").mkdir()
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=2m none disk"
    if not shutil.which("unshare") or sandbox.start_python(prefix=[*prefix, mount]).wait():
        pytest.skip("cannot mount a small disk here")
    script = f"""{mount} && "$0" -m spits run job.py --dir disk/run; echo status $?
        "$0" -m spits status disk/run; mount --options-mode ignore -o remount,size=20m disk
        rm ran
        "$0" -m spits resume disk/run"""
    script_run = sandbox.start_python(prefix=[*prefix, script]).assert_exit_status()
    assert "No space left on device" in script_run.err
    assert script_run.out.startswith("status 1\nJob interrupted")
    assert script_run.out.endswith("\n780\n")
    assert len(read_lines("ran")) < 40


RESUMABLE_SCRIPT = """
SCALE = int(os.environ.get("SCALE", 1))
def scale_value(n):
    append_line("ran", n)
    if n == 3 and not os.path.exists("fixed"): raise OSError("not yet")
    return n * SCALE

class Job(SumJob):
    def work(self, task): return scale_value(task)

options = dict(dir="run", workers=1, retries=0, resume=True)
try:
    if "map" in sys.argv: print(sum(spits.map(scale_value, range(5), **options)))
    else: print(spits.run(Job(), **options))
except (spits.SpitsError, OSError) as error:
    sys.exit(str(error))
"""


@pytest.mark.long
def test_script_resumes_its_run_and_detects_changed_globals(sandbox):
    sandbox.write_job(RESUMABLE_SCRIPT)
    assert "1 task failed" in sandbox.start_python("job.py").assert_exit_status(1).err
    Path("fixed").touch()
    changed_env = os.environ | {"SCALE": "2"}
    command = sandbox.start_python("job.py", env=changed_env)
    assert "the variable SCALE" in command.assert_exit_status(1).err
    sandbox.write_job(RESUMABLE_SCRIPT + "# a comment changes no code")
    sandbox.start_resume().assert_usage_error("job.py", "resume=True")
    for _ in range(2):
        assert sandbox.start_python("job.py").assert_exit_status().out == "45\n"
    assert sorted(read_integers("ran")) == sorted([*range(10), 3])


@pytest.mark.long
def test_resume_command_resumes_run_started_by_script(sandbox):
    sandbox.write_job(RESUMABLE_SCRIPT)
    sandbox.start_python("job.py").assert_exit_status(1)
    Path("fixed").touch()
    assert sandbox.start_resume().assert_exit_status().summary["result"] == 45


def test_map_resumes_from_journal(sandbox):
    sandbox.write_job(RESUMABLE_SCRIPT)
    assert "not yet" in sandbox.start_python("job.py", "map").assert_exit_status(1).err
    sandbox.start_resume().assert_usage_error("spits.map", "resume=True")
    Path("fixed").touch()
    Path("ran").unlink()
    assert sandbox.start_python("job.py", "map").assert_exit_status().out == "10\n"
    assert 3 in read_integers("ran")
    assert min(read_integers("ran")) == 3
