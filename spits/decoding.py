"""Decodes JSON or TOML values into dataclasses, and encodes them. Any package may import this.

It uses only the standard library, because the Lambda's zip cannot contain a compiled package.
"""

import bisect
import contextlib
import dataclasses
import difflib
import functools
import operator
import os
import reprlib
import tomllib
import types
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from spits.errors import InvalidSettingError, UnknownKeyError, UsageError
from spits.units import parse_duration

KeyPath = tuple[str | int, ...]
"""The table keys and list indexes that lead from a document's root to one value."""
Duration = Annotated[float, lambda value: parse_duration(str(value))]

_MAX_FILE_BYTES = 2**20
_MAX_SEARCHED_BYTES = 2**17
"""Finding a key's line takes tens of parses, so an error in a larger file names only the key."""
_SCALAR_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
}
_CLOSING_DELIMITERS = ("", "]", "]}", "]]", "]}]", '"""', "'''", '"""]', "''']")
"""Suffixes that may complete a TOML file that was truncated inside a multi-line value."""
_STORED_NAME_OPTION = "alias"
"""Pydantic reads the same metadata key, so FastAPI responses use the stored names too."""


def stored_name(key: str) -> dict[str, str]:
    """Return the metadata that makes `key` a field's name in documents and error messages.

    Example: `failure_count: int = field(default=0, metadata=stored_name("strikes"))`.
    `dataclasses.asdict` ignores this option; use `encode`.
    """
    return {_STORED_NAME_OPTION: key}


def decode[Decoded](target_type: type[Decoded], value: Any, source: str | None = None) -> Decoded:
    """Convert the parsed JSON or TOML `value` to `target_type`, rejecting unknown keys.

    A field of type `Annotated[T, parse]` is converted by `parse`. An invalid value raises a
    UsageError whose message starts with `source`, or InvalidSettingError if `source` is None.
    """
    try:
        return typing.cast(Decoded, _decode_value(target_type, value, ()))
    except InvalidSettingError as error:
        if source is not None:
            raise UsageError(f"{source}: {error}") from None
        root_type: type = target_type
        if isinstance(error, UnknownKeyError) and error.key[-1] in get_field_types(root_type):
            error.toml_advice = f" Put {error.key[-1]} at the top of the file, above every table."
        raise


def encode(instance: Any) -> Any:
    """Return a dataclass instance's fields by stored name, without recursing into them.

    Use it as `json.dumps(..., default=encode)`.
    """
    attribute_names = _get_attribute_names(instance.__class__)
    return {key: getattr(instance, name) for key, name in attribute_names.items()}


@functools.cache
def get_field_types(dataclass: type) -> dict[str, Any]:
    """Return the annotation of each field of `dataclass`, by stored name."""
    annotations = typing.get_type_hints(dataclass, include_extras=True)
    return {key: annotations[name] for key, name in _get_attribute_names(dataclass).items()}


def read_toml[Decoded](target_type: type[Decoded], path: Path) -> Decoded:
    with add_file_location(path):
        return decode(target_type, load_toml(path))


def load_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML: {error}.") from None


