"""Sends the log records of a slot or a Committer to the launcher's handlers."""

import io
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec

type HandlerSignatures = Mapping[str, Collection[str]]
"""By logger name, of which the root's is empty."""

_formatter = logging.Formatter()
_launcher_handlers: HandlerSignatures = {}


def describe_handler(handler: logging.Handler) -> str:
    """Return a signature by which a process recognizes its own twin of a launcher's handler."""
    return f"{type(handler).__name__} {os.path.basename(getattr(handler, 'baseFilename', ''))}"


def set_launcher_handlers(signatures: HandlerSignatures) -> None:
    """Record which log handlers the launcher has.

    A module that adds a handler on import adds it here too, where it must get no record.
    """
    global _launcher_handlers
    _launcher_handlers = signatures
    if "" in signatures and not logging.root.handlers:
        logging.root.addHandler(logging.NullHandler())  # `basicConfig` does nothing, as there


def forward_records(send: Callable[[bytes], None]) -> None:
    """From now on, pass every record but those of SPITS itself to `send`, encoded.

    Handlers that only this process has, as from setup_worker(), still get their records too.
    """
    process_id = os.getpid()
    call_handlers, open_file = logging.Logger.callHandlers, logging.FileHandler._open

    def call_handlers_and_forward(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name == "spits" or os.getpid() != process_id:  # or a task has forked
            call_handlers(logger, record)
            return
        own_handlers = list(_iter_own_handlers(logger))
        for handler in own_handlers:
            if record.levelno >= handler.level:
                handler.handle(record)
        send(_encode_record(record, is_handled=bool(own_handlers)))

    def open_unless_twin(handler: logging.FileHandler) -> Any:
        """With mode "w", the twin would truncate the launcher's file."""
        is_twin = any(
            describe_handler(handler) in descriptions
            for descriptions in _launcher_handlers.values()
        )
        return io.StringIO() if is_twin else open_file(handler)

    # Not a handler on the root logger, which would make `logging.basicConfig` do nothing.
    logging.Logger.callHandlers = call_handlers_and_forward  # type: ignore[method-assign,assignment]
    logging.FileHandler._open = open_unless_twin  # type: ignore[method-assign,assignment]


def handle_record(encoded_record: bytes) -> None:
    """In the launcher: pass a forwarded record to the logger of its name."""
    is_handled, attributes = msgspec.msgpack.decode(encoded_record)
    record = logging.makeLogRecord(attributes)
    logger = logging.getLogger(record.name)
    if is_handled and not logger.hasHandlers():  # the last-resort handler would print it again
        return
    try:
        logger.handle(record)
    except Exception:  # a filter's fault must not end the run
        logging.Handler().handleError(record)


def _iter_own_handlers(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        twins = _launcher_handlers.get("" if logger is logging.root else logger.name, ())
        for handler in logger.handlers:
            if type(handler) is not logging.NullHandler and describe_handler(handler) not in twins:
                yield handler
        logger = logger.parent if logger.propagate else None


def _encode_record(record: logging.LogRecord, is_handled: bool) -> bytes:
    attributes = vars(record) | {"args": None, "exc_info": None}
    try:
        attributes["msg"] = record.getMessage()
    except Exception:  # as in a handler, a bad format string is not an error of the task
        attributes["msg"] = f"{record.msg!r} % {record.args!r}"
    if record.exc_info and not record.exc_text:
        attributes["exc_text"] = _formatter.formatException(record.exc_info)
    values = {name: _encode_value(value) for name, value in attributes.items()}
    return msgspec.msgpack.encode((is_handled, values))


def _encode_value(value: Any) -> msgspec.Raw:
    """An `extra` value that MessagePack cannot hold becomes text."""
    try:
        return msgspec.Raw(msgspec.msgpack.encode(value))
    except Exception:
        text = str(value).encode(errors="backslashreplace").decode()
        return msgspec.Raw(msgspec.msgpack.encode(text))
