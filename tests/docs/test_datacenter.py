"""The manual's datacenter commands, on a small synthetic trace."""

import json
import re
import tomllib
from pathlib import Path

import polars as pl
import pytest

from tests.datacenter.clusters import FINISH, SCHEDULE, SUBMIT, format_task_event, write_trace
from tests.docs.code_blocks import get_code_block

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def synthetic_trace(sandbox):
    """Write 14 hours of 10-minute tasks that arrive every 5 minutes and never wait."""
    events = [
        (700 + 300 * job + delay, kind, job)
        for job in range(14 * 12)
        for delay, kind in ((0, SUBMIT), (0, SCHEDULE), (600, FINISH))
    ]
    write_trace(
        Path("clusterdata-2011-2"),
        [format_task_event(*event, memory=0.1) for event in sorted(events)],
    )


def parse_running_mean(process):
    return float(re.search(r"Running +([\d,.]+)", process.out)[1].replace(",", ""))


def test_run_built_in_trace_and_fitted_loads(sandbox):
    block = get_code_block("docs/apps/datacenter.md", "spits datacenter example")
    built_in, _, run, validate, _, fitted, settings = sandbox.run_each_line(block)
    assert 100_000 < parse_running_mean(built_in) < 150_000
    assert [parse_running_mean(process) for process in (run, validate, fitted)] == pytest.approx(
        [2] * 3, abs=0.2
    )
    assert pl.read_csv("out/replications.csv")["replication"].n_unique() == 10
    errors = json.loads(Path("out/validate.json").read_text())["errors"]
    assert errors["running"]["mean_error_share"] == 0
    assert tomllib.loads(settings.out)["load"]["machines"]["count"] == 12_500


def test_sweep_wait_decreases_with_machine_count(sandbox):
    sandbox.write_file("small.toml", get_code_block("docs/apps/datacenter.md", "# small.toml"))
    sandbox.start_shell(
        get_code_block("docs/apps/datacenter.md", "spits datacenter sweep")
    ).assert_exit_status()
    small_cluster_wait, large_cluster_wait = pl.read_csv("sweep/sweep.csv")["wait_s"]
    assert small_cluster_wait > large_cluster_wait


def test_validate_holdout_calibration_and_fitted_load(sandbox):
    for block, start in (
        (get_code_block("docs/benchmarks/datacenter-validation.md", "validate work"), "9h"),
        (get_code_block("docs/benchmarks/datacenter-validation.md", "--until 9h"), "5h"),
        (get_code_block("docs/benchmarks/datacenter-validation.md", "fit early"), "5h"),
    ):
        validate = sandbox.start_shell(block).assert_exit_status()
        assert f"from {start}00m to" in validate.out
        assert parse_running_mean(validate) == pytest.approx(2, abs=0.2)
