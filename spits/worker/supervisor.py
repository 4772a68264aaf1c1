"""A Worker's event loop, which does the I/O for its state machine."""

import contextlib
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from spits.error_info import ErrorInfo, capture_error
from spits.errors import UsageError
from spits.processes import (
    InterpreterOptions,
    raise_open_file_limit,
    read_child_config,
    tune_malloc,
)
from spits.store.file_io import lock_file
from spits.store.status import STATUS_SECONDS, WorkerStatus, refresh_status
from spits.task_resources import SlotResources
from spits.throughput import compute_units_per_dollar
from spits.wire import messages as m
from spits.wire.credentials import KeyPair, build_tcp_address
from spits.wire.events import (
    COMMITTER,
    HEARTBEAT_TIMEOUT_SECONDS,
    MANAGER,
    TICK_SECONDS,
    ExitInstruction,
    LogInstruction,
    MessageReceivedEvent,
    SendMessage,
    write_log,
)
from spits.wire.sockets import DISCONNECT_ERROR_SUFFIX, ClientSocket, Poller
from spits.worker import state_machine
from spits.worker.lease_table import RestartSlot, StartBatch
from spits.worker.slot_pool import ProcessSlotPool, SlotPool

if TYPE_CHECKING:
    from spits.bundling.file_transfer import FetchedJob


