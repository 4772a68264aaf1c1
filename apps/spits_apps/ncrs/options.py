"""The options of a stack, with the validation that does not need the input file."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from spits import UsageError

Method = Literal["ncrs", "crs", "cmp"]
GeometrySource = Literal["auto", "coordinates", "offsets"]
Units = Literal["auto", "metres", "feet"]
StackTask = tuple[int, int, int]
"""A midpoint index, and the start and the exclusive stop of a range of samples."""

MAX_INTERVAL_US = 32_767
"""The largest sample interval that a SEG-Y revision 1 header can store."""

_CHOICES = {"method": Method, "geometry": GeometrySource, "units": Units}
_INTEGER_OPTIONS = ("window", "population", "generations")
_LIMITS = {
    "window": (1, 9999),
    "midpoint_aperture": (0, math.inf),
    "max_offset": (0, math.inf),
    "v0": (10, 100_000),
    "min_velocity": (10, 1e9),
    "max_velocity": (10, 1e9),
    "max_angle": (0, 89),
    "population": (4, 1000),
    "generations": (1, 10_000),
    "min_midpoint": (-math.inf, math.inf),
    "max_midpoint": (-math.inf, math.inf),
    "min_time": (-math.inf, math.inf),
    "max_time": (-math.inf, math.inf),
    "midpoint_spacing": (0.001, 100_000),
    "sample_interval": (1e-6, MAX_INTERVAL_US / 1e6),
}


@dataclass(frozen=True)
class StackOptions:
    """The options that `Ncrs` documents, in metres, seconds and degrees."""

    method: Method = "ncrs"
    window: int = 11
    midpoint_aperture: float | None = None
    max_offset: float | None = None
    v0: float = 2000
    min_velocity: float = 1400
    max_velocity: float = 6000
    max_angle: float = 60
    population: int = 31
    generations: int = 31
    min_midpoint: float | None = None
    max_midpoint: float | None = None
    min_time: float | None = None
    max_time: float | None = None
    geometry: GeometrySource = "auto"
    midpoint_spacing: float | None = None
    units: Units = "auto"
    sample_interval: float | None = None

    def __post_init__(self) -> None:
        for name, literal_type in _CHOICES.items():
            if (value := getattr(self, name)) not in get_args(literal_type):
                raise UsageError(f"--{name} is {value!r}; use {', '.join(get_args(literal_type))}.")
        for name in _INTEGER_OPTIONS:
            if not isinstance(value := getattr(self, name), Integral):
                raise UsageError(f"--{name} is {value!r}; it must be an integer.")
        for name, (minimum, maximum) in _LIMITS.items():
            value = getattr(self, name)
            if value is None:
                continue
            prefix = f"--{name.replace('_', '-')} is {value:g}"
            if not math.isfinite(value):
                raise UsageError(f"{prefix}; it must be a finite number.")
            if not minimum <= value <= maximum:
                allowed = f"at least {minimum:g}" if value < minimum else f"at most {maximum:g}"
                raise UsageError(f"{prefix}; it must be {allowed}.")
        if self.window % 2 != 1:
            raise UsageError(f"--window is {self.window}; it must be an odd number of samples.")
        if round((self.sample_interval or 0) * 1e6, 6) % 1:
            raise UsageError(
                f"--sample-interval is {self.sample_interval:g}; it must be a whole number of "
                "microseconds, as in the sections' headers."
            )
        for name in ("velocity", "midpoint", "time"):
            minimum, maximum = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if minimum is not None and maximum is not None and minimum > maximum:
                raise UsageError(f"--min-{name} ({minimum:g}) is above --max-{name} ({maximum:g}).")
