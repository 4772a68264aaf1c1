"""The interface to a run that is the same whether its Job Manager is local or on a fleet."""

import abc
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

from spits.errors import BudgetSpent, JobFailed, SpitsError, TaskFailed, UsageError
from spits.launch.progress import format_progress
from spits.store.status import RunStatus

type FailureCause = Literal["usage", "tasks", "limit", "other"]

_ERROR_CLASS_BY_CAUSE: dict[FailureCause, type[SpitsError]] = {
    "usage": UsageError,
    "tasks": TaskFailed,
    "limit": BudgetSpent,
    "other": JobFailed,
}


class RunFailure(NamedTuple):
    """Why a run ended without a result."""

    cause: FailureCause
    message: str


class RunHandle(abc.ABC):
    """Controls one attempt of a run.

    Use it as a context manager. Leaving the context before the end cancels a local run. It cancels
    a run on a fleet only for KeyboardInterrupt, because such a run outlives its client.
    """

    initial_progress_interval_seconds = 5.0
    max_progress_interval_seconds = 60.0
    """Outside a terminal, the interval between progress lines doubles from the first to this."""

    @abc.abstractmethod
    def __enter__(self) -> Self: ...

    @abc.abstractmethod
    def __exit__(self, *exception_info: Any) -> None: ...

    @abc.abstractmethod
    def get_status(self) -> RunStatus:
        """Return the latest known status, without blocking."""

    @abc.abstractmethod
    def wait(self, timeout_seconds: float | None = None) -> bool:
        """Block until the run ends or the timeout expires, and return True if it has ended."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Interrupt the run, and return when no process or instance is left.

        Results that are already durable stay available to a resume.
        """

    @abc.abstractmethod
    def iter_results(self, shows_progress: bool) -> Iterator[Any]:
        """Return the results of a `spits.map` in order. A failed item raises its own exception."""

    @abc.abstractmethod
    def _get_failure(self) -> RunFailure | None: ...

    @abc.abstractmethod
    def _read_result(self) -> Any: ...

    def get_error(self) -> SpitsError | None:
        """Return the exception for a run that has failed, or else None."""
        failure = self._get_failure()
        return _ERROR_CLASS_BY_CAUSE[failure.cause](failure.message) if failure else None

    def get_result(self) -> Any:
        """Return the value of `finish()` of a run that has ended, or raise its error."""
        if error := self.get_error():
            raise error
        return self._read_result()

    def format_progress(self) -> str:
        return format_progress(self.get_status())


def select_item_error(exception: BaseException | None, fallback: SpitsError) -> Exception:
    """Return what `spits.map` raises for an item that failed with `exception`.

    A StopIteration would silently end the results, and a SystemExit the caller's program.
    """
    if isinstance(exception, Exception) and not isinstance(exception, StopIteration):
        exception.__cause__ = fallback
        return exception
    return fallback
