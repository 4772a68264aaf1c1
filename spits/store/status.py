"""The status.json of a run and of a Worker. The field names are its keys."""

import contextlib
import time
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from spits.errors import UsageError
from spits.store.documents import make_corruption_error
from spits.store.file_io import is_locked, replace_file

STATUS_SECONDS = 1.0
LAST_COMMITS = "the last commits"
"""The value of `RunStatus.waiting_for` when no task is left to compute."""


class WorkerSummary(Struct, kw_only=True):
    name: str
    host: str
    pid: int
    slots: int
    busy: int = 0
    state: Literal["starting", "working", "draining", "stopped"] = "starting"
    rate_mean: float | None = None
    rate_stddev: float | None = None
    price: float | None = None
    units_per_dollar: float | None = None


class WorkerStatus(WorkerSummary, kw_only=True, tag_field="role", tag="worker"):
    joined: bool = False
    """Whether the Job Manager is responding."""
    unit: str = "tasks"
    tasks: int = 0
    units: float = 0.0
    updated: float = 0.0


class RunStatus(Struct, kw_only=True, tag_field="role", tag="manager"):
    state: Literal["running", "done", "failed", "interrupted"] = "running"
    job: str
    dir: str | None = None
    total: int | None = None
    computed: int = 0
    """The number of tasks whose results are durable."""
    committed: int = 0
    failed: int = 0
    seconds: float = 0.0
    seconds_left: float | None = None
    unit: str = "tasks"
    units: float = 0.0
    units_per_second: float | None = None
    result: Any = None
    text: str | None = None
    """Set, like `notes`, if the result is a `Report`. `result` is then the report's document."""
    notes: list[str] = []
    error: str | None = None
    waiting_for: str | None = None
    workers: list[WorkerSummary] = []
    updated: float = 0.0


def write_status(directory: Path, status: RunStatus | WorkerStatus, durable: bool = False) -> None:
    status.updated = time.time()
    replace_file(directory / "status.json", msgspec.json.encode(status) + b"\n", durable)


def refresh_status(directory: Path | None, status: RunStatus | WorkerStatus) -> None:
    """Write `status` if there is a `directory`. I/O errors are ignored, so that work continues."""
    if directory is not None:
        with contextlib.suppress(OSError):
            write_status(directory, status)


def read_status(directory: Path) -> RunStatus | WorkerStatus:
    """Read the stored status, and correct its state if the writer was killed."""
    path = directory / "status.json"
    # Check the lock before reading: a run that has released it has written its final status.
    was_locked = directory.is_dir() and is_locked(directory / "lock")
    try:
        status: RunStatus | WorkerStatus
        status = msgspec.json.decode(path.read_bytes(), type=RunStatus | WorkerStatus)
    except FileNotFoundError, NotADirectoryError:
        raise UsageError(f"{directory} is not the directory of a run or a Worker.") from None
    except msgspec.DecodeError as error:
        raise make_corruption_error(path, error) from None
    if was_locked or is_locked(directory / "lock"):
        return status
    if isinstance(status, WorkerStatus):
        status.state, status.joined, status.busy = "stopped", False, 0
    elif status.state == "running":
        status.state, status.workers = "interrupted", []
        status.seconds_left = status.waiting_for = None
    return status
