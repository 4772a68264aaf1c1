import tomllib
from dataclasses import dataclass

import pytest

from spits import UsageError
from spits.decoding import decode
from spits_apps.simulation.distributions import AmountDistribution, DurationDistribution, create_rng


@dataclass
class DistributionSettings:
    size: AmountDistribution | None = None
    time: DurationDistribution | None = None


def read_distribution(text):
    settings = decode(DistributionSettings, tomllib.loads(text), "a.toml")
    return settings.size or settings.time


@pytest.mark.parametrize(
    ("text", "mean", "stddev"),
    [
        ("size = 3", 3, 0),
        ('time = { kind = "constant", value = "2m" }', 120, 0),
        ('size = { kind = "uniform", low = 1, high = 7 }', 4, 3**0.5),
        ('time = { kind = "exponential", mean = "1h" }', 3600, 3600),
        ('size = { kind = "normal", mean = 10, stddev = 2 }', 10, 2),
        ('size = { kind = "Log-Normal", mean = 10, stddev = 8 }', 10, 8),
        ('time = { kind = "weibull", mean = "10s", shape = 0.5 }', 10, 10 * 5**0.5),
        ('size = { kind = "pareto", mean = 10, shape = 6 }', 10, 10 / 24**0.5),
        ('time = { kind = "sample", values = ["1s", "5s"] }', 3, 2),
    ],
)
def test_samples_have_configured_mean_and_stddev(text, mean, stddev):
    distribution = read_distribution(text)
    samples = distribution.draw_samples(create_rng(0), 400_000)
    assert distribution.mean == mean and samples.min() >= 0
    assert (samples.mean(), samples.std()) == pytest.approx((mean, stddev), rel=0.02)


def test_rng_streams_differ_by_key():
    first_values = [create_rng(*key).random() for key in [(1,), (1, 0), (1, 0, 0), (0, 1), (1, 0)]]
    assert len(set(first_values)) == 4 and first_values[1] == first_values[4]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("size = -1", "size: -1 is not a number from 0"),
        ("size = nan", "not a number"),
        ("time = 5", "Write it with a unit"),
        ('size = { kind = "weibul" }', 'Did you mean "weibull"'),
        ('size = { kind = "exponential", mean = 1, shape = 2 }', "unknown key 'shape'"),
        ('size = { kind = "normal", mean = 1 }', '"stddev" is missing'),
        ('size = { kind = "pareto", mean = 1, shape = 1 }', "shape must be above 1"),
        ('size = { kind = "uniform", low = 2, high = 1 }', "low must not be above high"),
        ('size = { kind = "lognormal", mean = 0, stddev = 1 }', "more than zero"),
        ('size = { kind = "sample", values = [] }', "at least one value"),
    ],
)
def test_invalid_distribution_error_explains_cause(text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        read_distribution(text)
