"""The Committer's event loop, which does the socket and journal I/O for its state machine.

It runs in its own thread. The job's code runs in the thread that reads `inbox`, so that a slow
commit() delays neither heartbeats nor acknowledgements.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

import msgspec

from spits.committer import state_machine
from spits.committer.commit_queue import (
    CommitBatch,
    CommitFailure,
    ResultRecord,
    StopOrderedCommits,
)
from spits.committer.spill_buffer import BufferedBatch, SpillBuffer
from spits.error_info import ErrorInfo, capture_error
from spits.errors import JobFailed
from spits.id_ranges import IdRangeSet
from spits.log_forwarding import handle_record
from spits.store.journal import Journal
from spits.store.segments import SegmentRecord, sync_last_segment
from spits.task_files.receiver import FileReceiver
from spits.wire import messages as m
from spits.wire.credentials import KeyPair, generate_key_pair
from spits.wire.events import (
    MANAGER,
    TICK_SECONDS,
    ExitInstruction,
    LogInstruction,
    MessageReceivedEvent,
    SendMessage,
    TickEvent,
    write_log,
)
from spits.wire.shared_memory import SharedMemoryArena
from spits.wire.sockets import ClientSocket, Frames, Poller, ServerSocket


class CommitterConfig(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    run_id: str
    manager_address: m.SocketAddress
    client_key: KeyPair
    run_directory: str | None = None
    """The directory that holds the journal. None disables the journal."""
    listen: tuple[str, int | None] | None = None
    host: str | None = None
    """The host to which Workers connect. None if the run's launcher started this Committer."""
    reconnect_timeout: float | None = None
    arena_fd: int | None = None
    file_directory: str | None = None
    """The staging directory for files from other hosts. None if no other host can join."""
    retains_files: bool = False


JobInstruction = (
    state_machine.BeginJob
    | CommitBatch
    | CommitFailure
    | StopOrderedCommits
    | state_machine.CloseJob
    | ExitInstruction
)


