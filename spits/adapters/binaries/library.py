"""The C interface of a PY-PITS job binary, in its version of 2016 and that of SPITS 2.0."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_longlong, c_uint, c_void_p
from pathlib import Path
from typing import Any

from spits.errors import JobFailed, UsageError

_PUSH_CALLBACK = CFUNCTYPE(None, c_void_p, c_longlong, c_void_p)
_ARGV = c_int, POINTER(c_char_p)
_DATA = c_char_p, c_longlong
_RUN_CALLBACK = CFUNCTYPE(
    c_int, *_ARGV, c_void_p, c_longlong, POINTER(c_void_p), POINTER(c_longlong)
)
_SIGNATURES = {
    "job_manager_next_task": (c_int, c_void_p, _PUSH_CALLBACK, c_void_p),
    "worker_run": (c_int, c_void_p, *_DATA, _PUSH_CALLBACK, c_void_p),
    "committer_commit_pit": (c_int, c_void_p, *_DATA),
    "committer_commit_job": (c_int, c_void_p, _PUSH_CALLBACK, c_void_p),
    "job_manager_new": (c_void_p, *_ARGV, *_DATA),
    "worker_new": (c_void_p, *_ARGV),
    "committer_new": (c_void_p, *_ARGV, *_DATA),
}
_METRICS_BUFFER_SIZE = 10

StageRunner = Callable[[list[bytes], bytes], bytes]
"""Takes a stage's argv, which starts with the program's name, and job info; returns its result."""


class JobLibrary:
    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise UsageError(f"{path.name} cannot be loaded: {error}.") from None
        self.path = os.fsencode(path)
        self.has_main = hasattr(self._library, "spits_main")
        self._has_metrics = hasattr(self._library, "spits_metrics_new")
        for name, (return_type, *parameter_types) in _SIGNATURES.items():
            if not hasattr(self._library, f"spits_{name}"):
                raise UsageError(f"{path.name} is not a SPITS job: it has no spits_{name}.")
            if self._has_metrics and name.endswith("_new"):
                parameter_types.append(c_void_p)
            function = getattr(self._library, f"spits_{name}")
            function.restype, function.argtypes = return_type, parameter_types
        self._pushed_data: bytes | None = None
        self._push_callback = _PUSH_CALLBACK(self._handle_push)
        self._retained_buffers: list[Any] = []
        self.flush_streams: Callable[[None], int] = ctypes.CDLL(None).fflush
        """Without it, C's buffered output appears late or is lost when the process is killed."""

    def create_role(self, role: str, argv: Sequence[bytes], job_info: bytes | None = None) -> Any:
        """Call spits_ROLE_new, and return the role's state. The worker takes no job info."""
        arguments: list[Any] = [len(argv), (c_char_p * (len(argv) + 1))(*argv)]
        if job_info is not None:
            arguments += [job_info or None, len(job_info)]
        if self._has_metrics:
            self._library.spits_metrics_new.restype = c_void_p
            arguments.append(self._library.spits_metrics_new(c_uint(_METRICS_BUFFER_SIZE)))
        self._retained_buffers.append(arguments)  # Many jobs keep pointers into argv.
        return getattr(self._library, f"spits_{role}_new")(*arguments)

    def finalize_role(self, role: str, data: Any) -> None:
        if function := getattr(self._library, f"spits_{role}_finalize", None):
            function(c_void_p(data))
        self.flush_streams(None)

    def iter_tasks(self, argv: Sequence[bytes], job_info: bytes) -> Iterator[bytes]:
        manager = self.create_role("job_manager", argv, job_info)
        while self._library.spits_job_manager_next_task(manager, self._push_callback, 1):
            yield self._pop_pushed_data()
        self._pop_pushed_data()
        self.finalize_role("job_manager", manager)

    def run_task(self, worker: Any, task: bytes) -> bytes:
        status = self._library.spits_worker_run(
            worker, task or None, len(task), self._push_callback, 1
        )
        self.flush_streams(None)
        result = self._pop_pushed_data()
        _raise_for_status("spits_worker_run", status)
        return result

    def commit_result(self, committer: Any, result: bytes) -> None:
        status = self._library.spits_committer_commit_pit(committer, result or None, len(result))
        _raise_for_status("spits_committer_commit_pit", status)

    def commit_job(self, committer: Any) -> bytes:
        status = self._library.spits_committer_commit_job(committer, self._push_callback, 1)
        result = self._pop_pushed_data()
        self.finalize_role("committer", committer)
        _raise_for_status("spits_committer_commit_job", status)
        return result

    def run_main(self, argv: Sequence[bytes], run_stage: StageRunner) -> None:
        """Call spits_main. `run_stage` must not raise, because C calls it."""

        def handle_run(
            argc: int, stage_argv: Any, job_info: int, size: int, result: Any, result_size: Any
        ) -> int:
            self.flush_streams(None)
            stage_result = run_stage(stage_argv[:argc], _copy_bytes(job_info, size))
            self._retained_buffers.append(buffer := ctypes.create_string_buffer(stage_result))
            if result and result_size:
                result[0], result_size[0] = (
                    ctypes.addressof(buffer) if stage_result else None,
                    len(stage_result),
                )
            return 0

        status = self._library.spits_main(
            len(argv), (c_char_p * (len(argv) + 1))(*argv), _RUN_CALLBACK(handle_run)
        )
        self.flush_streams(None)
        _raise_for_status("spits_main", status)

    def _handle_push(self, data: int | None, size: int, _: int | None) -> None:
        self._pushed_data = _copy_bytes(data, size)

    def _pop_pushed_data(self) -> bytes:
        data, self._pushed_data = self._pushed_data, None
        return data or b""


def _copy_bytes(address: int | None, size: int) -> bytes:
    return bytes((ctypes.c_char * size).from_address(address)) if address and size > 0 else b""


def _raise_for_status(function: str, status: int) -> None:
    if status:
        raise JobFailed(f"{function} returned {status}.")
