"""Reads spot price histories: the AWS CLI's JSON or text output, or a table."""

import json
import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from spits.errors import UsageError
from spits_optimizer.simulator.readers.table import (
    LINE_COLUMN,
    TextTable,
    match_headings,
    read_bytes,
    read_lines,
    read_table,
)
from spits_optimizer.simulator.readers.timestamps import SPREADSHEET_PATTERN

TYPE_HEADINGS = ("InstanceType", "Type", "Instance", "APIName")

_HEADINGS = {
    "type": TYPE_HEADINGS,
    "zone": ("AvailabilityZone", "Zone", "AZ", "AvailabilityZoneId", "ZoneId", "AZId"),
    "price": ("SpotPrice", "Price"),
    "time": ("Timestamp", "Time", "DateTime", "Date"),
    "system": ("ProductDescription", "Product", "OS", "OperatingSystem", "Platform", "Description"),
}
_REQUIRED_COLUMNS = ("type", "zone", "price")
_CELL_PATTERNS = {
    "type": r"[a-z][a-z0-9-]*\.(?!\d+$)[a-z0-9-]+",
    "zone": r"[a-z]{2,4}(-[a-z]+)+-\d[a-z0-9-]*|[a-z]+\d-[a-z0-9-]*az\d+",
    "price": r"\$?\d{1,4}[.,]\d+(e[+-]?\d+)?",
    "time": rf"\d{{4}}-\d\d-\d\d.*|(\d{{10}}|[45]\d{{4}})([.,]\d+)?|(?i:{SPREADSHEET_PATTERN})",
    "system": r".*(linux|windows|ubuntu).*",
}
_NON_WHITESPACE = re.compile(r"\S")
_LINUX_PRODUCTS = ("linux/unix", "linux/unix (amazon vpc)", "linux")


def read_prices(path: Path) -> pl.DataFrame:
    """Read the Linux prices, oldest first: `type`, `zone`, `price`, and `time` in Unix seconds.

    A table without a time column is a snapshot of prices, and gets the time 0.
    """
    content = read_bytes(path)
    if "".join(read_lines(path, content, 30)).lstrip().startswith(("{", "[")):
        table = _parse_json_table(path, "\n".join(read_lines(path, content)))
    else:
        table = read_table(path, _HEADINGS, _REQUIRED_COLUMNS, content, _infer_columns)
    is_incomplete = pl.col("type").is_null() | pl.col("zone").is_null()
    has_total_label = pl.any_horizontal(pl.col(pl.String).str.contains(r"(?i)^(grand )?total$"))
    table.filter_rows(~(is_incomplete & has_total_label.fill_null(False)))
    keys = ["type", "zone", "time"]
    if "time" in table:  # before the filter, since any row may decide the order of day and month
        table.parse_times("time", allow_serial_numbers=True)
    if "system" in table:
        table.require_values("system")
        table.lowercase_column("system")
        table.filter_rows(pl.col("system").is_in(_LINUX_PRODUCTS))
        keys.append("system")
    if "time" in table:
        table.require_values("time")
    else:
        table.filter_rows(pl.col("price").is_not_null())  # A catalog also lists non-spot pools.
        table.frame = table.frame.with_columns(time=pl.lit(0.0))
    table.parse_names("type")
    table.parse_names("zone")
    table.require_values("price")
    table.parse_positive_numbers("price")
    key_description = "type, zone and time; keep the columns Timestamp and ProductDescription"
    table.reject_conflicts(keys, "price", key_description)
    if not table.frame.height:
        raise UsageError(f"{path} has no Linux prices.")
    # Of two prices at one time, the later row applies, and the VPC product sorts later.
    return table.frame.sort(keys[2:], maintain_order=True).select("type", "zone", "price", "time")


def _infer_columns(cells: list[str]) -> dict[str, int]:
    """Infer the column indices from one row. A column that matches several cells is omitted."""
    column_indices = {}
    for name, pattern in _CELL_PATTERNS.items():
        matches = [
            index for index, cell in enumerate(cells) if re.fullmatch(pattern, cell.strip().lower())
        ]
        if len(matches) == 1 or (matches and name == "zone"):  # The name precedes the id.
            column_indices[name] = matches[0]
    return column_indices if "time" in column_indices else {}


def _parse_json_table(path: Path, text: str) -> TextTable:
    """Parse concatenated JSON documents: `SpotPriceHistory` objects, lists, or single prices."""
    rows: list[Any] = []
    for document in _iter_json_documents(path, text):
        if type(document) is dict:
            document = document.get("SpotPriceHistory", [document])
        rows += document if type(document) is list else [document]
    if not rows:
        raise UsageError(f"{path} has no prices.")
    if any(type(row) is not dict for row in rows):
        raise UsageError(f"{path}: each price must be an object, as in the AWS CLI's output.")
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    column_indices = match_headings(path, keys, _HEADINGS)
    if missing_column := next(
        (name for name in _REQUIRED_COLUMNS if name not in column_indices), None
    ):
        raise UsageError(
            f"{path} is not a spot price history: it has no {_HEADINGS[missing_column][0]}."
        )
    cells = {
        name: [None if (cell := row.get(keys[index])) is None else str(cell) for row in rows]
        for name, index in column_indices.items()
    }
    try:
        frame = pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String))
    except UnicodeError, TypeError:
        raise UsageError(f"{path} has text that is not Unicode.") from None
    return TextTable(path, frame.with_row_index(LINE_COLUMN, 1), row_label="entry")


def _iter_json_documents(path: Path, text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(parse_float=str, parse_int=str), 0
    while start := _NON_WHITESPACE.search(text, position):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            # CLI output that Ctrl-C or `head` truncated has lost only its oldest prices.
            closing_brackets = "]}" if start[0] == "{" else "]"
            try:
                document = decoder.decode(
                    text[start.start() : text.rfind("}") + 1] + closing_brackets
                )
            except ValueError, RecursionError:
                raise UsageError(f"{path} is not JSON: {error}.") from None
            logging.getLogger("spits").warning("%s is truncated; read its complete entries.", path)
            position = len(text)
        yield document


def get_region_id(zone: str) -> str:
    """Return the region's prefix in zone ids, or "" if `zone` has no known format.

    For example, us-east-1, us-east-1a and use1-az4 all give use1.
    """
    if id_match := re.match(r"([a-z]+\d)-.*az\d+$", zone):
        return id_match[1]
    if name_match := re.match(r"([a-z]{2})-([a-z-]+?)-(\d)", zone):
        words = re.findall(r"north|south|east|west|central|gov", name_match[2])
        return f"{name_match[1]}{''.join(word[0] for word in words)}{name_match[3]}"
    return ""
