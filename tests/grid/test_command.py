"""The `spits grid` commands, with the examples of their documentation."""

import json
from pathlib import Path

import pytest

from spits_apps.grid.grid_loader import BUILT_IN_GRIDS, load_grid
from spits_apps.grid.replication import GridReplication
from spits_apps.grid.strategy_names import STRATEGY_NAMES, format_weights
from tests.app_simulation.in_process import make_command_runner
from tests.docs.code_blocks import get_code_block
from tests.grid.grids import TWO_CLUSTERS, format_swf_line


@pytest.fixture
def run_command(sandbox, monkeypatch, capsys):
    return make_command_runner("grid", monkeypatch, capsys)


def is_png(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.long
def test_compare_reproduces_tune_results_on_documented_grid(sandbox, run_command):
    sandbox.write_file("grid.toml", get_code_block("docs/apps/grid.md", "[[cluster]]"))
    arguments = "grid.toml --replications 3 --json -o out"
    tuning = json.loads(run_command(f"tune {arguments} --searches 1 --generations 1").out)
    weights = format_weights(tuning["weights"])
    comparison = json.loads(run_command(f"compare {arguments} --weights {weights}").out)
    turnarounds = {row["strategy"]: row["turnaround_hours"] for row in comparison["strategies"]}
    tuned_turnaround = tuning["tuned"]["turnaround_hours"]
    assert list(turnarounds.values()) == sorted(turnarounds.values())
    assert turnarounds.pop("combined") == tuned_turnaround
    assert set(turnarounds) == set(STRATEGY_NAMES)
    assert tuning["gain"] == pytest.approx(min(turnarounds.values()) - tuned_turnaround)
    assert read_json("out/compare.json") == comparison
    assert is_png("out/tune.png") and is_png("out/compare.png")


def test_run_notes_skipped_lines_missing_links_and_rejected_jobs(sandbox, run_command):
    name = "$\\frac{$ [red]"
    sandbox.write_file(
        "grid.toml", f"cluster = [{{name = '{name}', nodes = 1}}, {{name = 'b', nodes = 1}}]"
    )
    lines = [format_swf_line(0, 3600, site=1)] * 2
    lines += [format_swf_line(runtime=-1), format_swf_line(width=2, site=2)]
    sandbox.write_file("a.swf", "".join(lines))
    output = run_command("run grid.toml --log a.swf -o out")
    assert name in output.out and is_png("out/run.png")
    for note in ("Skipped 1 line", "No links connect", "no reachable cluster has enough nodes"):
        assert note in output.err
    report = read_json("out/run.json")
    assert (report["wait_hours"], report["turnaround_hours"], report["rejected"]) == (0.5, 1.5, 1)


def test_cluster_job_counts_exclude_warm_up(sandbox, run_command):
    sandbox.write_file("grid.toml", TWO_CLUSTERS)
    output = run_command("run grid.toml --replications 1 -o out")
    assert "400 jobs, the first 40 not measured" in output.out
    report = read_json("out/run.json")
    measured_job_count = sum(cluster["jobs"] for cluster in report["clusters"])
    assert measured_job_count == report["jobs"] - report["warm_up_jobs"]


@pytest.mark.parametrize("burst_times", [[85_500], [5_500] * 4 + [65_500, 75_500, 85_500, 95_500]])
def test_tune_on_bursty_log_notes_job_reuse_but_not_overload(sandbox, run_command, burst_times):
    lines = [format_swf_line(1000 * index) for index in range(100)]
    lines += [format_swf_line(submit_time, 20) for submit_time in burst_times] * 15
    sandbox.write_file("a.swf", "".join(lines))
    sandbox.write_file("grid.toml", 'load.log = "a.swf"\ncluster = [{name = "a", nodes = 1}]')
    notes = run_command("tune grid.toml --searches 1 --generations 1 --replications 1").err
    assert "search used the log's jobs" in notes and "queues grow" not in notes


def test_availability_prints_underflowing_value_and_no_interval_for_one_replication(run_command):
    flags = "--nodes 100000 --spares 10 --repair-lines 5 --mtbf 1000h --mttr 20h --failures 1000"
    text = run_command(f"availability {flags} --replications 1").out
    assert "9.4937e-216889" in text and "Simulated" in text and "interval" not in text


def test_availability_json_has_minimal_spares_for_fixed_repair_lines(run_command):
    flags = "--nodes 8 --repair-lines 1 --mtbf 1000h --replications 0 --json --target 0.99"
    mttr = '{kind = "lognormal", mean = "20h", stddev = "50h"}'
    report = json.loads(run_command(f"availability {flags} --mttr '{mttr}' -o out").out)
    assert report == read_json("out/availability.json")
    assert (report["spares"], report["exponential"], len(report["fewest"])) == (2, False, 1)
    metrics = [report[name] for name in ("availability", "mean_up_hours", "mean_down_hours")]
    assert metrics == pytest.approx([0.994629590, 4291.66667, 23.17246])


def test_availability_skips_simulation_above_node_limit(run_command):
    output = run_command("availability --nodes 300000 --mtbf 1000h --mttr 1h")
    assert "Exact" in output.out and "Simulated" not in output.out
    assert "too many to simulate" in output.err


@pytest.mark.parametrize("name", BUILT_IN_GRIDS)
def test_printed_example_matches_built_in_grid(sandbox, run_command, name):
    def compute_metrics(source):
        replication = GridReplication(load_grid(source, Path("a.swf")), (0,))
        return replication.evaluate_strategy({"fastest": 1}).overall

    sandbox.write_file("grid.toml", run_command(f"example {name}").out)
    lines = [format_swf_line(index, 900, site=index % 3) for index in range(60)]
    sandbox.write_file("a.swf", "".join(lines))
    metrics = compute_metrics("grid.toml")
    assert metrics == compute_metrics(name) and metrics["turnaround_hours"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("run nowhere.toml", "not a file or a built-in grid"),
        ("run sites", "Pass --log"),
        ("run --log nowhere.swf", "nowhere.swf: No such file"),
        ("run --strategy combined", "needs --weights"),
        ("run --strategy random --weights fastest=1", "not for random"),
        ("compare --weights fast=1", 'Did you mean "fastest"'),
        ("compare --weights fastest", "must be a number"),
        ("compare --replications 0", "--replications must be from 1"),
        ("tune --searches 0", "--searches must be from 1"),
        ("availability --nodes 0 --mtbf 9h --mttr 1h", "--nodes must be from 1"),
        ("availability --nodes 1 --mtbf 9 --mttr 1h", "Write it with a unit"),
        ("availability --nodes 1 --mtbf 9h --mttr {kind", "--mttr: write a distribution as"),
        ("availability --nodes 1 --mtbf 9h --mttr 1h --target 99.9", "below 1"),
        ("availability --nodes 1 --mtbf 9h --mttr 1h --replications -1", "0 for the exact"),
    ],
)
def test_invalid_arguments_raise_usage_error(run_command, arguments, expected_error):
    assert expected_error in run_command(arguments, exit_status=2).err
