"""Runs the real `spits` command in subprocesses, and cleans up after it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from itertools import count
from pathlib import Path

import psutil

SCRIPTS = Path(sys.executable).parent
ISOLATED = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
"""A prefix that starts a command in a network namespace that has only the loopback interface."""

PRELUDE = '''\
import os, signal, sys, time
from pathlib import Path
import spits

def wait_for_file(path):
    """Block until the file `path` exists."""
    while not os.path.exists(path):
        time.sleep(0.005)

def disable_batching():
    """Disable batching, so that a blocked task cannot delay the results of other tasks."""
    import spits.manager.worker_state
    spits.manager.worker_state.MAX_BATCH_SIZE = 1

def append_line(path, text):
    """Append a line to the file `path`."""
    with open(path, "a") as file:
        file.write(f"{text}\\n")

def create_once(path):
    """Create the file `path`, and return True if it did not exist."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

class SumJob(spits.Job):
    size = 10
    def tasks(self): return range(self.size)
    def work(self, task): return task
    def begin(self): self.seen = []
    def commit(self, task, result): self.seen.append(result)
    def finish(self): return sum(self.seen)
'''


def wait_until(condition, timeout_seconds=40):
    """Poll `condition` and return its first truthy value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_seconds} s"
        time.sleep(0.01)
    return value


def read_lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def read_integers(path):
    return [int(line) for line in read_lines(path)]


def read_status(run_directory="run"):
    """Return the content of status.json, or an empty status if it does not exist yet."""
    path = Path(run_directory, "status.json")
    return json.loads(path.read_text()) if path.exists() else {"workers": [], "computed": 0}


class Command(subprocess.Popen):
    """A subprocess whose stdout and stderr go to files, which can be read while it runs."""

    def __init__(self, arguments, log_path, **options):
        self._stdout_path, self._stderr_path = (
            log_path.with_suffix(".out"),
            log_path.with_suffix(".err"),
        )
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            super().__init__(
                arguments, stdout=stdout, stderr=stderr, stdin=subprocess.DEVNULL, **options
            )

    @property
    def out(self):
        return self._stdout_path.read_text()

    @property
    def err(self):
        return self._stderr_path.read_text()

    @property
    def summary(self):
        """The JSON document on stdout."""
        return json.loads(self.out)

    def assert_exit_status(self, exit_status=0):
        """Wait for `exit_status`, assert that no traceback has a SPITS frame, and return self."""
        assert self.wait(150) == exit_status, self.err
        assert not re.search(r'/spits/.*", line \d+, in', self.err), f"SPITS traceback:\n{self.err}"
        return self

    def assert_usage_error(self, *phrases):
        self.assert_exit_status(2)
        assert "Traceback" not in self.err
        assert all(phrase in self.err for phrase in phrases), self.err

    def find_child_processes(self, module):
        """Return the live descendants of this process that run the module `spits.<module>`."""
        matches = []
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if f"spits.{module}" in process.cmdline():
                        matches.append(process)
        return matches


class Sandbox:
    """A test's private directories, and the processes that it starts in them."""

    def __init__(self, root, monkeypatch):
        self.root, self._log_numbers, self._commands = root, count(), []
        # With a TMPDIR of 76 to 79 characters, multiprocessing builds a socket path that is too
        # long. With a longer one, it uses /tmp.
        has_unusable_length = len(str(root / "tmp")) in range(76, 80)
        self.temp_directory = root / ("temporary" if has_unusable_length else "tmp")
        for name in ("bin", "home", "logs", self.temp_directory.name):
            (root / name).mkdir()
        monkeypatch.chdir(root / "home")
        monkeypatch.setenv("SPITS_TEST_SANDBOX", str(root))
        monkeypatch.setenv("SPITS_CACHE", str(root / "cache"))
        monkeypatch.setenv("TMPDIR", str(self.temp_directory))

    def write_file(self, name, source):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(source))

    def write_job(self, source, name="job.py"):
        """Write a job file, with PRELUDE as a sibling module."""
        self.write_file(Path(name).with_name("prelude.py"), PRELUDE)
        self.write_file(name, "from prelude import *\n" + textwrap.dedent(source))

    def start_process(self, *arguments, prefix=(), **options):
        log_path = self.root / "logs" / str(next(self._log_numbers))
        command = Command([*prefix, *map(str, arguments)], log_path, **options)
        self._commands.append(command)
        return command

    def start_python(self, *arguments, **options):
        return self.start_process(sys.executable, *arguments, **options)

    def start_shell(self, script, env=os.environ, **options):
        """Start `script` with the stubs, then this environment's executables, first on PATH."""
        path = os.pathsep.join([str(self.root / "bin"), str(SCRIPTS), env["PATH"]])
        return self.start_process("sh", "-ec", script, env=env | {"PATH": path}, **options)

    def run_each_line(self, script, **options):
        """Run the lines of `script` lazily, so that a test can check the state after each one."""
        return (
            self.start_shell(line, **options).assert_exit_status() for line in script.splitlines()
        )

    def install_stub(self, name, script):
        """Install `script` as the program `name` for `start_shell`."""
        stub_path = self.root / "bin" / name
        stub_path.write_text("#!/bin/sh -e\n" + textwrap.dedent(script))
        stub_path.chmod(0o755)
        assert self.start_shell(f"command -v {name}").assert_exit_status().out == f"{stub_path}\n"

    def start_spits(self, *arguments, **options):
        return self.start_python("-P", "-m", "spits", *arguments, **options)

    def start_run(self, *arguments, workers=2, **options):
        common = ["--dir", "run", "--json", "--workers", workers]
        return self.start_spits("run", "job.py", *common, *arguments, **options)

    def start_resume(self, *arguments, **options):
        return self.start_spits("resume", "run", "--json", *arguments, **options)

    def start_worker(self, *arguments, slots=1, join="run/join.json", **options):
        wait_until(Path(join).exists)
        return self.start_spits("worker", "--join", join, "--slots", slots, *arguments, **options)

    def list_processes(self):
        """Return every live process that this test has started, directly or indirectly."""
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_in_sandbox = process.environ().get("SPITS_TEST_SANDBOX") == str(self.root)
                if is_in_sandbox and process.pid != psutil.Process().pid:
                    matches.append(process)
        return matches

    def assert_no_leaks(self):
        wait_until(lambda: not self.list_processes(), timeout_seconds=10)
        assert not list(self.temp_directory.iterdir())
        assert not [path for path in self.root.rglob("*") if path.is_socket()]

    def kill_all(self):
        for process in self.list_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for command in self._commands:
            command.wait()
