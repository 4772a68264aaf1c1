"""Runs each role on a separate host, simulated by network namespaces on a private bridge."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.processes import read_integers, read_lines, read_status, wait_until

HOST_NUMBERS = {"manager": 1, "committer": 2, "a": 3, "b": 4, "unauthenticated": 5}
REPOSITORY = Path(__file__).parents[2]


class NamespaceNetwork:
    def __init__(self):
        self.name = f"spits{os.getpid()}"

    def run_ip_command(self, host, command):
        subprocess.run(["ip", "-n", f"{self.name}-{host}", *command.split()], check=True)

    def create_hosts(self):
        self.run_ip_command("switch", "link add name bridge up type bridge")
        for host, number in HOST_NUMBERS.items():
            subprocess.run(["ip", "netns", "add", f"{self.name}-{host}"], check=True)
            peer = f"peer name eth0 netns {self.name}-{host}"
            self.run_ip_command(
                "switch", f"link add name port{number} up master bridge type veth {peer}"
            )
            self.run_ip_command(host, f"address add 10.77.0.{number}/24 dev eth0")
            self.run_ip_command(host, "link set eth0 up")
            self.run_ip_command(host, "link set lo up")

    def set_connected(self, host, is_connected):
        """Attach `host` to the bridge, or detach it: its link stays up and drops all packets."""
        master = "master bridge" if is_connected else "nomaster"
        self.run_ip_command("switch", f"link set port{HOST_NUMBERS[host]} {master}")

    def build_process_options(self, host, hidden_directory=None):
        prefix = ["ip", "netns", "exec", f"{self.name}-{host}"]
        if hidden_directory:
            prefix += ["sh", "-c", f'mount -t tmpfs none {hidden_directory} && exec "$@"', "sh"]
        return {"prefix": prefix, "env": os.environ | {"HOST": host}}


@pytest.fixture
def network():
    network = NamespaceNetwork()
    create_switch = ["ip", "netns", "add", f"{network.name}-switch"]
    if not shutil.which("ip") or subprocess.run(create_switch, capture_output=True).returncode:
        pytest.skip("network namespaces are not available")
    try:
        network.create_hosts()
        yield network
    finally:
        for host in ("switch", *HOST_NUMBERS):
            subprocess.run(["ip", "netns", "delete", f"{network.name}-{host}"], capture_output=True)


@pytest.mark.long
def test_multi_host_run_survives_partitions_manager_crash_and_unauthenticated_peer(
    sandbox, network
):
    sandbox.write_file("private/step.txt", "3")
    sandbox.write_job(
        """
        disable_batching()
        class Job(spits.Job):
            ordered, speculate = True, False
            def __init__(self, step: spits.Input, out: spits.Output):
                self.step, self.out = step, out
            def tasks(self): return range(40)
            def work(self, task):
                # A relative path would be in the slot's private workspace.
                test_directory = Path(os.environ["SPITS_TEST_SANDBOX"], "home")
                append_line(test_directory / os.environ["HOST"], task)
                wait_for_file(test_directory / f"stage{task // 10}")
                return task * int(self.step.read_text())
            def begin(self): self.out.write_text("")
            def commit(self, task, result): append_line(self.out, result)
            def finish(self): return os.environ["HOST"]
        """,
        name="private/job.py",
    )
    options = ["--workers", 0, "--remote-committer", "--listen", "0.0.0.0:7700", "--json"]
    job_arguments = [
        "private/job.py",
        "--dir",
        "private/run",
        *options,
        "--",
        "private/step.txt",
        "out.txt",
    ]
    run = sandbox.start_spits("run", *job_arguments, **network.build_process_options("manager"))
    wait_until(Path("private/run/join.json").exists)
    shutil.copy("private/run/join.json", "join.json")
    committer = sandbox.start_spits(
        *["committer", "--join", "join.json", "--dir", "journal", "--listen", "0.0.0.0:7800"],
        **network.build_process_options("committer", hidden_directory="private"),
    )
    workers = [
        sandbox.start_worker(
            join="join.json", **network.build_process_options(host, hidden_directory="private")
        )
        for host in "ab"
    ]

    def has_manager_status(**expected):
        status = read_status("private/run")
        status["workers"] = len(status["workers"])
        return expected.items() <= status.items()

    wait_until(lambda: read_lines("a") and read_lines("b"))
    network.set_connected("a", False)
    wait_until(lambda: has_manager_status(workers=1))
    Path("stage0").touch()
    wait_until(lambda: has_manager_status(computed=10))
    assert set(range(10)) <= set(read_integers("b"))
    network.set_connected("a", True)
    wait_until(lambda: has_manager_status(workers=2))

    network.set_connected("committer", False)
    Path("stage1").touch()
    wait_until(lambda: has_manager_status(waiting_for="the Committer", computed=10))
    network.set_connected("committer", True)
    wait_until(lambda: has_manager_status(computed=20))

    manager_key = json.loads(Path("join.json").read_text())["manager_key"]
    endpoints = ["tcp://10.77.0.1:7700", "tcp://10.77.0.2:7800"]
    unauthenticated_peer = sandbox.start_python(
        REPOSITORY / "tests/unauthenticated_peer.py",
        manager_key,
        *endpoints,
        **network.build_process_options("unauthenticated"),
    )
    assert unauthenticated_peer.assert_exit_status().out == "0\n"

    run.kill()
    Path("stage2").touch()
    resumed = sandbox.start_spits(
        "resume", "private/run", "--json", **network.build_process_options("manager")
    )
    wait_until(lambda: resumed.err.count(" joined with ") >= 2)  # or one could miss the run's end
    Path("stage3").touch()
    assert resumed.assert_exit_status().summary["result"] == "committer"
    assert read_integers("out.txt") == [3 * task for task in range(40)]
    for role in (committer, *workers):
        role.assert_exit_status()
    assert not Path("unpickled").exists()
    assert not Path("private/run/journal").exists()
