"""An Executor's calls: their queue in the Job Manager, and the job that runs them."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from spits.adapters.call_context import capture_initial_state
from spits.adapters.call_packing import CallPacker, CallUnpacker
from spits.bundling.bundle import Bundle
from spits.bundling.random_streams import RandomStreams
from spits.job import Job
from spits.manager.state_machine import SourceExhaustedEvent, TasksReadEvent
from spits.serialization import MAX_BATCH_BYTES, Codec, EncodedValue

_CHUNK_GROWTH_FACTOR = 8

_slot_streams = RandomStreams()


class Call(NamedTuple):
    future: Future[Any]
    kind: object
    """Identifies the function. Calls of one kind probably have similar durations."""
    task: EncodedValue
    size_bytes: int


class CallJob(Job):
    _retries_exceptions = False
    _tracks_changes = True
    _setup_advice = "the body of the initializer, not in its arguments or globals"

    def __init__(
        self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
    ) -> None:
        self._initializer, self._initargs = initializer, initargs
        self._initial_state = capture_initial_state()

    def tasks(self) -> Iterable[Any]:
        return ()

    def setup_worker(self) -> None:
        if self._initializer:
            self._initializer(*self._initargs)

    def work(self, task: Any) -> Any:
        function, args, kwargs = task
        return function(*args, **kwargs)

    def _set_up_slot(self, codec: Codec) -> None:
        global _slot_streams
        assert codec.restorer
        _slot_streams = codec.registry.random_streams
        codec.sends_tokens = True
        codec.unpack_call = CallUnpacker(codec, self._initial_state).unpack_call
        script_pins = codec.registry.pin_assignments(self._initializer, self._initargs)
        with script_pins, codec.restorer.pin_assignments():
            self.setup_worker()


def call_with_random_stream(index: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run one item of a multi-item call with the random streams of task `index`."""
    _slot_streams.task_index = index
    if _slot_streams.generators:
        _slot_streams.start_task(index)
    return function(*args, **kwargs)


class CallQueue:
    """The Job Manager's task source. A call can be cancelled until it is dequeued."""

    expected_count: int | None = None
    has_buffered_tasks = False

    def __init__(self, bundle: Bundle, codec: Codec) -> None:
        self.running_calls: dict[int, Call] = {}
        """By task id."""
        self.finished_counts: Counter[object] = Counter()
        self.wake_manager: Callable[[], None] = lambda: None
        self._codec = codec
        codec.sends_tokens = True
        self._packer = CallPacker(bundle, codec)
        self._queue: deque[Call] = deque()
        self._next_task_id = 0
        self._is_closed = self._is_manager_waiting = False
        self._queue_lock = threading.Lock()
        self._packer_lock = threading.RLock()

    def create_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_repeat: bool = False
    ) -> Call:
        """Encode a call now, so that it sees the current arguments and state of the caller.

        `is_repeat` means that none of the caller's code has run since the previous call was
        encoded.
        """
        kind = getattr(function, "__code__", None) or getattr(function, "__name__", type(function))
        with self._packer_lock:
            task, size_bytes = self._packer.pack_call(function, args, kwargs, is_repeat)
        return Call(Future(), kind, task, size_bytes)

    def enqueue_call(self, call: Call) -> None:
        self._queue.append(call)
        if self._is_manager_waiting:
            self._is_manager_waiting = False
            self.wake_manager()

    def take_tasks(self, max_count: int) -> TasksReadEvent | SourceExhaustedEvent | None:
        """Dequeue a chunk of calls, whose size grows with the finished calls of their kind.

        A batch never spans chunks. So slow calls are not put in a large batch after fast ones.
        """
        self._is_manager_waiting, is_closed = True, self._is_closed
        queue, tasks, size_bytes = self._queue, list[EncodedValue](), 0
        with self._queue_lock:
            while queue and len(tasks) < max_count and size_bytes < MAX_BATCH_BYTES:
                finished_count = self.finished_counts[queue[0].kind]
                max_count = min(max_count, _CHUNK_GROWTH_FACTOR * finished_count or 1)
                if len(tasks) >= max_count:
                    break
                call = queue.popleft()
                if call.future.set_running_or_notify_cancel():
                    self.running_calls[self._next_task_id + len(tasks)] = call
                    tasks.append(call.task)
                    size_bytes += call.size_bytes
        self._next_task_id += len(tasks)
        self._is_manager_waiting = not tasks
        if tasks:
            return TasksReadEvent(tasks, len(queue))
        return SourceExhaustedEvent() if is_closed else None

    def pop_pending(self) -> list[Future[Any]]:
        """Remove the calls that are still queued, and return their futures."""
        with self._queue_lock:
            return [self._queue.popleft().future for _ in range(len(self._queue))]

    def close(self) -> None:
        self._is_closed = True
        self.wake_manager()
