"""The command of `spits exec`, and the substitution of an item's values into it."""

import copy
import os
import re
from collections.abc import Mapping, Sequence, Set
from typing import Self

from spits.adapters.commands.placeholders import split_placeholders
from spits.adapters.commands.scripts import (
    find_exec_clauses,
    find_interpreter_scripts,
    find_shell_script,
)
from spits.adapters.commands.unknown_placeholders import reject_unknown_placeholders
from spits.errors import UsageError

_SCRIPT_SUFFIXES = (".awk", ".bash", ".jl", ".js", ".lua", ".pl", ".py", ".R", ".r", ".rb", ".sh")


class CommandTemplate:
    """A command with placeholders.

    It is parsed once, so that a stored run keeps the placeholders that it started with.

    Attributes:
        placeholder_names: The text between the braces of each placeholder in the command.
        shell_script_placeholders: Those in the script of `sh -c`.
        interpreter_script_placeholders: Those in the inline script of an interpreter such as awk.
        is_output_directory: Whether a slash follows {out}.
        has_output_suffix: Whether text such as `.csv` follows {out}, to replace the extension.
    """

    interpreter_script_placeholders: Set[str] = frozenset()

    def __init__(self, words: Sequence[str]) -> None:
        if not words:
            raise UsageError(
                "No command: pass one after --, as in: spits exec --each LIST -- gzip -k {}"
            )
        if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):
            raise UsageError(
                "The command is not run by a shell, so write it without quotes. For pipes and "
                "redirections, run a shell: sh -c 'sort \"$1\" | uniq' sh {}"
            )
        reject_unknown_placeholders(words)
        self.words = list(words)
        self._word_parts = _split_words(words)
        self.placeholder_names = {name for parts in self._word_parts for name in parts[1::2]}
        if not self.placeholder_names:
            self.words.append("{}")
            self._word_parts.append(split_placeholders("{}"))
        suffixes = [self._fill_parts(parts, {"#": "1"}) for parts in self._list_output_suffixes()]
        self.is_output_directory = any(suffix.startswith("/") for suffix in suffixes)
        self.has_output_suffix = any(re.match(r"[._-]\w", suffix) for suffix in suffixes)
        script_index = find_shell_script(words)
        self.shell_script_placeholders = (
            set() if script_index is None else set(self._word_parts[script_index][1::2])
        )
        self.interpreter_script_placeholders = {
            name
            for index, has_string_literals in find_interpreter_scripts(words).items()
            if has_string_literals and words[index] not in ("{}", "{in}")
            for name in self._word_parts[index][1::2]
        }

    def list_local_programs(self) -> list[str]:
        """Return the relative paths of the program and of its first script, as in `python q.py`."""
        program, *arguments = self.words
        paths = [program] if "/" in program else []
        for argument in arguments:
            if argument.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(argument):
                paths.append(argument)
                break
        return [path for path in paths if not os.path.isabs(path) and "{" not in path]

    def replace_words(self, replacements: Mapping[str, str]) -> Self:
        """Return a copy in which the given words are replaced by literal text."""
        template = copy.copy(self)
        template.words = [replacements.get(word, word) for word in self.words]
        template._word_parts = [
            [replacements[word]] if word in replacements else parts
            for word, parts in zip(self.words, self._word_parts, strict=True)
        ]
        return template

    def fill_placeholders(self, values: Mapping[str, str]) -> list[str]:
        """Return the command with `values` substituted. Values are not scanned for placeholders."""
        self.validate_values(values)
        return [self._fill_parts(parts, values) for parts in self._word_parts]

    def fill_output_suffix(self, values: Mapping[str, str]) -> str | None:
        """Return the text after {out}, if it has a placeholder and so differs between items."""
        for parts in self._list_output_suffixes():
            if "out" in self.shell_script_placeholders:
                parts = _truncate_at_shell_delimiter(parts)
            if (values.keys() - {"//"}) & set(parts[1::2]):  # items may share a directory
                return self._fill_parts(parts, values)
        return None

    def validate_values(self, values: Mapping[str, str]) -> None:
        """Raise UsageError if a shell or an interpreter would parse one of `values` as code."""
        for name in self.shell_script_placeholders & values.keys():
            if not re.fullmatch(r"[\w@%+=:,./-]*", values[name]):
                raise UsageError(
                    f"{{{name}}} is inside a shell's script, which would parse {values[name]!r} "
                    f"as code. Pass it as an argument: sh -c '... \"$1\"' sh {{{name}}}"
                )
        for name in self.interpreter_script_placeholders & values.keys():
            if re.search(r"['\"`\\$\n]", values[name]):
                raise UsageError(
                    f"{{{name}}} is inside an inline script, whose interpreter would parse "
                    f"{values[name]!r} as code. Pass it as an argument after the script, as in: "
                    f"python -c 'import sys; print(sys.argv[1])' {{{name}}}"
                )

    def _list_output_suffixes(self) -> list[list[str]]:
        """Return, for each {out}, the parts that follow it in its word."""
        return [
            parts[index + 1 :]
            for parts in self._word_parts
            for index in range(1, len(parts), 2)
            if parts[index] == "out"
        ]

    @staticmethod
    def _fill_parts(parts: Sequence[str], values: Mapping[str, str]) -> str:
        """Substitute `values`, and leave the placeholders that it lacks."""
        return "".join(
            values.get(part, f"{{{part}}}") if index % 2 else part
            for index, part in enumerate(parts)
        )


def _truncate_at_shell_delimiter(parts: list[str]) -> list[str]:
    for index in range(0, len(parts), 2):
        if delimiter := re.search(r"[\s'\";|&<>)]", parts[index]):
            return [*parts[:index], parts[index][: delimiter.start()]]
    return parts


def _split_words(words: Sequence[str]) -> list[list[str]]:
    """Split each word. The {} of find's -exec is text, unless it is the only placeholder."""
    clause_indices = find_exec_clauses(words)
    parts = [split_placeholders(word, index in clause_indices) for index, word in enumerate(words)]
    if any(len(word_parts) > 1 for word_parts in parts):
        return parts
    return [split_placeholders(word) for word in words]
