"""Small scenarios with manually derived timelines. See `ClusterHarness.run_until` for notation."""

import numpy as np
import pytest

from spits_apps.datacenter.replication import run_replication
from tests.datacenter.clusters import (
    SIMPLE_MODEL,
    ClusterHarness,
    build_workload,
    make_machine,
    make_task,
)


def test_task_waits_until_capacity_is_released():
    cluster = ClusterHarness([make_task(700, 100), make_task(710, 50)])
    assert cluster.has_transition(700, "--", "R-")
    assert cluster.has_transition(800, "Rw", "FR")
    assert cluster.has_transition(850, "FR", "FF")


def test_series_counts_events_and_waits_per_interval():
    tasks = [
        make_task(700, 400),
        make_task(710, 50, apart=True),
        make_task(720, killed_at=1400),
        make_task(1450),
    ]
    series = run_replication(build_workload(tasks), SIMPLE_MODEL, 1500, np.random.default_rng(0))
    assert series.select("t_end_s", "running", "pending", "submit", "finish", "kill").rows() == [
        (600, 0, 0, 0, 0, 0),
        (1050, 1, 2, 3, 0, 0),
        (1500, 1, 0, 1, 2, 1),
    ]
    assert series["waited_constrained"].to_list() == [0, 0, 1100 - 710]
    assert series["waited_unconstrained"].to_list() == [0, 0, 1150 - 720]
    assert series["memory_used"].to_list() == [0, 1, 1]


@pytest.mark.parametrize("resource", ["cpu", "memory"])
def test_ten_tenths_fill_machine_exactly(resource):
    tasks = [make_task(700, **{"memory": 0, resource: 0.1}) for _ in range(11)]
    assert ClusterHarness(tasks).run_until(700) == "R" * 10 + "w"


def test_usable_memory_limits_requests_and_zero_request_always_fits():
    tasks = [make_task(700, memory=0.49), make_task(701, memory=0.489), make_task(702, memory=0)]
    assert ClusterHarness(tasks, usable_memory=0.489).run_until(2000) == "wRR"


def test_task_is_oversized_unless_one_machine_has_both_resources():
    machines = [
        make_machine(0, cpu=2),
        make_machine(1, memory=2),
        make_machine(2, up=False, cpu=9, memory=9),
    ]
    requests = [(700, 2, 1), (700, 2, 2), (1100, 1, 2), (1600, 3, 0), (1600, 0, 3), (9000, 5, 5)]
    tasks = [make_task(submit, cpu=cpu, memory=memory) for submit, cpu, memory in requests]
    series = run_replication(
        build_workload(tasks, machines), SIMPLE_MODEL, 1950, np.random.default_rng(0)
    )
    assert series["too_large"].to_list() == [0, 1, 0, 2]
    assert series["pending"].to_list() == [0, 1, 1, 3]


def test_kill_is_on_time_for_running_and_queued_tasks():
    cluster = ClusterHarness(
        [
            make_task(700, killed_at=900),
            make_task(700, killed_at=800),
            make_task(700, killed_at=950),
        ]
    )
    assert cluster.has_transition(800, "Rww", "RKw")
    assert cluster.has_transition(900, "RKw", "KKR")
    assert cluster.has_transition(950, "KKR", "KKK")


def test_queue_is_ordered_by_priority_class_then_age():
    blocking_task = make_task(700, 100, priority=11)
    queued_tasks = [
        make_task(701 + index, 10, priority=priority) for index, priority in enumerate([1, 2, 5, 6])
    ]
    cluster = ClusterHarness([blocking_task, *queued_tasks])
    assert [cluster.run_until(time) for time in (805, 815, 825, 835)] == [
        "FwwwR",
        "FwRwF",
        "FwFRF",
        "FRFFF",
    ]


