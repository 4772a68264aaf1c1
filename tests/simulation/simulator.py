"""The state machines of all three roles, on a simulated network, disk and clock.

A seed determines one job and one schedule of faults. After the last fault, the job must end, and
must have committed each task exactly once.
"""

import heapq
import random
from collections import Counter
from itertools import count

from spits.committer import commit_queue
from spits.committer import state_machine as committer
from spits.error_info import ErrorInfo
from spits.manager import state_machine as manager
from spits.manager.scheduler import FailTask
from spits.throughput import SlotCounters
from spits.wire import messages as m
from spits.wire.events import (
    COMMITTER,
    MANAGER,
    ExitInstruction,
    MessageReceivedEvent,
    SendMessage,
    TickEvent,
)
from spits.worker import state_machine as worker
from spits.worker.lease_table import RestartSlot, StartBatch

TICK_SECONDS = 0.4
RECONNECT_TIMEOUT = 1e9
MAX_SLOWDOWN = 3
COMPLETION_MARGIN_SECONDS = 600.0
"""The time allowed after the last fault, beyond what one slowest slot needs for all tasks."""


class InvariantError(AssertionError):
    pass


def assert_invariant(condition, message):
    if not condition:
        raise InvariantError(message)


class SimulatedProcess:
    """A process whose scheduled actions are delayed by a freeze, and dropped by a crash."""

    def __init__(self, simulator, name):
        self.simulator, self.name = simulator, name
        self.is_alive, self.frozen_until = True, 0.0
        simulator.processes[name] = self
        self.call_later(simulator.rng.uniform(0, TICK_SECONDS), self.run_periodic_tick)

    def call_later(self, delay, action, *args):
        self.simulator.call_later(delay, self.run_action, action, args)

    def run_action(self, action, args):
        if self.is_alive and self.simulator.now < self.frozen_until:
            self.simulator.call_at(self.frozen_until, self.run_action, action, args)
        elif self.is_alive:
            action(*args)

    def run_periodic_tick(self):
        self.handle_tick()
        self.call_later(TICK_SECONDS, self.run_periodic_tick)

    def handle_tick(self):
        self.handle_event(TickEvent())

    def handle_event(self, event):
        for instruction in self.state_machine.handle_event(event, self.simulator.now):
            if self.is_alive:
                self.execute_instruction(instruction)

    def receive_message(self, sender, message, payload):
        self.handle_event(MessageReceivedEvent(sender, message, payload))

    def crash_process(self):
        if self.is_alive:
            self.is_alive = False
            self.simulator.call_later(self.simulator.rng.uniform(0, 6), type(self), self.simulator)


class SimulatedManager(SimulatedProcess):
    role = "Manager"

    def __init__(self, simulator):
        super().__init__(simulator, MANAGER)
        simulator.manager = self
        simulator.event_counts["attempts"] += 1
        attempt_id = simulator.event_counts["attempts"] * 10**9
        session_config = m.SessionConfig(
            attempt_id, "v", simulator.task_timeout, simulator.allow_failures, simulator.ordered
        )
        self.state_machine = manager.ManagerStateMachine(
            session_config, simulator.retries, simulator.speculate
        )
        self.failed_tasks, self.next_task_id = {}, 0

    def handle_event(self, event):
        super().handle_event(event)
        while self.is_alive and self.state_machine.needs_tasks:
            stop = min(
                self.simulator.task_count, self.next_task_id + self.simulator.rng.randint(1, 40)
            )
            tasks, self.next_task_id = list(range(self.next_task_id, stop)), stop
            remaining_count = (
                self.simulator.task_count - stop if self.simulator.task_count % 2 else None
            )
            super().handle_event(
                manager.TasksReadEvent(tasks, remaining_count)
                if tasks
                else manager.SourceExhaustedEvent()
            )

    def execute_instruction(self, instruction):
        match instruction:
            case SendMessage(peer, message, payload):
                self.simulator.send_message(self.name, peer, message, payload)
            case FailTask():
                assert_invariant(
                    instruction.task == instruction.id, "another task's repr was recorded"
                )
                self.failed_tasks[instruction.id] = instruction
            case manager.ClearTaskFailure(task_id):
                del self.failed_tasks[task_id]
            case manager.EndRun():
                self.is_alive = False
                self.simulator.end_instruction = instruction


