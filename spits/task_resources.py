"""A task's resource requirements, and the resources allocated to a slot."""

import os
from dataclasses import dataclass
from typing import Any

from spits.errors import UsageError
from spits.units import format_count, format_quantity, parse_size


@dataclass(frozen=True)
class ResourceRequirements:
    cores: int = 1
    memory: int = 0
    """In bytes."""
    gpus: int = 0
    cpu_fallback: bool = False

    def __post_init__(self) -> None:
        for name, minimum in (("cores", 1), ("gpus", 0)):
            if type(value := getattr(self, name)) is not int or not minimum <= value <= 1024:
                raise UsageError(f"{name} must be a whole number from {minimum} up, not {value!r}.")

    def __str__(self) -> str:
        parts = [format_count(self.cores, "core")]
        if self.memory:
            parts.append(f"{format_quantity(self.memory)}B of memory")
        if self.min_gpu_count:
            parts.append(format_count(self.gpus, "GPU"))
        return " and ".join(parts)

    @property
    def min_gpu_count(self) -> int:
        return 0 if self.cpu_fallback else self.gpus


def get_requirements(job: Any) -> ResourceRequirements:
    memory = 0 if job.task_memory is None else parse_size(str(job.task_memory))
    return ResourceRequirements(job.task_cores, memory, job.task_gpus, bool(job.cpu_fallback))


@dataclass(frozen=True)
class SlotResources:
    cores: int = 1
    memory: int | None = None
    """In bytes: the slot's share of the machine."""
    gpus: tuple[str, ...] = ()
    """The device ids in the slot's CUDA_VISIBLE_DEVICES."""


_slot_resources = SlotResources(os.process_cpu_count() or 1)


def resources() -> SlotResources:
    """Return the resources allocated to the calling slot, in `setup_worker()` or `work()`."""
    return _slot_resources


def set_slot_resources(slot_resources: SlotResources) -> None:
    global _slot_resources
    _slot_resources = slot_resources
