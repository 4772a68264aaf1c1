"""Lets `multiprocessing` locks, values and queues be pickled for the slots on this host."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_OWN_REDUCERS = ("builtins", "functools", "socket")


class InheritedDescriptor:
    """A file descriptor that each slot inherits under the same number."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def detach(self) -> int:
        return self._descriptor


class DescriptorCollector:
    """Plays the role of `multiprocessing`'s Popen, for which those objects allow pickling."""

    DupFd = InheritedDescriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        if descriptor not in self.descriptors:
            self.descriptors.append(descriptor)
        return descriptor


def get_authentication_key() -> bytes:
    """Return the key that `Manager` proxies need, or nothing if this process can have none."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bytes(multiprocessing.current_process().authkey) if multiprocessing else b""


def set_authentication_key(key: bytes) -> None:
    import multiprocessing

    multiprocessing.current_process().authkey = key


def find_sharing_reducer(cls: type) -> Callable[[Any], Any] | None:
    """Inside `allow_shared_objects`, return the reducer that `multiprocessing` has for `cls`."""
    context = sys.modules.get("multiprocessing.context")
    if context is None or context.get_spawning_popen() is None or cls.__module__ in _OWN_REDUCERS:
        return None
    return context.reduction.ForkingPickler._extra_reducers.get(cls)  # type: ignore[no-any-return]


@contextlib.contextmanager
def allow_shared_objects() -> Iterator[DescriptorCollector]:
    collector = DescriptorCollector()
    if "multiprocessing" not in sys.modules:
        yield collector
        return
    from multiprocessing import context

    context.set_spawning_popen(collector)  # type: ignore[arg-type]
    try:
        yield collector
    finally:
        context.set_spawning_popen(None)
