"""Behavior that the simulators' commands inherit from `SimulationJob` and `spits.Job`."""

import json
from pathlib import Path

import pytest

from spits import JobFailed, Output, UsageError
from spits_apps.grid.grid_loader import load_grid
from spits_apps.grid.jobs import GridRun
from tests.datacenter.clusters import ONE_TASK_LOAD
from tests.grid.grids import TWO_CLUSTERS


@pytest.mark.long
def test_resume_after_output_directory_error_writes_files_and_prints_report(sandbox):
    sandbox.write_file("out", "a file, not a directory")
    cluster_options = "--nodes 4 --mtbf 100h --mttr 10h --failures 1000 --replications 2"
    command = f"grid availability {cluster_options} -o out --dir run --workers 1"
    sandbox.start_spits(*command.split()).assert_usage_error(
        "Cannot write in the directory", "out: File exists"
    )
    Path("out").unlink()
    resumed = sandbox.start_spits("resume", "run").assert_exit_status()
    assert resumed.out.startswith("4 nodes, 0 hot spares") and "Simulated, 95%" in resumed.out
    assert "GridAvailability done: 2/2 tasks" in resumed.err
    assert sandbox.start_resume().assert_exit_status().summary == json.loads(
        Path("out/availability.json").read_text()
    )


@pytest.mark.long
def test_usage_error_from_simulation_is_printed_once(sandbox):
    sandbox.write_file("grid.toml", TWO_CLUSTERS.replace("jobs = 400", "width = 17"))
    command = sandbox.start_spits("grid", "compare", "grid.toml", "--workers", 1)
    command.assert_usage_error("No job fits")
    assert command.err.count("No job fits") == 1


def test_unwritable_output_directory_is_rejected_before_simulating(tmp_path, monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError(13, "Permission denied")

    # File modes cannot cause this error if the tests run as root.
    monkeypatch.setattr("tempfile.TemporaryFile", raise_permission_error)
    with pytest.raises(UsageError, match=r"Cannot write in .*: Permission denied"):
        GridRun(load_grid(), {"fastest": {"fastest": 1}}, 1, 0, Output(tmp_path)).begin()


def test_finish_raises_if_any_task_failed():
    job = GridRun(load_grid(), {"fastest": {"fastest": 1}}, replication_count=2, seed=0)
    job.begin()
    job.commit(job.tasks()[0], "a result")
    with pytest.raises(JobFailed, match=r"1 task failed.*--allow-failures"):
        job.finish()


@pytest.mark.long
def test_estimate_of_simulation_job_writes_no_output(aws, sandbox):
    sandbox.write_file(
        "fleet.toml", 'region = "us-east-1"\ninstances = 2\ntypes = ["c5.*"]\nmax_cost = 9'
    )
    sandbox.write_file("load.toml", ONE_TASK_LOAD)
    command = (
        "estimate --config fleet.toml --sample-time 1s --json -- datacenter run load.toml -o out"
    )
    assert sandbox.start_spits(*command.split()).assert_exit_status().summary["tasks"] == 5
    assert not Path("out").exists()
