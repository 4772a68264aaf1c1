"""Sets of task ids, stored as ranges so that memory grows with the gaps and not with the ids."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

IdRange = tuple[int, int]
"""A half-open range (start, stop) of task ids. A task's id is its index in `tasks()`."""


class IdRangeSet:
    def __init__(self, id_ranges: Iterable[IdRange] = ()) -> None:
        self._boundaries: list[int] = []  # start, stop, start, stop, ..., strictly increasing
        self._size = 0
        for id_range in id_ranges:
            self.add_range(id_range)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, task_id: int) -> bool:
        return bisect_right(self._boundaries, task_id) % 2 == 1

    def list_ranges(self) -> list[IdRange]:
        return list(zip(self._boundaries[::2], self._boundaries[1::2], strict=True))

    def get_first_range(self) -> IdRange:
        return self._boundaries[0], self._boundaries[1]

    @property
    def end(self) -> int:
        """The highest id plus one."""
        return self._boundaries[-1] if self._boundaries else 0

    def contains_range(self, id_range: IdRange) -> bool:
        start, stop = id_range
        index = bisect_right(self._boundaries, start)
        return start >= stop or (index % 2 == 1 and self._boundaries[index] >= stop)

    def intersect_range(self, id_range: IdRange) -> list[IdRange]:
        """Return the parts of `id_range` that are in the set."""
        return self._split_range(id_range, is_member=True)

    def get_missing_ranges(self, id_range: IdRange) -> list[IdRange]:
        """Return the parts of `id_range` that are not in the set."""
        return self._split_range(id_range, is_member=False)

    def add_range(self, id_range: IdRange) -> None:
        self._set_membership(id_range, is_member=True)

    def remove_range(self, id_range: IdRange) -> None:
        self._set_membership(id_range, is_member=False)

    def _split_range(self, id_range: IdRange, is_member: bool) -> list[IdRange]:
        start, stop = id_range
        if start >= stop:
            return []
        if not self._boundaries:
            return [] if is_member else [id_range]
        low = bisect_right(self._boundaries, start)
        points = [start, *self._boundaries[low : bisect_left(self._boundaries, stop)], stop]
        # The parts alternate between members and gaps, and the first is a member if `low` is odd.
        first = int(low % 2 != is_member)
        return list(zip(points[first::2], points[first + 1 :: 2], strict=False))

    def _set_membership(self, id_range: IdRange, is_member: bool) -> None:
        start, stop = id_range
        if start >= stop:
            return
        boundaries = self._boundaries
        low = bisect_left(boundaries, start)
        high = bisect_right(boundaries, stop, low)
        old = boundaries[low:high]
        new = [start] if low % 2 != is_member else []
        if high % 2 != is_member:
            new.append(stop)
        # The size is the sum of the stops (odd indices) minus the sum of the starts (even indices).
        change = sum(new[1::2]) - sum(new[::2]) - sum(old[1::2]) + sum(old[::2])
        self._size += -change if low % 2 else change
        boundaries[low:high] = new
