"""The pool of a Worker's slot processes, and the interface that its supervisor uses."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from spits.bundling.cache import create_scratch_directory
from spits.throughput import SlotCounters
from spits.wire import messages as m
from spits.wire.credentials import generate_key_pair
from spits.wire.shared_memory import BlockAllocator
from spits.wire.sockets import Frames, Poller, ServerSocket
from spits.worker.slot_counters import snapshot_counters
from spits.worker.slot_process import SlotProcess
from spits.worker.state_machine import ShutdownEvent, SlotDiedEvent, SlotMessageEvent

if TYPE_CHECKING:
    from spits.bundling.file_transfer import FetchedJob
    from spits.worker.supervisor import WorkerConfig

_EXIT_TIMEOUT_SECONDS = 2.0


class SlotPool(Protocol):
    def start(self, poller: Poller) -> None:
        """Start the slots. Any event of a slot must wake `poller`."""

    def receive_events(
        self, job: FetchedJob | None
    ) -> Iterator[SlotMessageEvent | SlotDiedEvent | ShutdownEvent]:
        """Yield the pending events. If there is a `job`, set up the slots that wait for it."""

    def take_log_records(self) -> list[bytes]:
        """Remove and return the log records that `receive_events` has received."""

    def set_committer(self, address: m.SocketAddress) -> None: ...

    def run_batch(self, slot: int, batch: m.RunBatch, tasks: Frames) -> None: ...

    def restart_slot(self, slot: int) -> None:
        """Replace the slot's process. No further event comes from the old one."""

    def poll_exited_slots(self) -> Iterator[SlotDiedEvent]: ...

    def read_counters(self) -> list[SlotCounters]: ...

    def close(self, idle_slots: Collection[int]) -> None: ...


class ProcessSlotPool:
    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._arena_fd = config, config.arena_fd
        self._log_records: list[bytes] = []
        self._committer_address: m.SocketAddress | None = None
        self._workspaces_directory: Path | None = None
        """Holds the workspace of each slot, on a host that needs them."""
        self._block_allocator = BlockAllocator()
        self._slot_key = generate_key_pair()
        self._server_socket = ServerSocket(generate_key_pair(), self._slot_key)
        self._address = self._server_socket.bind_local()
        self._slots: list[SlotProcess] = []
        self._killed_slots: list[SlotProcess] = []
        self._awaiting_setup: list[str] = []

    def start(self, poller: Poller) -> None:
        poller.add_socket(self._server_socket)
        self._slots += map(self._start_slot, range(len(self._config.slots)))

    def receive_events(self, job: FetchedJob | None) -> Iterator[SlotMessageEvent]:
        for name, message, payload in self._server_socket.receive_messages():
            if isinstance(message, m.LogRecords):
                self._log_records += message.records
            index = int(name.partition("-")[0])
            slot = self._slots[index]
            if slot.name != name:  # from a process that has been replaced
                continue
            if (
                isinstance(message, m.BatchResult)
                and message.shared_memory
                and slot.block is not None
            ):
                slot.block += payload
                payload, slot.block = slot.block, None
            if isinstance(message, m.SlotStarted):
                self._awaiting_setup.append(name)
            elif isinstance(message, m.SlotReady | m.BatchResult):
                yield SlotMessageEvent(index, message, payload)
        while job and self._awaiting_setup:
            self._set_up_slot(self._awaiting_setup.pop(), job)

    def take_log_records(self) -> list[bytes]:
        records, self._log_records = self._log_records, []
        return records

    def set_committer(self, address: m.SocketAddress) -> None:
        self._committer_address = address
        if self._workspaces_directory:
            for slot in self._slots:
                self._server_socket.send_message(slot.name, m.CommitterMoved(address))

    def run_batch(self, slot: int, batch: m.RunBatch, tasks: Frames) -> None:
        process = self._slots[slot]
        if process.block is None and self._arena_fd is not None:
            process.block = self._block_allocator.allocate_block()
        if process.block is not None:
            batch = m.RunBatch(batch.id_range, batch.deadline, process.block.block_index)
        self._server_socket.send_message(process.name, batch, tasks)

    def restart_slot(self, slot: int) -> None:
        self._slots[slot].kill()
        self._killed_slots.append(self._slots[slot])
        self._slots[slot] = self._start_slot(slot)

    def poll_exited_slots(self) -> Iterator[SlotDiedEvent]:
        for index, slot in enumerate(self._slots):
            if slot.poll() is not None:
                task_id = snapshot_counters(slot.counters).task_id
                yield SlotDiedEvent(
                    index, task_id, slot.describe_exit(), slot.read_crash_traceback()
                )
        for slot in [slot for slot in self._killed_slots if slot.poll() is not None]:
            self._killed_slots.remove(slot)
            if self._workspaces_directory:
                shutil.rmtree(self._workspaces_directory / slot.name, ignore_errors=True)

    def read_counters(self) -> list[SlotCounters]:
        return [snapshot_counters(slot.counters) for slot in self._slots]

    def close(self, idle_slots: Collection[int]) -> None:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for index, slot in enumerate(self._slots):
            if index in idle_slots:  # an orderly exit flushes the job's files
                self._server_socket.send_message(slot.name, m.StopCommand("done"))
            else:
                slot.kill()
        for slot in self._slots + self._killed_slots:
            slot.stop(deadline)
        self._server_socket.close()
        if self._workspaces_directory:
            shutil.rmtree(self._workspaces_directory.parent, ignore_errors=True)

    def _start_slot(self, index: int) -> SlotProcess:
        config = self._config
        return SlotProcess(
            index,
            self._address,
            self._slot_key,
            config.slots[index],
            config.restricts_gpus,
            self._arena_fd,
            config.interpreter,
            config.shared_descriptors,
        )

    def _set_up_slot(self, name: str, job: FetchedJob) -> None:
        config = self._config
        setup = m.SetUpSlot(
            job.input_copies, config.manager_host is None, config.authentication_key
        )
        if job.workspace:
            self._workspaces_directory = self._workspaces_directory or create_scratch_directory()
            root = self._workspaces_directory / name
            key = (config.client_key.public, config.client_key.secret)
            setup = replace(
                setup, workspace=job.workspace, workspace_root=os.fsencode(root), client_key=key
            )
            if self._committer_address:
                self._server_socket.send_message(name, m.CommitterMoved(self._committer_address))
        self._server_socket.send_message(name, setup, [job.encoded])
