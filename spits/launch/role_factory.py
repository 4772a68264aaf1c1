"""Binds an attempt's sockets, and configures and starts its local Worker and Committer."""

import contextlib
import logging
import os
import socket
import time
from concurrent.futures import Executor

from spits.bundling.shared_objects import get_authentication_key
from spits.committer.server import CommitterConfig
from spits.errors import UsageError
from spits.launch.local_processes import LocalProcessSupervisor
from spits.launch.run_spec import AttemptSpec
from spits.manager.state_machine import ManagerStateMachine
from spits.processes import InterpreterOptions, raise_open_file_limit
from spits.store.run_directory import RunDirectory, generate_run_keys
from spits.task_resources import SlotResources
from spits.wire.credentials import JoinCredentials
from spits.wire.hosts import LOOPBACK, get_advertised_host, parse_host_and_port
from spits.wire.messages import SessionConfig
from spits.wire.shared_memory import create_arena_file
from spits.wire.sockets import ServerSocket
from spits.worker.host_resources import (
    InsufficientResourcesError,
    allocate_slots,
    get_usable_cpu_count,
)
from spits.worker.supervisor import WorkerConfig

_log = logging.getLogger("spits")


class RoleFactory:
    """Creates the roles of one attempt, and registers their resources with `cleanup`."""

    def __init__(
        self, spec: AttemptSpec, engine: Executor | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._settings, self._bundle = spec.settings, spec.bundle
        self._directory, self._retains_files = spec.run_directory, spec.retains_files
        self._engine = engine or self._connect_engine(cleanup)
        self._slots = self._allocate_slots()
        self._attempt_id = time.time_ns()
        self._worker_prefix = f"{socket.gethostname()[:100]}-local{self._attempt_id % 10**6}-"
        self._committer_name = (
            None if self._settings.remote_committer else f"committer-{self._attempt_id}"
        )
        self._interpreter = InterpreterOptions(
            tuple(self._bundle.interpreter_flags), _choose_hash_seed(self._directory)
        )
        self._keys = self._directory.keys if self._directory else generate_run_keys()
        self._host, self._requested_port = parse_host_and_port(self._settings.listen or LOOPBACK)
        if self._settings.listen:
            raise_open_file_limit()
        self.server_socket = ServerSocket(self._keys.manager, self._keys.client)
        cleanup.callback(self.server_socket.close, 0.5)
        self._local_address = self.server_socket.bind_local()
        self._arena_fd = None if self._settings.remote_committer else create_arena_file()
        if self._arena_fd is not None:
            cleanup.callback(os.close, self._arena_fd)
        self.credentials = self._listen_on_tcp(self._directory) if self._directory else None
        """The content of join.json. A run without a directory accepts only its local roles."""

    def create_state_machine(self) -> ManagerStateMachine:
        settings, bundle = self._settings, self._bundle
        session_config = SessionConfig(
            self._attempt_id,
            bundle.version,
            settings.task_timeout,
            settings.allow_failures,
            bundle.ordered,
            bundle.commits_past_failures,
        )
        return ManagerStateMachine(
            session_config,
            settings.retries,
            bundle.speculate,
            self._worker_prefix,
            self._committer_name,
            bundle.retries_exceptions,
        )

    def start_local_roles(self, supervisor: LocalProcessSupervisor, has_journal: bool) -> None:
        if self._engine:
            from spits.adapters.engines.slot_pool import ExecutorSlotPool

            credentials = self.credentials if self._settings.listen else None
            slot_pool = ExecutorSlotPool(self._engine, len(self._slots), credentials)
            supervisor.start_worker_thread(self._build_worker_config(), slot_pool)
        elif self._slots:
            supervisor.start_worker_process(self._build_worker_config())
        if self._committer_name is None:
            return
        config = self._build_committer_config(self._committer_name, has_journal)
        if self._bundle.is_map:
            supervisor.start_committer_thread(config)
        else:
            supervisor.start_committer_process(config, self._interpreter.flags)

    def _connect_engine(self, cleanup: contextlib.ExitStack) -> Executor | None:
        url = self._settings.engine
        if url is None or url == "local":
            return None
        from spits.adapters.engines.connect import connect_cluster

        return cleanup.enter_context(connect_cluster(url, self._bundle.requirements))

    def _allocate_slots(self) -> list[SlotResources]:
        slot_count = self._settings.workers
        if self._engine:
            slot_count = slot_count or getattr(self._engine, "_max_workers", 0)
            return [SlotResources()] * (slot_count or get_usable_cpu_count())
        if slot_count == 0:
            return []
        try:
            return allocate_slots(self._bundle.requirements, slot_count)
        except InsufficientResourcesError as error:
            if not self._settings.listen:
                raise
            _log.warning("%s Only Workers that join will run tasks.", error)
            return []

    def _listen_on_tcp(self, directory: RunDirectory) -> JoinCredentials:
        port = self._bind_tcp(previous_port=directory.info.port)
        return JoinCredentials(
            directory.info.id,
            get_advertised_host(self._host),
            port,
            self._keys.manager.public,
            self._keys.client,
            self._bundle.requirements,
            self._interpreter,
        )

    def _bind_tcp(self, previous_port: int | None) -> int:
        """Prefer the previous attempt's port, at which its Workers try to reconnect."""
        if previous_port and self._requested_port is None:
            try:
                return self.server_socket.bind_tcp(self._host, previous_port)
            except UsageError:
                _log.warning("The run's port is taken, so Workers need the new join.json.")
        return self.server_socket.bind_tcp(self._host, self._requested_port)

    def _build_worker_config(self) -> WorkerConfig:
        directory = self._directory
        return WorkerConfig(
            name=self._worker_prefix,
            manager_address=self._local_address,
            manager_host=None,
            client_key=self._keys.client,
            slots=self._slots,
            restricts_gpus=bool(self._bundle.requirements.gpus),
            status_directory=str(directory.path / "workers" / "local") if directory else None,
            arena_fd=self._arena_fd,
            interpreter=self._interpreter,
            authentication_key=get_authentication_key(),
            shared_descriptors=self._bundle.shared_descriptors or [],
            has_remote_committer=self._settings.remote_committer,
        )

    def _build_committer_config(self, name: str, has_journal: bool) -> CommitterConfig:
        directory = self._directory
        port = self._requested_port and self._requested_port + 1
        return CommitterConfig(
            name=name,
            run_id=directory.info.id if directory else "",
            manager_address=self._local_address,
            client_key=self._keys.client,
            run_directory=str(directory.path) if directory and has_journal else None,
            listen=(self._host, port) if directory else None,
            arena_fd=self._arena_fd,
            file_directory=str(directory.path) if directory else None,
            retains_files=self._retains_files,
        )


def _choose_hash_seed(directory: RunDirectory | None) -> str:
    """Return PYTHONHASHSEED for all roles. It derives from the run id, so a resume keeps it."""
    if (configured_seed := os.environ.get("PYTHONHASHSEED", "")).isdigit():
        return configured_seed
    run_id = directory.info.id if directory else os.urandom(4).hex()
    return str(int(run_id, 16) % 2**32)
