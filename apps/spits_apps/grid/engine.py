"""The event loop: jobs are placed, transferred, queued, run, and aborted by node failures.

The `outages` module defines a node slot.
"""

from typing import NamedTuple

import numpy as np

from spits_apps.grid import linked_lists, outages, strategies
from spits_apps.grid.linked_lists import (
    NO_INDEX,
    create_links,
    get_first_item,
    get_list_id,
    move_item,
    remove_item,
)
from spits_apps.grid.model import FloatArray, IntArray, RecordArray
from spits_apps.grid.outages import NODE_LOST
from spits_apps.grid.strategies import NO_CLUSTER, compute_runtime, select_cluster
from spits_apps.jit import jit_entry_point, jit_inline
from spits_apps.simulation import heap
from spits_apps.simulation.heap import TimerHeap

# Capital letters in the comments are the paper's symbols.
JOB_DTYPE = np.dtype(
    [
        ("submit_time", "f8"),
        ("work", "f8"),  # C: node-seconds at a node_power of 1
        ("width", "i8"),
        ("origin", "i8"),  # the index of the cluster at which the job is submitted
        ("input_mb", "f8"),
        ("output_mb", "f8"),
        ("state", "i8"),
        ("cluster_index", "i8"),
        ("state_entry_time", "f8"),  # when the job last became QUEUED or RUNNING
        ("wait_seconds", "f8"),
        ("end_time", "f8"),
        ("abort_count", "i8"),
    ]
)
NEW, IN_TRANSIT, QUEUED, RUNNING, DONE, ABANDONED, REJECTED = range(7)

CLUSTER_DTYPE = np.dtype(
    [
        ("node_count", "i8"),  # W
        ("node_power", "f8"),  # L P
        ("mtbf", "f8"),  # T
        ("free_node_count", "i8"),  # N
        ("queued_work", "f8"),  # includes jobs in transit to this cluster
        ("queued_width", "i8"),  # includes jobs in transit to this cluster
        ("busy_node_count", "i8"),
        ("busy_end_time_sum", "f8"),  # the sum, over busy nodes, of their jobs' end_time
        ("last_stop_time", "f8"),
        ("used_node_seconds", "f8"),  # within the measurement window
        ("lost_node_seconds", "f8"),  # the part of used_node_seconds spent on aborted attempts
        ("abort_count", "i8"),
    ]
)


class GridEngineConfig(NamedTuple):
    max_attempts: int
    requeue_anywhere: bool
    """If True, an aborted job is placed again. Otherwise it goes to the front of the same queue."""
    measurement_start: float
    measurement_end: float


class GridState(NamedTuple):
    jobs: RecordArray
    clusters: RecordArray
    timers: TimerHeap
    """One timer per job, for the end of its input transfer or of its run."""
    queue_links: RecordArray
    """Linked lists of job indices: one queue per cluster."""
    slot_links: RecordArray
    """Linked lists of node slots: each cluster's idle slots, then each job's allocated slots.

    An empty slot is in no list.
    """
    cluster_by_slot: IntArray
    cost_buffer: FloatArray


def create_state(jobs: RecordArray, clusters: RecordArray) -> GridState:
    cluster_by_slot = np.repeat(np.arange(len(clusters)), clusters["node_count"])
    return GridState(
        jobs=jobs.copy(),
        clusters=clusters.copy(),
        timers=heap.create_heap(len(jobs)),
        queue_links=create_links(len(jobs) + len(clusters)),
        slot_links=create_links(len(cluster_by_slot) + len(clusters) + len(jobs)),
        cluster_by_slot=cluster_by_slot,
        cost_buffer=np.empty(len(clusters)),
    )


@jit_inline
def _get_queue_id(state: GridState, cluster_index: int) -> int:
    return len(state.jobs) + cluster_index


@jit_inline
def _get_idle_list_id(state: GridState, cluster_index: int) -> int:
    return len(state.cluster_by_slot) + cluster_index


@jit_inline
def _get_allocated_list_id(state: GridState, job_index: int) -> int:
    return len(state.cluster_by_slot) + len(state.clusters) + job_index


