"""Settings, synthetic workload generation, and fitting distributions to a workload."""

import dataclasses

import numpy as np
import polars as pl
import pytest

from spits import UsageError
from spits_apps.datacenter.distribution_fit import fit_settings
from spits_apps.datacenter.model import FITTED_MODEL, THESIS_MODEL
from spits_apps.datacenter.settings import parse_sweep_points, read_scenarios
from spits_apps.datacenter.workload import WorkloadMetadata
from spits_apps.datacenter.workload_generator import generate_workload
from tests.datacenter.clusters import build_workload, make_task
from tests.docs.code_blocks import read_page

LOAD_SETTINGS = """
until = "10h"
[load.machines]
count = 200
cpu = { kind = "sample", values = [0.5, 1] }
failure_gap = { kind = "exponential", mean = "1m" }
downtime = "30s"
satisfying_share = 0.3
[load.initial]
tasks = 1001
tasks_per_job = 10
cpu = 0.1
memory = 0.1
long_running_share = 1
[load.arriving]
job_gap = { kind = "exponential", mean = "4s" }
tasks_per_job = 2.5
priority = { kind = "sample", values = [0, 9] }
cpu = { kind = "lognormal", mean = 0.05, stddev = 0.05 }
memory = { kind = "uniform", low = 0, high = 0.2 }
correlation = 0.7
constrained_share = 0.2
anti_affinity_share = 0.1
finish_share = 0.6
duration = { kind = "exponential", mean = "5m" }
kill_after = "1m"
"""


@pytest.fixture
def read_scenario(tmp_path):
    def write_and_read(text, metadata=None, **overrides):
        path = tmp_path / "settings.toml"
        path.write_bytes(text.encode())
        return read_scenarios(metadata, path, [overrides])[0]

    return write_and_read


def sample_workload(scenario, seed=0):
    return generate_workload(scenario.load, scenario.end_seconds, np.random.default_rng(seed))


def assert_matches_load(workload):
    initial_tasks = workload.tasks.filter(submit=0)
    arriving_tasks = workload.tasks.filter(pl.col("submit") > 0)
    assert initial_tasks.height == 1001 and initial_tasks["duration"].is_infinite().all()
    assert workload.tasks["submit"].is_sorted() and workload.machine_count == 200
    will_finish = pl.col("duration").is_finite()
    assert arriving_tasks.select(
        tasks=pl.len(),
        cpu=pl.col("cpu").mean(),
        memory=pl.col("memory").mean(),
        correlation=pl.corr("cpu", "memory", method="spearman"),
        priority=pl.col("priority").mean(),
        constrained=(pl.col("constraint") >= 0).mean(),
        finishing=will_finish.mean(),
        duration=pl.col("duration").filter(will_finish).mean(),
        kill_after=(pl.col("killed_at") - pl.col("submit")).filter(~will_finish).mean(),
    ).row(0) == pytest.approx((22_500, 0.05, 0.1, 0.7, 4.5, 0.2, 0.6, 300, 60), rel=0.07)
    assert arriving_tasks["apart"].mean() == pytest.approx(0.1, abs=0.02)
    assert (np.bitwise_count(workload.eligible_machines).sum(axis=1) == 60).all()
    assert (~workload.machines["up"]).sum() == pytest.approx(600, rel=0.2)


def test_generated_workload_has_configured_means_and_correlation(read_scenario):
    assert_matches_load(sample_workload(read_scenario(LOAD_SETTINGS)))


def test_fitted_load_reproduces_workload_statistics(read_scenario):
    scenario = read_scenario(LOAD_SETTINGS)
    assert_matches_load(
        sample_workload(
            read_scenario(fit_settings(sample_workload(scenario), scenario.end_seconds)), seed=1
        )
    )


def test_fit_ignores_events_after_end_time():
    def fit_until_1000(killed_at, *extra_tasks):
        return fit_settings(
            build_workload([make_task(0, 100), make_task(700, killed_at=killed_at), *extra_tasks]),
            1000,
        )

    assert (
        fit_until_1000(1001)
        == fit_until_1000(5000, make_task(1200, memory=0.5))
        != fit_until_1000(999)
    )


def test_fit_preserves_actual_usage(read_scenario):
    scenario = read_scenario(
        fit_settings(
            build_workload([make_task(700, cpu=0.5, used_cpu=0.1, used_memory=0.75)]), 1000
        )
    )
    assert scenario.model == dataclasses.replace(THESIS_MODEL, cpu_usage=0.2, memory_usage=0.75)


def test_default_model_depends_on_usage_data_and_settings_override_only_their_keys(read_scenario):
    without_usage = WorkloadMetadata(5000, has_usage=False)
    with_usage = WorkloadMetadata(5000, has_usage=True)
    assert (
        read_scenario("", without_usage).model
        == read_scenario('defaults = "fitted"', with_usage).model
        == FITTED_MODEL
    )
    assert (
        read_scenario("", with_usage).model
        == read_scenario('defaults = "thesis"', without_usage).model
        == THESIS_MODEL
    )
    scenario = read_scenario(
        '\ufeffuntil = "1H"\r\n\r\n[model]\r\nlatency = "5ms"\r\n', without_usage
    )
    assert (scenario.end_seconds, scenario.model) == (
        4200,
        dataclasses.replace(FITTED_MODEL, latency=0.005),
    )


