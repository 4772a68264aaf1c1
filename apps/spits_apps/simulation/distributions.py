"""Distributions of non-negative values, and their TOML syntax.

A settings field of type `AmountDistribution` takes numbers. One of type `DurationDistribution`
takes durations and yields seconds:

    cpu = 0.25
    cpu = { kind = "uniform", low = 0.1, high = 0.5 }
    repair = { kind = "lognormal", mean = "20h", stddev = "50h" }
"""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spits.decoding import format_suggestion
from spits.errors import InvalidSettingError, UnknownKeyError, UsageError
from spits.units import parse_duration

PARAMETERS_BY_KIND = {
    "constant": ("value",),
    "uniform": ("low", "high"),
    "exponential": ("mean",),
    "normal": ("mean", "stddev"),
    "lognormal": ("mean", "stddev"),
    "weibull": ("mean", "shape"),
    "pareto": ("mean", "shape"),
    "sample": ("values",),
}
_MAX_VALUE = 1e15
_EXCLUSIVE_MIN_SHAPE = {"weibull": 0.1, "pareto": 1.0}


@dataclass(frozen=True)
class Distribution:
    """A distribution of non-negative values.

    `mean` and `stddev` are those of the samples, also for a lognormal distribution. For a normal
    distribution they apply before negative samples are clipped to zero.
    """

    kind: str
    mean: float
    stddev: float = 0.0
    shape: float = 0.0
    low: float = 0.0
    high: float = 0.0
    values: tuple[float, ...] = ()

    def draw_samples(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        match self.kind:
            case "constant":
                return np.full(count, self.mean)
            case "uniform":
                return rng.uniform(self.low, self.high, count)
            case "exponential":
                return rng.exponential(self.mean, count)
            case "normal":
                return np.maximum(rng.normal(self.mean, self.stddev, count), 0)
            case "lognormal":
                log_variance = math.log1p((self.stddev / self.mean) ** 2)
                log_mean = math.log(self.mean) - log_variance / 2
                return rng.lognormal(log_mean, log_variance**0.5, count)
            case "weibull":
                return rng.weibull(self.shape, count) * self.mean / math.gamma(1 + 1 / self.shape)
            case "pareto":
                return (1 + rng.pareto(self.shape, count)) * self.mean * (1 - 1 / self.shape)
            case "sample":
                return rng.choice(np.asarray(self.values), count)
        raise UsageError(f'"{self.kind}" is not a kind of distribution.')


def create_constant(value: float) -> Distribution:
    return Distribution("constant", value)


def create_exponential(mean: float) -> Distribution:
    return Distribution("exponential", mean)


def create_empirical(values: ArrayLike) -> Distribution:
    """Return the distribution in which all elements of `values` are equally likely."""
    array = np.asarray(values, np.float64)
    return Distribution("sample", float(array.mean()), values=tuple(array.tolist()))


def create_rng(*key: int) -> np.random.Generator:
    """Return an independent random stream for `key`, such as (seed, replication, purpose)."""
    return np.random.default_rng(np.random.SeedSequence(key[0], spawn_key=key[1:]))


def parse_number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= _MAX_VALUE:
        raise UsageError(f"{reprlib.repr(value)} is not a number from 0 to {_MAX_VALUE:g}.")
    return float(value)


def parse_seconds(value: Any) -> float:
    """Convert a duration such as "20h" to seconds."""
    return parse_number(parse_duration(str(value)))


def parse_distribution(parse_value: Callable[[Any], float], setting: Any) -> Distribution:
    """Parse a table with a `kind` and that kind's parameters, or a single constant value.

    `parse_value` converts every parameter except the dimensionless `shape`.
    """
    if not isinstance(setting, dict):
        return create_constant(parse_value(setting))
    kind = _parse_kind(setting)
    _validate_parameter_names(setting, kind)
    if kind == "constant":
        return create_constant(parse_value(setting["value"]))
    if kind == "sample":
        if not isinstance(setting["values"], list) or not setting["values"]:
            raise UsageError("values must be a list of at least one value.")
        return create_empirical([parse_value(value) for value in setting["values"]])

    parameters = {
        name: parse_number(setting[name]) if name == "shape" else parse_value(setting[name])
        for name in PARAMETERS_BY_KIND[kind]
    }
    if kind == "uniform":
        low, high = parameters["low"], parameters["high"]
        if low > high:
            raise UsageError(
                f"low must not be above high; got low = {setting['low']!r} and "
                f"high = {setting['high']!r}."
            )
        return Distribution(kind, (low + high) / 2, low=low, high=high)
    if parameters["mean"] < 1 / _MAX_VALUE:
        raise UsageError(f"mean must be more than zero; got {setting['mean']!r}.")
    if kind in _EXCLUSIVE_MIN_SHAPE and parameters["shape"] <= _EXCLUSIVE_MIN_SHAPE[kind]:
        raise UsageError(
            f"a {kind} distribution's shape must be above {_EXCLUSIVE_MIN_SHAPE[kind]:g}; "
            f"got {setting['shape']!r}."
        )
    return Distribution(
        kind,
        parameters["mean"],
        stddev=parameters.get("stddev", 0.0),
        shape=parameters.get("shape", 0.0),
    )


def _parse_kind(table: dict[str, Any]) -> str:
    kind = str(table.get("kind", "")).lower().replace("-", "")
    if kind not in PARAMETERS_BY_KIND:
        valid_kinds = ", ".join(PARAMETERS_BY_KIND)
        suggestion = format_suggestion(kind, PARAMETERS_BY_KIND)
        raise InvalidSettingError(f"kind must be one of {valid_kinds}.{suggestion}", "kind")
    return kind


def _validate_parameter_names(table: dict[str, Any], kind: str) -> None:
    """Raise unless `table` has exactly the parameters of `kind`."""
    expected_names = PARAMETERS_BY_KIND[kind]
    hint = f"The kind {kind} takes {' and '.join(expected_names)}."
    for name in table:
        if name not in ("kind", *expected_names):
            raise UnknownKeyError(f"unknown key {reprlib.repr(name)}. {hint}", name)
    for name in expected_names:
        if name not in table:
            raise UsageError(f'the key "{name}" is missing. {hint}')


AmountDistribution = Annotated[Distribution, partial(parse_distribution, parse_number)]
DurationDistribution = Annotated[Distribution, partial(parse_distribution, parse_seconds)]
