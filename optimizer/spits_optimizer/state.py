"""The documents that the reconciler stores: fleet state, instance directives and history.

A document can neither gain nor rename a key without a new format number, because `decode` rejects
unknown keys, and the instances of a resumed run may be running an older release.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Protocol, Self

from spits.decoding import stored_name
from spits.formats import Upgrade
from spits_optimizer.model import Interruption, JobProgress
from spits_optimizer.provider import LaunchRequest, ProviderError

STATE_UPGRADES: list[Upgrade] = []
DIRECTIVES_UPGRADES: list[Upgrade] = []
ENTRY_UPGRADES: list[Upgrade] = []

FleetPhase = Literal[
    "waiting",
    "running",
    "saving",
    "done",
    "failed",
    "stopped",
    "head_lost",
    "no_boot",
    "budget",
    "time",
]
RequestedEndState = Literal["done", "failed", "stopped"]
"""A final phase that the run's client requests, regardless of the metrics."""
InstanceStage = Literal["booting", "working", "draining", "ending"]
PreemptionNotice = Literal["rebalance", "interruption"]
"""`rebalance`: an interruption is likely. `interruption`: one is scheduled."""
EventKind = Literal[
    "launched",
    "adopted",
    "working",
    "notice",
    "draining",
    "ended",
    "interrupted",
    "barred",  # a pool or an instance type entered backoff
    "phase",
    "pause",
]


@dataclass(frozen=True, slots=True)
class InstanceRecord:
    id: str
    type: str
    zone: str
    spot: bool
    price: float
    launched_at: float = field(metadata=stored_name("launched"))
    is_head: bool = field(default=False, metadata=stored_name("head"))
    stage: InstanceStage = "booting"
    stage_started_at: float = field(default=0.0, metadata=stored_name("since"))
    stop_reason: str = field(default="", metadata=stored_name("why"))
    """Why the instance is draining or ending."""
    replaces: str | None = None
    """The id of the instance to drain when this one sends its first heartbeat."""
    notice: PreemptionNotice | None = None
    was_listed: bool = field(default=False, metadata=stored_name("listed"))
    """Whether `Provider.list_instances` has ever returned the instance."""
    missing_since: float | None = None
    price_estimated_since: float | None = field(default=None, metadata=stored_name("guessed_since"))
    """None once `price` is the actual price."""


@dataclass(frozen=True, slots=True)
class LaunchReason:
    reason: str
    replaces: str | None = None


@dataclass(frozen=True, slots=True)
class PendingLaunch:
    """A launch request, stored from before it is sent until its outcome is known."""

    request: LaunchRequest
    price: float
    requested_at: float = field(metadata=stored_name("time"))
    launch_reasons: tuple[LaunchReason, ...] = field(metadata=stored_name("seats"))
    """One for each requested instance."""


@dataclass(frozen=True, slots=True)
class Backoff:
    until: float = 0.0
    failure_count: int = field(default=0, metadata=stored_name("strikes"))

    def record_failure(self, now: float, initial_delay: float, max_delay: float) -> Backoff:
        """Return the next exponential backoff, from `initial_delay` up to `max_delay` seconds.

        A failure before `until` is ignored. The count resets if `until` is more than
        `2 * max_delay` ago.
        """
        if now < self.until:
            return self
        failure_count = 1 if now - self.until > 2 * max_delay else self.failure_count + 1
        delay = min(initial_delay * 2 ** min(failure_count - 1, 20), max_delay)
        return Backoff(now + delay, failure_count)


@dataclass(frozen=True, slots=True)
class FleetEvent:
    kind: EventKind
    time: float
    reason: str
    instance: str | None = None
    type: str | None = None
    zone: str | None = None
    spot: bool | None = None
    price: float | None = None
    replaces: str | None = None
    head: bool = False


