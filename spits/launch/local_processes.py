"""Starts, monitors and stops the Worker and the Committer on the launcher's host."""

import threading
import time
from collections.abc import Sequence

import msgspec

from spits.committer.server import CommitterConfig, CommitterServer
from spits.error_info import ErrorInfo
from spits.manager.server import ManagerServer
from spits.manager.state_machine import EndRun, WorkerDiedEvent
from spits.processes import ChildProcess
from spits.worker.slot_pool import SlotPool
from spits.worker.state_machine import ShutdownEvent
from spits.worker.supervisor import Supervisor, WorkerConfig

_MAX_FAILED_STARTS = 3
_UNRESPONSIVE_TIMEOUT_SECONDS = 10.0
_EXIT_TIMEOUT_SECONDS = 4.0


class LocalProcessSupervisor:
    """Each role runs in a child process, or in a thread if it needs the launcher's objects."""

    def __init__(self) -> None:
        self.committer_server: CommitterServer | None = None
        """Set if the caller consumes the results itself, as `spits.map` and an Executor do."""
        self._committer_process: ChildProcess | None = None
        self._worker_thread: tuple[Supervisor, threading.Thread] | None = None
        self._worker_process: ChildProcess | None = None
        self._restart_config: WorkerConfig | None = None
        self._worker_start_count = 0
        self._worker_name = ""
        self._failed_start_count = 0
        self._disconnected_at: float | None = None
        self._has_worker_joined = False

    def start_committer_thread(self, config: CommitterConfig) -> None:
        self.committer_server = CommitterServer(config, is_in_launcher=True)

    def start_committer_process(self, config: CommitterConfig, flags: Sequence[str]) -> None:
        self._committer_process = ChildProcess(
            "spits.committer.process", config, fds=[config.arena_fd], flags=flags
        )

    def start_worker_process(self, config: WorkerConfig) -> None:
        """Start a Worker named `config.name` plus a number, so that each replacement is unique."""
        self._restart_config = config.copy_for_restart(config.name)
        self._worker_start_count += 1
        self._worker_name = f"{config.name}{self._worker_start_count}"
        self._has_worker_joined, self._disconnected_at = False, None
        self._worker_process = ChildProcess(
            "spits.worker.supervisor",
            msgspec.structs.replace(config, name=self._worker_name),
            fds=[config.arena_fd, *config.shared_descriptors],
        )

    def start_worker_thread(self, config: WorkerConfig, slot_pool: SlotPool) -> None:
        supervisor = Supervisor(config, slot_pool)
        thread = threading.Thread(target=supervisor.run, name="spits worker", daemon=True)
        self._worker_thread = supervisor, thread
        thread.start()

    def poll_roles(self, manager: ManagerServer) -> EndRun | None:
        """Replace a Worker that was killed. Return an EndRun if the run cannot continue."""
        if self._committer_process and self._committer_process.poll() is not None:
            cause = self._committer_process.describe_exit()
            return EndRun("interrupted", ErrorInfo(f"The Committer {cause}"))
        if self.committer_server and self.committer_server.ended.is_set():
            return EndRun("interrupted", self.committer_server.exit.error)
        if self._worker_thread and not manager.state_machine.heartbeats:
            supervisor, thread = self._worker_thread
            if not thread.is_alive():
                error = supervisor.error or ErrorInfo("The engine has stopped.")
                return EndRun("interrupted", error)
        return self._poll_worker_process(manager)

    def stop_roles(self, is_run_done: bool) -> None:
        """Wait briefly for the roles, which have received a stop command, and then kill them.

        An unfinished run gets a shorter timeout, because its durable results are in the journal.
        """
        if self.committer_server:
            self.committer_server.close()
        if self._worker_thread:
            supervisor, thread = self._worker_thread
            supervisor.post_event(ShutdownEvent())
            thread.join()
        timeout_seconds = _EXIT_TIMEOUT_SECONDS if is_run_done else _EXIT_TIMEOUT_SECONDS / 4
        deadline = time.monotonic() + timeout_seconds
        try:
            if self._worker_process:
                self._worker_process.stop(deadline if self._has_worker_joined else 0)
        finally:
            if self._committer_process:
                self._committer_process.stop(deadline)

    def _poll_worker_process(self, manager: ManagerServer) -> EndRun | None:
        process, state_machine = self._worker_process, manager.state_machine
        if process is None or self._restart_config is None:
            return None
        self._kill_if_unresponsive(process, self._worker_name in state_machine.heartbeats)
        if (exit_status := process.poll()) is None:
            return None
        if exit_status < 0:
            manager.handle_event(WorkerDiedEvent(self._worker_name))
            if self._has_worker_joined:
                self._failed_start_count = 0
            else:
                self._failed_start_count += 1
            if self._failed_start_count < _MAX_FAILED_STARTS:
                process.kill()
                self.start_worker_process(self._restart_config)
                return None
        if self._worker_name in state_machine.heartbeats:
            return None  # Its WorkerExit message, which has the cause, has not arrived yet.
        self._worker_process = None
        process.kill()
        if state_machine.heartbeats:
            return None
        cause = process.describe_exit() if exit_status else "was drained."
        return EndRun("interrupted", ErrorInfo(f"The only Worker {cause}"))

    def _kill_if_unresponsive(self, process: ChildProcess, is_connected: bool) -> None:
        if is_connected:
            self._has_worker_joined, self._disconnected_at = True, None
        elif self._has_worker_joined:
            self._disconnected_at = self._disconnected_at or time.monotonic()
            if time.monotonic() - self._disconnected_at > _UNRESPONSIVE_TIMEOUT_SECONDS:
                process.kill()
