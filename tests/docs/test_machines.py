"""Multi-machine examples. Each machine is a directory in one private network namespace."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from tests.docs.code_blocks import get_code_block
from tests.processes import ISOLATED, read_lines, wait_until

TASK_COUNT = 50 * os.cpu_count()  # leaves tasks for the last Worker to join
JOB_SOURCE = f"""
disable_batching()
ROOT = os.environ["SPITS_TEST_SANDBOX"]

class Job(SumJob):
    size = {TASK_COUNT}
    def work(self, task):
        append_line(ROOT + "/working", os.environ.get("MACHINE", "local"))
        wait_for_file(ROOT + "/gate")
        return task
    def finish(self):
        return f"{{super().finish()}} on {{os.environ.get('MACHINE', 'local')}}"
"""
SCP_STUB = """
    [ "$1" = -p ] && mkdir -p "../${3%:}" && cp -p "$2" "../${3%:}"
"""
SSH_STUB = """
    if [ "$1" = -f ]; then shift; "$0" "$@" & exit; fi
    export MACHINE=$1 && cd "../$1" && shift && exec sh -c "$*"
"""
SBATCH_STUB = """
    until [ "$1" = --wrap ]; do shift; done
    MACHINE=slurm sh -c "$2" &
"""


class FakeCluster:
    def __init__(self, sandbox, prefix):
        self.sandbox, self.prefix = sandbox, prefix

    def start_shell(self, script, **options):
        return self.sandbox.start_shell(script, prefix=self.prefix, **options)

    def start_run(self, line="spits run job.py --dir run --listen 0.0.0.0:7700 --workers 0"):
        self.run = self.start_shell(line)
        wait_until(lambda: Path("run/join.json").exists() or self.run.poll() is not None)
        assert self.run.poll() is None, self.run.err

    def assert_job_completed_by(self, *workers, committer="local"):
        wait_until(lambda: set(read_lines("../working")) == set(workers))
        Path("../gate").touch()
        assert self.run.assert_exit_status().out == f"{sum(range(TASK_COUNT))} on {committer}\n"


@pytest.fixture
def cluster(sandbox):
    """Isolate the network, because the examples listen on fixed ports of every address."""
    if sandbox.start_process("true", prefix=ISOLATED).wait():
        pytest.skip("needs network namespaces")
    sandbox.write_job(JOB_SOURCE)
    for name, script in {"scp": SCP_STUB, "ssh": SSH_STUB, "sbatch": SBATCH_STUB}.items():
        sandbox.install_stub(name, script)
    network = sandbox.start_shell("echo up && exec tail -f /dev/null", prefix=ISOLATED)
    wait_until(lambda: network.out)
    yield FakeCluster(sandbox, ("nsenter", "-t", str(network.pid), "-n"))
    network.kill()


def test_remote_worker(cluster):
    run, join = get_code_block("docs/how-to/multiple-machines.md", "ssh node2").splitlines()
    cluster.start_run(run)
    worker = cluster.start_shell(join)
    cluster.assert_job_completed_by("local", "node2")
    worker.assert_exit_status()


def test_remote_committer(cluster):
    run, join = get_code_block(
        "docs/how-to/multiple-machines.md", "--remote-committer"
    ).splitlines()
    cluster.start_run(run)
    Path("../node2").mkdir()
    shutil.copy("run/join.json", "../node2")
    committer = cluster.start_shell(join, cwd="../node2", env=os.environ | {"MACHINE": "node2"})
    cluster.assert_job_completed_by("local", committer="node2")
    committer.assert_exit_status()
    assert Path("../node2/journal").is_dir() and not Path("run/journal").exists()


@pytest.mark.long
def test_slurm_ssh_and_kubernetes_workers_join_one_run(cluster, tmp_path):
    cluster.start_run()
    cluster.start_shell(
        get_code_block("docs/how-to/existing-clusters.md", "sbatch")
    ).assert_exit_status()
    cluster.start_shell(
        get_code_block("docs/how-to/existing-clusters.md", "for host in")
    ).assert_exit_status()

    pod = yaml.safe_load(get_code_block("docs/how-to/existing-clusters.md", "kind: Job"))["spec"][
        "template"
    ]["spec"]
    [volume], [container] = pod["volumes"], pod["containers"]
    [mount] = container["volumeMounts"]
    assert (mount["name"], volume["secret"]) == (volume["name"], {"secretName": "spits-join"})
    (secret := tmp_path / "secret").mkdir()
    shutil.copy("run/join.json", secret)
    command = " ".join(container["command"]).replace(f" {mount['mountPath']}/", f" {secret}/")
    worker = cluster.start_shell(command, cwd=tmp_path, env=os.environ | {"MACHINE": "pod"})

    cluster.assert_job_completed_by("slurm", "node1", "node2", "node3", "pod")
    worker.assert_exit_status()
    assert Path("../node3/worker.log").read_text()
