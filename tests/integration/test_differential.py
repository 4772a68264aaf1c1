"""Generated programs give the serial loop's values, exceptions, files and log records.

SPITS_DIFFERENTIAL_SEEDS=100 runs the seeds 0 to 99, and SPITS_DIFFERENTIAL_SEEDS=40:50 those from
40 to 49. A failed test leaves its program in pytest's temporary directory.
"""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.integration.script_generator import ITEM_COUNT, generate_program
from tests.isolation import start_isolated_worker

CONFIGURATIONS = list(itertools.product(["map", "executor", "job"], ["local", "isolated"]))
DEFAULT_SEED_COUNT = 10


def list_cases():
    """Each of the first seeds runs in one configuration unmarked, and in the others as `long`."""
    seed_range = os.environ.get("SPITS_DIFFERENTIAL_SEEDS", str(DEFAULT_SEED_COUNT))
    return [
        pytest.param(seed, *configuration, marks=[] if seed == index else [pytest.mark.long])
        for seed in range(*map(int, seed_range.split(":")))
        for index, configuration in enumerate(CONFIGURATIONS)
    ]


def run_program(sandbox, api, location):
    """Return all that the program printed and wrote, and delete those files."""
    script = sandbox.start_python("script.py", api, location)
    worker = start_isolated_worker(sandbox, slots=2) if location == "isolated" else None
    observation = json.loads(script.assert_exit_status().out)
    if worker:
        worker.terminate()  # after a failed map, it waits for a resume
        worker.wait(60)
    observation["files"] = {}
    for directory in filter(Path.exists, [Path("files"), Path("output")]):
        paths = filter(Path.is_file, directory.rglob("*"))
        observation["files"] |= {str(path): path.read_text() for path in paths}
        shutil.rmtree(directory)
    return observation


@pytest.mark.parametrize(("seed", "api", "location"), list_cases())
def test_generated_program_agrees_with_serial_loop(sandbox, seed, api, location):
    for name, source in generate_program(seed).items():
        Path(name).write_text(source)
    expected = run_program(sandbox, "serial", "local")
    assert len(expected["outcomes"]) == ITEM_COUNT
    assert run_program(sandbox, api, location) == expected
