"""The `Provider` for one EC2 region."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from spits_optimizer.model import InstanceTypeSpec, PoolKey
from spits_optimizer.provider import (
    ANY_ZONE,
    InsufficientCapacityError,
    LaunchRequest,
    Offer,
    OfferQuery,
    ProviderError,
    ProviderInstance,
)
from spits_optimizer.providers.aws import catalog
from spits_optimizer.providers.aws.clients import AwsClient, create_client
from spits_optimizer.providers.aws.config import AwsFleetConfig, build_billing_terms
from spits_optimizer.providers.aws.instance_types import (
    STANDARD_SPOT_QUOTA_CODE,
    get_spot_quota_group,
)
from spits_optimizer.providers.aws.instances import Ec2InstanceClient
from spits_optimizer.providers.aws.metrics import CloudWatchMetrics
from spits_optimizer.providers.aws.store import DynamoStateStore
from spits_optimizer.providers.aws.template import LaunchOverrides, LaunchTemplate
from spits_optimizer.reconcile.reconciler import DryRunReconciler, Reconciler
from spits_optimizer.state import RequestedEndState

_CACHE_TTL_SECONDS = 600
_ON_DEMAND_PRICE_TTL_SECONDS = 86400


class AwsProvider:
    def __init__(
        self,
        fleet: AwsFleetConfig,
        clock: Callable[[], float] = time.time,
        launch_overrides: LaunchOverrides | None = None,
    ) -> None:
        self._fleet = fleet
        self._clock = clock
        self._launch_overrides = launch_overrides
        self._billing = build_billing_terms(fleet)
        self._ec2 = create_client("ec2", fleet.region)
        self._instance_client = Ec2InstanceClient(self._ec2, fleet.run, self._billing)
        self._cache: dict[Hashable, tuple[float, Any]] = {}
        """The fetch time and the value. A warm Lambda keeps these between iterations."""

    def list_offers(self, query: OfferQuery) -> Sequence[Offer]:
        if not query.include_prices:
            return [
                self._build_offer(spec, ANY_ZONE, query.preemptible, None)
                for spec in self._get_specs(query.type_patterns).values()
            ]
        specs = self._get_named_specs(query.exact_types)
        if patterns := query.wildcard_patterns:
            specs |= self._get_specs(patterns)
        if not query.preemptible:
            return [
                self._build_offer(spec, ANY_ZONE, False, price)
                for spec in specs.values()
                if (price := self._get_on_demand_price(spec.type))
            ]
        zones = {
            zone
            for architecture in self._fleet.launch_templates
            for zone in self._get_launch_template(architecture).subnets
        }
        return [
            self._build_offer(specs[spot.type], spot.zone, True, spot.price)
            for spot in catalog.get_spot_prices(self._ec2, specs, self._clock())
            if spot.zone in zones
        ]

    def get_quotas(self) -> Mapping[str, int]:
        limit = self._get_cached("quota", lambda: catalog.get_spot_vcpu_quota(self._service_quotas))
        return {} if limit is None else {STANDARD_SPOT_QUOTA_CODE: limit}

    def list_instances(self) -> Sequence[ProviderInstance]:
        return self._instance_client.list_instances()

    def launch_instances(self, request: LaunchRequest) -> Sequence[ProviderInstance]:
        spec = self._get_specs(self._fleet.types).get(request.type)
        if spec is None or request.zone not in self._get_launch_template(spec.arch).subnets:
            raise InsufficientCapacityError(
                f"The settings do not allow {request.type} in {request.zone}."
            )
        arguments = self._get_launch_template(spec.arch).build_launch_arguments(request.zone)
        if self._launch_overrides:
            arguments |= self._launch_overrides.build_launch_arguments(spec.arch)
        return self._instance_client.launch_instances(request, arguments)

    def terminate_instances(self, instance_ids: Collection[str]) -> Collection[str]:
        return self._instance_client.terminate_instances(instance_ids)

    @functools.cached_property
    def _pricing(self) -> AwsClient:
        return create_client("pricing", catalog.PRICING_REGION, attempts=2)

    @functools.cached_property
    def _service_quotas(self) -> AwsClient:
        return create_client("service-quotas", self._fleet.region, attempts=2)

    def _build_offer(
        self, spec: InstanceTypeSpec, zone: str, preemptible: bool, price: float | None
    ) -> Offer:
        quota_group = get_spot_quota_group(spec.type) if preemptible else None
        return Offer(PoolKey(spec.type, zone, preemptible), spec, price, quota_group, self._billing)

    def _get_specs(self, patterns: Sequence[str]) -> dict[str, InstanceTypeSpec]:
        """Return the matching types whose architecture has a launch template."""
        specs = self._get_cached(
            ("specs", *patterns), lambda: catalog.describe_instance_types(self._ec2, patterns)
        )
        templates = self._fleet.launch_templates
        return {spec.type: spec for spec in specs if spec.arch in templates}

    def _get_named_specs(self, instance_types: Sequence[str]) -> dict[str, InstanceTypeSpec]:
        """Return the cached spec of each candidate type, and an unknown spec for any other.

        A price lookup thus adds no catalog call, and does not fail when the catalog does.
        """
        candidates: dict[str, InstanceTypeSpec] = {}
        if any(map(self._fleet.is_candidate, instance_types)):
            with contextlib.suppress(ProviderError):
                candidates = self._get_specs(self._fleet.types)
        return {
            name: candidates.get(name) or InstanceTypeSpec(name, vcpus=0) for name in instance_types
        }

    def _get_on_demand_price(self, instance_type: str) -> float | None:
        return self._get_cached(
            ("on-demand price", instance_type),
            lambda: catalog.get_on_demand_price(self._pricing, self._fleet.region, instance_type),
            _ON_DEMAND_PRICE_TTL_SECONDS,
        )

    def _get_launch_template(self, architecture: str) -> LaunchTemplate:
        name = self._fleet.launch_templates[architecture]
        return self._get_cached(
            ("template", name), lambda: LaunchTemplate(self._ec2, name, self._fleet.subnets)
        )

    def _get_cached[Value](
        self, key: Hashable, fetch: Callable[[], Value], ttl_seconds: float = _CACHE_TTL_SECONDS
    ) -> Value:
        if key not in self._cache or self._clock() - self._cache[key][0] > ttl_seconds:
            self._cache[key] = self._clock(), fetch()
        value: Value = self._cache[key][1]
        return value


def create_aws_reconciler(
    fleet: AwsFleetConfig,
    clock: Callable[[], float] = time.time,
    launch_overrides: LaunchOverrides | None = None,
    requested_end_state: RequestedEndState | None = None,
) -> Reconciler:
    store = DynamoStateStore(create_client("dynamodb", fleet.region), fleet.table, fleet.run)
    provider = AwsProvider(fleet, clock, launch_overrides)
    metrics = CloudWatchMetrics(create_client("cloudwatch", fleet.region), fleet.run)
    reconciler_class = DryRunReconciler if fleet.dry_run else Reconciler
    return reconciler_class(
        fleet, provider, metrics, store, clock, requested_end_state=requested_end_state
    )
