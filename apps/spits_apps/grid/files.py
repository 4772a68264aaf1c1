"""Reading of logs and CSV files, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spits.errors import UsageError

MAX_BYTES = 2**28
MAX_LINES = 4_000_000

_OPENER_BY_MAGIC_BYTES: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7": lzma.open,
    b"BZ": bz2.open,
}


def read_lines(path: Path) -> list[str]:
    """Return the lines of a plain, gzip, xz or bzip2 text file.

    Invalid UTF-8 bytes are replaced, because they can only affect names and comments.
    """
    try:
        with path.open("rb") as file:
            open_compressed = _OPENER_BY_MAGIC_BYTES.get(file.peek(2)[:2])
            stream = open_compressed(file) if open_compressed else file
            content = stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"the file is corrupt or truncated ({error})"
        raise UsageError(f"{path}: {cause}.") from None
    if len(content) > MAX_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise UsageError(
            f"{path} exceeds the limit of {MAX_BYTES:,} bytes or {MAX_LINES:,} lines of text."
        )
    if b"\0" in content[:4096]:
        raise UsageError(f"{path} is not UTF-8 text, plain or in gzip, xz or bzip2.")
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "replace").readlines()
