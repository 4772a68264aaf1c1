"""The paper's eight placement cost functions, and cluster selection by their weighted sum.

`job` and `cluster` are records of `engine.JOB_DTYPE` and `engine.CLUSTER_DTYPE`.
"""

import numpy as np

from spits_apps.grid.model import FloatArray, RecordArray
from spits_apps.grid.strategy_names import STRATEGY_NAMES
from spits_apps.jit import jit_inline

NO_CLUSTER = -1

RANDOM, FASTEST, CREATOR, LEAST_RISK, FREE_NODES, LEAST_WORK, LEAST_TIME, LEAST_WIDTH = range(
    len(STRATEGY_NAMES)
)


@jit_inline
def compute_runtime(job: np.void, cluster: np.void) -> float:
    return float(job["work"] / (job["width"] * cluster["node_power"]))


@jit_inline
def compute_cost(
    strategy: int,
    job: np.void,
    cluster: np.void,
    is_origin: bool,
    seconds_per_mb: float,
    now: float,
) -> float:
    """Return the cost of placing `job` on `cluster` under one strategy."""
    if strategy == RANDOM:
        return np.random.random()
    if strategy == FASTEST:
        transfer_seconds = (job["input_mb"] + job["output_mb"]) * seconds_per_mb
        running_node_seconds = cluster["busy_end_time_sum"] - now * cluster["busy_node_count"]
        backlog_node_seconds = running_node_seconds + cluster["queued_work"] / cluster["node_power"]
        backlog_seconds = backlog_node_seconds / cluster["node_count"]
        return float(compute_runtime(job, cluster) + transfer_seconds + backlog_seconds)
    if strategy == CREATOR:
        return 1.0 if is_origin else 100.0
    if strategy == LEAST_RISK:
        return float(job["work"] / (cluster["node_power"] * cluster["mtbf"]))  # t w / T
    if strategy == FREE_NODES:
        return float(job["width"] / (cluster["free_node_count"] + 1))
    if strategy == LEAST_WORK:
        return float((job["work"] + cluster["queued_work"]) / cluster["node_count"])
    if strategy == LEAST_TIME:
        total_power = cluster["node_count"] * cluster["node_power"]
        return float((job["work"] + cluster["queued_work"]) / total_power)
    return float((job["width"] + cluster["queued_width"]) / cluster["node_count"])


@jit_inline
def select_cluster(
    job: np.void,
    clusters: RecordArray,
    seconds_per_mb: FloatArray,
    weights: FloatArray,
    costs: FloatArray,
    now: float,
) -> int:
    """Return the index of the eligible cluster with the lowest weighted cost, or `NO_CLUSTER`.

    A cluster is eligible if it is reachable and has at least the job's width in nodes. Ties are
    broken at random. `seconds_per_mb` has the transfer time from the job's origin to each cluster.
    `costs` is a scratch buffer with one element per cluster.
    """
    for index in range(len(clusters)):
        is_reachable = seconds_per_mb[index] < np.inf
        is_eligible = is_reachable and clusters[index]["node_count"] >= job["width"]
        costs[index] = 0.0 if is_eligible else np.inf
    for strategy in range(len(weights)):
        if weights[strategy]:
            for index in range(len(clusters)):
                if costs[index] < np.inf:
                    is_origin = index == job["origin"]
                    costs[index] += weights[strategy] * compute_cost(
                        strategy, job, clusters[index], is_origin, seconds_per_mb[index], now
                    )
    min_cost, tie_count = np.inf, 0
    for index in range(len(clusters)):
        if costs[index] < min_cost:
            min_cost, tie_count = costs[index], 0
        tie_count += costs[index] == min_cost
    if min_cost == np.inf:
        return NO_CLUSTER
    ties_to_skip = int(np.random.random() * tie_count)
    for index in range(len(clusters)):
        if costs[index] == min_cost:
            if not ties_to_skip:
                return index
            ties_to_skip -= 1
    return NO_CLUSTER
