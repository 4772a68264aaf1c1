"""Finding the arguments of a command that another program parses as code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from spits.adapters.commands.placeholders import get_basename

_SHELLS = {"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"}


@dataclass(frozen=True)
class _InterpreterSyntax:
    program_pattern: str
    script_option_pattern: str | None = None
    """Matches the options whose value is a script."""
    script_file_option_pattern: str | None = None
    """If set, the first operand is the script, unless an option supplies a script or its file."""
    value_counts: dict[str, int] = field(default_factory=dict)
    """The number of arguments that each other option consumes."""
    has_string_literals: bool = True


_INTERPRETERS = (
    _InterpreterSyntax(r"[gmn]?awk", r"-e|--source", r"-f.*|--file.*", {"-F": 1, "-v": 1}),
    _InterpreterSyntax(
        r"(go)?jq|jaq|yq",
        script_file_option_pattern=r"-f|--from-file",
        value_counts={"--arg": 2, "--argjson": 2, "--rawfile": 2, "--slurpfile": 2}
        | {"--indent": 1, "-L": 1},
    ),
    _InterpreterSyntax(
        r"g?sed", r"-[nrsuzE]*e|--expression", r"-[nrsuzE]*f.*|--file.*", has_string_literals=False
    ),
    _InterpreterSyntax(
        r"[efz]?grep|rg",
        r"-[A-Za-z]*e|--regexp",
        r"-f.*|--file=.*|--file",
        dict.fromkeys(("-A", "-B", "-C", "-m"), 1),
        has_string_literals=False,
    ),
    _InterpreterSyntax(r"(python|pypy)[\d.]*", r"-[A-Za-z]*c", value_counts={"-W": 1, "-X": 1}),
    _InterpreterSyntax(r"perl|ruby|Rscript|julia|lua", r"-[\dA-Za-z]*[eE]"),
    _InterpreterSyntax(r"node", r"-p?e|-p|--eval|--print"),
)


def find_shell_script(words: Sequence[str]) -> int | None:
    """Return the index of the operand after a shell's -c, also behind env, nice and the like."""
    shell_indices = (index for index, word in enumerate(words) if get_basename(word) in _SHELLS)
    shell_index = next(shell_indices, len(words))
    takes_script = False
    for index in range(shell_index + 1, len(words)):
        if re.fullmatch(r"[-+][A-Za-z-]*", words[index]):
            takes_script |= bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*|--command", words[index]))
        elif takes_script and not re.fullmatch(r"[-+][A-Za-z]*[oO]c?", words[index - 1]):
            return index
    return None


def find_interpreter_scripts(words: Sequence[str]) -> dict[int, bool]:
    """Map the index of each inline script or pattern to whether its language has quoted strings."""
    for index, word in enumerate(words):
        for syntax in _INTERPRETERS:
            if re.fullmatch(syntax.program_pattern, get_basename(word)):
                indices = _find_script_arguments(words, index + 1, syntax)
                return dict.fromkeys(indices, syntax.has_string_literals)
    return {}


def find_exec_clauses(words: Sequence[str]) -> set[int]:
    """Return the indices of the arguments of find's -exec actions, where {} is find's own."""
    indices = set()
    is_find = is_in_clause = False
    for index, word in enumerate(words):
        if not is_in_clause:
            is_find |= get_basename(word) in ("find", "gfind")
            is_in_clause = is_find and word in ("-exec", "-execdir", "-ok", "-okdir")
        elif word == ";" or (word == "+" and words[index - 1] == "{}"):
            is_in_clause = False
        else:
            indices.add(index)
    return indices


def _find_script_arguments(
    words: Sequence[str], index: int, syntax: _InterpreterSyntax
) -> list[int]:
    indices = []
    expects_script_operand = syntax.script_file_option_pattern is not None
    while index < len(words) and words[index].startswith("-"):
        option = words[index]
        if syntax.script_option_pattern and re.fullmatch(syntax.script_option_pattern, option):
            index += 1
            indices.append(index)
            expects_script_operand = False
        elif re.fullmatch(syntax.script_file_option_pattern or "", option):
            expects_script_operand = False
        index += 1 + syntax.value_counts.get(option, 0)
    if expects_script_operand:
        indices.append(index)
    return [script_index for script_index in indices if script_index < len(words)]
