"""A result with both a text form and a JSON form. Any package may import this."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from json import dumps, loads
from pathlib import PurePath
from typing import Any, TextIO

_MAX_INLINE_BYTES = 2**13
_JSON_SCALAR_TYPES = {str, int, float, bool, type(None)}


@dataclass(frozen=True)
class Report:
    """If `finish()` returns one, a command prints its text, or under `--json` its document."""

    text: str
    document: dict[str, Any]
    notes: Sequence[str] = ()
    """Caveats, which are printed to standard error with either form."""

    def __post_init__(self) -> None:
        if isinstance(self.notes, str):
            object.__setattr__(self, "notes", (self.notes,))

    def show(self, json: bool = False, out: TextIO | None = None) -> None:
        """Print the text, or with `json` the document, to `out` or standard output."""
        text = self.text
        if json:
            text = dumps(decode_json_nan_as_text(encode_json_with_nan(self.document)))
        print(text, file=out, flush=True)
        for note in self.notes:
            print(note, file=sys.stderr)


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]], align: str = "<") -> str:
    """Format a table. The first column is left-aligned; `align` ("<" or ">") sets the others."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    format_specs = [f"{align if index else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join(
        "  ".join(map(format, row, format_specs, strict=True)).rstrip() for row in (headings, *rows)
    )


def encode_json_with_nan(value: Any, brief: bool = False) -> str:
    """Encode any value as JSON that may contain NaN and Infinity.

    Arrays and sets become lists, dataclasses become objects, and other types become text. If
    `brief`, large arrays and bytes become a short text too.
    """
    return dumps(
        _convert_keys(value), default=partial(_convert_to_json_type, brief), separators=(",", ":")
    )


def decode_json_nan_as_text(text: str) -> Any:
    """Decode JSON, converting NaN and the infinities to strings."""
    return loads(text, parse_constant=str)


def _convert_to_json_type(brief: bool, value: Any) -> Any:
    if brief and isinstance(value, bytes | bytearray) and len(value) > _MAX_INLINE_BYTES:
        return f"<{len(value):,} bytes>"
    if hasattr(value, "tolist") and not (brief and getattr(value, "nbytes", 0) > _MAX_INLINE_BYTES):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return _convert_keys({field.name: getattr(value, field.name) for field in fields(value)})
    if isinstance(value, set | frozenset):
        return list(value)
    return str(value) if isinstance(value, PurePath) else repr(value)


def _convert_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {_convert_key(key): _convert_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _JSON_SCALAR_TYPES.issuperset(map(type, value)):
        return list(map(_convert_keys, value))
    return value


def _convert_key(key: Any) -> Any:
    return key if type(key) in _JSON_SCALAR_TYPES else str(key)
