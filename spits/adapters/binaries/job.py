"""Runs a PY-PITS job binary as a Job.

A binary with spits_main is one run of several stages, so that Workers stay connected and a resume
covers all stages. Each stage then starts and ends with a marker task for the Committer, and each
task carries its stage's arguments.
"""

import atexit
import os
import pickle
import socket
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from spits.adapters.binaries.library import JobLibrary
from spits.adapters.binaries.manager_process import BinaryManagerConfig, send_message
from spits.bundling.cache import lock_cache_entry
from spits.error_info import ErrorInfo
from spits.errors import JobFailed
from spits.job import Job, StagedTasks
from spits.paths import Input
from spits.processes import ChildProcess

_EXIT_TIMEOUT_SECONDS = 2.0

Arguments = list[bytes | None]
"""None stands for the library's path."""


class _StageStart(NamedTuple):
    argv: Arguments
    job_info: bytes


class _StageTask(NamedTuple):
    stage: int
    argv: Arguments
    task: bytes

    def __repr__(self) -> str:
        return f"{self.task!r} of stage {self.stage}"


class _StageEnd(NamedTuple):
    stage: int


class Binary(Job):
    ordered = True

    def __init__(self, library: Input, arguments: Sequence[str]) -> None:
        self.library = library
        self._argv: Arguments = [None, *map(os.fsencode, arguments)]
        self._executable_inputs = [str(library)]
        self._token = os.urandom(8).hex()

    def tasks(self) -> StagedTasks:
        return StagedTasks(self._iter_stages())

    def setup_worker(self) -> None:
        self._job_library, self._stage = JobLibrary(self.library), 0
        self._worker = (
            None if self._job_library.has_main else self._create_role("worker", self._argv)
        )
        atexit.register(self._finalize_worker)

    def work(self, task: bytes | _StageStart | _StageTask | _StageEnd) -> bytes | None:
        if isinstance(task, bytes):
            return self._job_library.run_task(self._worker, task)
        if not isinstance(task, _StageTask):
            return None
        if task.stage != self._stage:
            self._finalize_worker()
            self._worker, self._stage = self._create_role("worker", task.argv), task.stage
        return self._job_library.run_task(self._worker, task.task)

    def begin(self) -> None:
        self._job_library = JobLibrary(self.library)
        self._committer = (
            None if self._job_library.has_main else self._create_role("committer", self._argv, b"")
        )

    def commit(self, task: bytes | _StageStart | _StageTask | _StageEnd, result: bytes) -> None:
        if isinstance(task, _StageStart):
            self._committer = self._create_role("committer", *task)
        elif isinstance(task, _StageEnd):
            self._get_stage_result_path(task.stage).write_bytes(
                self._job_library.commit_job(self._committer)
            )
        else:
            self._job_library.commit_result(self._committer, result)

    def finish(self) -> str | None:
        """Return what spits_committer_commit_job pushed, if that is text."""
        if self._job_library.has_main or not (
            result := self._job_library.commit_job(self._committer)
        ):
            return None
        text = result.rstrip(b"\0").decode(errors="replace")
        is_text = "\ufffd" not in text and "".join(text.split()).isprintable()
        return text if text and is_text else None

    def _finalize_worker(self) -> None:
        if self._stage or not self._job_library.has_main:
            self._job_library.finalize_role("worker", self._worker)

    def _create_role(self, role: str, argv: Arguments, job_info: bytes | None = None) -> Any:
        return self._job_library.create_role(
            role,
            [self._job_library.path if argument is None else argument for argument in argv],
            job_info,
        )

    def _iter_stages(self) -> Iterator[Iterator[Any]]:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            config = BinaryManagerConfig(child_socket.fileno())
            process = ChildProcess(
                "spits.adapters.binaries.manager_process", config, fds=[child_socket.fileno()]
            )
        try:
            with parent_socket, parent_socket.makefile("rwb") as channel:
                yield from self._receive_stages(channel, process)  # type: ignore[arg-type]
        finally:
            process.stop(time.monotonic() + _EXIT_TIMEOUT_SECONDS)

    def _receive_stages(self, channel: IO[bytes], process: ChildProcess) -> Iterator[Iterator[Any]]:
        def receive_message(may_exit: bool = False) -> Any:
            try:
                message = pickle.load(channel)
            except EOFError, ConnectionError, pickle.UnpicklingError:
                process.stop(time.monotonic() + _EXIT_TIMEOUT_SECONDS)
                if may_exit and process.poll() == 0:
                    return True
                cause = process.describe_exit()
                raise JobFailed(f"The job manager of {self.library.name} {cause}") from None
            if isinstance(message, ErrorInfo):
                raise message.to_exception()
            return message

        send_message(channel, (str(self.library), self._argv[1:]))
        if not receive_message():
            yield iter(receive_message, None)
            return
        for stage, (argv, job_info) in enumerate(
            iter(lambda: receive_message(may_exit=True), True), 1
        ):
            stage_tasks = (_StageTask(stage, argv, task) for task in iter(receive_message, None))
            yield chain([_StageStart(argv, job_info)], stage_tasks, [_StageEnd(stage)])
            if not (result := self._get_stage_result_path(stage)).exists():
                raise JobFailed("A job with spits_main needs its Committer on this machine.")
            send_message(channel, result.read_bytes())
            result.unlink()

    def _get_stage_result_path(self, stage: int) -> Path:
        with lock_cache_entry("stages") as directory:
            return directory / f"{self._token}-{stage}"
