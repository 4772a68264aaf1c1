"""Real Dask and Ray clusters run in a network namespace with nothing but loopback."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spits
from spits_apps.pi import Pi
from tests.docs.code_blocks import get_code_block
from tests.processes import ISOLATED, read_lines, read_status, wait_until

JOB_SOURCE = """
from factor import FACTOR

class ScaledSumJob(SumJob):
    unit, size, speculate = "points", 40, False
    def work(self, task):
        if task == 7 and create_once("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if task == 30:
            append_line("waiting", os.getpid())
            wait_for_file("gate")
        if task == 35 and not os.path.exists("fixed"):
            raise ValueError("injected failure")
        append_line("ran", task)
        spits.count(2)
        return FACTOR * task
"""
CLUSTER_SCRIPTS = {
    "dask://127.0.0.1:8786": """
import time
from distributed import LocalCluster
if __name__ == "__main__":
    options = {"scheduler_port": 8786, "dashboard_address": None}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, **options)
    print("ready", flush=True)
    time.sleep(600)
""",
    "ray://127.0.0.1:10001": """
import os, subprocess, sys, time
ray = os.path.join(os.path.dirname(sys.executable), "ray")
options = "--num-cpus=2 --node-ip-address=127.0.0.1 --ray-client-server-port=10001"
options += " --include-dashboard=false --disable-usage-stats --object-store-memory=100000000"
subprocess.run([ray, "start", "--head", *options.split()], check=True, stdout=sys.stderr)
print("ready", flush=True)
time.sleep(600)
""",
}
EXAMPLES = get_code_block("docs/how-to/existing-clusters.md", "--engine").replace(
    "HOST", "127.0.0.1"
)
*JOB_EXAMPLES, NCRS_EXAMPLE = EXAMPLES.replace("PORT", "8786").splitlines()


@pytest.fixture
def cluster(request, sandbox, tmp_path_factory, monkeypatch):
    """Yield a cluster's URL, and the options that start a command in its network namespace."""
    pytest.importorskip("ray" if request.param.startswith("ray:") else "distributed")
    if sandbox.start_python("-c", "", prefix=ISOLATED).wait():
        pytest.skip("needs network namespaces")
    sandbox.write_file("cluster.py", CLUSTER_SCRIPTS[request.param])
    short_tmpdir = Path(f"/tmp/spits-test-{os.getpid()}")  # Ray's sockets need a short path
    short_tmpdir.symlink_to(tmp_path_factory.mktemp("engine"))
    monkeypatch.setenv("TMPDIR", str(short_tmpdir))
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # with it, Ray's proxy is unreliable
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
    try:
        cluster_process = sandbox.start_python("cluster.py", prefix=ISOLATED)
        wait_until(lambda: cluster_process.out or cluster_process.poll() is not None, 120)
        assert cluster_process.out, cluster_process.err
        yield request.param, {"prefix": ("nsenter", "-t", str(cluster_process.pid), "-n")}
    finally:
        wait_until(lambda: sandbox.kill_all() or not sandbox.list_processes())
        short_tmpdir.unlink()


@pytest.mark.long
@pytest.mark.parametrize("cluster", CLUSTER_SCRIPTS, indirect=True)
def test_retries_journal_and_resume_work_on_a_cluster(sandbox, cluster):
    url, in_namespace = cluster
    sandbox.write_job(JOB_SOURCE)
    sandbox.write_file("factor.py", "FACTOR = 2")
    command = sandbox.start_run("--engine", url, **in_namespace)
    wait_until(
        lambda: (read_status()["computed"] and read_lines("waiting")) or command.poll() is not None,
        120,
    )
    assert command.poll() is None, command.err
    assert not command.find_child_processes("worker.slot_main"), command.err
    command.kill()
    Path("gate").touch()
    resumed = sandbox.start_resume(**in_namespace).assert_exit_status(1)
    assert "ValueError: injected failure" in resumed.err
    Path("fixed").touch()
    Path("ran").unlink()
    summary = sandbox.start_resume(**in_namespace).assert_exit_status().summary
    assert (summary["result"], summary["units"], read_lines("ran")) == (2 * 780, 80, ["35"])

    sandbox.write_file("factor.py", "FACTOR = 3")
    examples_by_url = dict(zip(CLUSTER_SCRIPTS, JOB_EXAMPLES, strict=True))
    second_run = sandbox.start_shell(examples_by_url[url], **in_namespace)
    assert second_run.assert_exit_status().out == f"{3 * 780}\n"


@pytest.mark.parametrize("cluster", [*CLUSTER_SCRIPTS][:1], indirect=True)
@pytest.mark.long
def test_ncrs_output_on_dask_equals_local_output(sandbox, cluster):
    pytest.importorskip("segyio")
    from spits_apps.ncrs.synthetic import Plane, Survey

    _, in_namespace = cluster
    Survey(events=(Plane(300, 6),), midpoint_count=7, sample_count=120).write_segy(Path("line.sgy"))
    sandbox.start_spits("ncrs", "line.sgy", "-o", "expected").assert_exit_status()
    sandbox.start_shell(NCRS_EXAMPLE, **in_namespace).assert_exit_status()
    for name in ("stack", "coherence", "velocity", "angle", "curvature"):
        assert Path(f"expected/{name}.sgy").read_bytes() == Path(f"out/{name}.sgy").read_bytes()


@pytest.mark.long
def test_any_executor_is_accepted_as_an_engine(sandbox):
    expected = spits.run(Pi(blocks=20, size=1000), workers=1)
    with ThreadPoolExecutor(3) as thread_pool, spits.Executor(2) as process_pool:
        for engine in (thread_pool, process_pool):
            assert spits.run(Pi(blocks=20, size=1000), engine=engine) == expected
        assert list(spits.map(abs, range(-999, 0), engine=thread_pool)) == list(range(999, 0, -1))
    with pytest.raises(spits.JobFailed, match="after shutdown"):
        spits.run(Pi(), engine=thread_pool)
    with pytest.raises(spits.UsageError, match="get_executor"):
        spits.run(Pi(), engine=sys)
    with pytest.raises(spits.UsageError, match="dask://HOST:PORT"):
        spits.run(Pi(), engine="tcp://host:1")
