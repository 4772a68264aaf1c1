"""`spits.Executor`."""

import atexit
import concurrent.futures
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from spits.adapters.call_queue import CallJob, CallQueue
from spits.api import normalize_options
from spits.bundling.bundle import raise_if_importing_job
from spits.committer.commit_queue import CommitBatch
from spits.committer.spill_buffer import read_batch
from spits.committer.state_machine import BatchCommittedEvent, CloseJob, JobEndedEvent
from spits.errors import UsageError
from spits.launch.attempt import RunAttempt
from spits.launch.map_results import decode_task_exception
from spits.launch.run_spec import AttemptSpec, MapInput, prepare_new_run
from spits.serialization import encode_batch
from spits.settings import RunSettings
from spits.store.failures import FailedTask
from spits.store.run_directory import is_run_directory
from spits.wire.events import ExitInstruction
from spits.wire.messages import JobEnded
from spits.worker.host_resources import get_usable_cpu_count


class Executor(concurrent.futures.Executor):
    """A `ProcessPoolExecutor` replacement that other machines can join, given `dir` and `listen`.

    A call that raises is not retried, and no call runs speculatively. A call whose process or
    machine is lost is retried up to `retries` times. `mp_context` is ignored.
    """

    def __init__(
        self,
        workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        dir: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        retries: int | None = None,
        task_timeout: float | str | None = None,
        task_cores: int = 1,
        task_memory: str | None = None,
        task_gpus: int = 0,
    ) -> None:
        workers = max_workers if workers is None else workers
        if workers is not None and workers < (0 if dir is not None else 1):
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None and not isinstance(max_tasks_per_child, int):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child is not None and max_tasks_per_child < 1:
            raise ValueError("max_tasks_per_child must be >= 1")
        raise_if_importing_job()
        job = CallJob(initializer, initargs)
        job._max_tasks_per_slot = max_tasks_per_child
        job.task_cores, job.task_memory, job.task_gpus = task_cores, task_memory, task_gpus
        options = normalize_options(
            workers=workers,
            listen=listen,
            retries=retries,
            task_timeout=task_timeout,
            allow_failures=10**15,
        )
        path = None if dir is None else Path(dir).expanduser()
        if path and is_run_directory(path):
            raise UsageError(
                f"{path} already holds a run, and an Executor cannot resume one. Give another "
                "dir, or delete that directory."
            )
        self._max_workers = workers or get_usable_cpu_count()
        spec = prepare_new_run(job, RunSettings(**options), path, None, MapInput("Executor", ()))
        self._run = _ExecutorRun(spec, initargs)
        weakref.finalize(self, self._run.close).atexit = False

    def submit[**Arguments, Result](
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        return self._run.submit_call(fn, args, kwargs)

    def map[Result](
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[Result]:
        """Like `ProcessPoolExecutor.map`. `chunksize` is ignored, as batching is automatic."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        # Reading a sequence runs none of the caller's code, so its state need be checked only once.
        is_static = all(type(iterable) in (list, range, tuple) for iterable in iterables)
        submitter = (
            _MapSubmitter(self._run) if is_static and not options.get("buffersize") else self
        )
        return concurrent.futures.Executor.map(submitter, fn, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._run.close(cancel_futures)
        if wait:
            self._run.wait_until_ended()

    def kill_workers(self) -> None:
        """Stop immediately. Running calls raise BrokenProcessPool, and the others are cancelled."""
        self._run.abort_calls()

    terminate_workers = kill_workers

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Literal[False]:
        # The slots are in their own process groups, so the terminal's SIGINT does not reach them.
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
        self.shutdown()
        return False


class _MapSubmitter(concurrent.futures.Executor):
    """Submits the calls of one `map`, between which the caller's state cannot change."""

    def __init__(self, run: _ExecutorRun) -> None:
        self._run = run
        self._is_repeat = False

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        is_repeat, self._is_repeat = self._is_repeat, True
        return self._run.submit_call(fn, args, kwargs, is_repeat)


def _create_broken_error(message: str) -> BrokenExecutor:
    from concurrent.futures.process import BrokenProcessPool  # slow: it imports multiprocessing

    return BrokenProcessPool(message)


class _ExecutorRun:
    """The run behind an Executor. It outlives a dropped Executor until all calls have finished."""

    def __init__(self, spec: AttemptSpec, initargs: tuple[Any, ...]) -> None:
        # A slot that starts later attaches to the locks and queues in `initargs`.
        self._initargs = initargs
        self._process_id = os.getpid()
        self._calls = CallQueue(spec.bundle, spec.codec)
        self._attempt = RunAttempt(spec, task_source=self._calls).__enter__()
        self._calls.wake_manager = self._attempt.wake_manager
        assert self._attempt.local_processes.committer_server
        self._committer = self._attempt.local_processes.committer_server
        self._attempt.failures.listener = self._committer.inbox.put  # type: ignore[assignment]
        self._lock = threading.RLock()
        self._is_closed = False
        self._error_message: str | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._deliver_results, name="spits executor", daemon=True
        )
        self._thread.start()
        atexit.register(self._handle_interpreter_exit)

    def submit_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_repeat: bool = False
    ) -> Future[Any]:
        try:
            call = self._calls.create_call(function, args, kwargs, is_repeat)
            future = call.future
        except (Exception, SystemExit) as error:
            call, future = None, Future()
            future.set_exception(error)
        with self._lock:
            if self._error_message:
                raise _create_broken_error(self._error_message)
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if call:
                self._calls.enqueue_call(call)
        return future

    def close(self, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_closed = True
        if cancel_futures:
            for future in self._calls.pop_pending():
                future.cancel()
                future.set_running_or_notify_cancel()
        self._calls.close()

    def wait_until_ended(self) -> None:
        try:
            if threading.current_thread() is not self._thread:  # A done callback would deadlock.
                self._ended.wait()
        except KeyboardInterrupt:
            self.abort_calls()
            raise

    def abort_calls(self) -> None:
        self.close(cancel_futures=True)
        self._committer.inbox.put(ExitInstruction())
        self.wait_until_ended()

    def _handle_interpreter_exit(self) -> None:
        if os.getpid() != self._process_id:
            return
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.abort_calls()
        self.close()
        self.wait_until_ended()

    def _deliver_results(self) -> None:
        """Complete the futures. Their callbacks therefore run in this thread."""
        committer = self._committer
        try:
            while not isinstance(item := committer.inbox.get(), ExitInstruction):
                if isinstance(item, CommitBatch):
                    self._set_results(item)
                    committer.post_event(BatchCommittedEvent(item))
                elif isinstance(item, FailedTask):
                    if call := self._calls.running_calls.pop(item.id, None):
                        exception = decode_task_exception(item, self._attempt.spec.codec)
                        call.future.set_exception(exception)
                elif isinstance(item, CloseJob):
                    committer.post_event(JobEndedEvent(JobEnded(True), [encode_batch([None])]))
        finally:
            self._end_run()

    def _set_results(self, batch: CommitBatch) -> None:
        running_calls, finished_counts = self._calls.running_calls, self._calls.finished_counts
        decode_value = self._attempt.spec.codec.decode_value
        for task_id, encoded_result in enumerate(read_batch(batch)[1], batch.id_range[0]):
            if call := running_calls.pop(task_id, None):
                finished_counts[call.kind] += 1
                try:
                    result = decode_value(encoded_result)
                except BaseException as error:
                    call.future.set_exception(error)
                else:
                    call.future.set_result(result)

    def _end_run(self) -> None:
        """Stop the processes, and fail every future that has no result."""
        try:
            self._attempt.cancel()
            error = self._attempt.get_error()
            with self._lock:
                self._is_closed = True
                self._error_message = str(error) if error else None
            pending_futures = [
                future
                for future in self._calls.pop_pending()
                if future.set_running_or_notify_cancel()
            ]
            running_futures = [call.future for call in self._calls.running_calls.values()]
            message = self._error_message or "The workers were killed."
            for future in running_futures + pending_futures:
                future.set_exception(_create_broken_error(message))
        finally:
            atexit.unregister(self._handle_interpreter_exit)
            self._ended.set()
