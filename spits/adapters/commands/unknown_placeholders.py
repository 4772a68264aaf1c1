"""Rejecting arguments that look like placeholders but would reach the command unchanged."""

import difflib
import re
import shlex
from collections.abc import Sequence
from itertools import groupby

from spits.adapters.commands.placeholders import LITERAL_PATTERN, PLACEHOLDER_NAMES
from spits.adapters.commands.scripts import find_interpreter_scripts, find_shell_script
from spits.errors import UsageError

# The lookbehind skips ${VAR}, curl's %{time_total} and git's HEAD@{1}.
_CANDIDATE_PATTERN = re.compile(
    r"(?<![$%@])\{(-?\d+[./]*|[./+]+|%|##|0[#%]|[A-Za-z_]\w*[./]*|=.*=| +(?:in|stem|out)? *)\}"
)
_PATH_PATTERN = re.compile(r"(?:[\w ./+=:,@%$~-]|\{[^{}]*\})+")
_AWK_STATEMENTS = {"exit", "getline", "next", "nextfile", "print"}
_SUGGESTIONS = {
    "%": "#",
    "base": "/",
    "basename": "/",
    "dir": "//",
    "dirname": "//",
    "file": "",
    "filename": "/",
    "i": "#",
    "index": "#",
    "input": "in",
    "item": "",
    "name": "/",
    "output": "out",
    "path": "",
}


def reject_unknown_placeholders(words: Sequence[str]) -> None:
    """Raise UsageError for an unknown placeholder that is an argument, or part of a path."""
    shell_script_index = find_shell_script(words)
    script_indices = find_interpreter_scripts(words)
    for index, word in enumerate(words):
        if index == shell_script_index:
            for command in _split_shell_script(word):
                reject_unknown_placeholders(command)
        elif index not in script_indices and (name := _find_unknown_name(word)) is not None:
            known_placeholders = " ".join(f"{{{known_name}}}" for known_name in PLACEHOLDER_NAMES)
            raise UsageError(
                f"Unknown placeholder {{{name}}} in the argument {word!r}. Did you mean "
                f"{{{_suggest_name(name)}}}? The placeholders are {known_placeholders}. To pass "
                f"{{{name}}} to the command as text, write {{literal:{name}}}."
            )


def _find_unknown_name(word: str) -> str | None:
    word = LITERAL_PATTERN.sub("{}", word)
    if not _PATH_PATTERN.fullmatch(word):
        return None
    for match in _CANDIDATE_PATTERN.finditer(word):
        name, prefix, suffix = match[1], word[: match.start()], word[match.end() :]
        if name in PLACEHOLDER_NAMES or name in _AWK_STATEMENTS or not name.strip():
            continue
        is_in_path = prefix.endswith("/") or bool(re.match(r"/|[\w{}-]*\.[A-Za-z]\w*", suffix))
        is_quantifier = name.isdigit() and bool(prefix) and not prefix.endswith("=")
        is_prose = " " in prefix + suffix
        if is_in_path or not (is_quantifier or is_prose):
            return name
    return None


def _suggest_name(name: str) -> str:
    name = name.strip().lower()
    if name in _SUGGESTIONS:
        return _SUGGESTIONS[name]
    matches = difflib.get_close_matches(name.lstrip("-0123456789"), PLACEHOLDER_NAMES, 1)
    return matches[0] if matches else ""


def _split_shell_script(script: str) -> list[list[str]]:
    """Split a script into the words of its simple commands."""
    script = script.partition("<<")[0]  # a here-document is in another language
    script = re.sub(r"\{\w+\}(?=[<>])", "", script)  # Bash's {fd}>file
    lexer = shlex.shlex(script, posix=True, punctuation_chars="|&;()<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # quoting that only the shell can parse
        return []
    groups = groupby(tokens, key=lambda token: bool(token.strip("|&;()\n")))
    return [list(words) for is_command, words in groups if is_command]
