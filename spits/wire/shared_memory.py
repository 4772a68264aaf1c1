"""Shared memory through which a launcher's local slots pass large results to its Committer.

The arena is a sparse file of fixed-size blocks. A supervisor allocates a block to a slot, and frees
it when the result in it is acknowledged; by then the Committer has its own copy. A result goes
through the sockets if it exceeds a block or no block is free.
"""

import ctypes
import functools
import mmap
import os
import resource
import sys
import weakref
from collections import deque
from itertools import accumulate, pairwise
from typing import Any

from spits.processes import create_memory_file
from spits.wire.messages import SharedMemoryRef
from spits.wire.sockets import Frames

BLOCK_COUNT, BLOCK_BYTES = 64, 32 * 2**20
_MAX_RECYCLED_BUFFERS = 16


def create_arena_file() -> int | None:
    """Return the descriptor of a new arena, or None if one cannot be used.

    It needs Linux, and no `ulimit -v` or `ulimit -f`, which its size would count against.
    """
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    if sys.platform != "linux" or any(limit != resource.RLIM_INFINITY for limit in limits):
        return None
    fd = create_memory_file()
    os.ftruncate(fd, BLOCK_COUNT * BLOCK_BYTES)
    return fd


class SharedMemoryArena:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._recycled_buffers: deque[bytearray] = deque(maxlen=_MAX_RECYCLED_BUFFERS)

    def write_buffers(self, block_index: int, buffers: Frames) -> SharedMemoryRef | None:
        """Copy `buffers` into block `block_index`. Return None if they exceed `BLOCK_BYTES`."""
        reference = SharedMemoryRef(block_index, [len(buffer) for buffer in buffers])
        if sum(reference.sizes) > BLOCK_BYTES:
            return None
        for view, buffer in zip(self._get_buffer_views(reference), buffers, strict=True):
            view[:] = buffer
        return reference

    def copy_buffers(self, reference: SharedMemoryRef) -> list[memoryview]:
        return [self._copy_view(view) for view in self._get_buffer_views(reference)]

    def _copy_view(self, view: memoryview) -> memoryview:
        """Copy `view`, if possible into a recycled buffer: page faults cost more than the copy."""
        buffer = self._recycled_buffers.pop() if self._recycled_buffers else bytearray()
        if len(view) <= len(buffer) <= 2 * len(view):
            memoryview(buffer)[: len(view)] = view
        else:
            buffer = bytearray(view)
        # Every user of the memory keeps its exporter alive, but not necessarily the view.
        exporter = (ctypes.c_ubyte * len(view)).from_buffer(buffer)
        finalizer = weakref.finalize(
            exporter, _recycle_buffer, weakref.ref(self._recycled_buffers), buffer
        )
        finalizer.atexit = False
        return memoryview(exporter).cast("B")

    @functools.cached_property
    def _memory(self) -> memoryview:
        return memoryview(mmap.mmap(self._fd, BLOCK_COUNT * BLOCK_BYTES))

    def _get_buffer_views(self, reference: SharedMemoryRef) -> list[memoryview]:
        offsets = accumulate(reference.sizes, initial=reference.block_index * BLOCK_BYTES)
        return [self._memory[start:stop] for start, stop in pairwise(offsets)]


def _recycle_buffer(pool_reference: weakref.ref[deque[bytearray]], buffer: bytearray) -> None:
    if (pool := pool_reference()) is not None:
        pool.append(buffer)


class BlockHandle(list[Any]):
    """A result's inline frames, and ownership of shared-memory block `block_index`.

    The block returns to the `BlockAllocator` when this object is garbage-collected.
    """

    block_index: int


class BlockAllocator:
    def __init__(self) -> None:
        self._free_indices = deque(reversed(range(BLOCK_COUNT)))

    def allocate_block(self) -> BlockHandle | None:
        """Allocate the most recently freed block, whose pages are already resident, if any."""
        if not self._free_indices:
            return None
        block = BlockHandle()
        block.block_index = self._free_indices.pop()
        weakref.finalize(block, self._free_indices.append, block.block_index)
        return block
