"""The CPUs, memory and GPUs that this process may use, and their division into slots."""

import logging
import math
import os
import shutil
import subprocess
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from spits.errors import UsageError
from spits.task_resources import ResourceRequirements, SlotResources
from spits.units import format_count, format_quantity

_PROC_DIRECTORY = Path("/proc/self")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class InsufficientResourcesError(UsageError):
    pass


def allocate_slots(
    requirements: ResourceRequirements, requested_count: int | None
) -> list[SlotResources]:
    """Return the resources of each slot. By default, there are as many slots as fit.

    `requested_count` may oversubscribe the cores, which only slows tasks, but not memory or GPUs.
    """
    cpu_count, memory_bytes = get_usable_cpu_count(), get_usable_memory_bytes()
    gpus = list_visible_gpus() if requirements.gpus else []
    desired_count = cpu_count // requirements.cores if requested_count is None else requested_count
    slot_count = min(
        desired_count,
        memory_bytes // requirements.memory if requirements.memory else desired_count,
        len(gpus) // requirements.gpus if requirements.min_gpu_count else desired_count,
    )
    available = f"{format_count(cpu_count, 'core')}, {format_quantity(memory_bytes)}B"
    if requirements.gpus:
        available += f" and {format_count(len(gpus), 'GPU')}"
    if not slot_count:
        raise InsufficientResourcesError(
            f"Each task needs {requirements}, and this machine has {available}."
        )
    if slot_count < (requested_count or 0):
        slots_text = format_count(slot_count, "slot")
        logging.getLogger("spits").warning(
            "Only %s of %s fit in %s.", slots_text, requirements, available
        )
    slots = []
    for index in range(slot_count):
        slot_gpus = tuple(gpus[index * requirements.gpus : (index + 1) * requirements.gpus])
        if len(slot_gpus) != requirements.gpus:  # GPUs are optional, and too few are left
            slot_gpus = ()
        slots.append(SlotResources(requirements.cores, memory_bytes // slot_count, slot_gpus))
    return slots


def get_usable_cpu_count(
    proc_directory: Path = _PROC_DIRECTORY, cgroup_root: Path = _CGROUP_ROOT
) -> int:
    """Return the minimum of the CPU affinity and the quotas of all enclosing cgroups."""
    quotas = map(_read_cpu_quota, _iter_cgroups("cpu", proc_directory, cgroup_root))
    return max(1, math.ceil(min([os.process_cpu_count() or 1, *quotas])))


def get_usable_memory_bytes(
    proc_directory: Path = _PROC_DIRECTORY, cgroup_root: Path = _CGROUP_ROOT
) -> int:
    """Return the minimum of the physical memory and the limits of all enclosing cgroups."""
    names = ("memory.max", "memory.limit_in_bytes")
    files = [
        group / name
        for group in _iter_cgroups("memory", proc_directory, cgroup_root)
        for name in names
    ]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_bytes, *(int(limit) for limit in limits if limit != "max")])


def list_visible_gpus() -> list[str]:
    """Return the GPUs in CUDA_VISIBLE_DEVICES, or else all that NVIDIA's driver reports."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in visible_devices.split(","))
        return list(takewhile(lambda name: name.isdigit() or name[:4] in ("GPU-", "MIG-"), names))
    if not shutil.which("nvidia-smi"):
        return []
    # By UUID, since CUDA and nvidia-smi may number them differently.
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True)
    return [] if process.returncode else process.stdout.split()


def _iter_cgroups(controller: str, proc_directory: Path, cgroup_root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors."""
    membership_file = proc_directory / "cgroup"
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_path = Path(group.lstrip("/"))
            yield from (
                cgroup_root / controllers / level for level in (group_path, *group_path.parents)
            )


def _read_cpu_quota(group: Path) -> float:
    """Return the quota of `group` in CPUs. It is in one file in cgroup v2, and two in v1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        if os.access(group / names[0], os.R_OK):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return int(quota) / int(period)
    return math.inf
