"""Agreement with queueing theory, and invariants of the engine's state."""

import dataclasses
import math
from operator import itemgetter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spits_apps.datacenter.engine.ready_queue import TOMBSTONE
from spits_apps.datacenter.engine.state import (
    DISPATCHED,
    FINISHED,
    KILLED,
    NONE,
    QUEUED,
    RUNNING,
    STARTING,
    UNSUBMITTED,
)
from spits_apps.datacenter.load_config import (
    ArrivingJobsConfig,
    DatacenterLoadConfig,
    MachinePoolConfig,
)
from spits_apps.datacenter.replication import run_replication
from spits_apps.datacenter.workload_generator import generate_workload
from spits_apps.simulation.distributions import create_constant, create_exponential
from tests.datacenter.clusters import SIMPLE_MODEL, ClusterHarness, make_machine, make_task


def simulate_mean_wait(machine_count, duration, mean_gap_seconds=0.1, end_seconds=40_000):
    """Return the mean wait of Poisson arrivals, where each task needs a whole machine."""
    jobs = ArrivingJobsConfig(
        job_gap=create_exponential(mean_gap_seconds),
        cpu=create_constant(1),
        memory=create_constant(1),
        duration=duration,
    )
    load = DatacenterLoadConfig(MachinePoolConfig(count=machine_count), arriving=jobs)
    model = dataclasses.replace(SIMPLE_MODEL, report_interval=0)
    rng = np.random.default_rng(1)
    series = run_replication(generate_workload(load, end_seconds, rng), model, end_seconds, rng)
    return series["waited_unconstrained"].sum() / series["starts_unconstrained"].sum()


def test_multi_machine_wait_matches_erlang_c_formula():
    machine_count, offered_load, service_seconds = 4, 2.8, 0.28
    utilization = offered_load / machine_count
    busy_term = offered_load**machine_count / math.factorial(machine_count) / (1 - utilization)
    idle_terms = sum(offered_load**k / math.factorial(k) for k in range(machine_count))
    wait_probability = busy_term / (busy_term + idle_terms)
    expected = wait_probability * service_seconds / (machine_count - offered_load)
    actual = simulate_mean_wait(machine_count, create_exponential(service_seconds))
    assert actual == pytest.approx(expected, rel=0.05)


def test_constant_duration_wait_matches_pollaczek_khinchine_formula():
    utilization, service_seconds = 0.6, 0.06
    expected = utilization * service_seconds / (2 * (1 - utilization))
    actual = simulate_mean_wait(1, create_constant(service_seconds))
    assert actual == pytest.approx(expected, rel=0.03)


AMOUNTS = st.sampled_from([0, 0.1, 0.3, 0.5, 1])
TIMES = st.integers(0, 20).map(lambda step: step * 50.0)
TASK_LISTS = st.lists(
    st.builds(
        make_task,
        TIMES,
        TIMES | st.just(math.inf),
        job=st.integers(0, 2),
        priority=st.sampled_from([0, 2, 9]),
        cpu=AMOUNTS,
        memory=AMOUNTS,
        used_cpu=AMOUNTS,
        used_memory=AMOUNTS,
        killed_at=TIMES | st.just(math.inf),
        apart=st.booleans(),
        constraint=st.sampled_from([-1, -1, 0]),
    ),
    min_size=5,
    max_size=25,
).map(lambda tasks: sorted(tasks, key=itemgetter("submit")))
MACHINE_EVENT_LISTS = st.lists(
    st.builds(make_machine, st.integers(0, 2), TIMES, st.booleans(), AMOUNTS, AMOUNTS), max_size=5
).map(lambda events: sorted(events, key=itemgetter("time")))
MODEL_OVERRIDES = st.fixed_dictionaries(
    {
        "latency": st.sampled_from([0, 30]),
        "usage_delay": st.sampled_from([0, 100]),
        "report_interval": st.sampled_from([0, 70]),
        "machine_pass_gap": st.sampled_from([0, 25]),
        "lower_share": st.sampled_from([0, 0.66, 1]),
        "low_priority_chance": st.sampled_from([0.5, 1]),
        "prefer_free": st.booleans(),
    }
)
INITIAL_MACHINES = [make_machine(index) for index in range(3)]
ELIGIBLE_MACHINES = [True, False, True]


