"""Downloads a region's spot price history from AWS, as a file for a scenario's `prices`."""

import gzip
import time
from collections.abc import Sequence
from pathlib import Path

from spits.errors import UsageError
from spits_optimizer.provider import ConfigurationError
from spits_optimizer.providers.aws import catalog
from spits_optimizer.providers.aws.clients import create_client
from spits_optimizer.simulator.scenario import format_time

MAX_DAYS = 90


def download_prices(region: str, patterns: Sequence[str], days: float, output_path: Path) -> int:
    """Write the history of the types that match `patterns`, and return the number of prices."""
    if not 0 <= days <= MAX_DAYS:
        raise UsageError(f"days must be from 0 to {MAX_DAYS}, which is all that AWS keeps.")
    if not output_path.name.endswith((".csv", ".csv.gz")):
        raise UsageError(f"{output_path} must end in .csv or .csv.gz.")
    if output_path.exists():
        raise UsageError(f"{output_path} exists, and may hold prices that AWS no longer has.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    ec2, types = create_client("ec2", region, attempts=8), set[str]()
    for pattern in patterns:
        if not (specs := catalog.describe_instance_types(ec2, [pattern])):
            raise ConfigurationError(f'"{pattern}" matches no instance type in {region}.')
        types |= {spec.type for spec in specs}
    history = catalog.get_spot_price_history(ec2, types, time.time() - days * 86400)
    if not history:
        raise ConfigurationError(f"{region} has no spot prices for those types.")
    # The Linux and the Linux (VPC) product can have a price at the same time.
    prices_by_key = {
        f"{format_time(time_changed.timestamp())},{pool.zone},{pool.type}": pool.price
        for time_changed, pool in history
    }
    lines = [f"{key},{price!r}\n" for key, price in prices_by_key.items()]
    content = "".join(["Timestamp,AvailabilityZone,InstanceType,SpotPrice\n", *lines]).encode()
    output_path.write_bytes(gzip.compress(content) if output_path.suffix == ".gz" else content)
    return len(prices_by_key)
