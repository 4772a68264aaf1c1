import os
import sys

import pytest

from spits.throughput import SlotCounters, ThroughputEstimator
from spits.wire import messages as m
from spits.worker.host_resources import get_usable_cpu_count
from spits.worker.lease_table import LeaseTable, LocalLease
from spits.worker.outbox import Outbox


def test_throughput_excludes_idle_time():
    estimator = ThroughputEstimator(slot_count=4)
    for second in range(30):  # one slot is busy half of the time, at 100 units a second
        estimator.record_counters(
            [SlotCounters(1, 0, 50.0 * second, second / 2), *[SlotCounters()] * 3], second
        )
    assert (estimator.mean, estimator.stddev) == (pytest.approx(400), pytest.approx(0))


def test_throughput_is_unknown_until_every_busy_slot_has_reported():
    estimator = ThroughputEstimator(slot_count=2)
    for second in range(2400):
        estimator.record_counters(
            [SlotCounters(1, 0, 30.0 * second, second), SlotCounters(2)], second
        )
    assert (estimator.mean, estimator.stddev) == (None, None)
    estimator.record_counters(
        [SlotCounters(1, 0, 30.0 * 2400, 2400), SlotCounters(3, 0, 30.0 * 2400, 2400)], 2400
    )
    assert estimator.mean == pytest.approx(60)


def test_stddev_is_computed_across_windows():
    estimator = ThroughputEstimator(slot_count=1)
    for now, units in [(0, 0), (3, 30), (6, 120)]:
        estimator.record_counters([SlotCounters(1, 0, units, now)], now)
    assert (estimator.mean, estimator.stddev) == (20, 10)


def test_result_is_resent_only_after_barrier_proves_loss():
    outbox = Outbox()
    lost, delivered, in_flight = (m.ResultsMessage(key, "v", (key, key + 1)) for key in range(3))
    outbox.send_results(lost, [], 0)
    outbox.send_results(delivered, [], 0)
    [barrier_request] = outbox.handle_tick(60)
    outbox.send_results(in_flight, [], 60)
    assert outbox.handle_response(m.ResultsAck([delivered.key]), 61) == []
    assert [
        send.message
        for send in outbox.handle_response(
            m.AckBarrierResponse(barrier_request.message.barrier_id), 61
        )
    ] == [lost]


def test_lease_is_truncated_after_slow_running_task():
    table = LeaseTable()
    table.mark_idle(0)
    table.queued[7] = LocalLease(7, (100, 200), [], 0.1)
    table.start_batches(0.0)
    assert table.check_running_leases([SlotCounters(140, 0.02)], 0.05, None) == []
    assert table.check_running_leases([SlotCounters(140, 0.02)], 0.2, None) == [
        (0, m.LeaseTruncated(7, 141))
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
@pytest.mark.parametrize(
    ("membership", "files", "expected_cpu_count"),
    [
        ("0::/", {}, 192),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 192),
    ],
)
def test_cgroup_quota_limits_cpu_count(
    tmp_path, monkeypatch, membership, files, expected_cpu_count
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 192)
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    for name, content in (files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_usable_cpu_count(tmp_path, tmp_path) == expected_cpu_count


def test_task_timeout_excludes_host_pause():
    table = LeaseTable()
    table.mark_idle(0)
    table.queued[7] = LocalLease(7, (0, 1), [], 0.1)
    table.start_batches(0.0)
    assert table.check_running_leases([SlotCounters(0, 0.0)], 100.0, 3.0, resumed_at=99.0) == []
    [(_, message)] = table.check_running_leases([SlotCounters(0, 0.0)], 102.1, 3.0, resumed_at=99.0)
    assert message.failure.task_id == 0
