"""Exceptions as text, which any process can read whatever their type."""

import os
import traceback
from collections.abc import Callable

from msgspec import Struct

from spits.errors import JobFailed, SpitsError, UsageError

_INTERNAL_PATH_PREFIXES = (os.path.dirname(__file__) + os.sep, "<frozen ")
_MAX_TEXT_LENGTH = 20_000
_MAX_REPR_LENGTH = 2000


class ErrorInfo(Struct, frozen=True):
    summary: str
    traceback: str = ""
    is_usage_error: bool = False
    """Whether the cause is bad usage or input, rather than a fault of the job."""
    invalidates_journal: bool = False
    """Whether results in the journal may be wrong because of it."""

    def __str__(self) -> str:
        return f"{self.summary}\n{self.traceback}".rstrip()

    def to_exception(self) -> SpitsError:
        return (UsageError if self.is_usage_error else JobFailed)(str(self))


def capture_error(error: BaseException, context: str = "") -> ErrorInfo:
    """Convert an exception to an ErrorInfo whose traceback has only the user's frames."""
    if isinstance(error, SpitsError):
        return ErrorInfo(_truncate_text(str(error)), is_usage_error=isinstance(error, UsageError))
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [
        frame for frame in trace.stack if not frame.filename.startswith(_INTERNAL_PATH_PREFIXES)
    ]
    lines = [line for line in trace.format_exception_only() if not line.startswith(" ")]
    summary = lines[0].strip().partition("\n")[0]
    text = "".join(trace.format()).rstrip()
    return ErrorInfo(
        _truncate_text(f"{context}: {summary}" if context else summary),
        "" if text == summary else _truncate_text(text),
    )


def format_task(load_task: Callable[[], object]) -> str:
    """Return the start of a task's repr. Loading the task, and its repr, may raise anything."""
    try:
        text = repr(load_task())
    except BaseException as error:
        text = f"<no repr: {capture_error(error).summary}>"
    return text[:_MAX_REPR_LENGTH].encode(errors="backslashreplace").decode()


def parse_crash_dump(dump: str) -> str:
    """Return a traceback of the user's frames in the output of `faulthandler`, outermost first."""
    frames = [line for line in dump.splitlines() if line.startswith('  File "')]
    user_frames = [
        line for line in frames if not line.partition('"')[2].startswith(_INTERNAL_PATH_PREFIXES)
    ]
    return (
        "\n".join(["Traceback (most recent call last):", *reversed(user_frames)])
        if user_frames
        else ""
    )


def _truncate_text(text: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[: _MAX_TEXT_LENGTH // 2]} [...] {text[-_MAX_TEXT_LENGTH // 2 :]}"
    # Undecodable file names put lone surrogates in messages, and those have no UTF-8.
    return text.encode(errors="backslashreplace").decode()
