"""Functions that the processes of both ProcessPoolExecutor and spits.Executor can import."""

import os
import threading
import time

_state = None


class CustomError(Exception):
    pass


def echo_arguments(*args, **kwargs):
    return args, kwargs


def append_line(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def wait_for_file(path):
    """Append this process's id to PATH.waiting, and block until `path` exists."""
    append_line(f"{path}.waiting", os.getpid())
    while not os.path.exists(path):
        time.sleep(0.005)


def raise_error(error):
    append_line("attempts", "once")
    raise error


def create_lock():
    return threading.Lock()


def set_state(value):
    global _state
    _state = value


def get_state():
    return _state