def iter_list_indices(owner, nodes):
    index = owner["head"]
    while index != NONE:
        yield index
        index = nodes[index]["next"]


def assert_counters_match_statuses(state):
    tasks, counters = state.tasks[:-1], state.counters
    status_counts = np.bincount(tasks["status"], minlength=9)
    assert len(tasks) - status_counts[UNSUBMITTED] == counters["submitted_count"]
    assert status_counts[FINISHED] == counters["finished_count"]
    assert status_counts[KILLED] == counters["killed_count"]
    assert status_counts[STARTING] + status_counts[RUNNING] == counters["running_count"]


def assert_ready_queues_contain_queued_tasks(state):
    tasks = state.tasks[:-1]
    queued_indices = []
    for entries, queue in zip(state.queue_entries, state.ready_queues, strict=True):
        for cpu, _, group_index in entries[:, : queue["length"]].T:
            if cpu != TOMBSTONE:
                queued_indices.extend(iter_list_indices(state.groups[group_index], tasks))
    assert sorted(queued_indices) == np.flatnonzero(tasks["status"] == QUEUED).tolist()


def assert_allocations_match_tasks(state):
    tasks = state.tasks[:-1]
    assigned_count = 0
    for machine_index, machine in enumerate(state.machines[:3]):
        used, reserved, jobs = np.zeros((3, 2)), np.zeros((3, 2)), set()
        for task_index in iter_list_indices(machine, tasks):
            task = tasks[task_index]
            group = state.groups[task["group_index"]]
            assigned_count += 1
            amount = task["usage"] if task["status"] == RUNNING else group["request"]
            allocations = reserved if task["status"] == DISPATCHED else used
            allocations[group["priority_class"]] += amount
            assert machine["is_up"] or task["status"] == DISPATCHED
            assert group["constraint"] == NONE or ELIGIBLE_MACHINES[machine_index]
            assert not (group["anti_affinity"] and group["job"] in jobs)
            jobs.add(group["job"])
        assert (machine["used"] == used).all() and (machine["reserved"] == reserved).all()
        assert (used.sum(axis=0) <= machine["capacity"]).all()
    dispatched_count = (tasks["status"] == DISPATCHED).sum()
    assert assigned_count == dispatched_count + state.counters["running_count"]


@settings(max_examples=60)
@given(TASK_LISTS, MACHINE_EVENT_LISTS, MODEL_OVERRIDES)
def test_tasks_and_resources_are_conserved(tasks, machine_events, model_overrides):
    machines = [*INITIAL_MACHINES, *machine_events]
    cluster = ClusterHarness(tasks, machines, [ELIGIBLE_MACHINES], **model_overrides)
    for time in range(0, 1400, 65):
        cluster.run_until(time)
        assert_counters_match_statuses(cluster.state)
        assert_ready_queues_contain_queued_tasks(cluster.state)
        assert_allocations_match_tasks(cluster.state)


@settings(max_examples=60)
@given(TASK_LISTS, MACHINE_EVENT_LISTS, MODEL_OVERRIDES)
def test_every_task_that_fits_a_machine_terminates(tasks, machine_events, model_overrides):
    tasks = [task | {"duration": min(task["duration"], 100)} for task in tasks]
    restore_events = [make_machine(index, time=2000) for index in range(3)]
    machines = [*INITIAL_MACHINES, *machine_events, *restore_events]
    cluster = ClusterHarness(tasks, machines, [ELIGIBLE_MACHINES], **model_overrides)
    assert set(cluster.run_until(100_000)) <= {"F", "K"}
    assert not cluster.state.machines["used"].any()
    assert (cluster.state.free_capacity[:, :, :3] == cluster.state.machines["capacity"][0, 0]).all()
