"""Command-line options and range validation that both simulators use.

Commands import this module at start-up, so it must not import a slow package.
"""

import reprlib
from collections.abc import Callable
from typing import Annotated, Any

from cyclopts import Parameter

import spits
from spits.errors import UsageError

MAX_REPLICATIONS = 10_000

OutputDirectoryOption = Annotated[
    spits.Output | None,
    Parameter(
        alias="-o", metavar="DIR", help="Output directory for the JSON report, tables and charts."
    ),
]
ReplicationsOption = Annotated[int, Parameter(help="Number of independent replications.")]
SeedOption = Annotated[int, Parameter(help="Random seed. The same seed gives the same results.")]


def validate_replication_options(replications: int, seed: int) -> None:
    validate_option_range("--replications", replications, 1, MAX_REPLICATIONS)
    if seed < 0:
        raise UsageError(f"--seed must not be negative; got {seed}.")


def validate_option_range(option: str, value: int | None, min_value: int, max_value: int) -> None:
    """Raise `UsageError` if `value` is set and is outside the inclusive range."""
    if value is not None and not min_value <= value <= max_value:
        raise UsageError(f"{option} must be from {min_value:,} to {max_value:,}; got {value:,}.")


def make_range_validator(
    min_value: float, max_value: float, integer: bool = False
) -> Callable[[Any], float]:
    """Return a parser, for an `Annotated` settings field, of a number in the inclusive range."""
    if integer:
        allowed_types: tuple[type, ...] = (int,)
        expected = f"a whole number from {min_value:,} to {max_value:,}"
    else:
        allowed_types = (int, float)
        expected = f"a number from {min_value:g} to {max_value:g}"

    def parse_value(value: Any) -> float:
        if type(value) not in allowed_types or not min_value <= value <= max_value:
            hint = " Write a number without quotes." if isinstance(value, str) else ""
            raise UsageError(f"{reprlib.repr(value)} is not {expected}.{hint}")
        return int(value) if integer else float(value)

    return parse_value