class SimulatedCommitter(SimulatedProcess):
    role = "Committer"

    def __init__(self, simulator):
        epoch = next(simulator.unique_ids)
        super().__init__(simulator, f"committer-{epoch}")
        simulator.committer = self
        address = m.CommitterAddress(host=self.name)
        self.state_machine = committer.CommitterStateMachine(
            m.CommitterInfo("j", epoch), address, RECONNECT_TIMEOUT
        )
        self.unsynced_records, self.replay_records = [], iter(list(simulator.journal))
        self.is_syncing, self.busy_until = False, 0.0

    def receive_message(self, sender, message, payload):
        if isinstance(message, m.ResultsMessage):
            record = commit_queue.ResultRecord(
                message.id_range, message.units, self.simulator.result_bytes, payload
            )
            self.handle_event(
                committer.ResultsReceivedEvent(sender, message.key, message.job_version, record)
            )
        else:
            super().receive_message(sender, message, payload)

    def handle_tick(self):
        super().handle_tick()
        while self.is_alive and self.state_machine.needs_replay:
            self.handle_event(committer.RecordReplayedEvent(next(self.replay_records, None)))

    def handle_event(self, event):
        super().handle_event(event)
        if self.state_machine.needs_sync and not self.is_syncing:
            self.is_syncing = True
            self.call_later(self.simulator.rng.uniform(0, 0.1), self.sync_journal)

    def persist_records(self, records):
        self.simulator.journal += records
        for record in records:
            self.simulator.journalled_ids.update(range(*record.id_range))

    def sync_journal(self):
        self.persist_records(self.unsynced_records)
        self.is_syncing, self.unsynced_records = False, []
        self.handle_event(committer.JournalSyncedEvent())

    def crash_process(self):
        if self.is_alive:  # any prefix of the unsynced records may have reached the disk
            record_count = self.simulator.rng.randint(0, len(self.unsynced_records))
            self.persist_records(self.unsynced_records[:record_count])
        super().crash_process()

    def execute_instruction(self, instruction):
        simulator = self.simulator
        match instruction:
            case SendMessage(peer, message, payload):
                if isinstance(getattr(message, "body", None), m.ResultsDurable):
                    reported_ids = {
                        task_id
                        for id_range in message.body.id_ranges
                        for task_id in range(*id_range)
                    }
                    assert_invariant(
                        reported_ids <= simulator.journalled_ids,
                        "a result was reported durable before its sync",
                    )
                simulator.send_message(self.name, peer, message, payload)
            case committer.BeginJob():
                simulator.output, simulator.finish_call_count = [], 0
            case committer.AppendRecord(record):
                self.unsynced_records.append(record)
            case commit_queue.CommitBatch() | committer.CloseJob():
                self.busy_until = max(self.busy_until, simulator.now) + simulator.commit_seconds
                self.call_later(self.busy_until - simulator.now, self.run_callback, instruction)
            case ExitInstruction():
                self.crash_process()

    def run_callback(self, instruction):
        if isinstance(instruction, committer.CloseJob):
            self.simulator.finish_call_count += instruction.should_finish
            self.handle_event(committer.JobEndedEvent(m.JobEnded(instruction.should_finish)))
            return
        first_id, (start, stop) = instruction.record.id_range[0], instruction.id_range
        self.simulator.output += instruction.record.content[start - first_id : stop - first_id]
        self.handle_event(committer.BatchCommittedEvent(instruction))


