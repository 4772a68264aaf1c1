"""The settings of a run. The run directory stores them, and a resume may override them."""

import re
from dataclasses import dataclass

from spits.errors import UsageError
from spits.wire.hosts import parse_host_and_port

MAX_SLOTS = 1024
_ENGINE_URL_PATTERN = r"(dask|ray)://[^/\s]+:\d{1,5}/?"


@dataclass(frozen=True)
class RunSettings:
    workers: int | None = None
    """The number of local slots. None means one for each CPU that this process may use."""
    listen: str | None = None
    retries: int = 2
    task_timeout: float | None = None
    allow_failures: int = 0
    remote_committer: bool = False
    engine: str | None = None
    """The URL of a cluster that runs the tasks in place of local slots."""

    def __post_init__(self) -> None:
        validate_count("workers", self.workers, 0, MAX_SLOTS)
        validate_count("retries", self.retries, 0, 1000)
        validate_count("allow-failures", self.allow_failures, 0, 10**15)
        if self.task_timeout is not None and not 0 < self.task_timeout < float("inf"):
            raise UsageError(f"task-timeout must be more than zero, not {self.task_timeout}.")
        if self.engine not in (None, "local") and not re.fullmatch(
            _ENGINE_URL_PATTERN, self.engine or ""
        ):
            raise UsageError(
                f'"{self.engine}" is not like dask://HOST:PORT or ray://HOST:PORT, nor "local".'
            )
        if self.listen is not None and parse_host_and_port(self.listen)[1] == 65535:
            raise UsageError("listen needs a port below 65535, as the Committer takes the next.")


def validate_count(name: str, value: int | None, minimum: int, maximum: int) -> None:
    if value is not None and not (isinstance(value, int) and minimum <= value <= maximum):
        raise UsageError(
            f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}."
        )
