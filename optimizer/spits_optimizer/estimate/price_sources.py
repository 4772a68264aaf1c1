"""Loads the prices for an estimate from a file, from AWS, or from a small built-in table."""

import fnmatch
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from spits.errors import UsageError
from spits_optimizer.model import FleetSnapshot, InstanceTypeSpec, SpotPrice
from spits_optimizer.policies.pool_selector import PoolSelector
from spits_optimizer.provider import ProviderError
from spits_optimizer.providers.aws import catalog
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.providers.aws.config import Ec2FleetConfig
from spits_optimizer.providers.aws.instance_types import infer_architecture
from spits_optimizer.simulator.readers.instance_tables import read_catalog
from spits_optimizer.simulator.readers.prices import get_region_id, read_prices

_BUILT_IN_PRICES_PATH = Path(__file__).with_name("prices.csv")
_MAX_ON_DEMAND_LOOKUPS = 24
_log = logging.getLogger("spits")


@dataclass(frozen=True)
class PriceCatalog:
    source: str
    specs: dict[str, InstanceTypeSpec]
    spot_prices: list[SpotPrice]
    on_demand_prices: dict[str, float]


def load_price_catalog(fleet: Ec2FleetConfig, prices_path: Path | None) -> PriceCatalog:
    price_catalog = _load_first_available(fleet, prices_path)
    for pattern in fleet.types:
        if not fnmatch.filter(price_catalog.specs, pattern):
            _log.warning('types: "%s" matches no type with a price, and is ignored.', pattern)
    if not price_catalog.on_demand_prices:
        _log.warning("No on-demand price of these types is known, so none is compared.")
    return price_catalog


def _load_first_available(fleet: Ec2FleetConfig, prices_path: Path | None) -> PriceCatalog:
    if prices_path:
        return _read_price_file(fleet, prices_path, f"the latest in {prices_path}")
    try:
        return _fetch_live_prices(fleet)
    except ProviderError as error:
        _log.warning("No live prices. %s", error)
    if fleet.region != "us-east-1":
        _log.warning("The built-in prices are those of us-east-1, not of %s.", fleet.region)
    source = "built in: us-east-1, spot of 2023-12-01 and on demand of June 2024"
    return _read_price_file(fleet, _BUILT_IN_PRICES_PATH, source)


def _fetch_live_prices(fleet: Ec2FleetConfig) -> PriceCatalog:
    ec2 = create_client("ec2", fleet.region, attempts=2)
    specs = {
        spec.type: spec
        for spec in catalog.describe_instance_types(ec2, fleet.types)
        if spec.arch in fleet.architectures and fleet.meets_requirements(spec)
    }
    spot_prices = catalog.get_spot_prices(ec2, specs, time.time())
    if not spot_prices:
        raise UsageError(f"No type of `types` has a spot price in {fleet.region}, for this `arch`.")
    pricing = create_client("pricing", catalog.PRICING_REGION, attempts=2)
    ranked_types = dict.fromkeys(
        pool.type
        for pool in sorted(spot_prices, key=lambda pool: pool.price / specs[pool.type].vcpus)
    )
    prices = {
        name: catalog.get_on_demand_price(pricing, fleet.region, name)
        for name in list(ranked_types)[:_MAX_ON_DEMAND_LOOKUPS]
    }
    on_demand_prices = {name: price for name, price in prices.items() if price}
    return PriceCatalog(
        f"live, from AWS in {fleet.region}",
        {name: specs[name] for name in ranked_types},
        spot_prices,
        on_demand_prices,
    )


def _read_price_file(fleet: Ec2FleetConfig, prices_path: Path, source: str) -> PriceCatalog:
    """Read the latest spot prices. A history has no on-demand prices, so those are built in."""
    latest_prices = {
        (name, zone): price for name, zone, price, _ in read_prices(prices_path).iter_rows()
    }
    spot_prices = [
        SpotPrice(name, zone, price)
        for (name, zone), price in latest_prices.items()
        if fleet.is_candidate(name)
        and infer_architecture(name) in fleet.architectures
        and get_region_id(zone) in ("", get_region_id(fleet.region))
        and "metal" not in name  # The name does not give the vCPU count.
    ]
    if not spot_prices:
        raise UsageError(
            f"No type of `types` has a price for this `region` and `arch` ({source}). Give AWS "
            "credentials, or another file with --prices."
        )
    built_in_specs, on_demand_prices = read_catalog(_BUILT_IN_PRICES_PATH, None)
    selector = PoolSelector(FleetSnapshot((), specs=tuple(built_in_specs.values())))
    candidate_specs = (
        built_in_specs.get(pool.type) or InstanceTypeSpec(pool.type, selector.get_vcpus(pool.type))
        for pool in spot_prices
    )
    if not (
        specs := {spec.type: spec for spec in candidate_specs if fleet.meets_requirements(spec)}
    ):
        raise UsageError("No type of `types` is large enough for one task.")
    spot_prices = [price for price in spot_prices if price.type in specs]
    return PriceCatalog(
        source,
        specs,
        spot_prices,
        {name: on_demand_prices[name] for name in specs if name in on_demand_prices},
    )