@dataclass(slots=True)
class FleetState:
    format: int = len(STATE_UPGRADES) + 1
    iteration_count: int = field(default=0, metadata=stored_name("passes"))
    reconciled_at: float | None = field(default=None, metadata=stored_name("time"))
    """The time of the last iteration. `cost` is accrued up to this time."""
    phase: FleetPhase = "waiting"
    phase_since: float = 0.0
    phase_reason: str = "No reconcile iteration has run yet."
    phase_limits: str = field(default="", metadata=stored_name("limits"))
    """The cost and time limits that were in force when the phase was last evaluated."""
    paused: bool = False
    started_at: float | None = field(default=None, metadata=stored_name("started"))
    head_id: str | None = field(default=None, metadata=stored_name("head"))
    head_launched_at: float | None = field(default=None, metadata=stored_name("head_launched"))
    cost: float = 0.0
    cost_today: float = 0.0
    lease_expires_at: float = field(default=0.0, metadata=stored_name("permit_until"))
    """The expiry of the run lease."""
    instances: dict[str, InstanceRecord] = field(
        default_factory=dict, metadata=stored_name("members")
    )
    pending_launches: dict[str, PendingLaunch] = field(
        default_factory=dict, metadata=stored_name("intents")
    )
    """By idempotency token."""
    terminated_at: dict[str, float] = field(default_factory=dict, metadata=stored_name("gone"))
    """When each fully charged instance was removed. Kept while the provider may still list it."""
    pool_backoffs: dict[str, Backoff] = field(default_factory=dict, metadata=stored_name("bars"))
    """By pool name, or by instance type for all of that type's pools."""
    swapped_out_at: dict[str, float] = field(default_factory=dict, metadata=stored_name("left"))
    """By instance type or pool name."""
    interruptions: list[Interruption] = field(default_factory=list)
    quota_backoff: Backoff = field(default=Backoff(), metadata=stored_name("quota"))
    rejected_vcpus: int | None = field(default=None, metadata=stored_name("refused_vcpus"))
    """The vCPU count of the last instance type whose launch exceeded the quota."""
    boot_backoff: Backoff = field(default=Backoff(), metadata=stored_name("breaker"))
    """A circuit breaker that suspends launches after consecutive boot failures."""
    failed_boot_count: int = field(default=0, metadata=stored_name("failed_boots"))
    last_failed_boot_at: float = field(default=0.0, metadata=stored_name("last_failed_boot"))
    launched_worker_count: int = field(default=0, metadata=stored_name("workers_ever"))
    boot_seconds: float = 0.0
    """The moving average of the time from launch to first heartbeat, from `expected_boot`."""
    last_planned_at: float | None = field(default=None, metadata=stored_name("decided"))
    policy_state: dict[str, Any] = field(default_factory=dict, metadata=stored_name("memory"))
    events: list[FleetEvent] = field(default_factory=list)
    """The events that are not yet in a history entry."""

    def copy(self) -> Self:
        """Return an independent copy. The containers' items are never mutated, so are shared."""
        containers = {}
        for state_field in fields(self):
            value = getattr(self, state_field.name)
            if type(value) in (dict, list):
                containers[state_field.name] = value.copy()
        return replace(self, **containers)

    def build_directives(self) -> InstanceDirectives:
        drain_ids = tuple(
            instance.id
            for instance in self.instances.values()
            if instance.stage in ("draining", "ending")
        )
        return InstanceDirectives(self.lease_expires_at, drain_ids, self.head_id)


@dataclass(frozen=True, slots=True)
class InstanceDirectives:
    """The document that instances poll: the run lease and the drain list."""

    lease_expires_at: float = field(metadata=stored_name("permit_until"))
    """After this time, every instance must drain, flush its results and power off."""
    drain_ids: tuple[str, ...] = field(metadata=stored_name("drain"))
    head_id: str | None = field(default=None, metadata=stored_name("head"))
    """The head that the directives were written for. A newer head must ignore them."""
    format: int = len(DIRECTIVES_UPGRADES) + 1


@dataclass(frozen=True, slots=True)
class InstanceTypeSample:
    type: str
    instance_count: int = field(metadata=stored_name("instances"))
    price: float
    """The mean over all instances of this type in the iteration."""
    rate_mean: float | None
    """The mean over the instances that report a rate, as is `units_per_dollar`."""
    units_per_dollar: float | None


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """The summary of one reconcile iteration."""

    number: int
    time: float
    phase: FleetPhase
    cost: float
    cost_per_hour: float
    lease_expires_at: float = field(metadata=stored_name("permit_until"))
    progress: JobProgress | None
    types: tuple[InstanceTypeSample, ...]
    events: tuple[FleetEvent, ...]
    deferred_actions: tuple[str, ...] = field(metadata=stored_name("held"))
    """The planned actions that admission control rejected, with the reasons."""
    warnings: tuple[str, ...] = field(metadata=stored_name("problems"))
    format: int = len(ENTRY_UPGRADES) + 1


class LockLostError(ProviderError):
    def __init__(self) -> None:
        super().__init__("The state lock expired, and another reconcile iteration acquired it.")


class StateStore(Protocol):
    """Stores one run's documents. A call that raises ProviderError may have taken effect."""

    def acquire_lock(self, owner: str, now: float, ttl_seconds: float) -> FleetState | None:
        """Acquire the state lock and return the state, or None if another owner holds the lock."""

    def save_state(self, owner: str, state: FleetState, entry: HistoryEntry | None = None) -> None:
        """Atomically store `state`, its directives and `entry`.

        Raises LockLostError if `owner` no longer holds the lock.
        """

    def release_lock(self, owner: str) -> None:
        """Release the lock, unless another owner has acquired it."""

    def read_state(self) -> FleetState:
        """Return the last saved state, or a new state if none exists. Does not need the lock."""

    def read_directives(self) -> InstanceDirectives | None: ...

    def read_history(self, max_entries: int | None = None) -> list[HistoryEntry]:
        """Return all entries, or the newest `max_entries`, in chronological order."""