@jit_inline
def _add_to_backlog(job: np.void, cluster: np.void) -> None:
    cluster["queued_work"] += job["work"]
    cluster["queued_width"] += job["width"]


@jit_inline
def _enqueue_job(state: GridState, job_index: int, to_front: bool, now: float) -> None:
    job = state.jobs[job_index]
    job["state"], job["state_entry_time"] = QUEUED, now
    move_item(state.queue_links, job_index, _get_queue_id(state, job["cluster_index"]), to_front)


@jit_inline
def _place_job(
    state: GridState, seconds_per_mb: FloatArray, weights: FloatArray, job_index: int, now: float
) -> None:
    """Select a cluster for the job and start its input transfer, or reject the job."""
    job = state.jobs[job_index]
    cluster_index = select_cluster(
        job, state.clusters, seconds_per_mb[job["origin"]], weights, state.cost_buffer, now
    )
    if cluster_index == NO_CLUSTER:
        job["state"] = REJECTED
        return
    job["state"], job["cluster_index"] = IN_TRANSIT, cluster_index
    _add_to_backlog(job, state.clusters[cluster_index])
    transfer_seconds = job["input_mb"] * seconds_per_mb[job["origin"], cluster_index]
    heap.schedule_timer(state.timers, job_index, now + transfer_seconds)


@jit_inline
def _start_queued_jobs(state: GridState, cluster_index: int, now: float) -> None:
    """Start the cluster's queued jobs in FIFO order until one does not fit (no backfilling)."""
    cluster = state.clusters[cluster_index]
    while True:
        job_index = get_first_item(state.queue_links, _get_queue_id(state, cluster_index))
        if job_index == NO_INDEX or state.jobs[job_index]["width"] > cluster["free_node_count"]:
            return
        job = state.jobs[job_index]
        remove_item(state.queue_links, job_index)
        job["wait_seconds"] += now - job["state_entry_time"]
        job["state"], job["state_entry_time"] = RUNNING, now
        job["end_time"] = now + compute_runtime(job, cluster)
        heap.schedule_timer(state.timers, job_index, job["end_time"])
        for _ in range(job["width"]):
            node_slot = get_first_item(state.slot_links, _get_idle_list_id(state, cluster_index))
            move_item(state.slot_links, node_slot, _get_allocated_list_id(state, job_index), False)
        cluster["free_node_count"] -= job["width"]
        cluster["busy_node_count"] += job["width"]
        cluster["busy_end_time_sum"] += job["end_time"] * job["width"]
        cluster["queued_width"] -= job["width"]
        cluster["queued_work"] -= job["work"]
        if not cluster["queued_width"]:  # a rounding residue would break ties between clusters
            cluster["queued_work"] = 0.0


@jit_inline
def _release_nodes(state: GridState, config: GridEngineConfig, job_index: int, now: float) -> float:
    """Release a running job's nodes, and return its node-seconds in the measurement window."""
    job = state.jobs[job_index]
    cluster = state.clusters[job["cluster_index"]]
    for _ in range(job["width"]):
        node_slot = get_first_item(state.slot_links, _get_allocated_list_id(state, job_index))
        move_item(
            state.slot_links, node_slot, _get_idle_list_id(state, job["cluster_index"]), False
        )
    cluster["free_node_count"] += job["width"]
    cluster["busy_node_count"] -= job["width"]
    cluster["last_stop_time"] = now
    cluster["busy_end_time_sum"] -= job["end_time"] * job["width"]
    if not cluster["busy_node_count"]:
        cluster["busy_end_time_sum"] = 0.0
    overlap_start = max(job["state_entry_time"], config.measurement_start)
    overlap_end = min(now, config.measurement_end)
    node_seconds = max(overlap_end - overlap_start, 0.0) * job["width"]
    cluster["used_node_seconds"] += node_seconds
    return float(node_seconds)


