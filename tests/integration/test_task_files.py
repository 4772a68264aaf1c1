"""What tasks write arrives whole, from any host, before they count as done."""

import gzip
import hashlib
import os
import signal
from pathlib import Path

import pytest

from tests.isolation import build_mount_prefix, start_isolated_worker
from tests.processes import read_integers, read_lines, read_status, wait_until


def read_tree(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for path in paths}


WRITING_JOB = """
import shutil, subprocess
class Job(SumJob):
    size = 6
    def __init__(self, source: spits.Input, frames: spits.Output):
        self.frames, self.prefix = frames, str(frames / "text-")
    def setup_worker(self):
        self.log = open(f"slot-{os.getpid()}.log", "w")
    def begin(self):
        shutil.rmtree(self.frames, ignore_errors=True)
        (self.frames / "copies").mkdir(parents=True)
        self.seen = []
    def work(self, index):
        text = Path("data/source/a.txt").read_text()
        (self.frames / f"{index}.txt").write_text(text)
        if index == 3 and create_once(os.environ["TMPDIR"] + "/../failed"):
            (self.frames / "leftover.txt").write_text("of a failed attempt")
            raise OSError("once")
        Path(f"{self.prefix}{index}").write_text("by string")
        subprocess.run(f"echo {index} > existing/{index}.out", shell=True, check=True)
        subprocess.run(["cp", "data/source/a.txt", self.frames / "copies" / str(index)], check=True)
        os.makedirs(f"new/{index}/empty")
        append_line("appended.txt", index)
        print(index, file=self.log)
        return self.frames / f"{index}.txt", os.path.abspath("appended.txt")
    def commit(self, index, paths):
        assert paths == (self.frames / f"{index}.txt", os.path.abspath("appended.txt")), paths
        assert paths[0].read_text() == "input"
        self.seen.append(1)
"""


def test_files_of_isolated_worker_arrive(sandbox):
    sandbox.write_job(WRITING_JOB)
    sandbox.write_file("data/source/a.txt", "input")
    sandbox.write_file("appended.txt", "-1\n")
    Path("existing").mkdir()
    run = sandbox.start_run("--", "data/source", "-o", "frames", workers=0)
    start_isolated_worker(sandbox, slots=2).assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 6
    expected = {}
    for index in range(6):
        expected |= {
            f"{index}.txt": "input",
            f"copies/{index}": "input",
            f"text-{index}": "by string",
        }
        assert Path(f"new/{index}/empty").is_dir()
    assert read_tree("frames") == expected
    assert read_tree("existing") == {f"{index}.out": f"{index}\n" for index in range(6)}
    assert sorted(read_integers("appended.txt")) == list(range(-1, 6))
    assert sorted(n for path in Path().glob("slot-*.log") for n in read_integers(path)) == list(
        range(6)
    )
    assert not list(Path("run/files").iterdir())
    assert not list(sandbox.root.glob("cache/entries/workspaces-*"))


def test_map_and_executor_deliver_files_before_their_results(sandbox):
    sandbox.write_job(
        """
        output = spits.Output("out")
        def write_files(index):
            output.mkdir(exist_ok=True)
            (output / str(index)).write_bytes(bytes([index]) * 2_500_000)
            return index
        def write_text(name): Path(name).write_text(name)

        for index in spits.map(write_files, range(3), workers=0, dir="run"):
            assert Path(f"out/{index}").read_bytes() == bytes([index]) * 2_500_000
        with spits.Executor(0, dir="pool") as pool:
            for name in ("a", os.path.abspath("b")):
                pool.submit(write_text, name).result()
                assert Path(name).read_text() == name
        """
    )
    script = sandbox.start_python("job.py")
    start_isolated_worker(sandbox).assert_exit_status()
    start_isolated_worker(sandbox, run_directory="pool").assert_exit_status()
    script.assert_exit_status()


