"""The head's agent: runs the Job Manager and the Committer, and uploads their state and outputs."""

import contextlib
import logging
import signal
import subprocess
import threading
import time

import msgspec
from msgspec.structs import replace

from spits.bundling.bundle import Bundle
from spits.errors import SpitsError
from spits.store.status import RunStatus, read_status
from spits_infra.agent.context import (
    DRAIN_TIMEOUT_SECONDS,
    AgentContext,
    start_periodic_task,
    wait_until,
)
from spits_infra.agent.journal_replication import RunDirectoryReplicator
from spits_infra.agent.outputs import (
    collect_output_files,
    list_appended_files,
    list_empty_directories,
    list_links,
    restore_client_paths,
)
from spits_infra.generator_states import GENERATOR_STATES_NAME
from spits_infra.log_relay import RecordUploader
from spits_infra.object_store import run_in_threads
from spits_infra.path_mapping import map_paths_to_client
from spits_infra.publisher import build_job_progress
from spits_infra.run_spec import (
    POLL_SECONDS,
    HeadStatus,
    ObjectKeys,
    OutputFile,
    decode_cloud_document,
)
from spits_optimizer.provider import ProviderError

_LINGER_SECONDS = 48 * POLL_SECONDS
_log = logging.getLogger("spits")


def run_head_agent(context: AgentContext) -> None:
    agent = _HeadAgent(context)
    start_periodic_task(2 * POLL_SECONDS, agent.upload_interim_status)
    start_periodic_task(2 * POLL_SECONDS, agent.record_uploader.upload_records)
    start_periodic_task(4 * POLL_SECONDS, agent.publish_progress)
    agent.run_job()
    wait_until(agent.upload_results)  # only the shutdown timer ends a head with unsaved results
    with contextlib.suppress(ProviderError):
        agent.publish_progress()
    # If the head exited before its final metric arrived, the optimizer would consider it lost.
    wait_until(context.lease.is_expired, _LINGER_SECONDS)


