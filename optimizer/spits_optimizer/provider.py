"""The interfaces through which the reconciler buys instances and reads their metrics.

Any call may raise ProviderError. A launch or termination that raises it may or may not have
taken effect, unless the subclass says otherwise.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, Protocol

from spits.errors import SpitsError
from spits_optimizer.model import InstanceTypeSpec, JobProgress, PoolKey

ANY_ZONE = "*"
"""The zone of an offer that is the same in every zone."""


class ProviderError(SpitsError):
    """A provider, metrics source or state store failed. The message is one sentence."""


class ConfigurationError(ProviderError):
    """A setting is invalid, or credentials or permissions are missing. A retry will not help."""

    exit_status = 2


class LaunchRejectedError(ProviderError):
    """Nothing was launched. A launch in another pool may succeed."""


class InsufficientCapacityError(LaunchRejectedError):
    """The requested pool has no capacity."""


class QuotaExceededError(ProviderError):
    """Nothing was launched. A launch in another pool of the same quota group would fail too."""


@dataclass(frozen=True, slots=True)
class BillingTerms:
    """How a provider bills an instance, apart from its hourly price.

    The reconciler requires the same terms on all offers and instances of one provider.
    """

    minimum_billed_seconds: float = 0.0
    preemption_notice_seconds: float = 0.0
    """From an interruption notice until the provider terminates the instance."""
    free_interruption_seconds: float = 0.0
    """An instance that the provider interrupts before this age is not billed."""
    hourly_overhead_usd: float = 0.0
    """The cost of each instance's disk and public address."""
    head_surcharge_usd: float = 0.0
    """The additional hourly cost of the head's larger disk."""


@dataclass(frozen=True, slots=True)
class Offer:
    """One pool in which instances can be bought."""

    pool: PoolKey
    spec: InstanceTypeSpec
    price: float | None
    """USD per instance-hour. None if it is unknown or was not requested."""
    quota_group: str | None
    """The key of `Provider.get_quotas` whose limit these instances count toward, if any."""
    billing: BillingTerms


@dataclass(frozen=True, slots=True)
class OfferQuery:
    type_patterns: tuple[str, ...]
    """Instance types, or `fnmatch` patterns such as `c5.*`."""
    preemptible: bool = True
    """False selects on-demand offers."""
    include_prices: bool = True
    """Prices may take additional API calls, which may fail while the catalog is available."""

    @property
    def exact_types(self) -> list[str]:
        return [pattern for pattern in self.type_patterns if not _has_wildcard(pattern)]

    @property
    def wildcard_patterns(self) -> list[str]:
        return [pattern for pattern in self.type_patterns if _has_wildcard(pattern)]

    def matches_type(self, instance_type: str) -> bool:
        return any(fnmatchcase(instance_type, pattern) for pattern in self.type_patterns)


@dataclass(frozen=True, slots=True)
class ProviderInstance:
    id: str
    type: str
    zone: str
    spot: bool
    launched_at: float
    state: Literal["up", "stopped", "ended", "interrupted"] = "up"
    """`up` includes starting, and `ended` includes shutting down."""
    ended_at: float | None = None
    is_head: bool = False
    token: str | None = None
    """The idempotency token of the request that launched the instance."""
    scaling_group: str | None = None
    """The provider's own autoscaling group that manages the instance, if any."""
    billing: BillingTerms | None = None
    """Lets the reconciler count costs in an iteration in which `list_offers` fails."""


@dataclass(frozen=True, slots=True)
class LaunchRequest:
    token: str
    """The idempotency token."""
    type: str
    zone: str
    spot: bool
    count: int


@dataclass(frozen=True, slots=True)
class InstanceHeartbeat:
    time: float
    stopped: bool = False
    """True once the instance's Worker has drained and exited."""
    rate_mean: float | None = None
    rate_stddev: float | None = None
    busy_fraction: float | None = None
    """The fraction of the instance's slots that are running a task, if it reports that."""


class Provider(Protocol):
    """The instances of one run, in one region or cluster."""

    def list_offers(self, query: OfferQuery) -> Sequence[Offer]:
        """List the offers for the instance types that match `query` and that the fleet can boot.

        With `include_prices`, there is an offer at the current price for each pool in the zones
        that the fleet can use, or one in ANY_ZONE if the price does not depend on the zone.
        A type that is named exactly is priced even if the fleet would not launch it, so that the
        head and adopted instances can be charged. Its spec may then have 0 vCPUs, for unknown.

        Without `include_prices`, there is at least one offer for each type.
        """

    def get_quotas(self) -> Mapping[str, int]:
        """Return the known vCPU limits by quota group. Other runs may be using part of them."""

    def list_instances(self) -> Sequence[ProviderInstance]:
        """List exactly the instances tagged for the run, with ended ones for about an hour.

        The list is eventually consistent: it may omit a new instance, or show an ended one as up.
        An instance that is absent has therefore not necessarily ended.
        """

    def launch_instances(self, request: LaunchRequest) -> Sequence[ProviderInstance]:
        """Launch from 1 to `request.count` instances, tagged for the run at their creation.

        Idempotent: repeating a request launches nothing, and returns the same instances.
        """

    def terminate_instances(self, instance_ids: Collection[str]) -> Collection[str]:
        """Terminate instances, and return the ids of those that are now terminating or terminated.

        An id that the provider does not know yet is omitted from the result.
        """


class MetricsSource(Protocol):
    """The metrics that the instances of one run report. They may be delayed or stale."""

    def get_heartbeats(
        self, instance_ids: Collection[str], now: float
    ) -> dict[str, InstanceHeartbeat]:
        """Return the latest heartbeat of each of these instances that has reported recently."""

    def get_progress(self, head_id: str, now: float) -> JobProgress | None:
        """Return the latest progress of this head, or None if it has not reported recently."""


def get_on_demand_price(provider: Provider, instance_type: str) -> float | None:
    """Return the hourly price of `instance_type`, or None if it is not sold on demand."""
    offers = provider.list_offers(OfferQuery((instance_type,), preemptible=False))
    return min((offer.price for offer in offers if offer.price is not None), default=None)


def _has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern
