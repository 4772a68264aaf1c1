"""Names of the placement strategies and tuning objectives, and parsing of strategy weights.

The CLI imports this module at startup, so it must not import NumPy or Numba.
"""

import math
from collections.abc import Mapping
from typing import Literal, get_args

from spits.decoding import format_suggestion
from spits.errors import InvalidSettingError, UnknownKeyError, UsageError

SingleStrategyName = Literal[
    "random",
    "fastest",
    "creator",
    "least-risk",
    "free-nodes",
    "least-work",
    "least-time",
    "least-width",
]
StrategyName = Literal[SingleStrategyName, "combined"]
STRATEGY_NAMES: tuple[str, ...] = get_args(SingleStrategyName)

ObjectiveName = Literal["turnaround", "wait", "wait-p95", "slowdown", "aborted", "lost"]
"""The values of `tune --measure`."""

METRIC_BY_OBJECTIVE: dict[ObjectiveName, str] = {
    "turnaround": "turnaround_hours",
    "wait": "wait_hours",
    "wait-p95": "wait_p95_hours",
    "slowdown": "slowdown",
    "aborted": "aborted",
    "lost": "lost",
}

StrategyWeights = Mapping[str, float]
"""The weight of each strategy's cost, by strategy name. An omitted strategy has weight 0."""

_MAX_WEIGHT = 1e100


def validate_weights(weights: StrategyWeights) -> StrategyWeights:
    """Return `weights`, or raise `UsageError` if a name or weight is invalid or all are 0."""
    for name, weight in weights.items():
        if name not in STRATEGY_NAMES:
            hint = (
                format_suggestion(name, STRATEGY_NAMES)
                or f" Choose from {', '.join(STRATEGY_NAMES)}."
            )
            raise UnknownKeyError(f"{name[:40]!r} is not a strategy.{hint}", name)
        if type(weight) not in (int, float) or not 0 <= weight <= _MAX_WEIGHT:
            raise InvalidSettingError(
                f"the weight of {name} must be a number from 0 to {_MAX_WEIGHT:g}.", name
            )
    if not any(weights.values()):
        raise UsageError("at least one weight must be more than zero.")
    return weights


def parse_weights(text: str) -> StrategyWeights:
    """Parse the value of `--weights`, such as `fastest=1,least-risk=2e4`."""
    weights = {}
    for term in text.split(","):
        name, _, weight_text = (part.strip() for part in term.partition("="))
        if name in weights:
            raise UsageError(f"--weights names {name} twice.")
        try:
            weights[name] = float(weight_text)
        except ValueError:
            weights[name] = math.nan  # validate_weights() reports it
    try:
        return validate_weights(weights)
    except UsageError as error:
        raise UsageError(f"--weights: {error} Write it as fastest=1,least-risk=2e4.") from None


def format_weights(weights: StrategyWeights) -> str:
    return ",".join(f"{name}={weight:g}" for name, weight in weights.items())