@jit_inline
def _abort_job(state: GridState, config: GridEngineConfig, job_index: int, now: float) -> int:
    """Abort a running job. Return `job_index` if it must be placed again, or else `NO_INDEX`."""
    job = state.jobs[job_index]
    cluster = state.clusters[job["cluster_index"]]
    heap.cancel_timer(state.timers, job_index)
    cluster["lost_node_seconds"] += _release_nodes(state, config, job_index, now)
    cluster["abort_count"] += job["submit_time"] >= config.measurement_start
    job["abort_count"] += 1
    if job["abort_count"] == config.max_attempts:
        job["state"], job["end_time"] = ABANDONED, now
    elif config.requeue_anywhere:
        return job_index
    else:
        _add_to_backlog(job, cluster)
        _enqueue_job(state, job_index, True, now)
    return NO_INDEX


@jit_inline
def _apply_node_event(state: GridState, config: GridEngineConfig, event: np.void) -> int:
    """Apply a failure or a repair. Return the index of a job to place again, or `NO_INDEX`."""
    node_slot = int(np.int64(event["node_slot"]))
    cluster_index = state.cluster_by_slot[node_slot]
    job_to_place = NO_INDEX
    running_job_index = get_list_id(state.slot_links, node_slot) - _get_allocated_list_id(state, 0)
    if running_job_index >= 0:
        job_to_place = _abort_job(state, config, running_job_index, event["time"])
    if event["node_delta"] == NODE_LOST:
        remove_item(state.slot_links, node_slot)
    else:
        move_item(state.slot_links, node_slot, _get_idle_list_id(state, cluster_index), False)
    state.clusters[cluster_index]["free_node_count"] += event["node_delta"]
    return job_to_place


@jit_inline
def _has_queued_jobs(clusters: RecordArray) -> bool:
    queued_width = 0
    for cluster_index in range(len(clusters)):
        queued_width += clusters[cluster_index]["queued_width"]
    return queued_width > 0


@jit_entry_point(heap, linked_lists, outages, strategies)
def run_event_loop(
    state: GridState,
    config: GridEngineConfig,
    seconds_per_mb: FloatArray,
    weights: FloatArray,
    node_events: RecordArray,
    seed: int,
) -> float:
    """Simulate the jobs in `state`, and return the time of the last placement decision.

    The loop ends when every job has ended, or when the remaining jobs wait for repairs that are not
    in `node_events`. At equal times, job timers come first, then node events, then submissions.
    """
    np.random.seed(seed)
    jobs, clusters = state.jobs, state.clusters
    for node_slot in range(len(state.cluster_by_slot)):
        cluster_index = state.cluster_by_slot[node_slot]
        move_item(state.slot_links, node_slot, _get_idle_list_id(state, cluster_index), False)
        clusters[cluster_index]["free_node_count"] += 1
    submit_index, event_index, last_placement_time = 0, 0, 0.0
    while True:
        timer_time = heap.get_next_time(state.timers)
        submit_time = jobs[submit_index]["submit_time"] if submit_index < len(jobs) else np.inf
        event_time = node_events[event_index]["time"] if event_index < len(node_events) else np.inf
        now = min(timer_time, event_time, submit_time)
        has_only_node_events = min(timer_time, submit_time) == np.inf
        if now == np.inf or (has_only_node_events and not _has_queued_jobs(clusters)):
            return last_placement_time
        cluster_index, job_to_place = NO_CLUSTER, NO_INDEX
        if now == timer_time:
            job_index = heap.pop_timer(state.timers)
            job = jobs[job_index]
            cluster_index = job["cluster_index"]
            if job["state"] == IN_TRANSIT:
                _enqueue_job(state, job_index, False, now)
            else:
                _release_nodes(state, config, job_index, now)
                transfer_seconds = job["output_mb"] * seconds_per_mb[job["origin"], cluster_index]
                job["state"], job["end_time"] = DONE, now + transfer_seconds
        elif now == event_time:
            cluster_index = state.cluster_by_slot[node_events[event_index]["node_slot"]]
            job_to_place = _apply_node_event(state, config, node_events[event_index])
            event_index += 1
        else:
            job_to_place = submit_index
            submit_index += 1
        if cluster_index != NO_CLUSTER:
            _start_queued_jobs(state, cluster_index, now)
        if job_to_place != NO_INDEX:
            _place_job(state, seconds_per_mb, weights, job_to_place, now)
            last_placement_time = now