class SimulatedWorker(SimulatedProcess):
    role = "Worker"

    def __init__(self, simulator):
        super().__init__(simulator, f"worker-{next(simulator.unique_ids)}")
        simulator.workers.append(self)
        slot_count = simulator.rng.randint(1, 3)
        self.state_machine = worker.WorkerStateMachine(
            m.WorkerInfo("host", 0, slot_count), RECONNECT_TIMEOUT
        )
        self.slowdown = simulator.rng.choice([1, 1, 1, MAX_SLOWDOWN])
        self.slot_counters, self.slot_generations = [SlotCounters()] * slot_count, [0] * slot_count
        self.committer, self.batches, self.first_unsent_ids = None, {}, {}

    def handle_tick(self):
        self.handle_event(worker.CountersReadEvent(list(self.slot_counters)))

    def execute_instruction(self, instruction):
        match instruction:
            case SendMessage(peer, message, payload):
                peer = self.committer if peer == COMMITTER else peer
                self.simulator.send_message(self.name, peer, message, payload)
            case StartBatch(slot, batch, tasks):
                assert_invariant(
                    tasks == list(range(*batch.id_range)), "a batch holds the wrong tasks"
                )
                self.batches[slot], self.first_unsent_ids[slot] = batch, batch.id_range[0]
                self.call_later_in_slot(
                    slot, 0, self.start_task, batch, batch.id_range[0], self.simulator.now
                )
            case worker.ConnectToCommitter(address):
                self.committer = address.host
            case worker.LoadJob():
                for slot in range(len(self.slot_generations)):
                    self.execute_instruction(RestartSlot(slot))
            case RestartSlot(slot):
                self.slot_generations[slot] += 1
                self.slot_counters[slot] = SlotCounters()
                self.call_later_in_slot(slot, 0.2, self.report_ready)
            case ExitInstruction():
                self.crash_process()

    def report_ready(self, slot):
        self.handle_event(worker.SlotMessageEvent(slot, m.SlotReady()))

    def call_later_in_slot(self, slot, delay, action, *args):
        generation = self.slot_generations[slot]
        self.call_later(
            delay, lambda: self.slot_generations[slot] == generation and action(slot, *args)
        )

    def start_task(self, slot, batch, task_id, started_at):
        simulator = self.simulator
        if task_id == batch.id_range[1] or (
            task_id > batch.id_range[0] and simulator.now > batch.deadline
        ):
            return self.end_batch(slot, batch, task_id, started_at, None)
        simulator.run_counts[task_id] += 1
        self.slot_counters[slot] = SlotCounters(task_id, simulator.now)
        self.call_later_in_slot(
            slot,
            max(0, batch.deadline - simulator.now) + 0.1,
            self.flush_partial_results,
            batch,
            task_id,
        )
        if simulator.task_faults.get(task_id) != "hangs":
            self.call_later_in_slot(
                slot,
                simulator.task_seconds[task_id] * self.slowdown,
                self.end_task,
                batch,
                task_id,
                started_at,
            )
        return None

    def flush_partial_results(self, slot, batch, task_id):
        if (
            self.slot_counters[slot].task_id == task_id
            and self.first_unsent_ids[slot] < task_id
            and self.batches[slot] is batch
        ):
            self.send_results(slot, task_id, 0.0, None, is_partial=True)

    def end_task(self, slot, batch, task_id, started_at):
        match self.simulator.task_faults.get(task_id):
            case "raises":
                self.end_batch(
                    slot, batch, task_id, started_at, m.AttemptFailure(task_id, ErrorInfo("raised"))
                )
            case "crashes":
                self.handle_event(worker.SlotDiedEvent(slot, task_id, "crashed"))
            case "crashes the host":
                self.crash_process()
            case _:
                self.start_task(slot, batch, task_id + 1, started_at)

    def end_batch(self, slot, batch, stop, started_at, failure):
        self.slot_counters[slot] = SlotCounters()
        self.send_results(slot, stop, self.simulator.now - started_at, failure)

    def send_results(self, slot, stop, seconds, failure, is_partial=False):
        results = [(task_id, -task_id) for task_id in range(self.first_unsent_ids[slot], stop)]
        self.first_unsent_ids[slot] = stop
        batch_result = m.BatchResult(
            len(results), seconds, 8 * len(results), None, failure, is_partial
        )
        self.handle_event(worker.SlotMessageEvent(slot, batch_result, results))