def read_text(path: Path) -> str:
    """Read a settings file of at most 1 MiB, in UTF-8 with an optional byte order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_FILE_BYTES:
        raise UsageError(f"{path}: settings may take at most {_MAX_FILE_BYTES:,} bytes.")
    return text


@contextlib.contextmanager
def add_file_location(path: Path) -> Iterator[None]:
    """Convert an InvalidSettingError to a UsageError that names the file `path` and the line."""
    try:
        yield
    except InvalidSettingError as error:
        text = read_text(path)
        line_number = _find_key_line(error.key, text) if len(text) <= _MAX_SEARCHED_BYTES else None
        location = f"{path}, line {line_number}" if line_number else path
        raise UsageError(f"{location}: {error}{error.toml_advice}") from None


def resolve_setting_path(settings_directory: Path, value: str, *key_path: str | int) -> Path:
    """Resolve the path `value` of the setting at `key_path`, and require that it exists."""
    # Path.expanduser raises for an unknown user name.
    path = settings_directory / os.path.expanduser(value)
    if not os.path.exists(path):
        raise InvalidSettingError(
            f"{format_key_path(key_path)}: there is no file {str(path)!r}.", *key_path
        )
    return path


def format_key_path(key_path: KeyPath) -> str:
    """Format `("cluster", 2, "nodes")` as `cluster[2].nodes`."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path)
    return "".join(parts).removeprefix(".")


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean "x"?` for the choice closest to `word`, or "" if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1)
    return f' Did you mean "{choices_by_lowercase[matches[0]]}"?' if matches else ""


def _get_stored_name(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get(_STORED_NAME_OPTION, field.name))


@functools.cache
def _get_attribute_names(dataclass: type) -> dict[str, str]:
    """Map the stored name of each field of `dataclass` to its attribute name."""
    return {_get_stored_name(field): field.name for field in dataclasses.fields(dataclass)}


def _decode_value(target_type: Any, value: Any, key_path: KeyPath) -> Any:
    if target_type is Any or (type(value) is target_type and target_type is not float):
        return value
    if target_type is float and type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    origin, arguments = typing.get_origin(target_type), typing.get_args(target_type)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode_value(arguments[0], value, key_path)
    if origin is Annotated:
        try:
            return arguments[1](value)
        except UsageError as error:
            raise _nest_error(key_path, f"{format_key_path(key_path)}: ", error) from None
    if origin is Literal:
        if value not in arguments:
            raise _build_type_error(key_path, f"one of {', '.join(arguments)}", value)
        return value
    if origin in (list, tuple, frozenset):
        item_type = arguments[0]
        if type(value) is not list:
            advice = ""
            if type(value) is dict and dataclasses.is_dataclass(item_type):
                advice = f" Write [[{format_key_path(key_path)}]], with two pairs of brackets."
            raise _build_type_error(key_path, "a list", value, advice)
        return origin(
            _decode_value(item_type, item, (*key_path, index)) for index, item in enumerate(value)
        )
    if target_type in _SCALAR_DESCRIPTIONS:
        raise _build_type_error(key_path, _SCALAR_DESCRIPTIONS[target_type], value)
    if type(value) is not dict:
        raise _build_type_error(key_path, "a table of keys and values", value)
    if origin is dict:
        return {
            key: _decode_value(arguments[1], item, (*key_path, key)) for key, item in value.items()
        }
    return _decode_dataclass(target_type, value, key_path)


def _decode_dataclass(dataclass: Any, table: dict[str, Any], key_path: KeyPath) -> Any:
    field_types = get_field_types(dataclass)
    for key in table:
        if key not in field_types:
            location, suggestion = _format_parent(key_path), format_suggestion(key, field_types)
            message = f"unknown key {_quote_key(key)}{location}.{suggestion}"
            raise UnknownKeyError(message, *key_path, key)
    if len(table) < len(field_types):
        for field in dataclasses.fields(dataclass):
            key = _get_stored_name(field)
            is_required = field.default is field.default_factory is dataclasses.MISSING
            if is_required and key not in table:
                message = f'the key "{key}" is missing{_format_parent(key_path)}.'
                raise InvalidSettingError(message, *key_path, key)
    attribute_names = _get_attribute_names(dataclass)
    attributes = {
        attribute_names[key]: _decode_value(field_types[key], value, (*key_path, key))
        for key, value in table.items()
    }
    try:
        return dataclass(**attributes)
    except UsageError as error:
        raise _nest_error(key_path, "", error) from None


def _nest_error(key_path: KeyPath, prefix: str, error: UsageError) -> InvalidSettingError:
    """Prepend `key_path` to the key path of `error`, and `prefix` to its message."""
    if isinstance(error, InvalidSettingError):
        return type(error)(f"{prefix}{error}", *key_path, *error.key, toml_advice=error.toml_advice)
    return InvalidSettingError(f"{prefix}{error}", *key_path)


def _build_type_error(
    key_path: KeyPath, expected: str, value: Any, toml_advice: str = ""
) -> InvalidSettingError:
    subject = format_key_path(key_path) or "the whole document"
    message = f"{subject} must be {expected}, not {reprlib.repr(value)}."
    return InvalidSettingError(message, *key_path, toml_advice=toml_advice)


def _format_parent(key_path: KeyPath) -> str:
    return f" in {format_key_path(key_path)}" if key_path else ""


def _quote_key(key: str) -> str:
    return f'"{repr(key[:80])[1:-1]}"'


def _find_key_line(key_path: KeyPath, text: str) -> int | None:
    """Return the line number of `key_path`, or of its nearest ancestor that exists in `text`.

    tomllib reports no positions, so this bisects for the shortest prefix that contains the key.
    """
    lines, document = text.split("\n"), tomllib.loads(text)
    while key_path and not _has_key_path(document, key_path):
        key_path = key_path[:-1]

    def is_in_prefix(line_count: int) -> bool:
        for delimiter in _CLOSING_DELIMITERS:
            with contextlib.suppress(tomllib.TOMLDecodeError):
                prefix = tomllib.loads("\n".join([*lines[:line_count], delimiter]))
                return _has_key_path(prefix, key_path)
        raise LookupError

    try:
        return bisect.bisect_left(range(len(lines) + 1), True, key=is_in_prefix) or None
    except LookupError:
        return None


def _has_key_path(document: Any, key_path: KeyPath) -> bool:
    try:
        functools.reduce(operator.getitem, key_path, document)
    except LookupError, TypeError:
        return False
    return True
