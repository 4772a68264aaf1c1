"""The engine against worked examples, closed-form results and reference cost functions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits import UsageError
from spits_apps.grid.engine import ABANDONED, DONE, REJECTED
from spits_apps.grid.grid_loader import load_grid
from spits_apps.grid.outages import NODE_LOST, NODE_REPLACED, NODE_RESTORED
from spits_apps.grid.replication import GridReplication
from spits_apps.grid.results import StrategyResults
from spits_apps.grid.strategy_names import STRATEGY_NAMES
from tests.grid.grids import TWO_CLUSTERS, format_swf_line, load_grid_text, simulate_jobs

CREATOR_WEIGHTS = {"creator": 1}
JOB_RESULT_FIELDS = ["wait_seconds", "end_time", "abort_count"]


def test_wide_job_blocks_later_jobs_in_queue():
    jobs = [{"work": 10}, {"submit_time": 1, "work": 8, "width": 2}, {"submit_time": 2, "work": 2}]
    state = simulate_jobs(jobs, [{"node_count": 2, "node_power": 2}], CREATOR_WEIGHTS)
    assert state.jobs["wait_seconds"].tolist() == [0, 4, 5]
    assert state.jobs["end_time"].tolist() == [5, 7, 8]


def test_aborted_job_restarts_at_front_of_queue_after_repair():
    jobs = [{"work": 20, "width": 2}, {"submit_time": 1, "work": 2, "width": 2}]
    node_events = [(4, 1, NODE_LOST), (7, 1, NODE_RESTORED)]
    state = simulate_jobs(jobs, [{"node_count": 2}], CREATOR_WEIGHTS, node_events)
    assert state.jobs[JOB_RESULT_FIELDS].tolist() == [(3, 17, 1), (16, 18, 0)]
    counters = state.clusters[["used_node_seconds", "lost_node_seconds", "abort_count"]]
    assert counters.tolist() == [(30, 8, 1)]


def test_spare_restarts_job_immediately_and_idle_node_failure_aborts_nothing():
    node_events = [(2, 1, NODE_REPLACED), (4, 0, NODE_REPLACED)]
    state = simulate_jobs([{"work": 10}], [{"node_count": 2}], CREATOR_WEIGHTS, node_events)
    assert state.jobs[JOB_RESULT_FIELDS].tolist() == [(0, 14, 1)]


def test_job_is_abandoned_after_max_attempts():
    node_events = [(time, 0, NODE_REPLACED) for time in (1, 2, 3)]
    clusters = [{"node_count": 1}]
    state = simulate_jobs([{"work": 10}], clusters, CREATOR_WEIGHTS, node_events, max_attempts=2)
    assert state.jobs[["state", "end_time"]].tolist() == [(ABANDONED, 2)]


def test_requeue_anywhere_places_aborted_job_again():
    clusters = [{"node_count": 1}, {"node_count": 1}]
    weights = {"free-nodes": 1, "creator": 0.001}
    node_events = [(4, 0, NODE_LOST)]
    state = simulate_jobs([{"work": 10}], clusters, weights, node_events, requeue_anywhere=True)
    assert state.jobs[["cluster_index", "end_time"]].tolist() == [(1, 14)]


def test_both_transfers_take_time_and_small_or_unreachable_clusters_are_ineligible():
    clusters = [{"node_count": 1}, {"node_count": 2}, {"node_count": 8}]
    seconds_per_mb = [[0, 2, np.inf], [2, 0, np.inf], [np.inf, np.inf, 0]]
    jobs = [{"work": 20, "width": 2, "input_mb": 3, "output_mb": 1}, {"work": 1, "width": 3}]
    state = simulate_jobs(jobs, clusters, {"least-width": 1}, seconds_per_mb=seconds_per_mb)
    remote_job, oversized_job = state.jobs
    assert (remote_job["cluster_index"], remote_job["wait_seconds"]) == (1, 0)
    assert remote_job["end_time"] == 6 + 10 + 2
    assert oversized_job["state"] == REJECTED


@pytest.mark.parametrize("strategy", ["random", "least-risk"])
def test_random_placement_and_tie_breaking_are_uniform(strategy):
    jobs = [{"submit_time": index, "work": 0.5} for index in range(6000)]
    clusters = [{"node_count": 1}, {"node_count": 5}, {"node_count": 9}]
    state = simulate_jobs(jobs, clusters, {strategy: 1})
    assert np.bincount(state.jobs["cluster_index"]) == pytest.approx([2000] * 3, rel=0.06)


def compute_reference_costs(job, cluster, cluster_index, placed_jobs, seconds_per_mb):
    """Return each strategy's cost, computed directly from the previously `placed_jobs`."""
    now, node_count, node_power = job["submit_time"], cluster["node_count"], cluster["node_power"]
    local_jobs = [other for other in placed_jobs if other["cluster_index"] == cluster_index]
    queued = [other for other in local_jobs if other["start_time"] > now]
    running = [other for other in local_jobs if other["start_time"] <= now < other["stop_time"]]
    runtime = job["work"] / (job["width"] * node_power)
    transfer_seconds = (job["input_mb"] + job["output_mb"]) * seconds_per_mb
    backlog = sum((other["stop_time"] - now) * other["width"] for other in running)
    backlog += sum((other["stop_time"] - other["start_time"]) * other["width"] for other in queued)
    total_work = job["work"] + sum(other["work"] for other in queued)
    return {
        "fastest": runtime + transfer_seconds + backlog / node_count,
        "creator": 1 if cluster_index == job["origin"] else 100,
        "least-risk": runtime * job["width"] / cluster["mtbf"],
        "free-nodes": job["width"] / (node_count - sum(other["width"] for other in running) + 1),
        "least-work": total_work / node_count,
        "least-time": total_work / (node_count * node_power),
        "least-width": (job["width"] + sum(other["width"] for other in queued)) / node_count,
    }