def test_newest_task_of_lowest_class_is_evicted_and_restarts():
    tasks = [
        make_task(700, memory=0.25),
        make_task(710, 100, memory=0.25),
        make_task(720, memory=0.5, priority=2),
        make_task(750, 20, memory=0.25, priority=9),
    ]
    cluster = ClusterHarness(tasks)
    assert cluster.has_transition(750, "RRR-", "RwRR")
    assert cluster.has_transition(770, "RwRR", "RRRF")
    assert cluster.has_transition(870, "RRRF", "RFRF")
    assert cluster.eviction_count == 1


def test_no_eviction_within_class_or_without_reducing_overload():
    assert (
        ClusterHarness([make_task(700, priority=0), make_task(710, priority=1)]).run_until(2000)
        == "Rw"
    )
    tasks = [make_task(700), make_task(710, cpu=0.5, memory=0), make_task(720, priority=9)]
    assert ClusterHarness(tasks).run_until(720) == "wRR"


@pytest.mark.parametrize("requested_memory, expected", [(0.728, "wR"), (0.729, "Rw")])
def test_lower_share_of_lower_class_memory_counts_as_free(requested_memory, expected):
    """0.2 is free, and 0.66 of the lower class's 0.8 is 0.528."""
    tasks = [make_task(700, memory=0.8), make_task(710, memory=requested_memory, priority=9)]
    assert ClusterHarness(tasks, lower_share=0.66).run_until(2000) == expected


def test_prefer_free_avoids_evictions():
    tasks, machines = (
        [make_task(700), make_task(710, priority=9)],
        [make_machine(0), make_machine(1)],
    )

    def count_evictions(prefer_free):
        total = 0
        for seed in range(30):
            cluster = ClusterHarness(tasks, machines, seed=seed, prefer_free=prefer_free)
            assert cluster.run_until(710) == "RR"
            total += cluster.eviction_count
        return total

    assert count_evictions(True) == 0 < count_evictions(False) < 30


def test_capacity_freed_by_low_usage_is_visible_only_after_report():
    """Usage replaces the request at 1001, and the machine reports at 1010."""
    tasks = [
        make_task(701, used_memory=0.3),
        make_task(1005, memory=0.3),
        make_task(1011, memory=0.3),
    ]
    cluster = ClusterHarness(tasks)
    assert cluster.run_until(1011) == "RwR"
    assert cluster.has_transition(1200, "RwR", "RRR")  # the next full pass


@pytest.mark.parametrize("priority, expected", [(0, "RRR"), (2, "RRw"), (9, "Rww")])
def test_usage_share_can_differ_by_priority_class(priority, expected):
    """The first task's usage is 0.2, 0.6 or 0.9, and the other two request 0.4 each."""
    tasks = [make_task(701, priority=priority), *[make_task(1100, memory=0.4)] * 2]
    assert ClusterHarness(tasks, memory_usage=(0.2, 0.6, 0.9)).run_until(1100) == expected


def test_stale_view_causes_overload_and_eviction():
    tasks = [make_task(701, memory=0.2, used_memory=0.9), make_task(1005, memory=0.5)]
    stale, fresh = ClusterHarness(tasks), ClusterHarness(tasks, report_interval=0)
    assert (stale.run_until(1100), stale.eviction_count) == ("Rw", 1)
    assert (fresh.run_until(1100), fresh.eviction_count) == ("Rw", 0)


def test_task_whose_usage_exceeds_capacity_is_retried_once_per_pass():
    cluster = ClusterHarness([make_task(700, memory=0.1, used_memory=2)], usage_delay=0)
    assert (cluster.run_until(1300), cluster.eviction_count) == ("w", 3)  # at 700, 800 and 1200


def test_machine_pass_gap_delays_next_pass():
    cluster = ClusterHarness(
        [make_task(700, 5), make_task(700, 5), make_task(700, 5)], machine_pass_gap=25
    )
    assert cluster.has_transition(705, "Rww", "FRw")
    assert cluster.has_transition(730, "FFw", "FFR")


