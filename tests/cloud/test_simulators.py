"""Both simulators in the fake region, whose instances have only the requested packages."""

from pathlib import Path

import pytest

from spits_apps.datacenter.trace.prepare import prepare_workload
from tests.cloud.fake_region import poll_until, wait_for_exit
from tests.datacenter.clusters import FINISH, SCHEDULE, SUBMIT, format_task_event, write_trace
from tests.grid.grids import TWO_CLUSTERS


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("job", "chart"),
    [
        ("grid compare input/grid.toml", "compare.png"),
        ("datacenter validate input", "validation.png"),
    ],
    ids=["grid", "datacenter"],
)
def test_cloud_run_matches_local_stdout_and_files(client, job, chart):
    write_trace(
        Path("trace"),
        [
            format_task_event(700, SUBMIT),
            format_task_event(710, SCHEDULE),
            format_task_event(1600, FINISH),
        ],
    )
    prepare_workload(Path("trace"), Path("input"))
    client.sandbox.write_file("input/grid.toml", TWO_CLUSTERS)
    arguments = [*job.split(), "--replications", 2, "-o"]
    local = client.sandbox.start_spits(*arguments, "local", "--workers", 1).assert_exit_status()
    client.deploy_stacks()
    client.region.start_lambda()
    command = client.start_job(*arguments, "out")
    assert wait_for_exit(command).out == local.out
    assert read_files("out") == read_files("local") and chart in read_files("out")
    [worker] = client.region.list_launched("worker")
    poll_until(lambda: worker.ended_by)
    assert "numba" in worker.packages and "matplotlib" not in worker.packages
