"""Synthetic prestack lines from straight rays at constant velocity, with analytic solutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spits_apps.ncrs.segy import TraceField
from spits_apps.ncrs.types import Float32Array, Float64Array
from spits_apps.ncrs.writer import create_segy_file


class AnalyticSolution(NamedTuple):
    """The exact parameters of an event at one midpoint, in the units of the sections."""

    time: float
    velocity: float
    angle: float
    curvature: float


@dataclass(frozen=True)
class Plane:
    depth: float
    """At x = 0."""
    dip: float
    """In degrees; positive deepens towards greater x."""

    def compute_path_length(self, source: Float64Array, receiver: Float64Array) -> Float64Array:
        """Return the distance from `receiver` to the mirror image of `source`."""
        sine, cosine = math.sin(math.radians(self.dip)), math.cos(math.radians(self.dip))
        plane_distance = self.depth * cosine + source * sine
        return np.hypot(source - 2 * plane_distance * sine - receiver, 2 * plane_distance * cosine)

    def compute_solution(self, midpoint: float, velocity: float) -> AnalyticSolution:
        dip = math.radians(self.dip)
        time = 2 * (self.depth * math.cos(dip) + midpoint * math.sin(dip)) / velocity
        return AnalyticSolution(time, velocity / math.cos(dip), self.dip, 0.0)


@dataclass(frozen=True)
class Diffractor:
    x: float
    depth: float

    def compute_path_length(self, source: Float64Array, receiver: Float64Array) -> Float64Array:
        return np.hypot(source - self.x, self.depth) + np.hypot(receiver - self.x, self.depth)

    def compute_solution(self, midpoint: float, velocity: float) -> AnalyticSolution:
        radius = math.hypot(midpoint - self.x, self.depth)
        angle = math.degrees(math.asin((midpoint - self.x) / radius))
        return AnalyticSolution(
            2 * radius / velocity, velocity * radius / self.depth, angle, 1 / radius
        )


@dataclass(frozen=True)
class Survey:
    """A line along x from zero, with the same offsets at every midpoint."""

    events: tuple[Plane | Diffractor, ...]
    midpoint_count: int = 81
    spacing: float = 25
    offsets: range = range(100, 1300, 50)
    sample_count: int = 400
    interval_seconds: float = 0.004
    velocity: float = 2000
    frequency: float = 25
    noise: float = 0.5
    """The standard deviation of the white noise, where each event's peak is 1."""
    seed: int = 0

    def generate_traces(
        self, source: Float64Array, receiver: Float64Array, rng: np.random.Generator
    ) -> Float32Array:
        """Return a trace per source and receiver pair: a Ricker wavelet per event, plus noise."""
        times = np.arange(self.sample_count) * self.interval_seconds
        traces = self.noise * rng.standard_normal((len(source), self.sample_count), np.float32)
        for event in self.events:
            arrival = event.compute_path_length(source, receiver)[:, None] / self.velocity
            phase = np.minimum((np.pi * self.frequency * (times - arrival)) ** 2, 50)
            traces += (1 - 2 * phase) * np.exp(-phase)
        return traces

    def iter_gathers(self) -> Iterator[tuple[Float64Array, Float64Array, Float32Array]]:
        """Yield each midpoint's source positions, receiver positions and traces."""
        rng, half_offset = np.random.default_rng(self.seed), np.array(self.offsets) / 2
        for midpoint in np.arange(self.midpoint_count) * self.spacing:
            source, receiver = midpoint - half_offset, midpoint + half_offset
            yield source, receiver, self.generate_traces(source, receiver, rng)

    def write_segy(self, path: Path) -> None:
        """Save the line as SEG-Y, one gather in memory at a time."""
        fold, interval_us = len(self.offsets), round(self.interval_seconds * 1e6)
        with create_segy_file(
            path,
            trace_count=self.midpoint_count * fold,
            sample_count=self.sample_count,
            interval_us=interval_us,
            fold=fold,
            is_in_feet=False,
            text_lines={1: "A synthetic line made by SPITS"},
        ) as file:
            for midpoint_index, (source, receiver, traces) in enumerate(self.iter_gathers()):
                for offset_index, offset in enumerate(self.offsets):
                    file.header[midpoint_index * fold + offset_index] = {
                        TraceField.CDP: midpoint_index + 1,
                        TraceField.TraceIdentificationCode: 1,
                        TraceField.offset: offset,
                        TraceField.SourceGroupScalar: -100,
                        TraceField.SourceX: round(source[offset_index] * 100),
                        TraceField.GroupX: round(receiver[offset_index] * 100),
                        TraceField.TRACE_SAMPLE_COUNT: self.sample_count,
                        TraceField.TRACE_SAMPLE_INTERVAL: interval_us,
                    }
                    file.trace[midpoint_index * fold + offset_index] = traces[offset_index]
