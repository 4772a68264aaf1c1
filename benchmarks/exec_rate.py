"""Measure how many `true` commands per second `spits exec` and xargs run, start-up included."""

import subprocess
import tempfile
import time
from functools import partial

from benchmark_inputs import scale_count
from contenders import SPITS_COMMAND, print_measurements

COMMANDS = {
    "spits exec": [*SPITS_COMMAND, "exec", "--workers", "2", "--", "true"],
    "xargs -P2 -n1": ["xargs", "-P2", "-n1", "true"],
}


def measure_command_rate(command, item_count):
    items = b"item\n" * item_count
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.monotonic()
        subprocess.run(command, input=items, cwd=directory, capture_output=True, check=True)
        return item_count / (time.monotonic() - start_time)


def main():
    for item_count in map(scale_count, (2_000, 30_000)):
        measurers = {
            name: partial(measure_command_rate, command, item_count)
            for name, command in COMMANDS.items()
        }
        print_measurements(f"Commands a second, of {item_count:,}", ",.0f", measurers)


if __name__ == "__main__":
    main()