class _HeadAgent:
    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._paths = context.paths
        self._bucket = context.bucket
        self._keys = context.keys
        self._replicator = RunDirectoryReplicator(
            self._bucket, self._keys.run_directory_prefix, self._paths.run_directory
        )
        self.record_uploader = RecordUploader(
            self._bucket, self._keys, self._paths.log_records_file
        )
        self._previous_status = self._read_previous_status()
        self._final_status: HeadStatus | None = None
        self._is_saved = False
        self._status_upload_lock = threading.Lock()

    def run_job(self) -> None:
        """Set up the instance, run the launcher until it exits, and record the final status."""
        error_message, exit_status = None, 1
        try:
            if self._context.bootstrap_instance(self._context.lease.is_expired):
                self._replicator.restore_directory()
                exit_status = self._supervise_launcher(self._start_launcher())
        except SpitsError as error:
            _log.error("%s", error)
            error_message, exit_status = str(error), error.exit_status
        self._final_status = self._build_final_status(error_message, exit_status)

    def upload_results(self) -> bool:
        """Upload the journal, the outputs and lastly the final status. Return True on success."""
        assert self._final_status
        try:
            self._replicator.upload_changes()
            self.record_uploader.upload_records()
            head_status = replace(self._final_status, is_saved=True)
            if head_status.run_status.state == "done":
                head_status = replace(
                    head_status,
                    outputs=collect_output_files(self._context.run_spec, self._paths),
                    empty_directories=list_empty_directories(self._context.run_spec, self._paths),
                    links=list_links(self._paths),
                )
            run_in_threads(self._upload_output, head_status.outputs)
            self._upload_artifacts()
            with self._status_upload_lock:
                self._bucket.put_object(self._keys.head_status, msgspec.json.encode(head_status))
                self._is_saved = True
        except ProviderError as error:
            _log.warning("%s", error)
        return self._is_saved

    def upload_interim_status(self) -> None:
        """Upload the status, which shows the job as running until its results are saved."""
        with self._status_upload_lock:
            if self._is_saved:
                return
            status = self._read_run_status()
            if status.state != "running":
                status = replace(status, state="running", waiting_for="the head to save")
                status = replace(status, result=None, text=None, notes=[], error=None)
            content = msgspec.json.encode(HeadStatus(run_status=status))
            self._bucket.put_object(self._keys.head_status, content)

    def publish_progress(self) -> None:
        status = self._final_status.run_status if self._final_status else self._read_run_status()
        if progress := build_job_progress(status, self._is_saved, time.time()):
            self._context.metrics.publish_progress(self._context.instance_id, progress)

    def _start_launcher(self) -> subprocess.Popen[bytes]:
        encoded_bundle = self._read_boot_file("job.msgpack")
        self._paths.bundle_file.write_bytes(encoded_bundle)
        interpreter_flags = msgspec.msgpack.decode(encoded_bundle, type=Bundle).interpreter_flags
        self._paths.generator_states_file.write_bytes(self._read_boot_file(GENERATOR_STATES_NAME))
        self._paths.run_spec_file.write_bytes(msgspec.json.encode(self._context.run_spec))
        listen_address = self._context.metadata.get_item("local-ipv4")
        with self._paths.stdout_file.open("wb") as stdout:
            return self._context.start_module(
                "spits_infra.agent.launcher",
                self._paths.root,
                listen_address,
                stdout=stdout,
                interpreter_flags=interpreter_flags,
            )

    def _read_boot_file(self, name: str) -> bytes:
        return self._bucket.read_object(self._keys.get_boot_file_key(name))

    def _supervise_launcher(self, launcher: subprocess.Popen[bytes]) -> int:
        """Wait for the launcher to exit, or stop it when the lease expires. Return its status."""
        join_file = self._paths.run_directory / "join.json"

        def has_exited() -> bool:
            return launcher.poll() is not None

        def is_ending() -> bool:
            return has_exited() or self._context.lease.is_expired()

        try:
            wait_until(lambda: is_ending() or join_file.exists())
            start_periodic_task(6 * POLL_SECONDS, self._replicator.upload_changes)
            if not is_ending():
                self._bucket.put_object(self._keys.join_credentials, join_file.read_bytes())
            wait_until(is_ending)
            # The workers' leases have expired too, and their last results are still in transit.
            wait_until(
                lambda: has_exited() or not self._read_run_status().workers,
                DRAIN_TIMEOUT_SECONDS + 2 * POLL_SECONDS,
            )
            exited_before_signal = has_exited()
        finally:
            launcher.send_signal(signal.SIGTERM)
            wait_until(has_exited, DRAIN_TIMEOUT_SECONDS)
            launcher.kill()
        exit_status = launcher.wait()
        if exited_before_signal:
            self._raise_if_crashed(exit_status)
        return exit_status

    def _raise_if_crashed(self, exit_status: int) -> None:
        if exit_status not in (0, 1, 2):
            raise SpitsError(
                f"The Job Manager exited with status {exit_status}. If the head ran out of memory, "
                "set a larger head_type in fleet.toml."
            )
        has_launch_error = self._paths.launch_error_file.exists()
        if not has_launch_error and self._read_run_status().state not in ("done", "failed"):
            raise SpitsError(
                f"The Job Manager has crashed. `spits cloud logs {self._keys.run_id}` shows why."
            )

    def _build_final_status(self, error_message: str | None, exit_status: int) -> HeadStatus:
        status = self._read_run_status()
        if self._paths.launch_error_file.exists():
            error_message = self._paths.launch_error_file.read_text()
        # A job that is done stays done, however the launcher exited afterwards.
        if status.state == "running" or (error_message and status.state != "done"):
            status = replace(
                status, state="failed" if error_message else "interrupted", error=error_message
            )
        if status.error:
            # The client downloads failed.jsonl to its own report directory.
            failures_prefix = f"{self._paths.run_directory}/failed"
            status = replace(status, error=status.error.replace(failures_prefix, "failed"))
        files_root = str(self._paths.files_root)
        status = replace(
            status,
            waiting_for=None,
            result=map_paths_to_client(status.result, files_root),
            text=map_paths_to_client(status.text, files_root),
            notes=map_paths_to_client(status.notes, files_root),
            error=map_paths_to_client(status.error, files_root),
        )
        return HeadStatus(
            run_status=status,
            exit_status=exit_status if exit_status in (0, 2) else 1,
            files_root=files_root,
            appended_files=list_appended_files(self._paths) if status.state == "done" else [],
            needs_new_run=self._paths.needs_new_run_marker.exists(),
        )

    def _upload_output(self, file: OutputFile) -> None:
        path = file.resolve_path(self._paths.files_root)
        self._bucket.upload_file(path, self._keys.get_output_key(file))

    def _upload_artifacts(self) -> None:
        text_paths = self._paths.run_directory / "failed.jsonl", self._paths.stdout_file
        pickle_paths = self._paths.run_directory / "result.pickle", self._paths.exception_file
        for path in text_paths:
            if path.exists():
                restore_client_paths(path, self._paths.files_root)
        for path in (*text_paths, *pickle_paths):
            if path.exists():
                self._bucket.upload_file(path, self._keys.get_artifact_key(path.name))

    def _read_run_status(self) -> RunStatus:
        """Return the current status, with the elapsed time summed over all attempts."""
        with contextlib.suppress(SpitsError):
            status = read_status(self._paths.run_directory)
            if isinstance(status, RunStatus):
                total_seconds = self._previous_status.seconds + status.seconds
                return replace(status, dir=None, seconds=total_seconds)
        return replace(self._previous_status, waiting_for="the head to set up", updated=time.time())

    def _read_previous_status(self) -> RunStatus:
        """Return the progress of the latest earlier attempt that uploaded a status."""
        run_spec = self._context.run_spec
        initial_status = RunStatus(job=run_spec.job_name)
        for attempt in range(run_spec.attempt - 1, 0, -1):
            key = ObjectKeys(run_spec.run_id, attempt).head_status
            if content := self._bucket.read_if_exists(key):
                previous = decode_cloud_document(HeadStatus, content).run_status
                return replace(
                    initial_status,
                    total=previous.total,
                    computed=previous.computed,
                    seconds=previous.seconds,
                )
        return initial_status
