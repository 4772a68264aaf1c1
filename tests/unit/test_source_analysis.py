"""Static analysis decides whether tasks pay for reseeding the global generator of `random`."""

import pytest

from spits.bundling.source_analysis import SourceOutline


@pytest.mark.parametrize(
    "source, expected",
    [
        ("import random\nrandom.choice([1])", True),
        ("def draw():\n    import random as r\n    return r.Random(1), r.random()", True),
        ("import random\ngenerator = random.Random(1) if fixed else random", True),
        ("import random", True),
        ("from random import Random, gauss", True),
        ("from random import *", True),
        ("import random\nrandom.Random(1).random(), random.SystemRandom()", False),
        ("from random import Random", False),
        ("import numpy as np\nnp.random.default_rng(1).random()", False),
    ],
)
def test_use_of_global_random_is_detected(source, expected):
    assert SourceOutline(source.encode()).uses_global_random is expected
