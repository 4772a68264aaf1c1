"""Schemas of the trace's tables, and a validating reader that streams their part files."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from spits.errors import UsageError
from spits_apps.datacenter.workload import MAX_PRIORITY

MICROSECONDS_PER_SECOND = 1e6
TASK_KEY = ("job", "index")
"""The columns that identify a task."""

_AFTER_WINDOW_TIMESTAMP = 2**63 - 1
"""Google's timestamp for an event after the end of the trace."""
_MAX_TIMESTAMP = 366 * 86400 * 10**6
_BLOCK_BYTES = 2**24
_MAX_LINE_BYTES = 2**16
_PART_NAME_PATTERN = re.compile(r"part-(\d+)-of-\d+\.csv(\.gz)?")
_GZIP_MAGIC = b"\x1f\x8b"
_UTF8_BOM = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class TraceColumnSchema:
    index: int
    dtype: type[pl.DataType] = pl.Int64
    max_value: float = 2**63 - 1
    is_optional: bool = False


@dataclass(frozen=True)
class TraceTableSchema:
    name: str
    valid_column_counts: tuple[int, ...]
    columns: dict[str, TraceColumnSchema]
    """Only the columns that are read."""


def _define_resource_column(index: int) -> TraceColumnSchema:
    return TraceColumnSchema(index, pl.Float64, max_value=10**9, is_optional=True)


TASK_EVENTS = TraceTableSchema(
    name="task_events",
    valid_column_counts=(13,),
    columns={
        "time": TraceColumnSchema(0),
        "job": TraceColumnSchema(2),
        "index": TraceColumnSchema(3),
        "event": TraceColumnSchema(5, pl.Int8, max_value=8),
        "priority": TraceColumnSchema(8, pl.Int8, max_value=MAX_PRIORITY),
        "cpu": _define_resource_column(9),
        "memory": _define_resource_column(10),
        "apart": TraceColumnSchema(12, pl.Int8, max_value=1, is_optional=True),
    },
)
MACHINE_EVENTS = TraceTableSchema(
    name="machine_events",
    valid_column_counts=(6,),
    columns={
        "time": TraceColumnSchema(0),
        "machine": TraceColumnSchema(1),
        "event": TraceColumnSchema(2, pl.Int8, max_value=2),
        "cpu": _define_resource_column(4),
        "memory": _define_resource_column(5),
    },
)
TASK_USAGE = TraceTableSchema(
    name="task_usage",
    valid_column_counts=(19, 20),
    columns={
        "time": TraceColumnSchema(0),
        "end": TraceColumnSchema(1),
        "job": TraceColumnSchema(2),
        "index": TraceColumnSchema(3),
        "cpu": _define_resource_column(5),
        "memory": _define_resource_column(6),
    },
)
TASK_CONSTRAINTS = TraceTableSchema(
    name="task_constraints",
    valid_column_counts=(6,),
    columns={
        "time": TraceColumnSchema(0),
        "job": TraceColumnSchema(1),
        "index": TraceColumnSchema(2),
        "operator": TraceColumnSchema(3, pl.Int8, max_value=3),
        "attribute": TraceColumnSchema(4, pl.String),
        "value": TraceColumnSchema(5, pl.String, is_optional=True),
    },
)
MACHINE_ATTRIBUTES = TraceTableSchema(
    name="machine_attributes",
    valid_column_counts=(5,),
    columns={
        "time": TraceColumnSchema(0),
        "machine": TraceColumnSchema(1),
        "attribute": TraceColumnSchema(2, pl.String),
        "value": TraceColumnSchema(3, pl.String, is_optional=True),
        "deleted": TraceColumnSchema(4, pl.Int8, max_value=1),
    },
)


def list_part_files(trace_directory: Path, table: TraceTableSchema) -> list[Path]:
    """Return the part files of `table` in order, or an empty list if the table is absent.

    Raises `UsageError` unless they are numbered consecutively from 0.
    """
    table_directory = trace_directory / table.name
    paths_by_index: dict[int, Path] = {}
    for path in sorted(table_directory.glob("part-*")):
        name_match = _PART_NAME_PATTERN.fullmatch(path.name)
        if not name_match:
            raise UsageError(
                f"{path} is not named like part-00000-of-00500.csv.gz. If it is an unfinished "
                "download, finish it or remove it."
            )
        first_path = paths_by_index.setdefault(int(name_match[1]), path)
        if first_path != path:
            raise UsageError(f"{first_path} and {path.name} are the same part. Remove one.")
    if not paths_by_index:
        ignored_path = min(table_directory.glob("**/[!.]*.csv*"), default=None)
        if ignored_path:
            raise UsageError(
                f"{ignored_path} would not be read. Put the table's parts in {table_directory}, "
                "named like part-00000-of-00500.csv.gz."
            )
    for expected_index, index in enumerate(sorted(paths_by_index)):
        if index != expected_index:
            raise UsageError(
                f"{table_directory}: part-{expected_index:05} is missing, but "
                f"{paths_by_index[index].name} exists. Download it, or remove the parts after it."
            )
    return [paths_by_index[index] for index in sorted(paths_by_index)]


