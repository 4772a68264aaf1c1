"""The RunHandle of a run on a fleet, used by both the Python API and `spits cloud`."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from spits.bundling.bundle import Bundle
from spits.errors import TaskFailed, UsageError
from spits.launch.progress import wait_for_run
from spits.launch.run_handle import FailureCause, RunFailure, RunHandle, select_item_error
from spits.serialization import Codec, decode_batch
from spits.store.status import RunStatus
from spits.units import format_count
from spits_infra.client import download
from spits_infra.client.map_job import get_results_path, iter_stored_results
from spits_infra.client.monitor import RunMonitor, format_status_line
from spits_infra.client.runs import CloudRun, RunSnapshot
from spits_infra.path_mapping import map_encoded_paths_to_client, map_paths_to_client
from spits_infra.run_spec import POLL_SECONDS

_log = logging.getLogger("spits")


class CloudRunHandle(RunHandle):
    """Follows a submitted run. Leaving the context after the run's end downloads its results.

    `report_directory` receives the summary and the fleet's report, and `write_stdout` what the job
    printed on the head. Decoding results requires `codec`, which only the submitting program has.
    """

    initial_progress_interval_seconds = POLL_SECONDS
    max_progress_interval_seconds = 6 * POLL_SECONDS

    def __init__(
        self,
        run: CloudRun,
        report_directory: Path,
        write_stdout: Callable[[bytes], object],
        print_message: Callable[[str], None] = _log.info,
        codec: Codec | None = None,
    ) -> None:
        self.run = run
        self.snapshot: RunSnapshot | None = None
        """The result of the latest poll."""
        self.report_directory = report_directory
        self._write_stdout, self._print_message, self._codec = write_stdout, print_message, codec
        self._next_poll_time = 0.0
        self._is_stopping = self._has_ended = self._has_downloaded = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        exception = exception_info[1]
        if isinstance(exception, KeyboardInterrupt):
            if not self._is_stopping:  # The interrupt arrived between two calls of wait().
                self.cancel()
            if self._has_ended and self.get_status().state != "done":
                _log.warning("To continue: %s", self.run.format_command("resume"))
        elif exception is None and self._has_ended:
            self.download_results()

    def get_status(self) -> RunStatus:
        return self.snapshot.status if self.snapshot else RunStatus(job=self.run.spec.job_name)

    def format_progress(self) -> str:
        if self.snapshot is None:
            return super().format_progress()
        return format_status_line(self.run, self.snapshot)

    def wait(self, timeout_seconds: float | None = None) -> bool:
        """Poll until no instance is left or the timeout expires, and return True in the first case.

        Ctrl-C cancels the run, and is raised again unless the run finished in the meantime.
        """
        if self._has_ended:
            return True
        try:
            if not self._poll_until_finished(timeout_seconds):
                return False
        except KeyboardInterrupt:
            self.cancel()
            if self.get_status().state != "done":
                raise
        else:
            self._tear_down(self.snapshot)
        return True

    def cancel(self) -> None:
        self._is_stopping = True
        self.run.request_end_state("stopped")
        _log.warning("Stopping the run. It stops by itself too, if you press Ctrl-C again.")
        self._tear_down(None)

    def iter_results(self, shows_progress: bool) -> Iterator[Any]:
        """Wait for the whole run first, because the results arrive as one file."""
        wait_for_run(self, shows_progress)
        self.download_results()
        if isinstance(error := self.get_error(), TaskFailed):
            raise select_item_error(self._read_item_exception(), error)
        if error:
            raise error
        assert self._codec
        results_path = get_results_path(self.report_directory, self.run.id)
        return iter_stored_results(results_path, self._codec, self._get_files_root())

    def download_results(
        self,
        output_directory: Path | None = None,
        conflict_policy: download.ConflictPolicy = "back up",
    ) -> None:
        """Download the outputs, reports and standard output of a run that has ended, once."""
        if self._has_downloaded:
            return
        self._has_downloaded = True
        run, snapshot = self.run, self.snapshot
        assert snapshot
        if paths := download.download_outputs(run, snapshot, output_directory, conflict_policy):
            self._print_message(f"Fetched {format_count(len(paths), 'file')}, such as {paths[0]}")
        report_path = download.download_reports(run, snapshot, self.report_directory)
        cost_usd = snapshot.fleet_state.cost
        self._print_message(f"${cost_usd:,.2f} spent. The fleet's report: {report_path}")
        download.stream_stdout(run, self._write_stdout)

    @functools.cached_property
    def _monitor(self) -> RunMonitor:
        return RunMonitor(self.run, self._print_message)

    def _poll_until_finished(self, timeout_seconds: float | None) -> bool:
        deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
        while True:
            if time.monotonic() >= self._next_poll_time:
                self.snapshot = self._monitor.poll_run() or self.snapshot
                if self.snapshot and self.snapshot.is_finished:
                    return True
                self._next_poll_time = time.monotonic() + POLL_SECONDS
            if (now := time.monotonic()) >= deadline:
                return False
            time.sleep(max(0, min(deadline, self._next_poll_time) - now))

    def _tear_down(self, snapshot: RunSnapshot | None) -> None:
        self._is_stopping = True
        self.snapshot = self.run.tear_down(snapshot)
        self._has_ended = True
        self._monitor.log_reader.handle_new_records()

    def _get_failure(self) -> RunFailure | None:
        snapshot = self.snapshot
        if snapshot is None or snapshot.status.state in ("running", "done"):
            return None
        status, head_status = snapshot.status, snapshot.head_status
        if status.state == "interrupted" and snapshot.phase in ("budget", "time"):
            option = "--max-cost USD" if snapshot.phase == "budget" else "--max-time DURATION"
            remedy = f"To continue: {self.run.format_command('resume')} {option}"
            return RunFailure("limit", f"{status.error}\n{remedy}")
        cause: FailureCause = "other"
        if head_status and head_status.exit_status == UsageError.exit_status:
            cause = "usage"
        elif status.state == "failed" and status.failed:
            cause = "tasks"
        log_tail = self.run.read_log_tail("worker") if snapshot.phase == "no_boot" else ""
        lines = [f"{status.error}{log_tail}", *_list_remedies(self.run, snapshot)]
        return RunFailure(cause, "\n".join(lines))

    def _read_result(self) -> Any:
        result = self._decode_value(download.read_encoded_result(self.run))
        return map_paths_to_client(result, self._get_files_root())

    def _read_item_exception(self) -> Any:
        """Return the exception of the first failed item, or None if it cannot be unpickled."""
        key = self.run.spec.keys.get_artifact_key("exception.pickle")
        if content := self.run.account.bucket.read_if_exists(key):
            with contextlib.suppress(Exception, SystemExit):
                return self._decode_value(content)
        return None

    def _decode_value(self, content: bytes) -> Any:
        assert self._codec
        [encoded_value] = decode_batch([content])
        return self._codec.decode_value(
            map_encoded_paths_to_client(encoded_value, self._get_files_root())
        )

    def _get_files_root(self) -> str:
        assert self.snapshot and self.snapshot.head_status
        return self.snapshot.head_status.files_root


def _list_remedies(run: CloudRun, snapshot: RunSnapshot) -> list[str]:
    status, resume = snapshot.status, run.format_command("resume")
    if snapshot.head_status and snapshot.head_status.needs_new_run:
        return ["A resume would fail in the same way. Correct the cause, and start a new run."]
    remedies = [f"To continue: {resume}"]
    if status.failed:
        remedies.append(f"To finish without the failed tasks: {resume} --allow-failures N")
    elif status.state == "failed" or snapshot.phase == "no_boot":
        remedies.append(f"After changing the fleet's settings: {resume} --config fleet.toml")
    if status.state == "failed":
        key = run.spec.keys.get_boot_file_key("job.msgpack")
        bundle = msgspec.msgpack.decode(run.account.bucket.read_object(key), type=Bundle)
        if bundle.has_bytecode or bundle.executable_inputs:
            remedies.append("After changing the script or program, start a new run.")
        else:
            remedies.append(
                f"After changing the job's code or requirements: {resume} --accept-changed-code"
            )
    return remedies
