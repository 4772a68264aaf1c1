"""Parsing of times to failure and to repair: a mean, a named distribution, or a CSV column."""

import csv
import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from spits.decoding import Duration, decode, format_suggestion, resolve_setting_path
from spits.errors import InvalidSettingError, UsageError
from spits_apps.grid.files import read_lines
from spits_apps.simulation import distributions
from spits_apps.simulation.distributions import Distribution

_CSV_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINE_COUNT = 30
_MIN_MEAN_SECONDS = 1e-3


@dataclass(frozen=True)
class SampleFileSettings:
    """A reference to a CSV column of observed durations. The fields are settings keys."""

    file: str
    column: str
    unit: Duration
    kind: str = "sample"


def parse_duration_setting(value: Any) -> Distribution | SampleFileSettings:
    """Parse the TOML value of `mtbf` or `mttr`. A bare duration is an exponential's mean."""
    if not isinstance(value, dict):
        return _validate_mean(distributions.create_exponential(distributions.parse_seconds(value)))
    if "file" not in value:
        return _validate_mean(distributions.parse_distribution(distributions.parse_seconds, value))
    sample_file = decode(SampleFileSettings, value)
    if sample_file.kind.lower() != "sample":
        raise InvalidSettingError('only the kind "sample" takes a file.', "kind")
    return sample_file


DurationSetting = Annotated[Distribution | SampleFileSettings, parse_duration_setting]


def load_distribution(
    setting: Distribution | SampleFileSettings, base_directory: Path
) -> Distribution:
    """Return the distribution of `setting`. A sample file is relative to `base_directory`."""
    if isinstance(setting, Distribution):
        return setting
    path = resolve_setting_path(base_directory, setting.file)
    durations = [value * setting.unit for value in read_csv_column(path, setting.column)]
    return _validate_mean(distributions.create_empirical(durations), error_prefix=f"{path}: ")


def parse_duration_option(flag: str, text: str) -> Distribution:
    """Parse the value of `--mtbf` or `--mttr`: a mean, or a TOML inline table as in a grid file."""
    try:
        is_inline_table = text.lstrip().startswith("{")
        value = tomllib.loads(f"x = {text}")["x"] if is_inline_table else text
        return load_distribution(parse_duration_setting(value), Path())
    except tomllib.TOMLDecodeError, RecursionError:
        example = '\'{kind = "weibull", mean = "20h", shape = 0.7}\''
        raise UsageError(f"{flag}: write a distribution as {example}.") from None
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


def read_csv_column(path: Path, column_name: str) -> list[float]:
    """Return the non-negative numbers of a column, skipping empty cells and repeated headers."""
    lines = read_lines(path)
    header_line_number, delimiter, headers = _find_header_row(path, lines, column_name)
    column_index = headers.index(_normalize_header(column_name))
    reader = csv.reader(lines[header_line_number:], delimiter=delimiter, skipinitialspace=True)
    values = []
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(headers) :]):
                raise ValueError("the row has more cells than the header; quote any commas")
            cell = row[column_index].strip() if column_index < len(row) else ""
            if cell and _normalize_header(cell) != headers[column_index]:
                values.append(_parse_cell(cell))
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path}, line {header_line_number + reader.line_num}: {error}.") from None
    if not values:
        raise UsageError(f"{path} has no values in column {column_name!r}.")
    return values


def _find_header_row(path: Path, lines: list[str], column_name: str) -> tuple[int, str, list[str]]:
    """Return the header's 1-based line number, its delimiter and its normalized column names."""
    expected_header = _normalize_header(column_name)
    candidate_headers = []
    for line_number, line in enumerate(lines[:_HEADER_SEARCH_LINE_COUNT], start=1):
        for delimiter in _CSV_DELIMITERS:
            row = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            headers = [_normalize_header(cell) for cell in row]
            if headers.count(expected_header) > 1:
                raise UsageError(
                    f"{path}, line {line_number}: two columns are named {column_name!r}."
                )
            if expected_header in headers:
                return line_number, delimiter, headers
            candidate_headers += headers
    hint = format_suggestion(column_name, candidate_headers)
    raise UsageError(f"{path} has no column named {column_name!r}.{hint}")


def _normalize_header(header: str) -> str:
    return " ".join(header.lower().replace("_", " ").split())


def _parse_cell(cell: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e12:
        raise ValueError(
            f"{cell[:40]!r} is not a duration. Write a non-negative number, such as 1234.5"
        )
    return value


def _validate_mean(distribution: Distribution, error_prefix: str = "") -> Distribution:
    if not _MIN_MEAN_SECONDS <= distribution.mean < math.inf:
        raise UsageError(
            f"{error_prefix}the mean duration must be at least 1ms; got {distribution.mean:g}s."
        )
    return distribution
