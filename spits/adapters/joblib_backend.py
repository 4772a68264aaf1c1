"""The joblib backend "spits"."""

import itertools
import operator
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from joblib._memmapping_reducer import _get_backing_memmap, _reduce_memmap_backed
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from spits.adapters.call_queue import call_with_random_stream
from spits.adapters.executor import Executor
from spits.bundling.value_pickler import CapturedValue
from spits.worker.host_resources import get_usable_cpu_count

_idle_executors: dict[int, Executor] = {}
"""The executor of the previous `Parallel` call, by slot count, kept for the next call."""

_item_indexes: weakref.WeakKeyDictionary[Executor, Iterator[int]] = weakref.WeakKeyDictionary()
"""Negative, so that an item never has the random stream of one of the executor's own calls."""


class _MemmapReference:
    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


def _reference_writable_memmap(value: Any) -> Any:
    """Send a writable memory map by its path, because calls use it to share their output."""
    memmap = _get_backing_memmap(value) if hasattr(value, "strides") else None
    is_writable = getattr(memmap, "mode", None) in ("r+", "w+")
    return _MemmapReference(_reduce_memmap_backed(value, memmap)) if is_writable else value


class SpitsBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, executor: Executor | None = None, **options: Any) -> None:
        """`executor`, which other machines may have joined, replaces the backend's own."""
        super().__init__(**options)
        self._external_executor = executor
        self._owned_executor: Executor | None = None
        self._futures: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = -1 if n_jobs is None else n_jobs
        slot_count = n_jobs if n_jobs > 0 else max(1, get_usable_cpu_count() + 1 + n_jobs)
        # With 1, joblib would run the calls itself.
        return max(slot_count, 2) if self._external_executor else slot_count

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        options = self.backend_kwargs | options
        self._initializer, self._initargs = options.get("initializer"), options.get("initargs", ())
        if self._initializer and self._external_executor:
            raise ValueError("With executor=, give the initializer to that spits.Executor.")
        self._slot_count = self.effective_n_jobs(n_jobs)
        return self._slot_count

    def submit(self, func: Any, callback: Any = None) -> Future[Any]:
        if not (executor := self._external_executor or self._owned_executor):
            executor = self._owned_executor = self._get_executor()
        # A batch's size depends on timing, so each item has its own stream of random numbers.
        indexes = _item_indexes.setdefault(executor, itertools.count(-2, -1))
        func.items = [
            (
                call_with_random_stream,
                [next(indexes), CapturedValue(function), *map(_reference_writable_memmap, args)],
                {name: _reference_writable_memmap(value) for name, value in kwargs.items()},
            )
            for function, args, kwargs in func.items
        ]
        self._futures.add(future := executor.submit(operator.call, func))
        future.add_done_callback(self._futures.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        # The next call must not see the effects of this call's initializer.
        if self._owned_executor and not self._initializer:
            _idle_executors.clear()
            _idle_executors[self._slot_count] = self._owned_executor
        self._owned_executor = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._futures.copy():
            future.cancel()
        if executor := self._owned_executor:
            self._owned_executor = None
            executor.kill_workers()

    def _get_executor(self) -> Executor:
        if self._initializer:
            return Executor(
                self._slot_count, initializer=self._initializer, initargs=self._initargs
            )
        return _idle_executors.pop(self._slot_count, None) or Executor(self._slot_count)
