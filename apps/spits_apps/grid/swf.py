"""A parser for logs in the Standard Workload Format (SWF) of the Parallel Workloads Archive."""

import re
from pathlib import Path

import numpy as np

from spits.errors import UsageError
from spits_apps.grid.files import read_lines
from spits_apps.grid.model import MAX_JOBS, MAX_NODES, FloatArray, WorkloadTrace

_FIELD_COUNT = 18
_FIELD_NUMBERS = {
    "submit time": 2,
    "wait": 3,
    "run time": 4,
    "number of processors": 5,
    "number of requested processors": 8,
    "status": 11,
    "partition": 16,
    "think time": _FIELD_COUNT,  # parsed only to detect a truncated line
}
"""The 1-based numbers of the fields that are parsed."""
_PARTIAL_EXECUTION_STATUSES = (2, 3, 4)
"""They mark one execution interval of a preempted job, which also has a summary line."""
_MAX_FIELD_VALUE = 1e11
_NUMBER_PATTERN = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_PARTITION_PATTERN = r"\s*;\s*Partition:\s*(\d{1,9})\s+(\S+)"


def read_swf_log(path: Path) -> WorkloadTrace:
    """Read the jobs of an SWF log.

    Only the partition names of the header are used, because its counts are often wrong.
    """
    lines = read_lines(path)
    job_line_indices = [
        index for index, line in enumerate(lines) if line.lstrip()[:1] not in ("", ";")
    ]
    job_count = len(job_line_indices)
    if not 1 <= job_count <= MAX_JOBS:
        raise UsageError(f"{path} has {job_count:,} jobs. A log may have 1 to {MAX_JOBS:,}.")
    try:
        table = _parse_job_lines(lines, job_line_indices)
    except ValueError:
        raise _build_parse_error(path, lines, job_line_indices) from None

    def raise_if_any(is_invalid: np.typing.NDArray[np.bool_], message: str) -> None:
        if is_invalid.any():
            line_number = job_line_indices[is_invalid.argmax()] + 1
            raise UsageError(f"{path}, line {line_number}: {message}.")

    for field_name, column in zip(_FIELD_NUMBERS, table.T, strict=True):
        is_in_range = np.abs(column) < _MAX_FIELD_VALUE
        raise_if_any(~is_in_range, f"the {field_name} is not a number below {_MAX_FIELD_VALUE:g}")
    submit_times, waits, runtimes, used_widths, requested_widths, statuses, partitions, _ = table.T
    widths = np.where(used_widths > 0, used_widths, requested_widths)
    raise_if_any(widths % 1 != 0, "the number of processors is not a whole number")
    raise_if_any(widths > MAX_NODES, f"the job has more than {MAX_NODES:,} processors")
    is_partial = np.isin(statuses, _PARTIAL_EXECUTION_STATUSES)
    is_usable = (submit_times >= 0) & (runtimes >= 0) & (widths > 0) & ~is_partial
    if not is_usable.any():
        raise UsageError(f"{path}: no job has a submit time, a run time and processors.")

    row_indices = np.flatnonzero(is_usable)[np.argsort(submit_times[is_usable], kind="stable")]
    partitions = partitions[row_indices]
    partition_ids = np.unique(partitions[partitions >= 0])
    name_by_id = _parse_partition_names(lines[: job_line_indices[0]])
    return WorkloadTrace(
        submit_times=submit_times[row_indices] - submit_times[row_indices[0]],
        wait_times=waits[row_indices].clip(0),
        runtimes=runtimes[row_indices],
        widths=widths[row_indices].astype(np.int64),
        site_indices=np.where(partitions >= 0, np.searchsorted(partition_ids, partitions), -1),
        site_names=tuple(
            name_by_id.get(partition_id, f"site {partition_id:g}") for partition_id in partition_ids
        ),
        skipped_line_count=job_count - len(row_indices),
    )


def _parse_job_lines(lines: list[str], line_indices: list[int]) -> FloatArray:
    job_lines = [lines[index] for index in line_indices]
    column_indices = [field_number - 1 for field_number in _FIELD_NUMBERS.values()]
    return np.loadtxt(job_lines, comments=";", usecols=column_indices, ndmin=2)


def _find_first_invalid_line(lines: list[str], line_indices: list[int]) -> int:
    """Bisect `line_indices` for the first line that `_parse_job_lines` rejects."""
    while len(line_indices) > 1:
        middle = len(line_indices) // 2
        try:
            _parse_job_lines(lines, line_indices[:middle])
            line_indices = line_indices[middle:]
        except ValueError:
            line_indices = line_indices[:middle]
    return line_indices[0]


def _build_parse_error(path: Path, lines: list[str], line_indices: list[int]) -> UsageError:
    line_index = _find_first_invalid_line(lines, line_indices)
    location = f"{path}, line {line_index + 1}"
    values = lines[line_index].partition(";")[0].split()
    if len(values) < _FIELD_COUNT:
        return UsageError(
            f"{location}: a job has {_FIELD_COUNT} fields separated by spaces, and this line has "
            f'{len(values)}. A comment starts with ";".'
        )
    for field_name, field_number in _FIELD_NUMBERS.items():
        value = values[field_number - 1]
        if not re.fullmatch(_NUMBER_PATTERN, value):
            return UsageError(f"{location}: the {field_name}, {value[:40]!r}, is not a number.")
    return UsageError(f"{location} cannot be parsed as a job.")


def _parse_partition_names(header_lines: list[str]) -> dict[float, str]:
    name_by_id = {}
    for line in header_lines:
        match = re.match(_PARTITION_PATTERN, line, re.IGNORECASE)
        if match and match[2].isprintable():
            name_by_id[float(match[1])] = match[2][:60]
    return name_by_id
