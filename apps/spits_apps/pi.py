"""`spits pi`, a minimal job that estimates pi by Monte Carlo sampling."""

from collections.abc import Iterable

import spits


class Pi(spits.Job):
    """Estimate pi from random points, to test a machine or a cluster."""

    unit = "samples"
    speculate = True

    def __init__(self, blocks: int = 1000, size: int = 100_000) -> None:
        """
        Parameters
        ----------
        blocks
            The number of tasks.
        size
            The number of random points in each task.
        """
        if blocks < 1 or not 1 <= size <= 10**8:
            raise spits.UsageError(
                "blocks must be at least 1, and size from 1 to 100,000,000; "
                f"got blocks={blocks} and size={size}."
            )
        self.blocks, self.size = blocks, size

    def tasks(self) -> Iterable[int]:
        return range(self.blocks)

    def work(self, task: int) -> int:
        import numpy as np

        points = np.random.default_rng(task).random((self.size, 2))
        spits.count(self.size)
        return int((np.hypot(*points.T) < 1).sum())

    def begin(self) -> None:
        self.hit_count = 0

    def commit(self, task: int, result: int) -> None:
        self.hit_count += result

    def finish(self) -> float:
        return 4 * self.hit_count / (self.blocks * self.size)
