"""Creation of SEG-Y revision 1 files, and of the headers of stacked traces."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from spits_apps.ncrs.formats import IEEE_FLOAT
from spits_apps.ncrs.line import SeismicLine
from spits_apps.ncrs.reader import TIME_SCALARS, apply_scalar
from spits_apps.ncrs.segy import BinField, TraceField, segyio

MAX_SAMPLES = 32_767


def create_segy_file(
    path: Path,
    *,
    trace_count: int,
    sample_count: int,
    interval_us: int,
    fold: int,
    is_in_feet: bool,
    text_lines: Mapping[int, str],
) -> Any:
    """Create and return an open segyio file that contains only its file headers.

    `text_lines` maps line numbers of the text header to their content.
    """
    spec = segyio.spec()
    spec.format, spec.tracecount, spec.samples = IEEE_FLOAT, trace_count, range(sample_count)
    file = segyio.create(str(path), spec)
    # segyio's default text header contains the date, which would make the output irreproducible.
    file.text[0] = segyio.create_text_header(text_lines)
    file.bin = {
        BinField.Interval: interval_us,
        BinField.IntervalOriginal: interval_us,
        BinField.Traces: fold,
        BinField.AuxTraces: 0,
        BinField.MeasurementSystem: 2 if is_in_feet else 1,
        BinField.SEGYRevision: 1,
        BinField.TraceFlag: 1,
    }
    return file


def encode_delay(line: SeismicLine, sample: int) -> tuple[int, int] | None:
    """Return the delay and time scalar fields of a trace that starts at `sample`.

    Returns None if no pair of values represents that time exactly.
    """
    delay_ms = line.start_ms + sample * line.interval_us / 1000
    for scalar in TIME_SCALARS:
        header_value = round(delay_ms / float(apply_scalar(1, scalar)))
        if (
            -(2**15) <= header_value < 2**15
            and abs(apply_scalar(header_value, scalar) - delay_ms) < 1e-6
        ):
            return header_value, scalar
    return None


def build_stacked_header(
    line: SeismicLine, midpoint: int, samples: range, row: int
) -> dict[int, int]:
    delay, time_scalar = encode_delay(line, samples.start) or (0, 0)
    max_coordinate = max(np.abs(line.map_point[[0, -1]]).max(), abs(line.map_point[midpoint]))
    scalar = next(
        candidate
        for candidate in (-100, -10, 1, 100, 10_000, 32_767)
        if max_coordinate < apply_scalar(2**31 - 1, candidate)
    )
    point = line.map_point[midpoint] / apply_scalar(1, scalar)
    x_fields = (TraceField.CDP_X, TraceField.SourceX, TraceField.GroupX)
    y_fields = (TraceField.CDP_Y, TraceField.SourceY, TraceField.GroupY)
    return {
        **dict.fromkeys(x_fields, round(point.real)),
        **dict.fromkeys(y_fields, round(point.imag)),
        TraceField.TRACE_SEQUENCE_LINE: row + 1,
        TraceField.TRACE_SEQUENCE_FILE: row + 1,
        TraceField.SourceGroupScalar: scalar,
        TraceField.CoordinateUnits: 1,
        TraceField.CDP: int(line.cdp[midpoint]),
        TraceField.CDP_TRACE: 1,
        TraceField.TraceIdentificationCode: 1,
        TraceField.DelayRecordingTime: delay,
        TraceField.ScalarTraceHeader: time_scalar,
        TraceField.TRACE_SAMPLE_COUNT: len(samples),
        TraceField.TRACE_SAMPLE_INTERVAL: line.interval_us,
    }