@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.dictionaries(
        st.sampled_from(STRATEGY_NAMES[1:]), st.floats(0.01, 9), min_size=1, max_size=3
    ),
)
def test_every_job_is_placed_on_cluster_with_lowest_weighted_cost(seed, weights):
    rng = np.random.default_rng(seed)
    clusters = [
        {
            "node_count": rng.integers(3, 9),
            "node_power": rng.uniform(0.5, 2),
            "mtbf": rng.uniform(1, 50),
        }
        for _ in range(3)
    ]
    seconds_per_mb = rng.uniform(0, 1, (3, 3)) * (1 - np.eye(3))
    jobs = [
        {"submit_time": submit_time, "work": rng.exponential(15), "width": rng.integers(1, 4)}
        | {"origin": rng.integers(3), "input_mb": rng.random(), "output_mb": rng.random()}
        for submit_time in rng.exponential(1, 40).cumsum()
    ]
    state = simulate_jobs(jobs, clusters, weights, seconds_per_mb=seconds_per_mb)
    placed_jobs = []
    for job, record in zip(jobs, state.jobs, strict=True):
        total_costs = []
        for index, cluster in enumerate(clusters):
            transfer_rate = seconds_per_mb[job["origin"], index]
            costs = compute_reference_costs(job, cluster, index, placed_jobs, transfer_rate)
            total_costs.append(sum(weight * costs[name] for name, weight in weights.items()))
        cluster_index, start_time = record["cluster_index"], record["state_entry_time"]
        assert total_costs[cluster_index] == pytest.approx(min(total_costs))
        stop_time = start_time + job["work"] / job["width"] / clusters[cluster_index]["node_power"]
        placed_jobs.append(
            job | {"cluster_index": cluster_index, "start_time": start_time, "stop_time": stop_time}
        )


@pytest.mark.parametrize("requeue", ["same", "anywhere"])
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_jobs_nodes_and_work_are_conserved_under_failures(tmp_path, strategy, requeue):
    load_table = '[load]\nwarm_up = 0\nwidth = { kind = "uniform", low = 0, high = 4 }'
    text = f'requeue = "{requeue}"\n' + TWO_CLUSTERS.replace("[load]", load_table)
    replication = GridReplication(load_grid_text(tmp_path, text.replace("100h", "40h")), (1,))
    replication.engine_config = replication.engine_config._replace(measurement_end=np.inf)
    state = replication.simulate_strategy({strategy: 1})
    jobs, clusters = state.jobs, state.clusters
    assert (jobs["state"] == DONE).all()
    assert jobs["abort_count"].sum() == clusters["abort_count"].sum() > 0
    assert not clusters["busy_node_count"].any() and not clusters["queued_width"].any()
    useful_node_seconds = clusters["used_node_seconds"] - clusters["lost_node_seconds"]
    expected_work = np.bincount(jobs["cluster_index"], jobs["work"], 2)
    assert useful_node_seconds * clusters["node_power"] == pytest.approx(expected_work)
    for cluster_index, node_count in enumerate(clusters["node_count"]):
        local_jobs = jobs[jobs["cluster_index"] == cluster_index]
        start_times, end_times = local_jobs["state_entry_time"], local_jobs["end_time"]
        is_concurrent = (start_times <= start_times[:, None]) & (start_times[:, None] < end_times)
        assert (is_concurrent @ local_jobs["width"] <= node_count).all()


