"""An exclusive `flock` with a timeout."""

import fcntl
import time

_POLL_INTERVAL_SECONDS = 0.02


def acquire_exclusive_lock(fd: int, timeout_seconds: float) -> bool:
    """Lock the open file or directory `fd` until it is closed. Return False on a timeout.

    Raises OSError if the file system does not support locks.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        else:
            return True
