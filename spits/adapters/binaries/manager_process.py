"""Runs a binary's spits_main and job manager in a child process, which isolates their crashes."""

import os
import pickle
import socket
from pathlib import Path
from typing import IO, Any

import msgspec

from spits.adapters.binaries.library import JobLibrary
from spits.error_info import capture_error
from spits.processes import read_child_config


class BinaryManagerConfig(msgspec.Struct, frozen=True):
    channel_fd: int


def send_message(channel: IO[bytes], message: Any) -> None:
    pickle.dump(message, channel)
    channel.flush()


def _run_manager(channel: IO[bytes]) -> None:
    """Send whether the binary has spits_main, then each stage, and finally True.

    A stage is its arguments and job info (only with spits_main), its tasks, and None.
    """
    path, arguments = pickle.load(channel)
    library = JobLibrary(Path(path))

    def send_tasks(argv: list[bytes], job_info: bytes) -> None:
        for task in library.iter_tasks(argv, job_info):
            send_message(channel, task)
        send_message(channel, None)

    def run_stage(argv: list[bytes], job_info: bytes) -> bytes:
        try:
            # A Worker elsewhere has the library at another path.
            send_message(
                channel,
                ([None if argument == library.path else argument for argument in argv], job_info),
            )
            send_tasks(argv, job_info)
            return pickle.load(channel)  # type: ignore[no-any-return]
        except EOFError, OSError:
            os._exit(1)

    send_message(channel, library.has_main)
    if library.has_main:
        library.run_main([library.path, *arguments], run_stage)
    else:
        send_tasks([library.path, *arguments], b"")
    send_message(channel, True)


if __name__ == "__main__":
    with socket.socket(fileno=read_child_config(BinaryManagerConfig).channel_fd).makefile(
        "rwb"
    ) as stream:
        try:
            _run_manager(stream)  # type: ignore[arg-type]
        except Exception as error:
            send_message(stream, capture_error(error))  # type: ignore[arg-type]
