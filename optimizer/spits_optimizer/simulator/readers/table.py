"""Reads delimited text tables by column heading, in any column order, case and separator."""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import polars as pl

from spits.errors import UsageError
from spits_optimizer.simulator.readers.timestamps import TimestampError, parse_timestamps

MAX_FILE_BYTES = 2**30
LINE_COLUMN = "line"

ColumnHeadings = Mapping[str, Sequence[str]]
"""The accepted headings of each column name, in order of preference."""

_SEPARATORS = ("\t", ",", ";", "|")
_MAX_HEADER_SEARCH_LINES = 30
_MISSING_VALUES = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")
_IGNORED_ROW_PATTERN = "^(#|NEXTTOKEN$)"
_ERROR_CELL_PATTERN = r"^#(N/A|[A-Z/0]+[!?])$"
_DOT_THOUSANDS_PATTERN = r"^[1-9]\d{0,2}\.\d{3}$"
_COMMA_THOUSANDS_PATTERN = r"^[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size until it is read.
            is_within_limit = path.stat().st_size <= MAX_FILE_BYTES
            if is_within_limit and len(content := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                return content
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None
    raise UsageError(f"{path} is past the limit of {MAX_FILE_BYTES:,} bytes. Filter it.")


def read_lines(path: Path, content: bytes, max_lines: int | None = None) -> list[str]:
    try:
        lines: list[str] = pl.read_lines(content, n_rows=max_lines).to_series().to_list()
    except pl.exceptions.PolarsError, OSError:
        raise _build_encoding_error(path) from None
    if not any(line.strip() for line in lines):
        raise UsageError(f"{path} is empty.")
    if "\0" in lines[0]:
        raise _build_encoding_error(path)
    return [lines[0].removeprefix("\ufeff"), *lines[1:]]


class TextTable:
    """A table of trimmed text cells, null where missing, with each row's line number."""

    def __init__(
        self, path: Path, frame: pl.DataFrame, row_label: str = "line", separator: str = ""
    ) -> None:
        self.path = path
        self._row_label, self._separator = row_label, separator
        cells = pl.exclude(LINE_COLUMN).str.strip_chars()
        frame = frame.with_columns(
            pl.when(~cells.str.to_lowercase().is_in(_MISSING_VALUES)).then(cells)
        )
        self.frame = frame.filter(pl.any_horizontal(pl.exclude(LINE_COLUMN).is_not_null()))

    def __contains__(self, column: str) -> bool:
        return column in self.frame.columns

    def filter_rows(self, predicate: pl.Expr) -> None:
        self.frame = self.frame.filter(predicate)

    def require_values(self, *columns: str) -> None:
        for column in columns:
            self.reject_rows(pl.col(column).is_null(), column, "is missing")

    def reject_rows(self, predicate: pl.Expr, column: str, message: str) -> None:
        """Raise UsageError for the first row that satisfies `predicate`, quoting its `column`."""
        first_match = self.frame.filter(predicate).head(1)
        if first_match.height:
            cell = first_match[column][0]
            quoted_cell = "" if cell is None else f" {str(cell)[:60]!r}"
            location = f"{self.path}, {self._row_label} {first_match[LINE_COLUMN][0]}"
            raise UsageError(f"{location}: the {column}{quoted_cell} {message}.")

    def lowercase_column(self, column: str) -> None:
        self.frame = self.frame.with_columns(pl.col(column).str.to_lowercase())

    def parse_names(self, column: str) -> None:
        self.require_values(column)
        self.lowercase_column(column)
        self.reject_rows(
            ~pl.col(column).str.contains(r"^[a-z0-9._-]+$"), column, "is not a valid name"
        )

    def parse_positive_numbers(self, column: str) -> None:
        """Parse `column`, inferring from all its cells whether a comma is the decimal mark."""
        text = pl.col(column).str.replace_all(r"^(US)?\$|USD$|\$$|[\s'\x{2019}]", "")
        cells = self.frame.select(text).to_series().drop_nulls()
        dot_cells, comma_cells = (
            cells.filter(cells.str.contains(mark, literal=True)) for mark in ".,"
        )
        has_dots = len(dot_cells) > 0
        # Spreadsheets save semicolons where the decimal mark is a comma, and 1.234 is 1234.
        if (
            self._separator == ";"
            and not len(comma_cells)
            and dot_cells.str.contains(_DOT_THOUSANDS_PATTERN).all()
        ):
            message = "may have a decimal point or a thousands mark; write it as 1.2340 or as 1234"
            self.reject_rows(text.str.contains(".", literal=True), column, message)
        if comma_cells.str.contains(r"\.\d{3},\d+$").any():
            text = text.str.replace_all(r"\.(\d{3})", "${1}").str.replace(",", ".", literal=True)
        elif comma_cells.str.contains(_COMMA_THOUSANDS_PATTERN).all():
            if not (has_dots or comma_cells.str.contains(",.*,").any()):
                message = "may have a decimal comma or a thousands mark; write it with neither"
                self.reject_rows(text.str.contains(",", literal=True), column, message)
            text = text.str.replace_all(",", "", literal=True)
        elif not has_dots:
            text = text.str.replace(",", ".", literal=True)
        number = text.cast(pl.Float64, strict=False)
        is_valid = (number > 0) & (number < 1e100)
        self.reject_rows(
            text.is_not_null() & ~is_valid.fill_null(False), column, "is not a number above 0"
        )
        self.frame = self.frame.with_columns(number)

    def parse_times(self, column: str, allow_serial_numbers: bool = False) -> None:
        """Parse `column` as Unix seconds. A time without an offset is UTC, as in AWS's output."""
        try:
            parsed = parse_timestamps(self.frame[column], allow_serial_numbers)
        except TimestampError as error:
            self.reject_rows(pl.col(column) == error.text, column, str(error))
            raise
        seconds = pl.col(column).replace_strict(
            parsed["text"], parsed["time"], default=None, return_dtype=pl.Float64
        )
        self.frame = self.frame.with_columns(seconds)

    def reject_conflicts(self, keys: Sequence[str], column: str, key_description: str) -> None:
        is_conflicting = pl.col(column) != pl.col(column).first().over(keys)
        self.reject_rows(
            is_conflicting, column, f"differs from an earlier one for the same {key_description}"
        )


def read_table(
    path: Path,
    columns: ColumnHeadings,
    required: Sequence[str],
    content: bytes | None = None,
    infer_columns: Callable[[list[str]], dict[str, int]] | None = None,
) -> TextTable:
    """Read `columns` from `path`, or from its `content` if that has already been read.

    `infer_columns` derives column indices from the cells of one row, for a file without headings.
    """
    content = read_bytes(path) if content is None else content
    lines = read_lines(path, content, _MAX_HEADER_SEARCH_LINES)
    if "\r" in lines[0]:  # Excel's "Macintosh" CSV
        content = "\n".join(read_lines(path, content)).replace("\r", "\n").encode()
        lines = read_lines(path, content, _MAX_HEADER_SEARCH_LINES)
    rows = [
        (line_index, separator, next(csv.reader([line[:10_000]], delimiter=separator), []))
        for line_index, line in enumerate(lines)
        for separator in _SEPARATORS
        if "\r" not in line
    ]
    best_match: dict[str, int] = {}
    for line_index, separator, cells in rows:
        if set(required) <= (column_indices := match_headings(path, cells, columns)).keys():
            next_cells = next(
                (
                    row_cells
                    for row_index, row_separator, row_cells in rows
                    if row_index > line_index and row_separator == separator and row_cells
                ),
                [],
            )
            for name, index in (infer_columns(next_cells) if infer_columns else {}).items():
                if index not in column_indices.values():  # Its heading is not recognized.
                    column_indices.setdefault(name, index)
            return _parse_rows(
                path, content, column_indices, line_index, separator, cells, has_header=True
            )
        best_match = max(best_match, column_indices, key=len)
    for _, separator, cells in rows:
        if (
            infer_columns
            and len(best_match) < 2
            and set(required) <= (column_indices := infer_columns(cells)).keys()
        ):
            # Start at the first row of that shape, so that an invalid row is reported.
            line_index = next(
                row_index
                for row_index, row_separator, row_cells in rows
                if row_separator == separator and len(row_cells) == len(cells)
            )
            return _parse_rows(
                path, content, column_indices, line_index, separator, cells, has_header=False
            )
    missing_column = next(name for name in required if name not in best_match)
    raise UsageError(
        f"{path} has no column for the {missing_column}. Head it {columns[missing_column][0]}."
    )


def match_headings(path: Path, cells: list[str], columns: ColumnHeadings) -> dict[str, int]:
    """Return the index in `cells` of each column whose heading occurs there."""
    normalized_cells, column_indices = [_normalize_heading(cell) for cell in cells], {}
    for name, headings in columns.items():
        if heading := next(
            (
                candidate
                for candidate in headings
                if _normalize_heading(candidate) in normalized_cells
            ),
            None,
        ):
            if normalized_cells.count(_normalize_heading(heading)) > 1:
                raise UsageError(f"{path} has two columns headed {heading}. Remove one.")
            column_indices[name] = normalized_cells.index(_normalize_heading(heading))
    return column_indices


def _normalize_heading(heading: str) -> str:
    return re.sub(r"\((usd|\$|gib|utc)[^)]*\)|[^a-z0-9]", "", heading.lower())


def _parse_rows(
    path: Path,
    content: bytes,
    column_indices: dict[str, int],
    first_line_index: int,
    separator: str,
    first_cells: list[str],
    has_header: bool,
) -> TextTable:
    """Parse the table whose first line, at zero-based `first_line_index`, has `first_cells`."""
    column_count, skipped_line_count = len(first_cells), first_line_index + has_header
    try:
        frame = pl.read_csv(
            content,
            has_header=False,
            separator=separator,
            skip_lines=skipped_line_count,
            schema={str(index): pl.String for index in range(column_count + 1)},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            encoding="utf8-lossy",
        )
    except (pl.exceptions.PolarsError, OSError) as error:
        raise UsageError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None
    frame = frame.with_row_index(LINE_COLUMN, skipped_line_count + 1)
    is_ignored = pl.col("0").str.contains(_IGNORED_ROW_PATTERN) & ~pl.col("0").str.contains(
        _ERROR_CELL_PATTERN
    )
    frame = frame.filter(~is_ignored.fill_null(False))
    if has_header:  # Concatenated files repeat the header.
        equals_heading = (
            pl.col(str(index)) == first_cells[index] for index in column_indices.values()
        )
        frame = frame.filter(~pl.all_horizontal(equals_heading).fill_null(False))
    selected_columns = (pl.col(str(index)).alias(name) for name, index in column_indices.items())
    frame = frame.select(
        LINE_COLUMN, *selected_columns, pl.col(str(column_count)).alias("extra cell")
    )
    table = TextTable(path, frame, separator=separator)
    table.reject_rows(
        pl.col("extra cell").is_not_null(), "extra cell", "has no heading; quote any commas"
    )
    return table


def _build_encoding_error(path: Path) -> UsageError:
    return UsageError(f"{path} is not UTF-8 text, plain or in gzip or zstd. Save it as that.")