class WorkerConfig(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    manager_address: m.SocketAddress
    manager_host: str | None
    """None if the run's launcher started this Worker."""
    client_key: KeyPair
    slots: list[SlotResources]
    restricts_gpus: bool = False
    price: float | None = None
    reconnect_timeout: float | None = None
    status_directory: str | None = None
    arena_fd: int | None = None
    interpreter: InterpreterOptions = InterpreterOptions()
    authentication_key: bytes = b""
    """The launcher's `multiprocessing` authentication key, for its local slots."""
    shared_descriptors: list[int] = []
    has_remote_committer: bool = False

    def copy_for_restart(self, name: str) -> WorkerConfig:
        """Return a copy without the arena, which may still hold the previous Worker's results."""
        return msgspec.structs.replace(self, name=name, arena_fd=None)


class Supervisor:
    def __init__(self, config: WorkerConfig, slot_pool: SlotPool) -> None:
        self._slot_pool = slot_pool
        self._config = config
        self._status_directory = Path(config.status_directory) if config.status_directory else None
        self._manager_socket = ClientSocket(config.manager_address, config.client_key, config.name)
        self._committer_socket: ClientSocket | None = None
        self._poller = Poller(self._manager_socket)
        self._peer_info = m.WorkerInfo(
            socket.gethostname(), os.getpid(), len(config.slots), config.price
        )
        self._state_machine = state_machine.WorkerStateMachine(
            self._peer_info, config.reconnect_timeout
        )
        self._fetched_job: FetchedJob | None = None
        self._posted_events: deque[state_machine.Event] = deque()
        self._ended = threading.Event()
        self._exit_instruction: ExitInstruction | None = None
        self._flushed_at = self._committer_connected_at = -math.inf

    @property
    def is_draining(self) -> bool:
        return self._state_machine.is_draining

    @property
    def error(self) -> ErrorInfo | None:
        return self._exit_instruction.error if self._exit_instruction else None

    def post_event(self, event: state_machine.Event) -> None:
        """Queue `event`. It is safe to call from another thread or a signal handler."""
        self._posted_events.append(event)
        self._poller.wake()

    def run(self) -> ExitInstruction:
        try:
            self._slot_pool.start(self._poller)
            next_tick_at = next_status_at = 0.0
            while self._exit_instruction is None:
                self._poller.wait(next_tick_at - time.monotonic())
                self._receive_events()
                if (now := time.monotonic()) >= next_tick_at:
                    next_tick_at = now + TICK_SECONDS
                    self._handle_tick(now)
                if (
                    now >= self._flushed_at + self._state_machine.coalescing_delay
                    or self._exit_instruction
                ):
                    self._flushed_at = now
                    for connection in filter(None, (self._manager_socket, self._committer_socket)):
                        connection.flush()
                if now >= next_status_at:
                    next_status_at = now + STATUS_SECONDS
                    refresh_status(self._status_directory, self._build_status())
            return self._exit_instruction
        finally:
            self._close()

    def _receive_events(self) -> None:
        for event in self._slot_pool.receive_events(self._fetched_job):
            self._forward_log_records()  # before the result that follows them
            input_error = self._fetched_job and self._fetched_job.change_detector.detect_change()
            self._handle_event(state_machine.ShutdownEvent(input_error) if input_error else event)
        self._forward_log_records()
        for message, payload in self._manager_socket.receive_messages():
            self._handle_event(MessageReceivedEvent(MANAGER, message, payload))
        if self._committer_socket:
            for message, _ in list(self._committer_socket.receive_messages()):
                self._handle_event(MessageReceivedEvent(COMMITTER, message))
        while self._posted_events:
            self._handle_event(self._posted_events.popleft())

    def _forward_log_records(self) -> None:
        if self._committer_socket and (records := self._slot_pool.take_log_records()):
            self._committer_socket.send_message(m.LogRecords(records))

    def _handle_tick(self, now: float) -> None:
        for event in self._slot_pool.poll_exited_slots():
            self._handle_event(event)
        if rejection := self._manager_socket.poll_rejection():
            self._handle_event(MessageReceivedEvent(MANAGER, rejection))
        now = time.monotonic()
        if not (self._committer_socket and self._committer_socket.is_disconnected):
            self._committer_connected_at = now
        elif now - self._committer_connected_at > HEARTBEAT_TIMEOUT_SECONDS:
            # If the Committer had exited, its launcher would have reported that by now.
            error = ErrorInfo(f"The Committer {DISCONNECT_ERROR_SUFFIX}")
            self._handle_event(state_machine.ShutdownEvent(error))
        self._handle_event(state_machine.CountersReadEvent(self._slot_pool.read_counters()), now)

    def _handle_event(self, event: state_machine.Event, now: float | None = None) -> None:
        if self._exit_instruction:
            return
        for instruction in self._state_machine.handle_event(event, now or time.monotonic()):
            match instruction:
                case StartBatch(slot, batch, payload):
                    self._slot_pool.run_batch(slot, batch, payload)
                case SendMessage(peer, message, payload):
                    connection = self._manager_socket if peer == MANAGER else self._committer_socket
                    if connection:
                        connection.send_message(message, payload, buffered=True)
                    body = message.body if isinstance(message, m.SequencedMessage) else None
                    if body is not None and isinstance(body, m.Heartbeat):
                        self._flushed_at = -math.inf  # a heartbeat is never delayed
                case RestartSlot(slot):
                    self._slot_pool.restart_slot(slot)
                case state_machine.ConnectToCommitter(committer):
                    self._connect_to_committer(committer)
                case state_machine.LoadJob():
                    threading.Thread(target=self._fetch_job, daemon=True).start()
                case LogInstruction():
                    write_log(instruction)
                case ExitInstruction():
                    self._exit_instruction = self._exit_instruction or instruction

    def _connect_to_committer(self, committer: m.CommitterAddress) -> None:
        if self._committer_socket:
            self._poller.remove_socket(self._committer_socket)
            self._committer_socket.close()
        host = self._config.manager_host
        if host is None and committer.local:
            address = committer.local
        else:
            address = build_tcp_address(committer.host or host or "", committer.port, committer.key)
        self._committer_socket = ClientSocket(address, self._config.client_key, self._config.name)
        self._poller.add_socket(self._committer_socket)
        self._slot_pool.set_committer(address)

    def _fetch_job(self) -> None:
        # Imported here, so that the slots start sooner.
        from spits.bundling.file_transfer import fetch_job

        try:
            config, is_local = self._config, self._config.manager_host is None
            self._fetched_job = fetch_job(
                config.manager_address,
                config.client_key,
                self._ended,
                is_launcher_host=is_local,
                plans_workspace=config.has_remote_committer or not is_local,
            )
            self._poller.wake()
        except Exception as error:
            self.post_event(
                state_machine.ShutdownEvent(capture_error(error, "The job cannot be fetched"))
            )

    def _build_status(self) -> WorkerStatus:
        state, throughput = self._state_machine, self._state_machine.throughput
        activity: Literal["starting", "working", "draining"] = "starting"
        if state.is_draining:
            activity = "draining"
        elif state.lease_table.ready_slot_count:
            activity = "working"
        return WorkerStatus(
            name=self._config.name,
            **msgspec.structs.asdict(self._peer_info),
            busy=len(state.lease_table.running),
            state=activity,
            rate_mean=throughput.mean,
            rate_stddev=throughput.stddev,
            units_per_dollar=compute_units_per_dollar(throughput.mean, self._config.price),
            joined=state.is_connected,
            unit=self._fetched_job.bundle.unit if self._fetched_job else "tasks",
            tasks=state.completed_task_count,
            units=state.completed_units,
        )

    def _close(self) -> None:
        self._ended.set()
        self._slot_pool.close(self._state_machine.lease_table.idle_slots)
        final_status = msgspec.structs.replace(
            self._build_status(), state="stopped", joined=False, busy=0
        )
        refresh_status(self._status_directory, final_status)
        self._manager_socket.close(linger=0.5 if self._state_machine.is_connected else 0)
        if self._committer_socket:
            self._committer_socket.close()
        self._poller.close()


def run_worker(config: WorkerConfig) -> ExitInstruction:
    """Run a Worker until the run stops it. SIGTERM drains it, and SIGINT stops it at once."""
    tune_malloc()
    raise_open_file_limit()
    lock = None
    if config.status_directory:
        with contextlib.suppress(FileNotFoundError):
            Path(config.status_directory).parent.mkdir(mode=0o700, exist_ok=True)
        Path(config.status_directory).mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (lock := lock_file(Path(config.status_directory, "lock"))):
            raise UsageError(f"{config.status_directory} is in use by a run or another Worker.")
    while True:
        exit_instruction, is_draining = _run_supervisor(config)
        if is_draining or not exit_instruction.should_restart:
            if lock:
                lock.close()
            return exit_instruction
        write_log(LogInstruction(exit_instruction.reason))
        config = config.copy_for_restart(f"{config.name}+")


def _run_supervisor(config: WorkerConfig) -> tuple[ExitInstruction, bool]:
    """Run one supervisor. Return its exit instruction, and whether it was draining."""
    supervisor = Supervisor(config, ProcessSlotPool(config))
    signal.signal(signal.SIGTERM, lambda *_: supervisor.post_event(state_machine.DrainEvent()))
    signal.signal(signal.SIGINT, lambda *_: supervisor.post_event(state_machine.ShutdownEvent()))
    return supervisor.run(), supervisor.is_draining


if __name__ == "__main__":
    logging.disable()  # the launcher reports its local Worker's errors
    sys.exit(run_worker(read_child_config(WorkerConfig)).error is not None)
