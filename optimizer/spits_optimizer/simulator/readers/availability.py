"""Reads interruption data: Spot Advisor's frequency buckets, and availability traces."""

import json
import math
from pathlib import Path
from typing import Any

from spits.errors import UsageError
from spits_optimizer.simulator.readers.table import read_bytes
from spits_optimizer.simulator.resolved_scenario import AvailabilityTrace

# The midpoint of each bucket. The last, "more than 20%", is unbounded, so 25% is assumed.
_MONTHLY_INTERRUPTION_PROBABILITIES = (0.025, 0.075, 0.125, 0.175, 0.25)
_HOURS_PER_MONTH = 730


def read_spot_advisor(path: Path, region: str | None) -> dict[str, float]:
    """Return the interruptions per instance-hour, by instance type."""
    try:
        regions = _read_json(path)["spot_advisor"]
        if region not in regions:
            raise UsageError(
                f"{path} covers {', '.join(sorted(regions))}. Choose one with `region`."
            )
        return {
            name: -math.log1p(-_MONTHLY_INTERRUPTION_PROBABILITIES[entry["r"]]) / _HOURS_PER_MONTH
            for name, entry in regions[region]["Linux"].items()
        }
    except LookupError, TypeError, AttributeError:
        raise UsageError(
            f'{path} is not Spot Advisor data, with spot_advisor[region]["Linux"][type]["r"].'
        ) from None


def read_availability_trace(path: Path) -> AvailabilityTrace:
    try:
        document = _read_json(path)
        gap_seconds, counts = float(document["metadata"]["gap_seconds"]), list(document["data"])
        if (
            1 <= gap_seconds < math.inf
            and counts
            and all(type(count) is int and count >= 0 for count in counts)
        ):
            return AvailabilityTrace(gap_seconds, counts)
    except LookupError, TypeError, ValueError:
        pass
    raise UsageError(
        f'{path} is not an availability trace, with metadata.gap_seconds of 1 or more and "data", '
        "a list of whole numbers."
    )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from None