def test_only_winning_attempt_is_published(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size, speculate = 3, True
            def work(self, index):
                signals = os.environ["TMPDIR"] + "/.."
                is_slow = index == 1 and create_once(signals + "/slow")
                with open(f"{index}.txt", "w") as file:
                    file.write("slow" if is_slow else "quick")
                if is_slow: wait_for_file(signals + "/committed")
                return index
            def commit(self, index, result):
                if index == 1: create_once(os.environ["TMPDIR"] + "/../committed")
                self.seen.append(result)
        """
    )
    run = sandbox.start_run(workers=0)
    start_isolated_worker(sandbox, slots=2).assert_exit_status()
    run.assert_exit_status()
    assert [Path(f"{index}.txt").read_text() for index in range(3)] == ["quick"] * 3


@pytest.mark.parametrize(
    ("work", "phrase"),
    [
        ("os.system(f'echo {index} >> all.txt')", "both wrote"),
        ("import zipfile; zipfile.ZipFile('all.zip', 'a').writestr(str(index), '')", "both wrote"),
        ("os.system('cat job.py > copy.txt')", "Declare it as a spits.Input"),
        ("self.file = open('all.bin', 'wb')", "still open"),
    ],
)
def test_files_that_cannot_be_merged_fail_the_run(sandbox, work, phrase):
    sandbox.write_job(f"class Job(SumJob):\n size = 2\n def work(self, index): {work}; return 0")
    run = sandbox.start_run("--retries", 0, workers=0)
    start_isolated_worker(sandbox)
    assert phrase in run.assert_exit_status(1).err


def test_input_with_same_size_and_time_is_verified_and_read_by_relative_path(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size = 1
            def __init__(self, source: spits.Input): self.source = source
            def work(self, index):
                assert Path("shared.txt").read_text() == "visible"
                Path("data/copy.txt").write_text(Path("data/rate.txt").read_text())
                return int(self.source.read_text())
        """
    )
    sandbox.write_file("shared.txt", "visible")
    for directory, rate in (("data", "5"), ("remote", "7")):
        sandbox.write_file(f"{directory}/rate.txt", rate)
        os.utime(f"{directory}/rate.txt", (0, 0))
    run = sandbox.start_run("--", "data/rate.txt", workers=0)
    sandbox.start_worker(
        prefix=build_mount_prefix(sandbox, "mount --bind remote data")
    ).assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 5
    assert Path("data/copy.txt").read_text() == "5"


def test_exec_reads_relative_inputs_and_delivers_outputs(sandbox):
    sandbox.write_file("reads/a.txt", "A\n")
    sandbox.write_file("reads/b.txt", "B\n")
    sandbox.write_file("items", "a\nb\n")
    script = 'cat "reads/$1.txt" > "$2"; cp "reads/$1.txt" "reads/$1.index"'
    options = ["--dir", "run", "--workers", 0, "--each", "items", "--input", "reads", "-o", "out"]
    run = sandbox.start_spits("exec", *options, "--", "sh", "-ec", script, "sh", "{}", "{out}")
    start_isolated_worker(sandbox).assert_exit_status()
    run.assert_exit_status()
    assert read_tree("out") == {"a": "A\n", "b": "B\n"}
    assert len(os.listdir("out")) == 2
    assert read_lines("reads/a.index") == ["A"]