def run_replications(grid, replication_count, weights=CREATOR_WEIGHTS):
    replications = (GridReplication(grid, (0, index)) for index in range(replication_count))
    return StrategyResults([replication.evaluate_strategy(weights) for replication in replications])


@pytest.mark.parametrize(("node_count", "load"), [(1, 0.5), (4, 0.7), (16, 0.85)])
def test_single_reliable_cluster_matches_mmc_queue(tmp_path, node_count, load):
    text = f"""
        load = {{ jobs = 50000, offered = {load}, runtime = {{kind = "exponential", mean = "1h"}} }}
        cluster = [{{ name = "a", nodes = {node_count} }}]
    """
    erlangs = node_count * load
    all_busy_weight = erlangs**node_count / math.factorial(node_count) / (1 - load)
    some_idle_weight = sum(erlangs**count / math.factorial(count) for count in range(node_count))
    erlang_c = all_busy_weight / (all_busy_weight + some_idle_weight)
    drain_rate = node_count * (1 - load)
    expected_metrics = {
        "wait_hours": erlang_c / drain_rate,
        "wait_p95_hours": math.log(erlang_c / 0.05) / drain_rate,
        "turnaround_hours": erlang_c / drain_rate + 1,
        "utilisation": load,
    }
    results = run_replications(load_grid_text(tmp_path, text), 12)
    estimates = results.estimate_overall_metrics()
    for name, expected in expected_metrics.items():
        assert estimates[name].contains_value(expected), name
        assert estimates[name].half_width < 0.08 * expected, name
    assert not results.is_overloaded()


def test_abort_rate_is_proportional_to_job_width(tmp_path):
    """With restarts at rate f, a run of length t takes (exp(f t) - 1) / f."""
    text = """
        load = { jobs = 2000, interarrival = "40h", runtime = "2h", width = 4, warm_up = 0 }
        cluster = [{ name = "a", nodes = 4, spares = 9, mtbf = "20h", mttr = "1m" }]
    """
    estimates = run_replications(load_grid_text(tmp_path, text), 10).estimate_overall_metrics()
    assert estimates["aborted"].contains_value(2000 * (1 - math.exp(-0.4)))
    assert estimates["turnaround_hours"].contains_value((math.exp(0.4) - 1) / 0.2)


def test_metrics_of_small_log_match_worked_example(tmp_path):
    lines = [
        format_swf_line(3600 * submit_hour, 3600 * runtime_hours, width)
        for submit_hour, runtime_hours, width in [(0, 2, 2), (1, 1, 1), (4, 1, 1), (4, 1, 3)]
    ]
    (tmp_path / "log.swf").write_text("".join(lines))
    grid = load_grid_text(tmp_path, 'cluster = [{ name = "a", nodes = 2 }]', tmp_path / "log.swf")
    expected = {"wait_hours": 1 / 3, "turnaround_hours": 5 / 3, "slowdown": 4 / 3}
    expected |= {"wait_p95_hours": 0.9, "utilisation": 5 / 8, "rejected": 1}
    expected |= {"aborted": 0, "lost": 0, "abandoned": 0}
    metrics = GridReplication(grid, (0,)).evaluate_strategy(CREATOR_WEIGHTS)
    assert metrics.overall == pytest.approx(expected)


def test_metrics_are_independent_of_outage_horizon(monkeypatch):
    def evaluate_in_order(strategies):
        replication = GridReplication(load_grid(), (3,))
        return {name: replication.evaluate_strategy({name: 1}).overall for name in strategies}

    strategies = ["fastest", "random", "least-risk"]
    expected = evaluate_in_order(strategies)
    assert evaluate_in_order(strategies[::-1]) == expected
    monkeypatch.setattr("spits_apps.grid.replication._HORIZON_MARGIN", 40)
    assert evaluate_in_order(strategies) == expected


def test_growing_queue_is_reported_as_overload():
    assert run_replications(load_grid(), 1, {"least-risk": 1}).is_overloaded()


def test_job_that_never_has_enough_working_nodes_raises_usage_error(tmp_path, monkeypatch):
    monkeypatch.setattr("spits_apps.grid.replication.MAX_FAILURES", 50_000)
    text = """
        load = { jobs = 5, interarrival = "100h", runtime = "1h", width = 64 }
        cluster = [{ name = "a", nodes = 64, repair_lines = 1, mtbf = "10h", mttr = "10h" }]
    """
    with pytest.raises(UsageError, match=r'at "a".*repair_lines and mttr leave enough working'):
        run_replications(load_grid_text(tmp_path, text), 1)
