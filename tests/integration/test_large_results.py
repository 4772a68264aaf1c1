import os
from pathlib import Path

import numpy as np
import pytest

from spits.wire.shared_memory import (
    BLOCK_BYTES,
    BLOCK_COUNT,
    BlockAllocator,
    SharedMemoryArena,
    create_arena_file,
)
from tests.processes import read_lines, wait_until

LARGE_RESULT_JOB = """
import numpy as np

def build_result(task):
    size = 2**22 + 1 if task == 5 else 2**17 + 1000 * (task % 7)  # task 5 exceeds BLOCK_BYTES
    text = bytes([task]) * (2**20 if task % 3 else 1)
    return np.full(size, task), text, np.full(2**17, -task)

class Job(SumJob):
    size, speculate = 150, False
    def work(self, task):
        if task in (40, 80) and create_once(f"crashed{task}"): os._exit(1)
        if task == 100:
            append_line("blocked", task)
            wait_for_file("go")
        return build_result(task)
    def commit(self, task, result): self.seen.append((task, result))
    def finish(self):
        return sorted(
            task for task, (positive, text, negative) in self.seen
            if np.array_equal(positive, build_result(task)[0])
            and text == build_result(task)[1] and (negative == -task).all()
        )
"""


@pytest.mark.parametrize("killed_role", ["worker", "run"])
@pytest.mark.long
def test_large_results_are_not_corrupted_by_crashes(sandbox, killed_role):
    sandbox.write_job(LARGE_RESULT_JOB)
    run = sandbox.start_run(workers=3)
    wait_until(lambda: read_lines("blocked"))
    process = run if killed_role == "run" else run.find_child_processes("worker.supervisor")[0]
    process.kill()
    Path("go").touch()
    final_run = sandbox.start_resume() if killed_role == "run" else run
    assert final_run.assert_exit_status().summary["result"] == list(range(150))


def test_large_results_are_delivered_under_file_size_limit(sandbox):
    program = "import spits; print(sum(map(len, spits.map(bytes, [2**21] * 4, workers=1))))"
    ulimit_prefix = ("sh", "-c", 'ulimit -f 1000 && exec "$@"', "sh")
    command = sandbox.start_python("-c", program, prefix=ulimit_prefix)
    assert command.assert_exit_status().out == f"{2**23}\n"


@pytest.mark.long
def test_run_fails_if_committer_cannot_allocate_result(sandbox):
    sandbox.write_job(
        """
        import psutil, resource
        class Job(SumJob):
            size = 1
            def begin(self):
                limit = psutil.Process().memory_info().vms + 200 * 2**20
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
                append_line("limited", 1)
            def work(self, task):
                wait_for_file("limited")
                return bytes(300 * 2**20)
        """
    )
    assert "no memory" in sandbox.start_run(workers=1).assert_exit_status(1).err


def test_copy_buffer_is_not_reused_while_array_references_it():
    if (fd := create_arena_file()) is None:
        pytest.skip("the shared memory arena requires Linux")
    arena = SharedMemoryArena(fd)
    buffer_wrappers = [
        np.frombuffer,
        lambda view: np.ndarray(8, buffer=view),
        lambda view: None,
    ] * 3
    arrays = [
        wrap_buffer(arena.copy_buffers(arena.write_buffers(0, [bytes([n]) * 64]))[0])
        for n, wrap_buffer in enumerate(buffer_wrappers)
    ]
    assert all(
        array is None or array.tobytes() == bytes([n]) * 64 for n, array in enumerate(arrays)
    )
    os.close(fd)


def test_block_is_reallocated_only_after_last_reference_is_dropped():
    allocator = BlockAllocator()
    blocks = [allocator.allocate_block() for _ in range(BLOCK_COUNT)]
    assert {block.block_index for block in blocks} == set(range(BLOCK_COUNT))
    assert allocator.allocate_block() is None
    freed_index = blocks.pop(9).block_index
    assert allocator.allocate_block().block_index == freed_index


def test_adjacent_full_blocks_do_not_overlap():
    if (fd := create_arena_file()) is None:
        pytest.skip("the shared memory arena requires Linux")
    slot_arena, committer_arena = SharedMemoryArena(fd), SharedMemoryArena(fd)
    full_ref = slot_arena.write_buffers(0, [b"a", b"b" * (BLOCK_BYTES - 1)])
    small_ref = slot_arena.write_buffers(1, [b"c"])
    assert slot_arena.write_buffers(0, [b"d", b"d" * BLOCK_BYTES]) is None
    assert committer_arena.copy_buffers(full_ref) == [b"a", b"b" * (BLOCK_BYTES - 1)]
    assert committer_arena.copy_buffers(small_ref) == [b"c"]
    os.close(fd)
