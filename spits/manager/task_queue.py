"""The tasks that have been read from the source and are not yet terminal."""

from bisect import bisect_right
from typing import Any

from spits.id_ranges import IdRange, IdRangeSet


class TaskQueue:
    """Keeps each chunk of tasks until all of them are terminal: durable, or permanently failed."""

    def __init__(self) -> None:
        self.task_count = 0
        """The number of tasks read so far, which is also the next task id."""
        self.terminal_ids = IdRangeSet()
        self.pending_ids = IdRangeSet()
        """The queued tasks that may be assigned to any Worker."""
        self._chunk_starts: list[int] = []
        self._chunks: dict[int, list[Any]] = {}

    def add_chunk(self, tasks: list[Any]) -> IdRange:
        id_range = (self.task_count, self.task_count + len(tasks))
        self.task_count = id_range[1]
        if not self.terminal_ids.contains_range(id_range):
            self._chunk_starts.append(id_range[0])
            self._chunks[id_range[0]] = tasks
        return id_range

    def pop_pending_range(self, max_count: int) -> IdRange:
        """Remove the lowest pending ids. They are from one chunk, which bounds a batch's size."""
        start, stop = self.pending_ids.get_first_range()
        id_range = (start, min(stop, start + max_count, self._get_chunk_range(start)[1]))
        self.pending_ids.remove_range(id_range)
        return id_range

    def get_tasks(self, id_range: IdRange) -> list[Any]:
        """Return the tasks of `id_range`, up to the end of its first, non-terminal task's chunk."""
        chunk_start = self._get_chunk_range(id_range[0])[0]
        return self._chunks[chunk_start][id_range[0] - chunk_start : id_range[1] - chunk_start]

    def mark_terminal(self, id_range: IdRange) -> None:
        self.terminal_ids.add_range(id_range)
        self.pending_ids.remove_range(id_range)
        index = max(0, bisect_right(self._chunk_starts, id_range[0]) - 1)
        while (
            index < len(self._chunk_starts) and (start := self._chunk_starts[index]) < id_range[1]
        ):
            if self.terminal_ids.contains_range(self._get_chunk_range(start)):
                del self._chunk_starts[index], self._chunks[start]
            else:
                index += 1

    def _get_chunk_range(self, task_id: int) -> IdRange:
        start = self._chunk_starts[bisect_right(self._chunk_starts, task_id) - 1]
        return start, start + len(self._chunks[start])