@pytest.mark.long
def test_file_over_message_limit_arrives_through_launcher_crash(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size = 1
            def work(self, index):
                with open("large.bin", "wb") as file:
                    for number in range(1100):
                        file.write(number.to_bytes(2) * 2**19)
                return 0
        """
    )
    run = sandbox.start_run(workers=0)
    worker = start_isolated_worker(sandbox)
    wait_until(lambda: list(Path("run").glob("incoming/*")))
    run.kill()
    run.wait()
    sandbox.start_resume().assert_exit_status()
    worker.assert_exit_status()
    expected = hashlib.sha256()
    for number in range(1100):
        expected.update(number.to_bytes(2) * 2**19)
    with open("large.bin", "rb") as file:
        assert hashlib.file_digest(file, "sha256").digest() == expected.digest()
    os.remove("large.bin")


SHARD_JOB = """
import gzip
disable_batching()
class Job(SumJob):
    def setup_worker(self):
        self.file, self.archive = open("shard.txt", "w"), gzip.open("shard.gz", "wt")
    def work(self, index):
        if index == 9: wait_for_file("go")
        print(index, file=self.file)
        print(index, file=self.archive)
        return index
"""


def test_files_opened_in_setup_are_flushed_before_tasks_count_and_closed_at_end(sandbox):
    sandbox.write_job(SHARD_JOB)
    run = sandbox.start_run(workers=1)
    wait_until(lambda: read_status()["computed"] == 9)
    assert read_integers("shard.txt") == list(range(9))
    Path("go").touch()
    run.assert_exit_status()
    assert gzip.decompress(Path("shard.gz").read_bytes()).split() == [b"%d" % n for n in range(10)]


@pytest.mark.parametrize(
    "methods",
    [
        "def setup_worker(self): self.file = open(FULL, 'w')\n"
        " def work(self, task): return self.file.write('x')",
        "def work(self, task): return open(FULL, 'w').write('x')",
        "def begin(self): self.seen, self.file = [], open(FULL, 'w')\n"
        " def commit(self, task, result): self.file.write('x')",
    ],
    ids=["open in a slot", "closed by its finalizer", "open in the Committer"],
)
def test_write_error_on_unclosed_file_fails_the_run(sandbox, methods):
    sandbox.write_job(f"FULL = '/dev/full'\nclass Job(SumJob):\n size = 2\n {methods}")
    run = sandbox.start_run("--retries", 0, workers=1).assert_exit_status(1)
    assert "No space left on device" in run.err
    assert run.summary["state"] != "done"


def test_no_second_copy_of_slow_task_runs_by_default(sandbox):
    sandbox.write_job(
        """
        disable_batching()
        class Job(SumJob):
            def work(self, index):
                append_line("started", index)
                if index == 9: wait_for_file("go")
                return index
        """
    )
    run = sandbox.start_run()
    wait_until(lambda: read_status()["computed"] == 9 and read_status()["seconds"] > 2.5)
    run.send_signal(signal.SIGINT)
    run.assert_exit_status(130)
    assert sorted(read_integers("started")) == list(range(10))


def test_engine_host_that_does_not_share_output_fails_instead_of_losing_files(sandbox):
    build_mount_prefix(sandbox)
    sandbox.write_file("results/unrelated", "")
    sandbox.write_job(
        """
        import concurrent.futures, multiprocessing, subprocess

        def isolate_process():
            user_id, group_id = os.getuid(), os.getgid()
            os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user_id} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group_id} 1")
            subprocess.run(["mount", "-t", "tmpfs", "none", "results"], check=True)

        class Job(SumJob):
            def __init__(self, output: spits.Output): self.output = output
            def work(self, index): return self.output.write_text("lost")

        context = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, context, isolate_process) as engine:
            engine.submit(int).result()
            try:
                spits.run(Job("results/table.txt"), engine=engine)
            except spits.UsageError as error:
                print(error)
        """
    )
    assert (
        "an engine cannot deliver files" in sandbox.start_python("job.py").assert_exit_status().out
    )


def test_isolated_tasks_see_append_to_and_replace_existing_files(sandbox):
    sandbox.write_job(
        """
        class Job(SumJob):
            size = 3
            def work(self, index):
                os.system(f"echo {index} >> log.txt; echo new > replaced-{index}.txt")
                Path("partial").write_text("renamed")
                os.replace("partial", f"renamed-{index}.txt")
                return len(list(Path().glob("replaced-*"))) + os.path.getsize("kept.txt")
        """
    )
    names = [f"{kind}-{index}.txt" for kind in ("renamed", "replaced") for index in range(3)]
    for name in ("kept.txt", "log.txt", *names):
        sandbox.write_file(name, "-1\n")
    run = sandbox.start_run(workers=0)
    start_isolated_worker(sandbox, slots=2).assert_exit_status()
    assert run.assert_exit_status().summary["result"] == 3 * (3 + 3)
    assert sorted(read_integers("log.txt")) == [-1, 0, 1, 2]
    assert read_lines("kept.txt") == ["-1"]
    assert [read_lines(name) for name in names] == [["renamed"]] * 3 + [["new"]] * 3
    assert not list(Path().glob("*.before-*"))
