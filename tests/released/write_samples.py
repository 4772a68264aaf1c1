"""Writes samples of what this release stores, which every later release must open.

    python -m tests.released.write_samples [OTHER_PYTHON ...]

The samples go to a new directory that is named after the version. Each OTHER_PYTHON is an
interpreter of another minor version with the same wheel installed; it adds its own script samples.
The writers need Linux, `unshare` and `cc`.

Stored bytecode and tracebacks contain the paths of the standard library and of site-packages, so
install each interpreter and its environment at a neutral path, such as /tmp/spits-samples-env.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import spits
from tests.released.writers.adapters import write_adapter_samples
from tests.released.writers.commands import write_command_samples
from tests.released.writers.documents import write_fleet_samples, write_workload_sample
from tests.released.writers.scripts import write_script_samples
from tests.released.writers.simulators import write_simulator_samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_pythons", nargs="*", type=Path, metavar="OTHER_PYTHON")
    pythons = [sys.executable, *(path.absolute() for path in parser.parse_args().other_pythons)]
    sample_directory = Path(__file__).absolute().with_name(spits.__version__)
    sample_directory.mkdir()
    with (
        tempfile.TemporaryDirectory(prefix="spits-samples-") as scratch_directory,
        contextlib.chdir(scratch_directory),
    ):
        write_command_samples(sample_directory)
        write_fleet_samples(sample_directory)
        write_workload_sample(sample_directory)
        write_adapter_samples(sample_directory)
        write_simulator_samples(sample_directory)
        for python in pythons:
            write_script_samples(sample_directory, python)


if __name__ == "__main__":
    main()