class DeterministicSimulator:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.event_queue, self.unique_ids = 0.0, [], count()
        self.processes, self.workers, self.partitioned_until, self.last_arrivals = {}, [], {}, {}
        self.journal, self.journalled_ids, self.output, self.finish_call_count = [], set(), [], 0
        self.end_instruction, self.run_counts, self.event_counts = None, Counter(), Counter()

        self.task_count = rng.choice([0, 1, 5, 20, 60, 150])
        scale = rng.choice([0.002, 0.05, 0.5])
        self.task_seconds = [
            min(scale * rng.paretovariate(1.3), 4.0) for _ in range(self.task_count)
        ]
        self.ordered, self.speculate = rng.random() < 0.5, rng.random() < 0.7
        self.retries, self.allow_failures = rng.randint(0, 2), rng.choice([0, 0, 1, 5])
        self.result_bytes = rng.choice([10, 10, 2**23, 2**30])
        self.commit_seconds = rng.choice([0, 0, 0.2])
        fault_kinds = ["raises", "raises", "crashes", "hangs", "crashes the host"]
        faulty_ids = rng.sample(
            range(self.task_count), min(self.task_count, rng.choice([0, 0, 1, 3]))
        )
        self.task_faults = {task_id: rng.choice(fault_kinds) for task_id in faulty_ids}
        self.task_timeout = 30.0 if "hangs" in self.task_faults.values() else None

        self.faults_end_at = rng.choice([0, 5, 15, 30])
        self.loss_rate, self.duplication_rate, self.reorder_rate = (
            rng.choice([0, 0.02, 0.2]) for _ in range(3)
        )
        for role in [SimulatedManager, SimulatedCommitter, *[SimulatedWorker] * rng.randint(1, 3)]:
            role(self)
        for _ in range(rng.randint(0, 8) if self.faults_end_at else 0):
            self.call_at(rng.uniform(0, self.faults_end_at), self.inject_fault)

    def call_at(self, time, action, *args):
        heapq.heappush(self.event_queue, (time, next(self.unique_ids), action, args))

    def call_later(self, delay, action, *args):
        self.call_at(self.now + delay, action, *args)

    def inject_fault(self):
        rng = self.rng
        workers = [process for process in self.workers if process.is_alive]
        target = rng.choice([self.manager, self.committer, *workers])
        fault = rng.choice(["crash", "crash", "freeze", "partition", "drain", "all crash"])
        self.event_counts[f"{fault}: {target.role}"] += 1
        processes = [self.manager, self.committer, *workers]
        if fault == "freeze":
            target.frozen_until = max(target.frozen_until, self.now + rng.uniform(0, 12))
        elif fault == "partition":
            until = self.now + rng.choice([2, 8, 50])
            for other in rng.sample(processes, rng.randint(1, len(processes))):
                self.partitioned_until[target.name, other.name] = until
                if rng.random() < 0.8:
                    self.partitioned_until[other.name, target.name] = until
        elif fault == "drain" and isinstance(target, SimulatedWorker):
            target.call_later(0, target.handle_event, worker.DrainEvent())
        else:
            for process in processes if fault == "all crash" else [target]:
                process.crash_process()

    def send_message(self, sender, receiver, message, payload):
        rng, link = self.rng, (sender, receiver)
        has_faults = self.now < self.faults_end_at
        if self.now < self.partitioned_until.get(link, 0) or (
            has_faults and rng.random() < self.loss_rate
        ):
            self.event_counts["lost messages"] += 1
            return
        arrival = self.last_arrivals[link] = max(self.last_arrivals.get(link, 0), self.now + 0.002)
        if has_faults and rng.random() < self.duplication_rate:
            self.event_counts["duplicated messages"] += 1
            self.call_at(
                arrival + rng.uniform(0, 8),
                self.deliver_message,
                sender,
                receiver,
                message,
                payload,
            )
        if has_faults and rng.random() < self.reorder_rate:
            self.event_counts["reordered messages"] += 1
            arrival += rng.uniform(0, 8)
        self.call_at(arrival, self.deliver_message, sender, receiver, message, payload)

    def deliver_message(self, sender, receiver, message, payload):
        if process := self.processes.get(receiver):
            process.run_action(process.receive_message, (sender, message, payload))

    def run(self):
        deadline = (
            self.faults_end_at + MAX_SLOWDOWN * sum(self.task_seconds) + COMPLETION_MARGIN_SECONDS
        )
        while self.end_instruction is None:
            self.now, _, action, args = heapq.heappop(self.event_queue)
            assert_invariant(self.now < deadline, "the job did not end")
            action(*args)
        self.check_invariants()
        return self

    def check_invariants(self):
        failed_tasks = self.manager.failed_tasks
        for task_id, instruction in failed_tasks.items():
            # Three injected crashes during its exclusive leases do fail a healthy task.
            is_false_positive = (
                self.faults_end_at and "as the only task" in instruction.failure.error.summary
            )
            assert_invariant(
                task_id in self.task_faults or is_false_positive,
                f"task {task_id} failed without a fault",
            )
        assert_invariant(
            set(self.task_faults) <= set(failed_tasks), "a faulty task was not marked as failed"
        )
        has_succeeded = len(failed_tasks) <= self.allow_failures
        assert_invariant(
            self.end_instruction.state == ("done" if has_succeeded else "failed"),
            "the end state is wrong",
        )
        assert_invariant(
            self.finish_call_count == has_succeeded,
            f"finish() was called {self.finish_call_count} times",
        )

        expected_ids = [
            task_id for task_id in range(self.task_count) if task_id not in failed_tasks
        ]
        assert_invariant(
            set(expected_ids) <= self.journalled_ids, "a result is missing from the journal"
        )
        if self.ordered and not has_succeeded:
            expected_ids = [
                task_id
                for task_id in expected_ids
                if task_id < sorted(failed_tasks)[self.allow_failures]
            ]
        output = self.output if self.ordered else sorted(self.output)
        assert_invariant(
            output == [(task_id, -task_id) for task_id in expected_ids],
            "a task was not committed exactly once",
        )

        if not (self.faults_end_at or self.speculate or self.task_faults):
            assert_invariant(
                set(self.run_counts.values()) <= {1}, "a task ran twice without a fault"
            )
