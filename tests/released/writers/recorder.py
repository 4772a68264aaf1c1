"""Runs a command in a new project directory, and stores that directory as a sample."""

import shutil
import subprocess
import sys
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent.parent / "scripts"
HOST_NAME = "sample-host"

# Runs record the host name, so each command gets a UTS namespace with a neutral one.
_SET_HOST_NAME = f'hostname {HOST_NAME} && exec "$@"'
COMMAND_PREFIX = ["unshare", "--map-root-user", "--uts", "sh", "-c", _SET_HOST_NAME, "sh"]

SECRET_AND_TRANSIENT_FILES = ["keys.json", "join.json", "workers", "code", "lock"]
_EXCLUDED_FILES = [*SECRET_AND_TRANSIENT_FILES, "__pycache__", "*.so", "fail", "computed.log"]


class Recorder:
    """Creates one sample, `sample_directory / name`, by running commands in `directory`."""

    def __init__(self, sample_directory, name, files=None, python=sys.executable):
        self.directory = Path(name).absolute()
        self._destination = sample_directory / name
        self._python = python
        self.directory.mkdir(parents=True)
        for file_name, text in (files or {}).items():
            (self.directory / file_name).write_text(text)

    def run_python(self, *arguments, exit_status=0):
        command = [*COMMAND_PREFIX, self._python, *arguments]
        process = subprocess.run(command, cwd=self.directory, stdin=subprocess.DEVNULL)
        assert process.returncode == exit_status, f"{command} exited with {process.returncode}"

    def run_script(self, script_name, exit_status=0):
        shutil.copyfile(SCRIPT_DIRECTORY / f"{script_name}.py.txt", self.directory / "script.py")
        self.run_python("script.py", exit_status=exit_status)

    def run_spits(self, command, *job_arguments, exit_status=0):
        """Run `spits COMMAND -- JOB_ARGUMENTS` with the run directory "run"."""
        arguments = [*command.split(), "--dir", "run", "--workers", "1"]
        if job_arguments:
            arguments += ["--", *job_arguments]
        self.run_python("-P", "-m", "spits", *arguments, exit_status=exit_status)

    def save_sample(self, excluded_files=()):
        ignore = shutil.ignore_patterns(*_EXCLUDED_FILES, *excluded_files)
        shutil.copytree(self.directory, self._destination, ignore=ignore)
        # Ruff would otherwise reformat the script, and a resume would refuse it as edited.
        for path in self._destination.glob("*.py"):
            path.rename(path.with_suffix(".py.txt"))
