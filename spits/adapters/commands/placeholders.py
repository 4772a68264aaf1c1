"""The placeholders of a command: their syntax and their values."""

import re
from pathlib import PurePosixPath

PLACEHOLDER_NAMES = ("", ".", "/", "//", "/.", "#", "in", "stem", "out")
"""The text between the braces of each placeholder."""

LITERAL_PATTERN = re.compile(r"\{literal:([^{}]*)\}")
"""`{literal:TEXT}` is passed to the command as `{TEXT}`."""

_TOKEN_PATTERN = re.compile(
    rf"{LITERAL_PATTERN.pattern}"
    r"|\{\{\.\}\}"  # Go templates
    r"|\$\{[^{}]+\}"  # shell variables
    rf"|\{{({'|'.join(map(re.escape, PLACEHOLDER_NAMES))})\}}"
)


def split_placeholders(word: str, keep_empty_braces: bool = False) -> list[str]:
    """Split `word` into text, at the even indices, and placeholder names, at the odd ones."""
    parts, position = [""], 0
    for match in _TOKEN_PATTERN.finditer(word):
        literal, name = match.groups()
        parts[-1] += word[position : match.start()]
        position = match.end()
        if literal is not None:
            parts[-1] += f"{{{literal}}}"
        elif name is None or (keep_empty_braces and not name):
            parts[-1] += match[0]
        else:
            parts += [name, ""]
    parts[-1] += word[position:]
    return parts


def get_item_value(name: str, item: str) -> str:
    """Return the value of a placeholder that depends only on the item's text.

    All but {stem} follow GNU parallel, in which `.profile` has no name and `a/` no basename.
    """
    match name:
        case ".":
            return re.sub(r"\.[^/.]*\Z", "", item)
        case "/":
            return item.rpartition("/")[2]
        case "//":
            directory, separator, _ = item.rstrip("/").rpartition("/")
            return directory.rstrip("/") or ("/" if separator or item.startswith("/") else ".")
        case "/.":
            return get_item_value(".", get_item_value("/", item))
        case "stem":
            return strip_extension(get_basename(item))
        case _:
            return item


def strip_extension(name: str) -> str:
    """Return `name` without its extension. The fraction of a number such as 0.5 is not one."""
    return re.sub(r"(?<=[^/])\.\d?[A-Za-z]\w*$", "", name)


def get_basename(item: str) -> str:
    return PurePosixPath(item).name
