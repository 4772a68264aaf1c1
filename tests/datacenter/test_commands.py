"""The `spits datacenter` commands, including examples from the manual."""

import json
import re
from pathlib import Path

import polars as pl
import pytest

from spits_apps.datacenter.model import FITTED_MODEL
from tests.app_simulation.in_process import make_command_runner
from tests.datacenter.clusters import (
    FINISH,
    KILL,
    SCHEDULE,
    SUBMIT,
    format_task_event,
    write_trace,
)
from tests.docs.code_blocks import get_code_block


@pytest.fixture
def run_datacenter(sandbox, monkeypatch, capsys):
    return make_command_runner("datacenter", monkeypatch, capsys)


@pytest.fixture
def prepared_workload(run_datacenter):
    """Create the workload `work`. Its first task waits 400 s in the trace, and 0 s if simulated."""
    events = [
        format_task_event(700, SUBMIT),
        format_task_event(800, SUBMIT, job=2, memory=0.9),
        format_task_event(1100, SCHEDULE),
        format_task_event(1600, FINISH),
        format_task_event(2000, KILL, job=2),
    ]
    write_trace(Path("trace"), events)
    assert json.loads(run_datacenter("prepare trace -o work --json").out)["tasks"] == 2


@pytest.mark.long
def test_run_writes_series_of_prepared_trace(sandbox, prepared_workload):
    command = "datacenter run work -o out --replications 2 --json --workers 1"
    summary = sandbox.start_spits(*command.split()).assert_exit_status().summary
    assert summary == json.loads(Path("out/run.json").read_text())
    assert Path("out/series.csv").read_text().splitlines() == [
        "t_end_s,running,pending,finish,evict",
        "600,0.0,0.0,0.0,0.0",
        "1050,1.0,1.0,0.0,0.0",
        "1500,0.0,1.0,1.0,0.0",
        "1950,0.0,1.0,0.0,0.0",
        "2400,0.0,0.0,0.0,0.0",
    ]
    assert (summary["pending"], summary["pending_ci"]) == (0.75, 0)
    assert (summary["wait_unconstrained_s"], summary["wait_constrained_s"]) == (0, None)
    assert all(Path(f"out/{name}.png").read_bytes()[1:4] == b"PNG" for name in ("series", "waits"))


def test_validate_compares_whole_intervals(run_datacenter, prepared_workload):
    text = run_datacenter("validate work -o out --replications 1").out
    document = json.loads(Path("out/validate.json").read_text())
    assert (document["end_s"], document["wait_s"], document["wait_observed_s"]) == (1950, 0, 400)
    # The running counts are 1, 0, 0 in the simulation and 0, 1, 0 in the trace.
    assert document["errors"]["running"]["mean_error_share"] == pytest.approx(2)
    assert document["errors"]["evict"]["mean_error_share"] is None
    assert re.search(r"Running .* 200\.0% +1\.4%", text)
    assert pl.read_csv("out/validation.csv")["pending_observed"].to_list() == [0, 2, 1, 1]


def test_warns_about_oversized_tasks_and_time_past_trace_end(run_datacenter, prepared_workload):
    def get_warnings(command):
        return run_datacenter(f"{command} --replications 1").err

    Path("whole.toml").write_text("model.usable_memory = 0.9")
    assert not get_warnings("run work --config whole.toml --until 30m")
    run_warnings = get_warnings("run work --until 31m")
    assert "The trace ends after 23m20s" in run_warnings
    assert re.search(
        rf"50% of the tasks fit no machine.* {FITTED_MODEL.usable_memory} of its memory",
        run_warnings,
    )
    sweep_warnings = get_warnings("sweep work --vary model.usable_memory=1,0.1")
    assert re.search(r"100% of the tasks in one combination.* 0\.1 of its memory", sweep_warnings)


def test_documented_load_and_sweep_example(run_datacenter):
    Path("small.toml").write_text(get_code_block("docs/apps/datacenter.md", "# small.toml"))
    command = get_code_block("docs/apps/datacenter.md", "sweep small.toml").removeprefix(
        "spits datacenter"
    )
    small_cluster, large_cluster = json.loads(run_datacenter(f"{command} --json").out)["points"]
    assert (
        small_cluster["wait_s"] - small_cluster["wait_s_ci"]
        > large_cluster["wait_s"] + large_cluster["wait_s_ci"]
    )
    assert small_cluster["running_ci"] > 0
    assert pl.read_csv("sweep/sweep.csv")["pending"].round(2).to_list() == [
        round(point["pending"], 2) for point in (small_cluster, large_cluster)
    ]


def test_example_settings_equal_built_in_cluster(run_datacenter):
    Path("example.toml").write_text(run_datacenter("example").out)
    options = "--until 450s --replications 1 --json"
    built_in = json.loads(run_datacenter(f"run {options}").out)
    assert built_in == json.loads(run_datacenter(f"run example.toml {options}").out)
    assert 100_000 < built_in["running"] < 150_000 and built_in["running_ci"] is None


def test_invalid_usage_is_rejected_before_simulating(run_datacenter, prepared_workload):
    run_datacenter("fit work -o fitted.toml")
    Path("empty.toml").touch()
    for command, expected_message in [
        ("run empty.toml", "empty.toml has no settings"),
        ("prepare trace -o out --until 1m", "no events before --until"),
        ("run trace", "trace is not a workload"),
        ("run nowhere", "nowhere does not exist"),
        ("run work --config fitted.toml", "not both"),
        ("sweep work --vary load.machines.count=5,10", "not both"),
        ("sweep work --vary latency=1s,2s", "in full, as model.latency"),
        ("prepare trace/task_events -o out", "contains part files directly"),
        ("run work --replications 0", "replications must be"),
        ("run work --warm-up 5h", "warm-up must be shorter than the run"),
        ("run work --until 366d --replications 1000", "result rows, above the limit"),
        ("run work -o fitted.toml", "fitted.toml: File exists"),
        ("run work --seed=-1", "--seed must not be negative"),
        ("validate work --warm-up 1360s", "no whole interval"),
        ("sweep work --vary model.latncy=1s", 'Did you mean "latency"'),
        ("fit work -o fitted.toml", "fitted.toml exists"),
        ("prepare work -o out", "task_events has no part-00000"),
    ]:
        assert expected_message in run_datacenter(command, exit_status=2).err
