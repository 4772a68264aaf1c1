"""A log of the tasks read so far, with which a resume verifies that tasks() is unchanged."""

import contextlib
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spits.bundling.fingerprint import compute_fingerprint
from spits.errors import UsageError
from spits.serialization import (
    IMMUTABLE_SCALAR_TYPES,
    Codec,
    EncodedValue,
    decode_batch,
    encode_batch,
)
from spits.store.segments import SegmentLog, SegmentRecord


class TaskLog:
    """Chunks of encoded tasks, in order. An empty chunk marks the end of the source."""

    def __init__(self, directory: Path) -> None:
        self._log = SegmentLog(directory)

    def iter_chunks(self) -> Iterator[list[EncodedValue]]:
        """Yield the chunks of earlier attempts. After a damaged one, a later segment continues."""
        task_id = 0
        for record in self._log.iter_records():
            if record.id_range[0] == task_id:
                task_id = record.id_range[1]
                yield decode_batch(record.frames)

    def append_chunk(self, first_id: int, tasks: list[EncodedValue]) -> None:
        self._log.append_record(
            SegmentRecord((first_id, first_id + len(tasks)), None, [encode_batch(tasks)])
        )

    def sync(self) -> None:
        self._log.sync()

    def close(self) -> None:
        self._log.close()

    def verify_source(self, source: Iterator[Any], codec: Codec) -> None:
        """Consume the logged number of tasks from `source`. Raise UsageError if they differ."""
        task_id = 0
        for logged_tasks in self.iter_chunks():
            if not logged_tasks and any(True for _ in source):
                raise _make_mismatch_error(f"it had {task_id:,} tasks and now has more")
            stop_id = task_id + len(logged_tasks)
            for old_task, new_task in zip(logged_tasks, source, strict=False):
                if (
                    type(new_task) in IMMUTABLE_SCALAR_TYPES
                    and type(old_task) is type(new_task)
                    and old_task == new_task
                ):
                    task_id += 1
                    continue
                # Compare the pickles first: decoding a task that has crashed a slot may crash this
                # process too.
                encoded_new = codec.encode_value(new_task)[0]
                if encoded_new != old_task and not _are_tasks_equal(
                    codec.decode_value(old_task), new_task, encoded_new, codec
                ):
                    old_repr = reprlib.repr(codec.decode_value(old_task))
                    new_repr = reprlib.repr(new_task)
                    raise _make_mismatch_error(
                        f"task {task_id} was {old_repr} and is now {new_repr}"
                    )
                task_id += 1
            if task_id < stop_id:
                raise _make_mismatch_error(f"it now ends early, after {task_id:,} tasks")


def _are_tasks_equal(old_task: Any, new_task: Any, encoded_new: EncodedValue, codec: Codec) -> bool:
    """Compare by `==`, and then by fingerprint, which handles arrays, NaN and plain objects."""
    with contextlib.suppress(Exception):  # such as arrays inside a tuple
        if (old_task == new_task) is True and type(old_task) is type(new_task):
            return True
    return compute_fingerprint(old_task) == compute_fingerprint(codec.decode_value(encoded_new))


def _make_mismatch_error(difference: str) -> UsageError:
    return UsageError(
        f"The task sequence differs from the one that the run started with: {difference}. "
        "tasks() must yield the same tasks in the same order every time, so sort sets and file "
        "listings, and seed random numbers."
    )
