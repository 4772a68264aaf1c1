"""Permanently failed tasks: failed.jsonl, and the first few in memory for error messages."""

import json
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from spits.error_info import ErrorInfo
from spits.store.file_io import open_private, replace_file

_MAX_FAILURES_IN_MEMORY = 32
_MAX_FAILURES_SHOWN = 10


class FailedTask(Struct, frozen=True):
    id: int
    repr: str
    attempts: int
    worker: str
    error: ErrorInfo
    exception: bytes | None

    def __str__(self) -> str:
        return f"{self.summary}\n{self.error.traceback}".rstrip()

    @property
    def summary(self) -> str:
        task_repr = self.repr if len(self.repr) <= 200 else f"{self.repr[:200]}..."
        attempts_text = "once" if self.attempts == 1 else f"{self.attempts} times"
        return f"Task {self.id} ({task_repr}) failed {attempts_text}. {self.error.summary}"


class FailureLog:
    """The failed tasks of one attempt. It starts empty, because a resume retries them."""

    def __init__(self, run_directory: Path | None) -> None:
        self.path = run_directory / "failed.jsonl" if run_directory else None
        self.first_failures: dict[int, FailedTask] = {}
        """The failures with the lowest task ids."""
        self.listener: Callable[[FailedTask], None] | None = None
        if self.path:
            self.path.unlink(missing_ok=True)

    def add_failure(self, task: FailedTask) -> None:
        if self.listener:
            self.listener(task)
        self.first_failures[task.id] = task
        if len(self.first_failures) > _MAX_FAILURES_IN_MEMORY:
            del self.first_failures[max(self.first_failures)]
        if self.path:
            record = {
                "id": task.id,
                "repr": task.repr,
                "error": task.error.summary,
                "traceback": task.error.traceback or task.error.summary,
                "attempts": task.attempts,
                "worker": task.worker,
            }
            with open(self.path, "a", opener=open_private) as file:
                print(json.dumps(record), file=file)

    def format_failures(self) -> str:
        """Format the first failure with its traceback, and the next few on one line each."""
        task_ids = sorted(self.first_failures)[:_MAX_FAILURES_SHOWN]
        tasks = [self.first_failures[task_id] for task_id in task_ids]
        lines = [str(task) for task in tasks[:1]]
        lines += [task.summary.split("\n")[0] for task in tasks[1:]]
        return "\n".join(lines)

    def remove_failure(self, task_id: int) -> None:
        self.first_failures.pop(task_id, None)
        if self.path:
            lines = self.path.read_bytes().splitlines(keepends=True)
            kept_lines = [line for line in lines if json.loads(line)["id"] != task_id]
            replace_file(self.path, b"".join(kept_lines))