def read_blocks(paths: list[Path], table: TraceTableSchema) -> Iterator[pl.DataFrame]:
    """Yield non-empty blocks of rows in file order, with the extra columns `path` and `line`.

    Rows for events after the end of the trace are dropped.
    """
    time = pl.col("time")
    previous_timestamp = 0
    for path in paths:
        line_number = 1
        for chunk in _read_chunks(path):
            rows = _parse_chunk(chunk, table, path, line_number)
            line_number += chunk.count(b"\n")
            rows = rows.filter(time != _AFTER_WINDOW_TIMESTAMP)
            reject_rows(rows, time > _MAX_TIMESTAMP, "time", "is more than a year of microseconds")
            if table is TASK_EVENTS:
                is_unsorted = time < time.shift(fill_value=previous_timestamp)
                reject_rows(rows, is_unsorted, "time", "is earlier than that of the previous row")
            if rows.height:
                previous_timestamp = rows["time"][-1]
                yield rows


def reject_rows(rows: pl.DataFrame, is_invalid: pl.Expr, column_name: str, reason: str) -> None:
    """Raise `UsageError` with the file, line and value of the first invalid row, if any."""
    invalid_rows = rows.filter(is_invalid)
    if invalid_rows.is_empty():
        return
    row = invalid_rows.row(0, named=True)
    value = row[column_name]
    subject = column_name if value in (None, "") else f"{column_name} {str(value)[:40]!r}"
    raise UsageError(f"{row['path']}, line {row['line']:,}: the {subject} {reason}.")


def _read_chunks(path: Path) -> Iterator[bytes]:
    """Yield the decompressed content of `path` in chunks of whole lines."""
    with path.open("rb") as raw_file:
        magic = raw_file.peek(2)[:2]
        if not magic:
            raise UsageError(f"{path} is empty. Download it again.")
        # A browser may decompress a download and keep its .gz suffix.
        file = gzip.GzipFile(fileobj=raw_file) if magic == _GZIP_MAGIC else raw_file
        try:
            while chunk := file.read(_BLOCK_BYTES) + file.readline(_MAX_LINE_BYTES):
                yield chunk.removeprefix(_UTF8_BOM)
        except EOFError:
            raise UsageError(f"{path} is truncated. Download it again.") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UsageError(f"{path} is corrupt ({error}). Download it again.") from None


def _parse_chunk(
    chunk: bytes, table: TraceTableSchema, path: Path, first_line_number: int
) -> pl.DataFrame:
    try:
        lines = pl.read_lines(chunk, name="text").with_row_index("line", first_line_number)
    except pl.exceptions.PolarsError, OSError:
        raise UsageError(f"{path} is neither UTF-8 text nor gzip. Download it again.") from None
    rows = lines.filter(pl.col("text").str.contains(r"[^\s,]")).select(
        "line",
        path=pl.lit(str(path), pl.Categorical),
        cells=pl.col("text").str.split(","),
    )
    rows = rows.with_columns(pl.col("cells").list.len().alias("number of columns"))
    valid_counts = " or ".join(map(str, table.valid_column_counts))
    reject_rows(
        rows,
        ~pl.col("number of columns").is_in(table.valid_column_counts),
        "number of columns",
        f"is not {valid_counts}, the number of comma-separated columns in {table.name}",
    )
    columns = [_parse_column(rows, name, column) for name, column in table.columns.items()]
    return rows.select("path", "line", *columns)


def _parse_column(rows: pl.DataFrame, name: str, column: TraceColumnSchema) -> pl.Series:
    text = pl.col(name)
    cells = rows.select("path", "line", pl.col("cells").list.get(column.index).alias(name))
    cells = cells.with_columns(text.str.strip_chars(' \t"'))
    if not column.is_optional:
        reject_rows(cells, text == "", name, "is missing")
    cells = cells.with_columns(parsed=text.cast(column.dtype, strict=False))
    if column.dtype is not pl.String:
        is_in_range = pl.col("parsed").is_between(0, column.max_value).fill_null(False)
        type_name = "number" if column.dtype is pl.Float64 else "whole number"
        reason = f"is not a {type_name} from 0 to {column.max_value:,}"
        reject_rows(cells, (text != "") & ~is_in_range, name, reason)
    return cells["parsed"].alias(name)
