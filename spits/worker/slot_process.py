"""The supervisor's handle on a slot process."""

import os
import weakref
from collections.abc import Sequence

import msgspec

from spits.error_info import parse_crash_dump
from spits.processes import ChildProcess, InterpreterOptions
from spits.task_resources import SlotResources
from spits.wire.credentials import KeyPair
from spits.wire.messages import SocketAddress
from spits.wire.shared_memory import BlockHandle
from spits.worker.slot_counters import (
    NO_TASK,
    TASK_ID,
    create_counters_file,
    map_counters,
    read_crash_dump,
)

_THREAD_LIMIT_VARIABLES = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class SlotConfig(msgspec.Struct, frozen=True):
    name: str
    supervisor_address: SocketAddress
    client_key: KeyPair
    counters_fd: int
    arena_fd: int | None
    resources: SlotResources
    has_own_hash_seed: bool


class SlotProcess(ChildProcess):
    def __init__(
        self,
        index: int,
        supervisor_address: SocketAddress,
        client_key: KeyPair,
        resources: SlotResources,
        restricts_gpus: bool,
        arena_fd: int | None,
        interpreter: InterpreterOptions,
        shared_descriptors: Sequence[int],
    ) -> None:
        """Start the process. With `restricts_gpus`, it sees only the GPUs in `resources`."""
        self.name = f"{index}-{os.urandom(6).hex()}"
        self.block: BlockHandle | None = None
        """Held until the process is known to have exited, since until then it may write there."""
        self._counters_fd = fd = create_counters_file()
        weakref.finalize(self, os.close, fd)
        self.counters = map_counters(fd)
        self.counters[TASK_ID] = NO_TASK
        env = dict.fromkeys(_THREAD_LIMIT_VARIABLES, str(resources.cores)) | dict(os.environ)
        if restricts_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(resources.gpus)
        has_own_hash_seed = interpreter.hash_seed not in (None, env.get("PYTHONHASHSEED"))
        if interpreter.hash_seed:
            env["PYTHONHASHSEED"] = interpreter.hash_seed
        config = SlotConfig(
            self.name, supervisor_address, client_key, fd, arena_fd, resources, has_own_hash_seed
        )
        descriptors = [fd, arena_fd, *shared_descriptors]
        super().__init__("spits.worker.slot_main", config, env, descriptors, interpreter.flags)

    def read_crash_traceback(self) -> str:
        return parse_crash_dump(read_crash_dump(self._counters_fd))
