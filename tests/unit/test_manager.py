from collections import defaultdict
from itertools import count

from spits.error_info import ErrorInfo
from spits.manager.scheduler import FailTask
from spits.manager.state_machine import (
    EndRun,
    ManagerStateMachine,
    SourceExhaustedEvent,
    TasksReadEvent,
    WorkerDiedEvent,
)
from spits.wire import messages as m
from spits.wire.events import MessageReceivedEvent, SendMessage, TickEvent
from spits.wire.session import Session


class ManagerHarness:
    """A `ManagerStateMachine` with scripted peers. It records the instructions."""

    def __init__(self, task_count, workers, **options):
        self.state_machine = ManagerStateMachine(m.SessionConfig(1, "v"), **options)
        self.now, self.sessions, self.slot_counts = 0.0, {}, {}
        self.sent_messages = defaultdict(list)
        self.other_instructions = []
        self.connection_epochs = defaultdict(int)
        self.send_handshake("committer", m.CommitterInfo("j", 1))
        self.send_message("committer", m.ResultsDurable([]))
        self.send_heartbeat("committer")
        for name, slot_count in workers.items():
            self.join_worker(name, slot_count)
        self.handle_event(TasksReadEvent(list(range(task_count))))
        self.handle_event(SourceExhaustedEvent())

    def handle_event(self, event):
        for instruction in self.state_machine.handle_event(event, self.now):
            match instruction:
                case SendMessage(peer, m.HandshakeAccepted(token=token)):
                    self.sessions[peer] = Session(token)
                case SendMessage(peer, m.SequencedMessage(body=body)):
                    self.sent_messages[peer].append(body)
                case _:
                    self.other_instructions.append(instruction)

    def send_handshake(self, name, peer_info):
        self.connection_epochs[name] += 1
        self.handle_event(
            MessageReceivedEvent(name, m.HandshakeRequest(self.connection_epochs[name], peer_info))
        )

    def join_worker(self, name, slot_count=1, leases=None):
        self.slot_counts[name] = slot_count
        self.send_handshake(name, m.WorkerInfo("host", 1, slot_count))
        self.send_message(name, m.WorkerStateSync(leases or {}, []))
        self.send_heartbeat(name)

    def send_message(self, name, body):
        self.handle_event(MessageReceivedEvent(name, self.sessions[name].wrap_message(body)))

    def send_heartbeat(self, name):
        committer_heartbeat = m.CommitterHeartbeat(
            m.CommitterAddress(), True, len(self.state_machine.durable_ids)
        )
        self.send_message(
            name,
            m.Heartbeat(self.slot_counts[name])
            if name in self.slot_counts
            else committer_heartbeat,
        )

    def advance_time(self, seconds, live_workers):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for name in ("committer", *live_workers):
                self.send_heartbeat(name)
            self.handle_event(TickEvent())

    def list_messages(self, name, expected_type=m.AssignLease):
        return [body for body in self.sent_messages[name] if isinstance(body, expected_type)]

    def list_assigned_ranges(self, name):
        return [assignment.id_range for assignment in self.list_messages(name)]

    def finish_lease(self, name, index=-1, task_seconds=1.0, deliver=True):
        assignment = self.list_messages(name)[index]
        task_count = assignment.id_range[1] - assignment.id_range[0]
        self.send_message(
            name, m.LeaseFinished(assignment.lease_id, task_count, task_seconds * task_count)
        )
        if deliver:
            self.send_message("committer", m.ResultsDurable([assignment.id_range]))

    def fail_lease(self, name, index=-1):
        assignment = self.list_messages(name)[index]
        failure = m.AttemptFailure(assignment.id_range[0], ErrorInfo("task error"))
        self.send_message(name, m.LeaseFinished(assignment.lease_id, failure=failure))

    def list_instructions(self, expected_type):
        return [
            instruction
            for instruction in self.other_instructions
            if isinstance(instruction, expected_type)
        ]


def test_heartbeat_timeout_reassigns_tasks_within_five_seconds():
    harness = ManagerHarness(2, {"a": 1, "b": 1}, speculate=False)
    harness.finish_lease("b")
    harness.advance_time(4, live_workers=["b"])
    assert harness.list_assigned_ranges("b") == [(1, 2)]
    harness.advance_time(0.9, live_workers=["b"])
    assert harness.list_assigned_ranges("b") == [(1, 2), (0, 1)]


