"""One start or resume of a run, whose Job Manager is a thread of this process."""

import atexit
import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, Self

import msgspec

from spits.bundling.file_transfer import FileServer
from spits.error_info import ErrorInfo, capture_error
from spits.errors import JobFailed, TaskFailed
from spits.launch.local_processes import LocalProcessSupervisor
from spits.launch.map_results import iter_result_batches
from spits.launch.progress import wait_for_run
from spits.launch.role_factory import RoleFactory
from spits.launch.run_handle import RunFailure, RunHandle
from spits.launch.run_spec import AttemptSpec
from spits.launch.status_builder import StatusBuilder
from spits.manager.server import ManagerServer
from spits.manager.state_machine import EndRun
from spits.manager.task_source import TaskPrefetcher, TaskSource
from spits.serialization import decode_batch
from spits.store.failures import FailureLog
from spits.store.run_directory import RunDirectory
from spits.store.status import STATUS_SECONDS, RunStatus, refresh_status
from spits.store.task_log import TaskLog
from spits.units import format_count
from spits.wire.credentials import JoinCredentials
from spits.wire.messages import StopCommand
from spits.wire.sockets import Poller

_STATUS_UPDATE_SECONDS = 0.2
_log = logging.getLogger("spits")


class RunAttempt(RunHandle):
    """The handle of a local run.

    `engine` replaces the local slots. `task_source` replaces `spec.tasks`; such a run cannot be
    resumed, so it keeps no journal.
    """

    def __init__(
        self,
        spec: AttemptSpec,
        engine: Executor | None = None,
        task_source: TaskSource | None = None,
    ) -> None:
        self.spec = spec
        self.local_processes = LocalProcessSupervisor()
        self._engine, self._external_source = engine, task_source
        self._directory = spec.run_directory
        self._prefetcher: TaskPrefetcher | None = None
        self._task_log: TaskLog | None = None
        self._status = RunStatus(job=spec.bundle.name, unit=spec.bundle.unit)
        self._end: EndRun | None = None
        self._ended = threading.Event()
        self._is_cancelled = False
        self._cleanup = contextlib.ExitStack()
        self._process_id = os.getpid()
        self._next_update_time = self._next_write_time = 0.0

    def __enter__(self) -> Self:
        try:
            self._start_roles()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self.cancel()

    def get_status(self) -> RunStatus:
        return self._status

    def wait(self, timeout_seconds: float | None = None) -> bool:
        return self._ended.wait(timeout_seconds)

    def cancel(self) -> None:
        if os.getpid() == self._process_id:  # A child that the caller forked must not stop the run.
            self._cleanup.close()

    def iter_results(self, shows_progress: bool) -> Iterator[Any]:
        if shows_progress:
            threading.Thread(target=wait_for_run, args=(self,), daemon=True).start()
        return itertools.chain.from_iterable(iter_result_batches(self))

    @property
    def is_resumable(self) -> bool:
        return not (self._end and self._end.error and self._end.error.invalidates_journal)

    @property
    def has_bad_input(self) -> bool:
        """Whether the run failed on a UsageError, which a plain resume would raise again."""
        if self._end is None or self._end.state != "failed":
            return False
        if self._end.error:
            return self._end.error.is_usage_error
        failures = self.failures.first_failures.values()
        return bool(failures) and all(failure.error.is_usage_error for failure in failures)

    @property
    def source_error(self) -> BaseException | None:
        """The exception that iterating over the tasks raised."""
        return self._prefetcher.error if self._prefetcher else None

    def list_ready_workers(self) -> list[str]:
        """Return the Workers with a slot that is set up. The status may lag behind this."""
        heartbeats = self._manager.state_machine.heartbeats.copy()
        return [name for name, heartbeat in heartbeats.items() if heartbeat.ready_slot_count]

    def wake_manager(self) -> None:
        """Tell the Job Manager's thread that the task source has new tasks."""
        self._poller.wake()

    def _get_failure(self) -> RunFailure | None:
        end = self._end
        if end is None or end.state == "done":
            return None
        if end.error:
            is_usage_error = end.state == "failed" and end.error.is_usage_error
            return RunFailure("usage" if is_usage_error else "other", str(end.error))
        if end.state == "interrupted":
            return None
        return RunFailure("tasks", self._format_task_failures())

    def _read_result(self) -> Any:
        assert self._end
        try:
            return self.spec.codec.decode_value(decode_batch(self._end.payload)[0])
        except (Exception, SystemExit) as error:
            context = "The value of finish() cannot be unpickled"
            raise capture_error(error, context).to_exception() from None

    def _format_task_failures(self) -> str:
        summary = f"{format_count(self._status.failed, 'task')} failed"
        if self.failures.path:
            summary += f", listed in {self.failures.path}"
        if not self.spec.bundle.commits_past_failures:
            summary += ", so finish() was not called"
        return f"{summary}.\n{self.failures.format_failures()}".strip()

    def _start_roles(self) -> None:
        directory, cleanup = self._directory, self._cleanup
        # Python finalizes an unfinished `map` generator only after it has halted daemon threads.
        atexit.register(self.cancel)
        cleanup.callback(atexit.unregister, self.cancel)
        if directory:
            cleanup.callback(directory.close)
        roles = RoleFactory(self.spec, self._engine, cleanup)
        self._poller = cleanup.enter_context(contextlib.closing(Poller(roles.server_socket)))
        self._source = self._external_source or self._start_prefetcher()
        cleanup.callback(self._source.close)
        if self._prefetcher:
            self._prefetcher.verification.result()
        if directory and roles.credentials:
            self._record_start(directory, roles.credentials)
        cleanup.callback(lambda: self.local_processes.stop_roles(self._status.state == "done"))
        roles.start_local_roles(self.local_processes, has_journal=self._prefetcher is not None)
        self._start_manager(roles)

    def _start_prefetcher(self) -> TaskPrefetcher:
        if self._directory:
            self._task_log = TaskLog(self._directory.path / "tasks")
            self._cleanup.callback(self._task_log.close)
        self._prefetcher = TaskPrefetcher(
            self.spec.tasks, self.spec.codec, self._task_log, self.wake_manager
        )
        return self._prefetcher

    def _record_start(self, directory: RunDirectory, credentials: JoinCredentials) -> None:
        settings, previous_status = self.spec.settings, directory.read_status()
        self._status.dir = str(directory.path)
        self._status.seconds = previous_status.seconds if previous_status else 0
        try:
            directory.record_start(self.spec.bundle, settings, credentials, self._status)
        except OSError as error:
            raise JobFailed(f"Cannot write to {directory.path}: {error.strerror}.") from None
        if settings.listen or settings.workers == 0:
            address = f"{credentials.host}:{credentials.port}"
            join_path = directory.path / "join.json"
            _log.info("Listening on %s. To join: spits worker --join %s", address, join_path)

    def _start_manager(self, roles: RoleFactory) -> None:
        state_machine = roles.create_state_machine()
        self.failures = FailureLog(self._directory.path if self._directory else None)
        self._status_builder = StatusBuilder(self._status, state_machine)
        self._manager = ManagerServer(
            state_machine,
            roles.server_socket,
            self._poller,
            self._source,
            FileServer(self.spec.bundle, self.spec.settings.remote_committer),
            self.failures,
        )
        thread = threading.Thread(target=self._run_manager, name="spits manager", daemon=True)
        thread.start()
        self._cleanup.callback(self._stop_manager, thread)

    def _stop_manager(self, thread: threading.Thread) -> None:
        self._is_cancelled = True
        self._poller.wake()
        thread.join()

    def _run_manager(self) -> None:
        try:
            self._manager.run(self._handle_tick)
            end = self._manager.end
        except OSError as error:
            path = error.filename or (self._directory and self._directory.path)
            end = EndRun("interrupted", ErrorInfo(f"Cannot use {path}: {error.strerror}."))
        except Exception as error:
            _log.exception("The Job Manager failed.")
            end = EndRun("interrupted", capture_error(error, "The Job Manager failed"))
        try:
            assert end
            self._record_end(end)
        finally:
            self._ended.set()

    def _handle_tick(self) -> None:
        manager = self._manager
        if self._is_cancelled:
            end: EndRun | None = EndRun("interrupted")
        else:
            end = self.local_processes.poll_roles(manager)
        manager.end = manager.end or end
        now = time.monotonic()
        if now >= self._next_update_time:
            # With many Workers, building the status is expensive, so it is built less often.
            coalescing_delay = manager.state_machine.scheduler.coalescing_delay
            self._next_update_time = now + _STATUS_UPDATE_SECONDS + coalescing_delay
            self._status = self._status_builder.build_status(self._source.expected_count)
            if self._prefetcher and self._prefetcher.is_at_barrier:
                self._release_barrier(self._prefetcher)
        if now >= self._next_write_time and self._directory:
            self._next_write_time = now + STATUS_SECONDS
            refresh_status(self._directory.path, self._status)
            if self._task_log:
                self._task_log.sync()

    def _release_barrier(self, prefetcher: TaskPrefetcher) -> None:
        status, error = self._status, None
        if status.failed > self.spec.settings.allow_failures:
            error = TaskFailed(self._format_task_failures())
        prefetcher.release_barrier(
            status.committed + status.failed, status.computed + status.failed, error
        )

    def _record_end(self, end: EndRun) -> None:
        """Store the final status and result, and then tell the other roles to stop."""
        self._set_final_status(end)
        if self._directory:
            try:
                if end.error and end.error.invalidates_journal:
                    self._directory.mark_invalid(end.error.summary)
                result = bytes(end.payload[0]) if end.payload else None
                self._directory.record_end(self._status, result)
            except OSError as error:
                if end.state == "done":
                    message = f"Cannot write to {self._directory.path}: {error.strerror}."
                    end = EndRun("interrupted", ErrorInfo(message))
                    self._set_final_status(end)
        reason = (self._status.error or "").split("\n")[0]
        self._manager.stop_peers(StopCommand(end.state, reason))

    def _set_final_status(self, end: EndRun) -> None:
        self._end = end
        self._status = self._status_builder.build_status(self._source.expected_count)
        failure = self._get_failure()
        self._status = msgspec.structs.replace(
            self._status,
            state=end.state,
            error=failure.message if failure else None,
            seconds_left=None,
            waiting_for=None,
            **msgspec.json.decode(end.result_fields),
        )