def test_settings_without_load_apply_to_built_in_cluster(read_scenario):
    load = read_scenario("", **{"load.machines.count": 10}).load
    assert (load.machines.count, load.initial.tasks) == (10, 144_000)


@pytest.mark.parametrize(
    "old_text, new_text, expected_pattern",
    [
        ("count =", "cuont =", '4: unknown key "cuont" in load.machines. Did you mean "count"'),
        ("count = 200", "count = 0", "4: .*count: 0 is not a whole number from 1"),
        ("tasks = 1001", "tasks = -1", "10: .*tasks: -1 is not a whole number from 0"),
        ('"10h"', "10", "2: until: .* is not a duration"),
        ('"10h"', '"9999d"', "2: until: .* is not from 1s to 366d"),
        ('"10h"', '"1h"\nwarm_up = "1h"', "3: the warm-up must be shorter than the run"),
        ('"10h"', '"1h"\nmodel.lower_share = 66', "3: .*share: 66 is not a number from 0 to 1"),
        ('"10h"', '"1h"\nmodel.pass_interval = "0s"', "3: .*pass_interval: '0s' is not from 1s"),
        (
            '"10h"',
            '"1h"\nmodel.priority_classes = [6, 2]',
            "3: .*priority_classes: expected the minimum",
        ),
        ('"10h"', '"1h"\nmodel.cpu_usage = [1, 1]', "3: .*cpu_usage: expected one share, or three"),
        ('"10h"', '"1h"\nmodel.cpu_usage = "1"', "3: .*cpu_usage: .* without quotes"),
        ('mean = "4s"', 'mean = "1ms"', "16: .*90,001,001 tasks, above the limit"),
        ('{ kind = "exponential", mean = "4s" }', '"0s"', "16: .*above the limit"),
        ('mean = "1m"', 'mean = "1ms"', "6: .*machine failures, above the limit"),
        ('downtime = "30s"', "", "3: .*both failure_gap and downtime"),
        ('kill_after = "1m"', "", '24: .*needs "kill_after"'),
        ('kill_after = "1m"', 'warm_up = "1m"', "26: .*Put warm_up at the top"),
        ("long_running_share = 1", "", '9: .*"duration" is missing in load.initial'),
        ("[0, 9]", "[0, 100]", "18: .*priority must be from 0 to 11"),
    ],
)
def test_invalid_setting_is_reported_with_line_number(
    read_scenario, old_text, new_text, expected_pattern
):
    with pytest.raises(UsageError, match=f"settings.toml, line {expected_pattern}"):
        read_scenario(LOAD_SETTINGS.replace(old_text, new_text))


@pytest.mark.parametrize(
    "overrides, expected_pattern",
    [
        ({"load.machines.count": 0}, "^With load.machines.count=0: "),
        ({"laod.machines.count": 9}, '^With laod.machines.count=9: unknown key "laod"'),
        ({"until": "300d"}, "toml, line 16: with until=300d, the load generates about"),
    ],
)
def test_error_in_override_is_not_attributed_to_settings_file(
    read_scenario, overrides, expected_pattern
):
    with pytest.raises(UsageError, match=expected_pattern):
        read_scenario(LOAD_SETTINGS.replace('"4s"', '"2s"'), **overrides)


def test_sweep_points_are_cartesian_product():
    assert parse_sweep_points(["model.latency=0s, 1s", "model.priority_classes=[1,6],[2,6]"]) == [
        {"model.latency": latency, "model.priority_classes": classes}
        for latency in ("0s", "1s")
        for classes in ([1, 6], [2, 6])
    ]
    for vary_arguments, expected_message in [
        (["until"], "expected a key and its values"),
        (["a=1", "a=2"], "names a twice"),
        ([f"{key}=1,2,3,4,5,6,7" for key in "abcdefghijkl"], "at most 10,000 combinations"),
    ]:
        with pytest.raises(UsageError, match=expected_message):
            parse_sweep_points(vary_arguments)


@pytest.mark.parametrize("column_index, expected_model", [(1, FITTED_MODEL), (2, THESIS_MODEL)])
def test_documented_model_defaults_match_code(read_scenario, column_index, expected_model):
    page = read_page("docs/apps/datacenter.md")
    table = page.split("| `[model]` |")[1].split("\n\n")[0].replace("`", "").splitlines()[2:]
    rows = [row.strip("|").split("|") for row in table]
    assert len(rows) == len(dataclasses.fields(expected_model))
    assert (
        read_scenario(
            "[model]\n" + "\n".join(f"{row[0]}={row[column_index]}" for row in rows)
        ).model
        == expected_model
    )