def test_heartbeat_timeout_excludes_manager_pause():
    harness = ManagerHarness(1, {"a": 1})
    harness.now += 3600
    harness.handle_event(TickEvent())
    assert list(harness.state_machine.heartbeats) == ["a"]


def test_idle_slots_get_leases_before_any_prefetch():
    harness = ManagerHarness(5, {"a": 4, "b": 1})
    assert (len(harness.list_assigned_ranges("a")), len(harness.list_assigned_ranges("b"))) == (
        4,
        1,
    )


def test_batch_size_grows_for_short_tasks_and_shrinks_for_slow_tasks():
    harness = ManagerHarness(10**5, {"a": 1})
    for index in range(12):
        harness.finish_lease("a", index, task_seconds=1e-4)
    assert harness.list_assigned_ranges("a")[-1][1] - harness.list_assigned_ranges("a")[-1][0] in (
        499,
        500,
    )
    harness.send_message("a", m.LeaseFinished(harness.list_messages("a")[12].lease_id, 1, 2.0))
    assert harness.list_assigned_ranges("a")[-1][1] - harness.list_assigned_ranges("a")[-1][0] == 1


def test_known_task_count_gives_long_first_batches_and_short_last_batches():
    harness = ManagerHarness(0, {"a": 1})
    harness.state_machine.task_count = None
    harness.handle_event(TasksReadEvent([None] * 5000, remaining_count=0))
    for index in count():
        harness.finish_lease("a", index, task_seconds=1e-3)
        if len(harness.state_machine.durable_ids) == 5000:
            break
    sizes = [stop - start for start, stop in harness.list_assigned_ranges("a")]
    assert max(sizes[:8]) in (249, 250) and max(sizes[-3:]) <= 10


def test_task_count_in_memory_is_bounded():
    harness = ManagerHarness(0, {"a": 2})
    harness.state_machine.task_count, finished_count = None, 0
    while harness.state_machine.scheduler.queue.task_count < 10**6:
        while harness.state_machine.needs_tasks:
            harness.handle_event(
                TasksReadEvent([None] * harness.state_machine.scheduler.prefetch_count)
            )
        harness.finish_lease("a", finished_count, task_seconds=1e-4)
        finished_count += 1
        assert sum(map(len, harness.state_machine.scheduler.queue._chunks.values())) <= 6000
    assert len(harness.state_machine.durable_ids.list_ranges()) == 1


def test_undelivered_results_block_further_leases():
    harness = ManagerHarness(1000, {"a": 1})
    for index in range(7):
        harness.finish_lease("a", index, deliver=False)
    assert len(harness.list_assigned_ranges("a")) == 7
    harness.send_message("committer", m.ResultsDurable([(0, 7)]))
    assert len(harness.list_assigned_ranges("a")) == 9


def test_delivery_timeout_reassigns_tasks():
    harness = ManagerHarness(1, {"a": 1, "b": 1})
    harness.finish_lease("a", deliver=False)
    harness.advance_time(31, live_workers=["a", "b"])
    assert (harness.list_assigned_ranges("a"), harness.list_assigned_ranges("b")) == (
        [(0, 1)],
        [(0, 1)],
    )


def test_idle_slot_steals_queued_lease():
    harness = ManagerHarness(3, {"a": 1}, speculate=False)
    harness.finish_lease("a")
    harness.join_worker("b")
    harness.advance_time(0.1, live_workers=["a", "b"])
    [revocation] = harness.list_messages("a", m.RevokeLease)
    harness.send_message("a", m.LeaseFinished(revocation.lease_id))
    assert harness.list_assigned_ranges("b") == [(2, 3)]


def test_straggler_gets_one_speculative_copy_and_slower_copy_is_cancelled():
    harness = ManagerHarness(3, {"a": 1, "b": 2})
    harness.finish_lease("b", 0)
    harness.finish_lease("b", 1)
    harness.advance_time(10, live_workers=["a", "b"])
    assert harness.list_assigned_ranges("b")[2:] == [(0, 1)]
    harness.finish_lease("b")
    harness.send_heartbeat("a")
    assert harness.list_messages("a", m.CancelLease) == [
        m.CancelLease(harness.list_messages("a")[0].lease_id)
    ]


