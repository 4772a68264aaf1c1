"""Child processes that terminate with their parent, however the parent ends.

Each child leads a process group and holds the read end of a pipe from the parent. When that pipe
closes, the whole group is killed, including any process that a task started.
"""

import contextlib
import ctypes
import fcntl
import gc
import io
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import IO

import msgspec

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MFD_CLOEXEC = 1
_is_child = False
_parent_only_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


class InterpreterOptions(msgspec.Struct, frozen=True):
    """How the processes that run a job's code are started."""

    flags: tuple[str, ...] = ()
    hash_seed: str | None = None
    """The same in every slot, so that `hash()` and the order of a set agree between tasks."""


def close_in_forked_children(file: IO[bytes]) -> None:
    """Close `file` in forked children, which would keep a pipe or lock open after this process."""
    _parent_only_files.add(file)


def _close_parent_only_files() -> None:
    for file in list(_parent_only_files):
        file.close()


os.register_at_fork(after_in_child=_close_parent_only_files)


class ChildProcess:
    def __init__(
        self,
        module: str,
        config: msgspec.Struct,
        env: Mapping[str, str] | None = None,
        fds: Sequence[int | None] = (),
        flags: Sequence[str] = (),
    ) -> None:
        """Start `module`, which must call `read_child_config` first.

        `config` is sent through a pipe, because it holds keys and a command line is public.
        """
        read_fd, write_fd = os.pipe()
        self._parent_pipe = open(write_fd, "wb", buffering=0)  # noqa: SIM115
        close_in_forked_children(self._parent_pipe)
        self._parent_pipe.write(msgspec.json.encode(config) + b"\n")
        try:
            # -P: a file in the working directory must not shadow the standard library.
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-m", module, str(read_fd)],
                stdin=subprocess.DEVNULL,
                env=env,
                pass_fds=[fd for fd in (read_fd, *fds) if fd is not None],
                start_new_session=True,
            )
        finally:
            os.close(read_fd)
        self.pid = self._process.pid
        self._peak_bytes = 0

    def poll(self) -> int | None:
        """Return the exit status, negative for a signal, or None while the process runs."""
        if self._process.returncode is None:
            try:
                pid, status, usage = os.wait4(self.pid, os.WNOHANG)
            except ChildProcessError:  # the host program ignores SIGCHLD
                return self._process.poll()
            if pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self._peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                self._kill_group()
        return self._process.returncode

    def kill(self) -> None:
        if self.poll() is None:
            self._kill_group()
        self._parent_pipe.close()

    def stop(self, deadline: float = 0.0) -> None:
        """Wait until the monotonic `deadline` for it to exit, then kill it."""
        try:
            while self.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            self.kill()
            self._process.wait()

    def describe_exit(self) -> str:
        """Return the end of a sentence that starts with "The process"."""
        text = format_exit_status(status := self._process.returncode)
        if -status == signal.SIGKILL:
            total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            text += (
                " That is how the system ends a process when it runs out of memory; this one had"
                f" reached {self._peak_bytes / 1e6:,.0f} MB, on a machine of"
                f" {total_bytes / 1e6:,.0f} MB."
            )
        return text

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def format_exit_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}."
    names: dict[int, str] = {member: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}."


def is_child_process() -> bool:
    """Return True in a ChildProcess, whose process group contains only its own descendants."""
    return _is_child


def read_child_config[Config](config_type: type[Config]) -> Config:
    """In a ChildProcess, arrange to exit with the parent, and return the configuration it sent."""
    global _is_child
    gc.freeze()  # The modules imported so far are never garbage, so collections can skip them.
    _is_child, pipe_fd = True, int(sys.argv.pop())
    os.set_inheritable(pipe_fd, False)
    with open(pipe_fd, "rb", closefd=False) as pipe:
        config = msgspec.json.decode(pipe.readline(), type=config_type)
    if sys.platform == "linux":
        # The kernel sends the signal itself, so it works under a task that holds the GIL.
        fcntl.fcntl(pipe_fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe_fd, fcntl.F_SETFL, os.O_ASYNC)
        _exit_if_orphaned(pipe_fd, 0)
    else:
        threading.Thread(target=_exit_if_orphaned, args=(pipe_fd, None), daemon=True).start()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # SIGKILL would discard a buffer.
    return config


def create_memory_file() -> int:
    """Return the descriptor of an anonymous file. On Linux it is never written to disk."""
    # Not os.memfd_create, which conda's builds of Python lack.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (fd := int(memfd_create(b"spits", _MFD_CLOEXEC))) >= 0:
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def tune_malloc() -> None:
    """Make glibc reuse large buffers, which it would otherwise unmap and have zeroed again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, megabytes in (
            (_M_TRIM_THRESHOLD, 64),
            (_M_TOP_PAD, 64),
            (_M_MMAP_THRESHOLD, 32),
        ):
            mallopt(option, megabytes * 2**20)


def raise_open_file_limit() -> None:
    """Raise the soft limit, usually 1,024, as each Worker or slot needs several descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        target = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))


def _exit_if_orphaned(pipe_fd: int, timeout: float | None) -> None:
    poller = select.poll()
    poller.register(pipe_fd, select.POLLIN)
    if poller.poll(timeout):
        os.killpg(os.getpid(), signal.SIGKILL)
