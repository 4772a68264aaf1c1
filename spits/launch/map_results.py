"""Delivers the results of a local `spits.map` to its caller, in place of `commit()`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from spits.committer.commit_queue import CommitBatch, StopOrderedCommits
from spits.committer.spill_buffer import read_batch
from spits.committer.state_machine import BatchCommittedEvent, CloseJob, JobEndedEvent
from spits.error_info import capture_error
from spits.errors import JobFailed, TaskFailed
from spits.launch.run_handle import select_item_error
from spits.serialization import (
    IMMUTABLE_SCALAR_TYPES,
    Codec,
    EncodedValue,
    decode_batch,
    encode_batch,
)
from spits.store.failures import FailedTask
from spits.wire.events import ExitInstruction
from spits.wire.messages import JobEnded

if TYPE_CHECKING:
    from spits.launch.attempt import RunAttempt


def iter_result_batches(
    attempt: RunAttempt, reraises_exceptions: bool = True
) -> Iterator[Iterable[Any]]:
    """Yield batches of results in order. A batch counts as committed when the next is requested.

    A failed task raises its own exception if `reraises_exceptions`, and otherwise TaskFailed.
    """
    committer, codec = attempt.local_processes.committer_server, attempt.spec.codec
    assert committer
    while not isinstance(instruction := committer.inbox.get(), ExitInstruction):
        match instruction:
            case CommitBatch():
                _, results = read_batch(instruction)
                if IMMUTABLE_SCALAR_TYPES.issuperset(map(type, results)):
                    yield results
                else:
                    yield _decode_results(results, instruction.id_range[0], codec)
                committer.post_event(BatchCommittedEvent(instruction))
            case StopOrderedCommits(task_id):
                failure = attempt.failures.first_failures.get(task_id)
                task_error = TaskFailed(str(failure or f"Task {task_id} failed."))
                if failure and reraises_exceptions:
                    raise select_item_error(_decode_exception(failure, codec), task_error)
                raise task_error
            case CloseJob(should_finish):
                payload = [encode_batch([None])] if should_finish else ()
                committer.post_event(JobEndedEvent(JobEnded(should_finish), payload))
                break
    attempt.wait()
    if error := attempt.get_error():
        raise attempt.source_error or error
    if attempt.get_status().state != "done":
        raise JobFailed("The run was stopped before its last result.")


def decode_task_exception(failure: FailedTask, codec: Codec) -> BaseException:
    """Return the task's exception, caused by a TaskFailed that has the remote traceback.

    If the exception cannot be unpickled, return that TaskFailed.
    """
    remote_error = TaskFailed(str(failure))
    if (exception := _decode_exception(failure, codec)) is None:
        return remote_error
    exception.__cause__ = remote_error
    return exception


def _decode_exception(failure: FailedTask, codec: Codec) -> BaseException | None:
    if failure.exception:
        with contextlib.suppress(Exception, SystemExit):
            exception = codec.decode_value(decode_batch([failure.exception])[0])
            if isinstance(exception, BaseException):
                return exception
    return None


def _decode_results(results: list[EncodedValue], first_task_id: int, codec: Codec) -> Iterator[Any]:
    for task_id, encoded_result in enumerate(results, first_task_id):
        try:
            result = codec.decode_value(encoded_result)
        except (Exception, SystemExit) as error:
            context = f"The result of task {task_id} cannot be unpickled"
            raise capture_error(error, context).to_exception() from None
        yield result