def test_speculation_can_be_disabled():
    harness = ManagerHarness(2, {"a": 1, "b": 1}, speculate=False)
    harness.finish_lease("b")
    harness.advance_time(60, live_workers=["a", "b"])
    assert harness.list_assigned_ranges("b") == [(1, 2)]


def test_speculative_failure_does_not_fail_running_task():
    harness = ManagerHarness(2, {"a": 1, "b": 1}, retries=0)
    harness.finish_lease("b")
    harness.advance_time(2, live_workers=["a", "b"])
    harness.fail_lease("b")
    assert harness.list_assigned_ranges("b")[-1] == (0, 1) and not harness.list_instructions(
        FailTask
    )


def test_retry_is_assigned_to_another_worker():
    harness = ManagerHarness(1, {"a": 1, "b": 1})
    harness.fail_lease("a")
    assert (harness.list_assigned_ranges("a"), harness.list_assigned_ranges("b")) == (
        [(0, 1)],
        [(0, 1)],
    )


def test_failing_worker_stops_getting_new_tasks():
    harness = ManagerHarness(1000, {"good": 1, "bad": 1})
    for index in range(8):
        harness.fail_lease("bad", index)
    assert len(harness.list_assigned_ranges("bad")) == 8 and not harness.list_instructions(FailTask)


def test_task_fails_after_three_worker_losses_with_exclusive_lease():
    harness = ManagerHarness(2, {}, retries=0)
    for index in range(5):
        assert not harness.list_instructions(FailTask)
        harness.join_worker(f"w{index}", slot_count=2)
        assert harness.list_assigned_ranges(f"w{index}") == (
            [(0, 1), (1, 2)] if index < 2 else [(0, 1)]
        )
        harness.handle_event(WorkerDiedEvent(f"w{index}"))
    assert [failure.id for failure in harness.list_instructions(FailTask)] == [0]


def test_rejoined_worker_does_not_count_as_lost():
    harness = ManagerHarness(1, {"a": 1}, retries=0)
    for _ in range(10):
        harness.advance_time(5, live_workers=[])
        assert not harness.state_machine.heartbeats
        harness.join_worker("a")
    assert len(harness.list_assigned_ranges("a")) == 11 and not harness.list_instructions(FailTask)


def test_fast_failures_among_slow_tasks_do_not_abort_run():
    harness = ManagerHarness(500, {"a": 2}, retries=0)
    for _ in range(100):
        harness.fail_lease("a")
    assert len(harness.list_instructions(FailTask)) == 100 and not harness.list_instructions(EndRun)


def test_heartbeat_timeout_excludes_receive_queue_lag():
    harness = ManagerHarness(task_count=1, workers={"a": 1})
    for _ in range(100):
        harness.now += 0.1
        harness.handle_event(TickEvent(lag_seconds=harness.now))
    assert "a" in harness.state_machine.scheduler.workers
    harness.handle_event(TickEvent())
    assert "a" not in harness.state_machine.scheduler.workers


def test_large_fleet_coalesces_messages_and_queues_at_most_one_lease_per_slot():
    harness = ManagerHarness(task_count=10**5, workers={f"w{index}": 4 for index in range(300)})
    first_lease = harness.list_messages("w0")[0]
    harness.send_message(
        "w0", m.LeaseFinished(first_lease.lease_id, completed_count=1, seconds=0.05)
    )
    harness.send_heartbeat("w0")
    assert harness.list_messages("w0", m.HeartbeatAck)[-1].coalescing_delay == 0.25
    assert len(harness.state_machine.scheduler.workers["w0"].leases) == 8
    assert (
        ManagerHarness(task_count=1, workers={"a": 4})
        .list_messages("a", m.HeartbeatAck)[-1]
        .coalescing_delay
        == 0
    )


def test_batch_duration_grows_with_elapsed_time_and_resets_for_next_burst():
    harness = ManagerHarness(task_count=2, workers={"a": 1})
    harness.advance_time(20, live_workers=["a"])
    harness.send_message(
        "a", m.LeaseFinished(harness.list_messages("a")[0].lease_id, completed_count=1, seconds=20)
    )
    harness.send_message(
        "a",
        m.LeaseFinished(harness.list_messages("a")[1].lease_id, completed_count=1, seconds=0.001),
    )
    harness.send_message("committer", m.ResultsDurable([(0, 2)]))
    harness.handle_event(TasksReadEvent([2]))
    assert [lease.seconds for lease in harness.list_messages("a")] == [0.1, 0.5, 0.1]
