"""The input and output of a policy. Prices are USD per hour, and rates are units per second."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from spits.decoding import stored_name


class PoolKey(NamedTuple):
    """Identifies a pool: the capacity of one instance type, in one zone and one market."""

    type: str
    zone: str
    preemptible: bool = True

    @property
    def qualified_zone(self) -> str:
        """The zone, with a suffix that distinguishes its on-demand capacity."""
        return self.zone if self.preemptible else f"{self.zone}/on-demand"

    @property
    def name(self) -> str:
        """The stored form: `type@zone`, or `type@zone/on-demand`."""
        return format_pool_name(self.type, self.qualified_zone)


def format_pool_name(instance_type: str, zone: str) -> str:
    """Return the name of a preemptible pool without creating its `PoolKey`."""
    return f"{instance_type}@{zone}"


@dataclass(frozen=True, slots=True)
class InstanceSnapshot:
    id: str
    type: str
    zone: str
    price: float
    rate_mean: float | None = None
    rate_stddev: float | None = None
    spot: bool = True
    age_seconds: float | None = field(default=None, metadata=stored_name("age"))
    busy_fraction: float | None = field(default=None, metadata=stored_name("busy"))
    """The fraction of its slots that are running a task. None without a recent heartbeat."""


@dataclass(frozen=True, slots=True)
class SpotPrice:
    type: str
    zone: str
    price: float


@dataclass(frozen=True, slots=True)
class InstanceTypeSpec:
    """Format 1 run directories pickle this by position, so fields cannot be added or reordered."""

    type: str
    vcpus: int
    memory_gib: float = 0.0
    """0 if unknown."""
    arch: str = "x86_64"
    gpus: int = 0
    """Counts only NVIDIA GPUs."""


JobState = Literal["running", "saving", "done", "failed"]
"""`saving`: the job has ended, but its outputs exist only on the head."""


@dataclass(frozen=True, slots=True)
class JobProgress:
    state: JobState = "running"
    completed_tasks: float = field(default=0.0, metadata=stored_name("done"))
    total_tasks: float | None = field(default=None, metadata=stored_name("total"))
    units: float = 0.0
    seconds_left: float | None = None
    task_seconds: float | None = None
    """The mean duration of a task."""
    time: float = 0.0
    """When the head reported this."""
    running_tasks: float | None = field(default=None, metadata=stored_name("running"))


@dataclass(frozen=True, slots=True)
class Interruption:
    type: str
    zone: str
    time: float


@dataclass(frozen=True, slots=True)
class FleetSnapshot:
    instances: tuple[InstanceSnapshot, ...]
    """The active workers. A worker that is being replaced is represented by its replacement."""
    prices: tuple[SpotPrice, ...] = ()
    specs: tuple[InstanceTypeSpec, ...] = ()
    pools_in_backoff: frozenset[str] = field(default=frozenset(), metadata=stored_name("barred"))
    """The names of the pools in which nothing may be launched now."""
    missing_instance_count: int = field(default=0, metadata=stored_name("vacancies"))
    initial_types: tuple[str, ...] = field(default=(), metadata=stored_name("mix"))
    """The instance type of each worker of the initial fleet."""
    is_starting: bool = field(default=False, metadata=stored_name("starting"))
    """True until the fleet has been full: a missing instance is an untried `initial_types` item."""
    free_vcpus: int | None = None
    """The unused part of the vCPU quota. None if the quota is unknown."""
    time: float = 0.0
    progress: JobProgress | None = None
    cost: float = 0.0
    """USD spent so far."""
    interruptions: tuple[Interruption, ...] = ()
    target_size: int | None = field(default=None, metadata=stored_name("size"))
    launch_capacity: int = field(default=10**6, metadata=stored_name("room"))
    """How many instances may be launched before any other ends."""
    pools_in_cooldown: frozenset[str] = field(default=frozenset(), metadata=stored_name("cooling"))
    """The types and pools that were swapped out too recently to be swapped in."""
    boot_seconds: float = 90.0
    elapsed_seconds: float = field(default=0.0, metadata=stored_name("elapsed"))
    seconds_to_deadline: float | None = field(default=None, metadata=stored_name("deadline"))
    remaining_budget_usd: float | None = field(default=None, metadata=stored_name("money_left"))
    head_price: float = 0.0
    hourly_overhead_usd: float = field(default=0.0, metadata=stored_name("overhead"))
    """The hourly cost of each instance in addition to its price."""
    on_demand_prices: dict[str, float] = field(
        default_factory=dict, metadata=stored_name("on_demand")
    )
    """By instance type. Empty unless the fleet has a deadline."""


@dataclass(frozen=True, slots=True)
class LaunchAction:
    type: str
    zone: str
    reason: str
    spot: bool = True


@dataclass(frozen=True, slots=True)
class SwapAction:
    replaced_id: str = field(metadata=stored_name("replace"))
    type: str
    zone: str
    reason: str
    gain: float | None
    """The new instance's expected score divided by the old one's.

    None if the policy has already accounted for the boot time.
    """
    spot: bool = True


@dataclass(frozen=True, slots=True)
class TerminateAction:
    instance_id: str = field(metadata=stored_name("retire"))
    reason: str


@dataclass(frozen=True, slots=True)
class ScalingPlan:
    swaps: tuple[SwapAction, ...] = ()
    launches: tuple[LaunchAction, ...] = ()
    terminations: tuple[TerminateAction, ...] = field(
        default=(), metadata=stored_name("retirements")
    )
    warnings: tuple[str, ...] = ()
    wait_reason: str | None = field(default=None, metadata=stored_name("waiting"))
    """Why the policy deliberately launches fewer instances than are missing."""


PolicyState = dict[str, Any]
"""JSON values that persist between planning rounds. A policy replaces them, never mutates them."""

Policy = Callable[[FleetSnapshot, PolicyState], tuple[ScalingPlan, PolicyState]]
