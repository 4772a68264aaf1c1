"""The entry point of a slot process, which loads the job and runs its supervisor's batches."""

import contextlib
import faulthandler
import os
import sys
import threading
from pathlib import Path

import msgspec

from spits.bundling.bundle import Bundle, load_job
from spits.bundling.shared_objects import set_authentication_key
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import set_unit_counter
from spits.log_forwarding import forward_records, set_launcher_handlers
from spits.paths import set_workspace_root
from spits.processes import read_child_config
from spits.task_files.collector import FileCollector
from spits.task_files.uploader import FileUploader
from spits.task_files.workspace import Workspace
from spits.task_files.write_tracker import WriteTracker
from spits.task_resources import set_slot_resources
from spits.wire import messages as m
from spits.wire.credentials import KeyPair
from spits.wire.shared_memory import SharedMemoryArena
from spits.wire.sockets import ClientSocket, Frames
from spits.worker.batch_runner import BatchRunner
from spits.worker.slot_counters import map_counters, restart_timeout
from spits.worker.slot_files import SlotFiles
from spits.worker.slot_process import SlotConfig


class _SlotServer:
    def __init__(self, config: SlotConfig) -> None:
        self._config = config
        self._counters = map_counters(config.counters_fd)
        self._supervisor = ClientSocket(config.supervisor_address, config.client_key, config.name)
        self._socket_lock = threading.RLock()
        """The job's threads log through the socket, but not while this one waits on it."""
        self._unsent_records: list[bytes] = []
        self._is_waiting = False
        self._committer_address: m.SocketAddress | None = None

    def run(self) -> None:
        self._send_message(m.SlotStarted())
        message, payload = self._receive_message()
        if isinstance(message, m.SetUpSlot) and (
            runner := self._set_up_runner(message, payload[0])
        ):
            self._run_batches(runner)
        self._is_waiting = True
        self._supervisor.close(linger=0.5)

    def _set_up_runner(self, setup: m.SetUpSlot, encoded_bundle: memoryview) -> BatchRunner | None:
        error_context = "The job cannot be loaded"
        try:
            runner = self._load_job(setup, msgspec.msgpack.decode(encoded_bundle, type=Bundle))
            set_unit_counter(runner.unit_counter.add_units)
            error_context = "setup_worker() failed"
            runner.set_up_job()
        except BaseException as error:
            self._send_message(m.SlotReady(capture_error(error, error_context)))
            self._receive_message()
            return None
        self._send_message(m.SlotReady())
        return runner

    def _load_job(self, setup: m.SetUpSlot, bundle: Bundle) -> BatchRunner:
        if bundle.shared_descriptors is not None and not setup.is_launcher_host:
            raise UsageError(
                "The job holds a multiprocessing lock, value or queue, which only the slots of "
                "its own launcher can use. Pass data to the tasks instead."
            )
        if setup.authentication_key:
            set_authentication_key(setup.authentication_key)
        files = self._prepare_files(setup, bundle)
        forward_records(self._send_log_record)
        set_launcher_handlers(bundle.process_state.log_handlers if bundle.process_state else {})
        workspace = files.workspace
        with files.protect_files(bundle.open_files):
            job, codec = load_job(
                bundle,
                workspace.path_mapping if workspace else setup.input_copies,
                runs_tasks=True,
                rewriter=workspace.to_workspace if workspace else None,
            )
        arena = None if self._config.arena_fd is None else SharedMemoryArena(self._config.arena_fd)
        return BatchRunner(job, codec, bundle, self._counters, self._send_message, arena, files)

    def _prepare_files(self, setup: m.SetUpSlot, bundle: Bundle) -> SlotFiles:
        tracker = WriteTracker()
        files = SlotFiles(tracker, is_durable=bundle.is_journalled)
        if plan := setup.workspace:
            assert setup.client_key
            root = Path(os.fsdecode(setup.workspace_root))
            files.workspace = workspace = Workspace(root, bundle, plan, setup.input_copies)
            files.collector = FileCollector(workspace, tracker, setup.is_launcher_host)
            files.uploader = FileUploader(KeyPair(*setup.client_key), self._poll_committer_address)
            tracker.before_open = workspace.create_parent
            set_workspace_root(
                root, workspace.launcher_directory if workspace.has_own_directory else None
            )
            os.chdir(workspace.working_directory)
        elif bundle.working_directory:
            with contextlib.suppress(FileNotFoundError):  # a resume needs only the run directory
                os.chdir(bundle.working_directory)
        tracker.install()
        return files

    def _run_batches(self, runner: BatchRunner) -> None:
        flusher = threading.Thread(target=runner.flush_partial_results, daemon=True)
        flusher.start()
        while True:
            message, payload = self._receive_message()
            if isinstance(message, m.HandshakeRejected):
                sys.exit(f"A slot's Worker {message.reason}")
            if not isinstance(message, m.RunBatch):
                break
            runner.run_batch(message, payload[0])
        try:
            runner.close()
        except OSError as error:
            sys.exit(f"A file that the job left open in a slot cannot be closed: {error}.")

    def _send_message(self, message: m.Message, payload: Frames = ()) -> None:
        with self._socket_lock:
            self._supervisor.send_message(message, payload)

    def _send_log_record(self, record: bytes) -> None:
        with self._socket_lock:
            if self._is_waiting:
                self._unsent_records.append(record)
            else:
                self._supervisor.send_message(m.LogRecords([record]))

    def _receive_message(self) -> tuple[m.Message, Frames]:
        with self._socket_lock:
            self._is_waiting = True
        while isinstance((received := self._supervisor.wait_for_message())[0], m.CommitterMoved):
            self._committer_address = received[0].address
        with self._socket_lock:
            self._is_waiting = False
            if records := self._unsent_records:
                self._unsent_records = []
                self._supervisor.send_message(m.LogRecords(records))
        return received

    def _poll_committer_address(self) -> m.SocketAddress | None:
        restart_timeout(self._counters)  # the task timeout does not cover an upload
        with self._socket_lock:
            for message, _ in self._supervisor.receive_messages():
                if isinstance(message, m.CommitterMoved):
                    self._committer_address = message.address
        return self._committer_address


def main(config: SlotConfig) -> None:
    faulthandler.enable(config.counters_fd, all_threads=False)
    with contextlib.suppress(OSError):  # the OOM killer should choose a slot, not a role
        Path("/proc/self/oom_score_adj").write_text("1000")
    set_slot_resources(config.resources)
    os.set_inheritable(config.counters_fd, False)
    if config.has_own_hash_seed:  # programs that the tasks start do not need it
        del os.environ["PYTHONHASHSEED"]
    _SlotServer(config).run()


if __name__ == "__main__":
    main(read_child_config(SlotConfig))
