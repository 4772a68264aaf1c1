"""Measure the time from process creation to the first result, and the time of short commands."""

import subprocess
import tempfile
import time
from functools import partial

from contenders import PEER_NAMES, SPITS_COMMAND, measure_seconds, print_measurements


def measure_command_seconds(*arguments):
    start_time = time.monotonic()
    subprocess.run([*SPITS_COMMAND, *arguments], capture_output=True, check=True)
    return time.monotonic() - start_time


def main():
    contenders = ("spits run", "spits.map", "spits.Executor", *PEER_NAMES)
    measurers = {name: partial(measure_seconds, name, "cold") for name in contenders}
    print_measurements("Seconds to the first result", ".2f", measurers)
    with tempfile.TemporaryDirectory() as directory:
        run_directory = f"{directory}/run"
        measure_command_seconds("pi", "--blocks", "1", "--dir", run_directory)  # for `status`
        measurers = {
            "spits --help": partial(measure_command_seconds, "--help"),
            "spits status": partial(measure_command_seconds, "status", run_directory),
        }
        print_measurements("Seconds", ".2f", measurers)


if __name__ == "__main__":
    main()
