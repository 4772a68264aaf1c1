"""Division of a line into tasks, and selection of the traces that each task reads."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spits import UsageError
from spits_apps.ncrs.gather import BLOCK_SIZE, Gather, build_gather, get_row_stride
from spits_apps.ncrs.geometry import are_offsets_distinct
from spits_apps.ncrs.line import SeismicLine
from spits_apps.ncrs.options import Method, StackOptions, StackTask
from spits_apps.ncrs.reader import read_traces
from spits_apps.ncrs.types import Int64Array
from spits_apps.ncrs.writer import MAX_SAMPLES, encode_delay

# Traces times candidates in a task: under a second's work on a core with AVX2.
_TARGET_EVALUATIONS_PER_TASK = 3e8
_MIN_TASK_SAMPLES = 32
_MAX_GATHER_BYTES = 2**30


class TaskPlan:
    """The tasks of one stack, which depend only on the input file and the options."""

    def __init__(self, line: SeismicLine, options: StackOptions) -> None:
        self.line, self.options = line, options
        self.notes = list(line.notes)
        self.midpoints = _select_midpoints(line, options)
        self.samples = _select_samples(line, options)

        spacing = float(np.median(np.diff(line.position))) if len(line.position) > 1 else 0.0
        if options.method != "cmp" and spacing and not line.has_positions:
            raise UsageError(
                "no header locates its midpoints; set the metres from one cdp number "
                "to the next with --midpoint-spacing, or use --method cmp."
            )
        aperture = 0.0 if options.method == "cmp" else options.midpoint_aperture
        self.aperture = round(min(10 * spacing, 200.0), 3) if aperture is None else aperture
        # Rounded coordinates must not push a midpoint on the aperture's edge out of it.
        radius = self.aperture + min(0.05 * spacing, 0.05 * self.aperture)
        self.aperture_start = np.searchsorted(line.position, line.position - radius, "left")
        self.aperture_stop = np.searchsorted(line.position, line.position + radius, "right")
        self.method: Method = options.method
        if options.method != "cmp" and (self.aperture_stop - self.aperture_start == 1).all():
            self.method = "cmp"
            self.notes.append(
                "No aperture holds a second midpoint, so angle and curvature cannot be measured; "
                "the method was cmp."
            )

        trace_counts = line.first_trace[self.aperture_stop] - line.first_trace[self.aperture_start]
        trace_counts = trace_counts[self.midpoints]
        self._validate_window_and_gather_size(int(trace_counts.max()))
        block_count = math.ceil(options.window / BLOCK_SIZE)
        cost_per_sample = trace_counts * options.population * options.generations * block_count
        max_task_samples = np.maximum(
            _TARGET_EVALUATIONS_PER_TASK / np.maximum(cost_per_sample, 1), _MIN_TASK_SAMPLES
        )
        task_counts = np.ceil(len(self.samples) / max_task_samples)
        self._task_counts: Int64Array = task_counts.astype(np.int64)

    def __len__(self) -> int:
        return int(self._task_counts.sum())

    def __iter__(self) -> Iterator[StackTask]:
        start, sample_count = self.samples.start, len(self.samples)
        for midpoint, task_count in zip(self.midpoints, self._task_counts.tolist(), strict=True):
            for index in range(task_count):
                yield (
                    midpoint,
                    start + sample_count * index // task_count,
                    start + sample_count * (index + 1) // task_count,
                )

    def load_gather(self, path: Path, midpoint: int) -> tuple[Gather, Method] | None:
        """Return the live traces in the aperture of `midpoint`, and the method they support.

        Returns None if they have fewer than two distinct offsets.
        """
        line = self.line
        start_bin, stop_bin = self.aperture_start[midpoint], self.aperture_stop[midpoint]
        rows = np.arange(line.first_trace[start_bin], line.first_trace[stop_bin])
        bins = np.repeat(
            np.arange(start_bin, stop_bin), np.diff(line.first_trace[start_bin : stop_bin + 1])
        )
        traces = read_traces(path, line.file_format, line.trace_index[rows], line.is_weighted)
        # An all-zero trace is dead even if its header is not marked, and must not bias the mean.
        is_live = traces.any(axis=1)
        if not is_live.all():
            traces, rows, bins = traces[is_live], rows[is_live], bins[is_live]
        half_offset = line.half_offset[rows]
        if not len(rows) or not are_offsets_distinct(half_offset.min(), half_offset.max()):
            return None
        distance = line.position[bins] - line.position[midpoint] + line.bin_distance[rows]
        delay = line.lag_samples[rows].astype(np.float64) + line.delay_samples
        gather = build_gather(traces, distance, half_offset, delay, self.options.window)
        return gather, "cmp" if (bins == midpoint).all() else self.method

    def describe_settings(self) -> list[str]:
        """Return the settings as lines for a SEG-Y text header."""
        options = self.options
        return [
            f"SPITS, method {self.method}, window {options.window} samples, v0 {options.v0:g} m/s",
            f"Midpoint aperture {self.aperture:g} m, offsets up to "
            f"{2 * self.line.half_offset.max():g} m",
            f"Velocity {options.min_velocity:g} to {options.max_velocity:g} m/s, "
            f"angle within {options.max_angle:g} degrees",
            f"Population {options.population}, {options.generations} generations",
            "Zero in every section: nothing was measured there",
            "CDP number in bytes 21-24, CDP x in 181-184, CDP y in 185-188",
        ]

    def _validate_window_and_gather_size(self, trace_count: int) -> None:
        window, sample_count = self.options.window, self.line.file_format.sample_count
        if window > sample_count:
            raise UsageError(
                f"--window {window} is longer than its traces of {sample_count} samples."
            )
        size_bytes = 4 * trace_count * get_row_stride(sample_count, window)
        if size_bytes > _MAX_GATHER_BYTES:
            raise UsageError(
                f"an aperture would hold {trace_count:,} traces, {size_bytes / 2**30:.1f} GiB "
                "where the limit is 1 GiB; lower --midpoint-aperture or --max-offset."
            )


def _resolve_open_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return -math.inf if low is None else low, math.inf if high is None else high


def _select_midpoints(line: SeismicLine, options: StackOptions) -> range:
    low, high = _resolve_open_bounds(options.min_midpoint, options.max_midpoint)
    start, stop = np.searchsorted(line.position, [low - 1e-4, high + 1e-4])
    if start == stop:
        raise UsageError(
            "no midpoint lies between --min-midpoint and --max-midpoint; midpoints range from "
            f"{line.position[0]:.10g} to {line.position[-1]:.10g}."
        )
    return range(start, stop)


def _select_samples(line: SeismicLine, options: StackOptions) -> range:
    """Return the samples to output, where sample 0 is at the earliest recording delay."""
    low, high = _resolve_open_bounds(options.min_time, options.max_time)
    start_seconds = line.start_ms / 1000
    sample_count = line.file_format.sample_count + math.ceil(line.lag_samples.max())
    min_sample = (low - start_seconds) / line.interval_seconds - 1e-6
    max_sample = (high - start_seconds) / line.interval_seconds + 1e-6
    start = math.ceil(np.clip(min_sample, 0, sample_count))
    stop = math.floor(np.clip(max_sample, -1, sample_count - 1)) + 1
    if start >= stop:
        end_seconds = start_seconds + (sample_count - 1) * line.interval_seconds
        raise UsageError(
            "no sample lies between --min-time and --max-time; sample times range from "
            f"{start_seconds:g} to {end_seconds:g} seconds."
        )
    # Start at a time that the delay field of a trace header can represent exactly.
    while encode_delay(line, start) is None:
        start -= 1
    if stop - start > MAX_SAMPLES:
        raise UsageError(
            f"its sections would have {stop - start:,} samples where the limit is "
            f"{MAX_SAMPLES:,}; narrow them with --min-time and --max-time."
        )
    return range(start, stop)
