"""Prints a run's result or status."""

import contextlib
import os
import sys
from collections.abc import Iterator
from json import dumps
from typing import TYPE_CHECKING, Any, TextIO

from spits.report import Report

if TYPE_CHECKING:
    from spits.store.status import RunStatus


def print_summary(status: RunStatus, json: bool, stream: TextIO) -> None:
    """Print the result. With `json`, print the whole status unless the result is a Report."""
    if status.text is not None:
        Report(status.text, status.result, status.notes).show(json, stream)
    elif json:
        print_json(status, stream)
    elif isinstance(status.result, str):
        print(status.result, file=stream)
    elif status.result is not None:
        print_json(status.result, stream, indent=2 if isinstance(status.result, dict) else 0)


def print_result_excerpt(status: RunStatus, stream: TextIO) -> None:
    if status.text is not None:
        print_summary(status, False, stream)
    elif status.result is not None:
        print(f"Result: {dumps(status.result, ensure_ascii=False)[:1000]}", file=stream)


def print_json(value: Any, stream: TextIO, indent: int = -1) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value), indent=indent).decode(), file=stream)


@contextlib.contextmanager
def open_summary_stream(json: bool) -> Iterator[TextIO]:
    """Yield standard output. With `json`, redirect all other output of all processes to stderr."""
    if not json:
        yield sys.stdout
        return
    with open(os.dup(1), "w", encoding="utf-8") as stream:
        os.dup2(2, 1)
        yield stream
