"""Parses and validates a user's snapshot JSON, and encodes a plan as JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from spits.decoding import decode, encode
from spits.errors import UsageError
from spits_optimizer.config import MAX_INSTANCES
from spits_optimizer.model import (
    FleetSnapshot,
    InstanceSnapshot,
    Interruption,
    ScalingPlan,
    SpotPrice,
)

MAX_SNAPSHOT_BYTES = 16 * 2**20


def parse_snapshot(content: bytes, source: str) -> FleetSnapshot:
    """Parse `content`, or raise a UsageError whose message starts with `source`."""
    if len(content) > MAX_SNAPSHOT_BYTES:
        raise UsageError(f"{source}: a snapshot may take at most {MAX_SNAPSHOT_BYTES:,} bytes.")
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        snapshot = decode(FleetSnapshot, document, source)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not a JSON snapshot: {error}.") from None
    if message := _find_name_error(snapshot) or _find_range_error(snapshot):
        raise UsageError(f"{source}: {message}.")
    return snapshot


def encode_plan(plan: ScalingPlan) -> dict[str, Any]:
    """Return the JSON form of `plan`. Keys other than `swaps` are omitted when empty."""
    document = json.loads(json.dumps(plan, default=encode))
    for swap in document["swaps"]:
        del swap["gain"]
        if swap["spot"]:
            del swap["spot"]
    return {key: value for key, value in document.items() if value or key == "swaps"}


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"the key {_find_duplicate([key for key, _ in pairs])!r} occurs twice")
    return table


def _find_duplicate(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _iter_names(snapshot: FleetSnapshot) -> Iterator[str]:
    """Yield the names of all types, zones and pools, which policies compare as exact strings."""
    items: list[InstanceSnapshot | SpotPrice | Interruption]
    items = [*snapshot.instances, *snapshot.prices, *snapshot.interruptions]
    for item in items:
        yield from (item.type, item.zone)
    yield from (spec.type for spec in snapshot.specs)
    yield from snapshot.initial_types
    yield from snapshot.pools_in_backoff
    yield from snapshot.pools_in_cooldown
    yield from snapshot.on_demand_prices


def _find_name_error(snapshot: FleetSnapshot) -> str | None:
    for name in _iter_names(snapshot):
        if name != name.strip().lower() or not name.isprintable():
            return f"write {name!r} as AWS does, in lower case and with no spaces around it"
    if instance_id := _find_duplicate([instance.id for instance in snapshot.instances]):
        return f"the instance {instance_id!r} is listed twice"
    distinct_prices = dict.fromkeys(snapshot.prices)
    if pool := _find_duplicate([f"{price.type} in {price.zone}" for price in distinct_prices]):
        return f"{pool} has two prices. Keep the current one"
    return None


def _find_range_error(snapshot: FleetSnapshot) -> str | None:
    priced_items: list[InstanceSnapshot | SpotPrice] = [*snapshot.instances, *snapshot.prices]
    for item in priced_items:
        if not 1e-9 < item.price < 1e9:
            return f"the price of {item.type} in {item.zone} must be above zero, not {item.price}"
    for instance in snapshot.instances:
        if not all(0 <= (rate or 0) < 1e100 for rate in (instance.rate_mean, instance.rate_stddev)):
            return f"the rates of {instance.id!r} must be zero or more, or null"
    for spec in snapshot.specs:
        if spec.vcpus < 1:
            return f"specs: {spec.type} must have at least one vCPU, not {spec.vcpus}"
    progress = encode(snapshot.progress) if snapshot.progress else {}
    for key, value in (encode(snapshot) | progress | snapshot.on_demand_prices).items():
        if type(value) in (int, float) and not 0 <= value < 1e100:
            return f"{key} must be zero or more"
    if not 0 <= snapshot.missing_instance_count <= MAX_INSTANCES:
        return f"vacancies must be from 0 to {MAX_INSTANCES:,}"
    return None
