"""The entry point of the Committer's process, in which begin(), commit() and finish() run."""

import contextlib
import errno
import faulthandler
import gc
import logging
import os
import queue
import sys
from pathlib import Path
from typing import Any

import msgspec

from spits.bundling.bundle import load_job
from spits.bundling.file_transfer import fetch_job
from spits.bundling.input_changes import make_input_changed_error
from spits.bundling.path_rewriting import PathRewriter
from spits.committer import state_machine
from spits.committer.commit_log import CommitLog, needs_commit_log
from spits.committer.commit_queue import CommitBatch, CommitFailure
from spits.committer.server import CommitterConfig, CommitterServer, JobInstruction
from spits.committer.spill_buffer import read_batch
from spits.error_info import ErrorInfo, capture_error
from spits.errors import SpitsError, UsageError
from spits.log_forwarding import forward_records, set_launcher_handlers
from spits.logs import log_to_stderr
from spits.processes import raise_open_file_limit, read_child_config, tune_malloc
from spits.report import Report, decode_json_nan_as_text, encode_json_with_nan
from spits.serialization import encode_batch
from spits.store.file_io import sync_path
from spits.task_files.write_tracker import WriteTracker
from spits.wire.events import ExitInstruction, LogInstruction, write_log
from spits.wire.messages import JobEnded, LogRecords

RESTART_EXIT_STATUS = 75
"""The exit status that requests a new process, because the job's code may have changed."""

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_MAX_RESULT_JSON_BYTES = 16 * 2**20


class _CallbackRunner:
    """Runs the job's callbacks in the main thread, as the server's instructions direct."""

    def __init__(self, config: CommitterConfig, server: CommitterServer) -> None:
        self._config = config
        self._server = server
        self._error_context = "The job cannot be loaded"
        self._tracker = WriteTracker()
        self._commit_log: CommitLog | None = None

    def run(self) -> None:
        try:
            try:
                self._run_instructions()
            finally:
                if self._commit_log:
                    self._commit_log.save()
        except BaseException as error:
            error_info = capture_error(error, self._error_context)
            is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS
            self._server.post_event(
                state_machine.JobEndedEvent(
                    JobEnded(False, error_info, is_machine_fault=is_disk_full)
                )
            )
            self._server.ended.wait()

    def _run_instructions(self) -> None:
        while True:
            instruction = self._wait_for_instruction()
            if isinstance(instruction, ExitInstruction) or self._server.ended.is_set():
                return
            match instruction:
                case CommitBatch():
                    self._commit_batch(instruction)
                case CommitFailure(output):
                    self._error_context = "The output of a failed task cannot be written"
                    self._job._commit_failure(output)
                case state_machine.BeginJob():
                    self._begin_job()
                    self._server.start_replay()
                case state_machine.CloseJob(should_finish):
                    if self._commit_log:
                        self._commit_log.save()
                        self._commit_log = None
                    if should_finish:
                        event = self._finish_job()
                    else:
                        event = state_machine.JobEndedEvent(JobEnded(is_finished=False))
                    self._server.post_event(event)

    def _wait_for_instruction(self) -> JobInstruction:
        if self._commit_log:
            with contextlib.suppress(queue.Empty):
                return self._server.inbox.get(timeout=self._commit_log.get_save_timeout())
            self._error_context = "What commit() wrote cannot be saved"
            self._commit_log.save()
        return self._server.inbox.get()

    def _begin_job(self) -> None:
        config, is_local = self._config, self._config.host is None
        self._fetched_job = fetch_job(
            config.manager_address, config.client_key, self._server.ended, is_local
        )
        bundle, input_copies = self._fetched_job.bundle, self._fetched_job.input_copies
        forward_records(lambda record: self._server.post_event(LogRecords([record])))
        set_launcher_handlers(bundle.process_state.log_handlers if bundle.process_state else {})
        self._tracker.ignored_thread = self._server.thread_id
        self._tracker.install()
        with self._tracker.protect_files(map(os.fsdecode, bundle.open_files)):
            self._job, self._codec = load_job(
                bundle, input_copies, rewriter=PathRewriter(input_copies)
            )
        self._error_context = "begin() failed"
        for output in self._fetched_job.bundle.outputs:
            try:
                Path(output).parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(
                    f"Cannot create the directory of {output}: {error.strerror}."
                ) from None
        self._job._set_state_directory(self._config.run_directory)
        self._job.begin()
        if config.run_directory and needs_commit_log(self._job):
            self._commit_log = CommitLog(
                Path(config.run_directory), self._job, self._codec, self._tracker
            )

    def _commit_batch(self, commit: CommitBatch) -> None:
        commit_result, task_id = self._job.commit, commit.id_range[0]
        commit_log, is_replayed = self._commit_log, task_id in self._server.replayed_tasks
        is_unpickling = True
        try:
            tasks, results = (self._codec.decode_values(items) for items in read_batch(commit))
            for task, result in zip(tasks, results, strict=True):
                is_unpickling = False
                if commit_log is None:
                    commit_result(task, result)
                elif self._server.ended.is_set():
                    break  # in time to record the commits so far
                else:
                    commit_log.commit_task(task_id, task, result, is_replayed)
                is_unpickling = True
                task_id += 1
        except BaseException:
            self._error_context = f"commit() failed on task {task_id}"
            if is_unpickling:
                self._error_context = f"The result of task {task_id} cannot be unpickled"
            raise
        finally:
            if commit_log is None:
                self._tracker.take_opened_paths()  # the declared outputs are synced at the end
            committed = CommitBatch(commit.record, (commit.id_range[0], task_id))
            self._server.post_event(state_machine.BatchCommittedEvent(committed))

    def _finish_job(self) -> state_machine.JobEndedEvent:
        bundle = self._fetched_job.bundle
        for record in bundle.inputs:
            directory = Path(os.fsdecode(bundle.working_directory))
            root = directory / self._fetched_job.input_copies.get(record.path, record.path)
            if changed := record.list_missing_files(
                root, is_verified=self._config.host is not None
            ):
                error = make_input_changed_error(changed[0].resolve_path(root), bundle.inputs)
                return state_machine.JobEndedEvent(JobEnded(is_finished=False, error=error))
        self._error_context = "finish() failed"
        result = self._job.finish()
        self._error_context = "The value of finish() cannot be pickled"
        encoded_result, size_bytes = self._codec.encode_value(result)
        self._error_context = "The outputs cannot be written"
        self._tracker.flush_files(sync=False)
        del self._job  # closes the files that it left open
        gc.collect()
        self._tracker.flush_files(sync=bool(self._config.run_directory))
        if self._config.run_directory:
            for output in map(Path, bundle.outputs):
                for path in (output, *output.rglob("*"), output.parent):
                    # With `-o .`, other programs may own, create and delete files there.
                    with contextlib.suppress(PermissionError, FileNotFoundError):
                        if path.is_file() or path.is_dir():
                            sync_path(path)
        return state_machine.JobEndedEvent(
            JobEnded(is_finished=True, result_fields=_encode_result_fields(result, size_bytes)),
            [encode_batch([encoded_result])],
        )


