"""Replaces paths in the strings of a pickle, without loading it.

A job may keep an input or an output as text, or as a plain `Path`, and return such paths.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Mapping

_STRING_OPCODES = frozenset({"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"})
_MAX_SEARCHED_PREFIXES = 16


class PathRewriter:
    def __init__(self, replacements: Mapping[str, str]) -> None:
        """`replacements` maps absolute paths. What lies below one moves with it."""
        self._replacements = {old: new for old, new in replacements.items() if old != new}
        directories = {path.rpartition("/")[0] for path in self._replacements}
        few_paths = len(self._replacements) <= _MAX_SEARCHED_PREFIXES
        prefixes = self._replacements if few_paths else directories
        if len(prefixes) > _MAX_SEARCHED_PREFIXES:
            prefixes = {"/"}
        self._prefixes = [prefix.encode(errors="surrogatepass") for prefix in prefixes]

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def rewrite_text(self, text: str) -> str:
        """Rewrite a text that is a path, or the paths after a space, a quote or `=` in a text."""
        if text.startswith("/") and (path := self._rewrite_path(text)) != text:
            return path
        return re.sub(r"""(?<=[\s"'=])/[^\s"']+""", lambda m: self._rewrite_path(m[0]), text)

    def rewrite_pickles(self, pickles: bytes) -> bytes:
        """Replace path prefixes in the strings of `pickles`, without unpickling them.

        `pickles` may be several in a row. Frames hold byte counts, and are dropped.
        """
        if not any(prefix in pickles for prefix in self._prefixes):
            return pickles
        stream, output = io.BytesIO(pickles), bytearray()
        while stream.tell() < len(pickles):
            for opcode, argument, offset in pickletools.genops(stream):
                if opcode.name in _STRING_OPCODES and isinstance(argument, str) and "/" in argument:
                    text = self.rewrite_text(argument).encode(errors="surrogatepass")
                    output += pickle.BINUNICODE8 + len(text).to_bytes(8, "little") + text
                elif opcode.name != "FRAME":
                    output += pickles[offset : stream.tell()]
        return bytes(output)

    def _rewrite_path(self, path: str) -> str:
        end = len(path)
        while end > 0:
            if (replacement := self._replacements.get(path[:end])) is not None:
                return replacement + path[end:]
            end = path.rfind("/", 0, end)
        return path
