"""The input of a simulation, from a trace or from distributions, and its on-disk format.

All times are in seconds of trace time.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spits.errors import UsageError
from spits.formats import Upgrade, upgrade_document

TRACE_START_SECONDS = 600.0
"""When the trace starts. Tasks and machines that already existed then have the time 0."""
SAMPLING_INTERVAL_SECONDS = 450.0
"""The sampling interval of the simulated and observed time series."""
UNCONSTRAINED = -1
MAX_PRIORITY = 11

TASK_SCHEMA = pl.Schema(
    {
        "submit": pl.Float64,
        "job": pl.Int64,
        "priority": pl.Int8,
        "cpu": pl.Float64,
        "memory": pl.Float64,
        "used_cpu": pl.Float64,
        "used_memory": pl.Float64,
        "duration": pl.Float64,
        "killed_at": pl.Float64,
        "apart": pl.Boolean,  # anti-affinity: the job's tasks need different machines
        "constraint": pl.Int32,
    }
)
MACHINE_SCHEMA = pl.Schema(
    {
        "time": pl.Float64,
        "machine": pl.Int32,
        "up": pl.Boolean,
        "cpu": pl.Float64,
        "memory": pl.Float64,
    }
)

MANIFEST_UPGRADES: list[Upgrade] = []

_MANIFEST_FILE = "workload.json"
_TASKS_FILE = "tasks.parquet"
_MACHINES_FILE = "machines.parquet"
_ELIGIBLE_MACHINES_FILE = "eligible.npy"
_OBSERVED_SERIES_FILE = "observed.parquet"


@dataclass(frozen=True)
class DatacenterWorkload:
    tasks: pl.DataFrame
    """Sorted by `submit`. A task ends when it has run for `duration` without an eviction, or at
    `killed_at`; either may be infinite. `used_*` is null if the actual usage is unknown."""
    machines: pl.DataFrame
    """Each machine's state from `time` on, sorted by time. Machines are numbered from 0."""
    eligible_machines: NDArray[np.uint8]
    """For each value of `constraint`, a bitmap of the machines that satisfy it."""
    end_seconds: float

    @property
    def machine_count(self) -> int:
        return int(self.machines["machine"].to_numpy().max()) + 1

    @property
    def has_usage(self) -> bool:
        """True if the actual usage of most tasks is known."""
        return self.tasks["used_memory"].count() > self.tasks.height / 2


@dataclass(frozen=True)
class WorkloadMetadata:
    end_seconds: float
    has_usage: bool


def pack_bitmap(flags: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.packbits(flags, axis=-1, bitorder="little")


def get_interval_boundaries(end_seconds: float) -> NDArray[np.float64]:
    """Return the window's start, then every interval's end through the one with `end_seconds`."""
    interval_count = max(
        1, math.ceil((end_seconds - TRACE_START_SECONDS) / SAMPLING_INTERVAL_SECONDS)
    )
    return TRACE_START_SECONDS + SAMPLING_INTERVAL_SECONDS * np.arange(interval_count + 1)


def save_workload(
    workload: DatacenterWorkload, observed_series: pl.DataFrame, directory: Path
) -> None:
    workload.tasks.write_parquet(directory / _TASKS_FILE)
    workload.machines.write_parquet(directory / _MACHINES_FILE)
    np.save(directory / _ELIGIBLE_MACHINES_FILE, workload.eligible_machines)
    observed_series.write_parquet(directory / _OBSERVED_SERIES_FILE)
    manifest = {
        "format": len(MANIFEST_UPGRADES) + 1,
        "end_s": workload.end_seconds,
        "has_usage": workload.has_usage,
        "sha256": _compute_digests(directory),
    }
    (directory / _MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")


def verify_workload(directory: Path) -> WorkloadMetadata:
    """Check the files in `directory` against the manifest's digests, and return its metadata.

    The engine has no bounds checks, so the files must be exactly as `prepare` wrote them.
    """
    manifest_path = directory / _MANIFEST_FILE
    remedy = "Create it with `spits datacenter prepare`."
    if not manifest_path.is_file():
        raise UsageError(f"{directory} is not a workload: it has no {_MANIFEST_FILE}. {remedy}")
    try:
        stored_manifest = json.loads(manifest_path.read_bytes())
        manifest = upgrade_document(stored_manifest, MANIFEST_UPGRADES, manifest_path)
        for name, digest in _compute_digests(directory).items():
            if digest != manifest["sha256"][name]:
                raise UsageError(f"{directory / name} is damaged or has been modified. {remedy}")
        return WorkloadMetadata(float(manifest["end_s"]), bool(manifest["has_usage"]))
    except FileNotFoundError as error:
        raise UsageError(f"{error.filename} is missing. {remedy}") from None
    except ValueError, KeyError, TypeError:
        raise UsageError(f"{manifest_path} is damaged. {remedy}") from None


def load_workload(directory: Path, until_seconds: float = math.inf) -> DatacenterWorkload:
    """Load a workload without the tasks that are submitted after `until_seconds`."""
    metadata = verify_workload(directory)
    tasks = pl.scan_parquet(directory / _TASKS_FILE, glob=False)
    return DatacenterWorkload(
        tasks=tasks.filter(pl.col("submit") <= until_seconds).collect(),
        machines=pl.read_parquet(directory / _MACHINES_FILE, glob=False),
        eligible_machines=np.load(directory / _ELIGIBLE_MACHINES_FILE),
        end_seconds=metadata.end_seconds,
    )


def load_observed_series(directory: Path) -> pl.DataFrame:
    """Load the time series of Google's scheduler. No simulation reads it."""
    verify_workload(directory)
    return pl.read_parquet(directory / _OBSERVED_SERIES_FILE, glob=False)


def _compute_digests(directory: Path) -> dict[str, str]:
    digests = {}
    for name in (_TASKS_FILE, _MACHINES_FILE, _ELIGIBLE_MACHINES_FILE, _OBSERVED_SERIES_FILE):
        with (directory / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