def _encode_result_fields(result: Any, pickled_bytes: int) -> bytes:
    """Return the fields of `RunStatus` that describe the value of finish(), as a JSON object."""
    fields = {"result": result}
    if isinstance(result, Report):
        notes = list(map(str, result.notes))
        fields = {"result": result.document, "text": str(result.text), "notes": notes}
    should_abbreviate = pickled_bytes > _MAX_RESULT_JSON_BYTES  # avoids encoding what cannot fit
    return msgspec.json.encode(
        {
            name: msgspec.Raw(_encode_json(value, should_abbreviate))
            for name, value in fields.items()
        }
    )


def _encode_json(value: Any, should_abbreviate: bool) -> bytes:
    """Encode `value`, or else its text. It never raises, because the pickled result is intact."""
    for get_representation in (lambda: value, lambda: ascii(value)):
        with contextlib.suppress(Exception):
            encoded = encode_json_with_nan(get_representation(), should_abbreviate)
            if len(encoded) <= _MAX_RESULT_JSON_BYTES:
                return msgspec.json.encode(decode_json_nan_as_text(encoded))
            if not should_abbreviate:
                return _encode_json(value, should_abbreviate=True)
            break
    return msgspec.json.encode(f"<{type(value).__name__}, too large to show>")


def main(config: CommitterConfig) -> int:
    faulthandler.enable(all_threads=False)
    tune_malloc()
    raise_open_file_limit()
    if config.host:
        log_to_stderr()
    else:
        logging.getLogger("spits").setLevel(logging.WARNING)
    try:
        server = CommitterServer(config)
    except (SpitsError, OSError) as error:
        error_info = (
            capture_error(error) if isinstance(error, SpitsError) else ErrorInfo(f"{error}.")
        )
        write_log(LogInstruction(error_info.summary, is_warning=True))
        return error_info.to_exception().exit_status
    _CallbackRunner(config, server).run()
    server.close()
    exit_instruction = server.exit
    if config.host or (exit_instruction.error and exit_instruction.error.traceback):
        write_log(
            LogInstruction(
                str(exit_instruction.error or exit_instruction.reason),
                is_warning=bool(exit_instruction.error),
            )
        )
    if exit_instruction.error:
        return exit_instruction.error.to_exception().exit_status
    return RESTART_EXIT_STATUS if exit_instruction.should_restart else 0


if __name__ == "__main__":
    sys.exit(main(read_child_config(CommitterConfig)))
