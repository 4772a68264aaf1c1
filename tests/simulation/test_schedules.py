import inspect
import sys
import textwrap
from collections import Counter

import pytest

from spits.committer.commit_queue import CommitQueue
from spits.committer.state_machine import CommitterStateMachine
from spits.manager.scheduler import Scheduler
from spits.manager.state_machine import ManagerStateMachine
from spits.wire.session import Session
from spits.worker.lease_table import LocalLease
from tests.simulation.simulator import DeterministicSimulator, InvariantError

SCHEDULE_COUNT = 600


def test_every_task_commits_exactly_once_and_the_job_ends():
    event_counts = Counter()
    for seed in range(SCHEDULE_COUNT):
        try:
            event_counts += DeterministicSimulator(seed).run().event_counts
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    for fault in ("crash", "freeze", "partition"):
        assert all(event_counts[f"{fault}: {role}"] for role in ("Manager", "Committer", "Worker"))
    assert all(event_counts[f"{fault} messages"] for fault in ("lost", "duplicated", "reordered"))


MUTATIONS = {
    "duplicates are committed": (
        CommitterStateMachine._accept_range,
        "self._accepted_ids.get_missing_ranges(id_range)",
        "[id_range]",
    ),
    "durability is reported before the sync": (
        CommitterStateMachine._handle_results,
        "self._instructions.append(AppendRecord(event.record))",
        "self._instructions.append(AppendRecord(event.record)); "
        "self._unreported_ranges += new_ranges; self._send_durable_ranges()",
    ),
    "results are not journalled": (
        CommitterStateMachine._handle_results,
        "self._instructions.append(AppendRecord(event.record))",
        "pass",
    ),
    "finish() ignores failures": (
        CommitterStateMachine._update_progress,
        "self._failed_count <= session_config.allow_failures",
        "True",
    ),
    "ordered commits pass a failure": (
        CommitQueue._pop_in_order,
        "elif self._remaining_failure_count:",
        "elif True:",
    ),
    "a lost Worker keeps its tasks": (
        Scheduler.remove_worker,
        "self._requeue_ranges(worker.list_held_ranges())",
        "pass",
    ),
    "a lost AssignLease is not detected": (
        Scheduler.sync_worker,
        "previous_ranges + isolation_ranges",
        "isolation_ranges",
    ),
    "the rest of a batch is dropped": (Scheduler.truncate_lease, "self._requeue_ranges(", "list("),
    "a gap in a session is ignored": (
        Session.unwrap_message,
        "self.is_broken = True",
        "self._received_count += 1",
    ),
    "a new Committer gets no task count": (
        ManagerStateMachine._send_state_to_committer,
        "if self.task_count:",
        "if False:",
    ),
    "a replay does not record accepted ids": (
        CommitterStateMachine.handle_event,
        "self._accept_range(record.id_range)",
        "[record.id_range]",
    ),
    "a crash is attributed to the batch's first task": (
        LocalLease.build_failure_message,
        "stop - start == 1",
        "True",
    ),
}
"""By name: the method to mutate, the source text to replace, and its replacement."""


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.long
def test_mutation_is_detected(mutation, monkeypatch):
    method, original, replacement = MUTATIONS[mutation]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(original) == 1
    module, namespace = sys.modules[method.__module__], {}
    exec(source.replace(original, replacement), vars(module), namespace)
    owner = getattr(module, method.__qualname__.partition(".")[0])
    monkeypatch.setattr(owner, method.__name__, namespace[method.__name__])
    with pytest.raises((InvariantError, KeyError)):
        for seed in range(SCHEDULE_COUNT):
            DeterministicSimulator(seed).run()
