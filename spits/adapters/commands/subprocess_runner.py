"""Running one command, in the slot's process group so that it is killed with the slot."""

import contextlib
import errno
import os
import select
import shutil
import signal
from collections.abc import Mapping
from typing import NamedTuple

from spits.errors import JobFailed
from spits.processes import format_exit_status, is_child_process
from spits.wire.sockets import MAX_VALUE_BYTES

_POLL_INTERVAL_MILLISECONDS = 200
_SIGNALS_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class CommandResult(NamedTuple):
    stdout: bytes
    stderr: bytes
    error_message: str | None
    """Set if the command failed. It ends with the tail of `stderr`."""


def run_command(words: list[str], environment: Mapping[bytes, bytes]) -> CommandResult:
    """Run a command and capture its output.

    Raises JobFailed if it cannot be started, or prints more than MAX_VALUE_BYTES.
    """
    stdout_read_fd, stdout_write_fd = os.pipe()
    stderr_read_fd, stderr_write_fd = os.pipe()
    try:
        try:
            pid = _spawn_process(words, environment, stdout_write_fd, stderr_write_fd)
        except OSError as error:
            raise JobFailed(f"{words[0]} cannot be started: {error.strerror}.") from None
        finally:
            os.close(stdout_write_fd)
            os.close(stderr_write_fd)
        exit_status, (stdout, stderr) = _collect_output(pid, [stdout_read_fd, stderr_read_fd])
    finally:
        os.close(stdout_read_fd)
        os.close(stderr_read_fd)
    error_message = None
    if exit_status:
        _kill_descendants()
        stderr_tail = stderr[-2000:].decode(errors="replace").strip()
        error_message = f"{words[0]} {format_exit_status(exit_status)} {stderr_tail}".strip()
    return CommandResult(bytes(stdout), bytes(stderr), error_message)


def _spawn_process(
    words: list[str], environment: Mapping[bytes, bytes], stdout_fd: int, stderr_fd: int
) -> int:
    """Start the command. As in execvp, an executable text file without #! is run by /bin/sh."""
    actions = [(os.POSIX_SPAWN_DUP2, stdout_fd, 1), (os.POSIX_SPAWN_DUP2, stderr_fd, 2)]
    try:
        return os.posix_spawnp(
            words[0], words, environment, file_actions=actions, setsigdef=_SIGNALS_IGNORED_BY_PYTHON
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC or not (script_path := shutil.which(words[0])):
            raise
        with open(script_path, "rb") as file:
            if b"\0" in file.readline(256):  # a binary for another platform
                raise
    return _spawn_process(["/bin/sh", script_path, *words[1:]], environment, stdout_fd, stderr_fd)


def _collect_output(pid: int, pipe_fds: list[int]) -> tuple[int, list[bytearray]]:
    """Read the pipes until they close, and return the exit status and the content of each.

    Like a shell's $(...), this waits for children that hold a pipe open, unless the command failed.
    """
    buffers = {fd: bytearray() for fd in pipe_fds}
    poller = select.poll()
    for fd in pipe_fds:
        poller.register(fd, select.POLLIN)
    open_count = len(pipe_fds)
    wait_status = None
    while open_count and not wait_status:
        events = poller.poll(_POLL_INTERVAL_MILLISECONDS)
        if not events and wait_status is None:
            exited_pid, polled_status = os.waitpid(pid, os.WNOHANG)
            wait_status = polled_status if exited_pid else None
        for fd, _ in events:
            chunk = os.read(fd, 2**16)
            if not chunk:
                poller.unregister(fd)
                open_count -= 1
            buffers[fd] += chunk
            if sum(map(len, buffers.values())) > MAX_VALUE_BYTES:
                if wait_status is None:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                _kill_descendants()
                raise JobFailed(
                    f"The command printed more than {MAX_VALUE_BYTES:,} bytes. Write the output "
                    "to {out} instead."
                )
    if wait_status is None:
        _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status), list(buffers.values())


def _kill_descendants() -> None:
    """Kill the other processes of the slot's process group, which is all that identifies orphans.

    Does nothing in a process of another engine, whose group SPITS does not own.
    """
    import psutil

    if not is_child_process():
        return
    slot_pid = os.getpid()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid != slot_pid and os.getpgid(pid) == slot_pid:
                os.kill(pid, signal.SIGKILL)