class CommitterServer:
    def __init__(self, config: CommitterConfig, is_in_launcher: bool = False) -> None:
        self._is_in_launcher = is_in_launcher
        self._has_begun = is_in_launcher
        self.replayed_tasks = IdRangeSet()
        self._file_receiver = None
        if config.file_directory:
            self._file_receiver = FileReceiver(
                Path(config.file_directory), config.run_id, config.retains_files
            )
        self.inbox: SimpleQueue[JobInstruction] = SimpleQueue()
        self.ended = threading.Event()
        self.exit = ExitInstruction()
        self._run_directory = Path(config.run_directory) if config.run_directory else None
        self._journal = (
            Journal(self._run_directory / "journal", config.run_id) if self._run_directory else None
        )
        self._replay_records: Iterator[SegmentRecord] = (
            self._journal.iter_records() if self._journal else iter(())
        )
        self._spill_buffer = SpillBuffer(self._run_directory)
        self._arena = None if config.arena_fd is None else SharedMemoryArena(config.arena_fd)
        server_key = generate_key_pair()
        self._server_socket = ServerSocket(server_key, config.client_key)
        local_address = None if config.host else self._server_socket.bind_local()
        port = self._server_socket.bind_tcp(*config.listen) if config.listen else 0
        self._manager_socket = ClientSocket(config.manager_address, config.client_key, config.name)
        self._poller = Poller(self._server_socket, self._manager_socket)
        if self._journal:
            peer_info = self._journal.committer_info
        else:
            peer_info = m.CommitterInfo(journal_id=os.urandom(8).hex(), journal_epoch=1)
        address = m.CommitterAddress(local_address, config.host, port, server_key.public)
        self._state_machine = state_machine.CommitterStateMachine(
            peer_info, address, config.reconnect_timeout
        )
        self._posted_events: deque[state_machine.Event] = deque()
        self._has_disk_error = False
        self._thread = threading.Thread(
            target=self._run_event_loop, name="spits committer", daemon=True
        )
        self._thread.start()

    @property
    def thread_id(self) -> int | None:
        return self._thread.ident

    def start_replay(self) -> None:
        """Start the replay. Call it after begin(), which may delete what earlier tasks wrote.

        No task is assigned before the replay has ended.
        """
        self._has_begun = True
        self._poller.wake()

    def post_event(
        self, event: state_machine.BatchCommittedEvent | state_machine.JobEndedEvent | m.LogRecords
    ) -> None:
        self._posted_events.append(event)
        if len(self._posted_events) <= 1:  # otherwise a wake-up is already pending
            self._poller.wake()

    def close(self) -> None:
        self.ended.set()
        self._poller.wake()
        self._thread.join()

    def _run_event_loop(self) -> None:
        try:
            next_tick_at = 0.0
            while not self.ended.is_set():
                self._poller.wait(0 if self._is_replaying() else next_tick_at - time.monotonic())
                self._receive_events()
                if (now := time.monotonic()) >= next_tick_at:
                    next_tick_at = now + TICK_SECONDS
                    self._handle_event(TickEvent())
                    if rejection := self._manager_socket.poll_rejection():
                        self._handle_event(MessageReceivedEvent(MANAGER, rejection))
                self._store_results(next_tick_at)
        except Exception as error:
            self.exit = ExitInstruction(error=capture_error(error, "The Committer failed"))
        finally:
            self.ended.set()
            self.inbox.put(self.exit)
            self._manager_socket.close()
            self._server_socket.close()
            self._poller.close()
            self._arena = None  # frees its memory if this process continues
            if self._journal:
                self._journal.release()

    def _is_replaying(self) -> bool:
        return self._state_machine.needs_replay and self._has_begun and not self._has_disk_error

    def _receive_events(self) -> None:
        for message, _ in self._manager_socket.receive_messages():
            self._handle_event(MessageReceivedEvent(MANAGER, message))
        while self._posted_events:
            self._handle_event(self._posted_events.popleft())

    def _store_results(self, deadline: float) -> None:
        """Replay records, or receive a group of results and make it durable with one sync."""
        try:
            while self._is_replaying():
                self._replay_record()
                if time.monotonic() > deadline:
                    break
            for worker_name, message, payload in self._server_socket.receive_messages(deadline):
                if self._has_disk_error:
                    continue
                if isinstance(message, m.ResultsMessage):
                    self._receive_results(worker_name, message, payload)
                elif isinstance(message, m.BlobChunk) and self._file_receiver:
                    self._file_receiver.store_chunk(message, payload[0])
                    self._server_socket.send_message(worker_name, m.BlobChunkStored(message))
                elif isinstance(message, m.LogRecords):
                    self._forward_log_records(message)
                else:
                    self._handle_event(MessageReceivedEvent(worker_name, message))
            if self._state_machine.needs_sync and not self._has_disk_error:
                if self._journal and self._run_directory:
                    # A resume can check a result's task only if the task log has it.
                    sync_last_segment(self._run_directory / "tasks")
                    self._journal.sync()
                if self._file_receiver:
                    self._file_receiver.publish_changes()
                self._handle_event(state_machine.JournalSyncedEvent())
        except OSError as error:
            # A second sync after a failed one can report success for data that is gone.
            self._has_disk_error = True
            location = (
                error.filename2
                or error.filename
                or self._run_directory
                or "the temporary directory"
            )
            error_info = ErrorInfo(f"Cannot store results in {location}: {error.strerror}.")
            self._handle_event(
                state_machine.JobEndedEvent(m.JobEnded(False, error_info, is_machine_fault=True))
            )
        except JobFailed as error:
            self._has_disk_error = True
            self._handle_event(state_machine.JobEndedEvent(m.JobEnded(False, capture_error(error))))

    def _receive_results(
        self, worker_name: str, results: m.ResultsMessage, payload: Frames
    ) -> None:
        files, last_task_id = results.files, results.id_range[1] - 1
        if (
            files
            and self._file_receiver
            and self._state_machine.accepts_results(results.job_version)
        ):
            if self._state_machine.is_task_accepted(last_task_id):
                self._file_receiver.discard_changes(files)
                files = None
            elif not self._file_receiver.accept_changes(files, last_task_id):
                # The files were uploaded to an earlier Committer. The Job Manager runs these tasks
                # again.
                self._server_socket.send_message(worker_name, m.ResultsAck([results.key]))
                return
        if results.shared_memory and self._arena:
            payload = [*payload, *self._arena.copy_buffers(results.shared_memory)]
        record = _build_result_record(
            SegmentRecord(results.id_range, results.units, payload, files)
        )
        self._handle_event(
            state_machine.ResultsReceivedEvent(
                worker_name, results.key, results.job_version, record
            )
        )

    def _forward_log_records(self, message: m.LogRecords) -> None:
        if not self._is_in_launcher:
            self._handle_event(message)
            return
        for record in message.records:
            handle_record(record)

    def _replay_record(self) -> None:
        record = None
        if segment_record := next(self._replay_records, None):
            if segment_record.files and self._file_receiver:
                self._file_receiver.replay_changes(
                    segment_record.files, segment_record.id_range[1] - 1
                )
            self.replayed_tasks.add_range(segment_record.id_range)
            record = _build_result_record(segment_record)
            self._spill_buffer.add_batch(record.content)
        self._handle_event(state_machine.RecordReplayedEvent(record))

    def _handle_event(self, event: state_machine.Event) -> None:
        for instruction in self._state_machine.handle_event(event, time.monotonic()):
            match instruction:
                case SendMessage(peer, message, payload) if peer == MANAGER:
                    self._manager_socket.send_message(message, payload)
                case SendMessage(worker_name, message):
                    self._server_socket.send_message(worker_name, message)
                case state_machine.AppendRecord(record):
                    if self._journal:
                        frames, files = record.content.read_frames(), record.content.files
                        self._journal.append_record(
                            SegmentRecord(record.id_range, record.units, frames, files)
                        )
                    self._spill_buffer.add_batch(record.content)
                case LogInstruction():
                    write_log(instruction)
                case state_machine.CloseJob(should_finish=True) if self._file_receiver:
                    self._file_receiver.remove_incoming()
                    self.inbox.put(instruction)
                case ExitInstruction():
                    self.exit = instruction
                    self.ended.set()
                case _:
                    self.inbox.put(instruction)


def _build_result_record(segment_record: SegmentRecord) -> ResultRecord:
    content = BufferedBatch(segment_record.frames, segment_record.files)
    return ResultRecord(segment_record.id_range, segment_record.units, content.size_bytes, content)