def test_pass_samples_tasks_of_lowest_class():
    def count_started_tasks(priority):
        tasks = [make_task(700, job=1, memory=1e-4, priority=priority) for _ in range(4000)]
        return (
            ClusterHarness(tasks, [make_machine(time=750)], low_priority_chance=0.1)
            .run_until(750)
            .count("R")
        )

    assert count_started_tasks(2) == 4000
    assert count_started_tasks(1) == pytest.approx(400, abs=4 * 19)  # 4 standard deviations


def test_machines_are_removed_added_and_updated():
    machines = [
        make_machine(),
        make_machine(time=750, up=False),
        make_machine(time=760),
        make_machine(time=770, memory=0.5),
        make_machine(1, time=780, memory=0.5),
    ]
    cluster = ClusterHarness([make_task(700, memory=0.5), make_task(701, memory=0.5)], machines)
    assert cluster.has_transition(750, "RR", "ww")
    assert cluster.has_transition(760, "ww", "RR")
    assert sorted(cluster.run_until(770)) == ["R", "w"]
    assert cluster.run_until(780) == "RR" and sorted(cluster.machine_indices) == [0, 1]
    assert cluster.eviction_count == 3


def test_anti_affinity_puts_tasks_of_one_job_on_different_machines():
    tasks = [make_task(700, job=job, memory=0.1, apart=True) for job in (1, 1, 1, 2)]
    cluster = ClusterHarness(tasks, [make_machine(0), make_machine(1)])
    assert cluster.run_until(2000) == "RRwR" and sorted(cluster.machine_indices[:2]) == [0, 1]


def test_constraint_selects_only_eligible_machine():
    machines = [make_machine(index) for index in range(300)]
    eligible_machines = [[index == 277 for index in range(300)]]
    tasks = [make_task(700, constraint=0), make_task(700, constraint=0), make_task(700)]
    cluster = ClusterHarness(tasks, machines, eligible_machines)
    assert cluster.run_until(700) == "RwR" and cluster.machine_indices[0] == 277


def test_latency_delays_dispatch_and_finish_report():
    cluster = ClusterHarness([make_task(700, 50), make_task(700, 50)], latency=2)
    assert cluster.has_transition(702, "ww", "Rw")
    assert cluster.has_transition(752, "Rw", "Fw")
    assert cluster.has_transition(756, "Fw", "FR")


def test_task_dispatched_to_removed_machine_is_requeued():
    machines = [make_machine(0), make_machine(0, time=699, up=False), make_machine(1, time=701)]
    cluster = ClusterHarness([make_task(700)], machines, latency=2)
    assert cluster.has_transition(706, "w", "R")
    assert (cluster.machine_indices, cluster.eviction_count) == ([1], 0)


def test_preloaded_tasks_are_running_at_time_zero():
    cluster = ClusterHarness([make_task(0, 1000, used_memory=0), make_task(0, 2000, used_memory=0)])
    assert cluster.run_until(0) == "RR"
    assert cluster.has_transition(1000, "RR", "FR")
    assert cluster.has_transition(2000, "FR", "FF")


def test_cluster_without_tasks_stays_empty():
    series = run_replication(build_workload([]), SIMPLE_MODEL, 1000, np.random.default_rng(0))
    assert series.select("running", "pending", "memory_used").rows() == [(0, 0, 0)] * 2


def test_long_queue_keeps_order_and_finds_only_fitting_task():
    """Most jobs are killed while queued, which leaves tombstones in the ready queue."""
    backlog = [
        make_task(701 + index, 10, killed_at=702 + index if index % 4 else 9000)
        for index in range(400)
    ]
    cluster = ClusterHarness(
        [
            make_task(700, 450, memory=0.9),
            make_task(700, 420, memory=0.1),
            *backlog,
            make_task(1110, 5, memory=0.1),
        ]
    )
    assert cluster.run_until(1119)[-1] == "w" and cluster.run_until(1120)[-1] == "R"
    for step in range(100):
        assert cluster.run_until(1155 + 10 * step).index("R") == 2 + 4 * step
