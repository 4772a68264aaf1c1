"""Writes the run directories of `spits run`, `spits exec`, NCRS and the three simulators."""

import shutil
import subprocess
import sys
from pathlib import Path

from spits_apps.ncrs.synthetic import Plane, Survey
from tests.datacenter.clusters import ONE_TASK_LOAD
from tests.released.writers.recorder import COMMAND_PREFIX, SECRET_AND_TRANSIENT_FILES

JOB = """\
import dataclasses, os
import spits

@dataclasses.dataclass
class Square:
    side: int
    place: spits.Output

class Squares(spits.Job):
    def tasks(self): return [*range(5), *((n, "text") for n in range(5, 10))]
    def work(self, task):
        side = task if isinstance(task, int) else task[0]
        assert (side == 7) == os.path.exists("resumed")
        return Square(side, spits.Output("a"))
    def begin(self): self.area = 0
    def commit(self, task, result): self.area += result.side**2
    def finish(self): return self.area
"""
COMMAND = ["sh", "-c", 'test "$1" != b -o -e resumed && echo "$1"', "sh", "{}"]


def write_command_samples(sample_directory):
    Path("squares.py").write_text(JOB)
    Survey(events=(Plane(100, 6),), midpoint_count=3, sample_count=60).write_segy(Path("line.sgy"))
    Path("load.toml").write_text(ONE_TASK_LOAD)
    for name, command, exit_status in [
        ("job", "run squares.py", 1),
        ("exec", "exec", 1),
        ("ncrs", "ncrs line.sgy -o out", 0),
        ("grid", "grid run --replications 2", 0),
        ("datacenter", "datacenter run load.toml --replications 2", 0),
        ("sim", "sim compare paper --seeds 1", 0),
    ]:
        arguments = [
            *COMMAND_PREFIX,
            sys.executable,
            "-m",
            "spits",
            *command.split(),
            "--dir",
            name,
        ]
        arguments += ["--", *COMMAND] if name == "exec" else []
        assert subprocess.run(arguments, input=b"a\nb\nc\n").returncode == exit_status
        ignore = shutil.ignore_patterns(*SECRET_AND_TRANSIENT_FILES)
        shutil.copytree(name, sample_directory / name, ignore=ignore)
