"""The fleet of `spits demo`. The accuracy of its result is tested in tests/ncrs."""

import json
import os
from pathlib import Path

import pytest

from tests.processes import wait_until

pytestmark = pytest.mark.long


def test_demo_swaps_and_interrupts_workers_and_opens_report(sandbox):
    sandbox.install_stub("browser", 'echo "$1" >opened')
    controller_fd, terminal_fd = os.openpty()
    env = os.environ | {"BROWSER": "browser", "WAYLAND_DISPLAY": "none"}
    with open(controller_fd) as terminal_output, open(terminal_fd, "w"):
        command = sandbox.start_shell(
            f"spits demo --json >{os.ttyname(terminal_fd)}", env=env
        ).assert_exit_status()
        document = json.loads(terminal_output.readline())
    assert all(word in command.err for word in ("simulated", "m draining", "m interrupted"))
    units_per_dollar = document["units_per_dollar"]
    assert units_per_dollar["fast.large"] > units_per_dollar["slow.large"]
    assert [error["velocity_median"] < 1 for error in document["errors"]] == [True] * 4
    assert Path("opened").read_text().strip() == Path(document["report"]).as_uri()


def test_sigterm_leaves_no_process_or_temporary_directory(sandbox):
    command = sandbox.start_spits("demo")
    wait_until(lambda: len(command.find_child_processes("worker.slot_main")) >= 3, 120)
    command.terminate()
    command.assert_exit_status(130)
    sandbox.assert_no_leaks()
