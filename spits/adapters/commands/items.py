"""Reading the list of items from a file, standard input or an S3 prefix."""

import codecs
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from spits.errors import UsageError

MAX_LIST_BYTES = 256 * 2**20


class RemoteFileStore(Protocol):
    """Access to files by URL, implemented by a plugin because the runtime has no cloud code."""

    def list_urls(self, url: str) -> Sequence[str]: ...

    def download_file(self, url: str, path: Path) -> None: ...

    def publish_file(self, path: Path, url: str, run_id: str, owner: str) -> str:
        """Upload `path`, unless another owner in this run wrote `url`. Return the actual owner."""


def is_url(text: str) -> bool:
    return text.startswith("s3://")


def create_remote_store() -> RemoteFileStore:
    from importlib.metadata import entry_points

    return entry_points(group="spits.stores")["s3"].load()()  # type: ignore[no-any-return]


def read_items(source: str, is_null_separated: bool) -> list[str]:
    """Return the items of `source`, which is a path, "-" for standard input, or a URL prefix.

    Blank lines are skipped. Bytes that are not UTF-8 are preserved, as in file names.
    """
    if is_url(source):
        return list(create_remote_store().list_urls(source))
    if source == "-" and sys.stdin.isatty():
        raise UsageError("No items: pass a file with --each LIST, or pipe them to standard input.")
    with sys.stdin.buffer if source == "-" else open(source, "rb") as file:
        content = file.read(MAX_LIST_BYTES + 1)
    source_name = "Standard input" if source == "-" else source
    if len(content) > MAX_LIST_BYTES:
        raise UsageError(f"{source_name} exceeds the limit of {MAX_LIST_BYTES:,} bytes. Split it.")
    if is_null_separated:
        return [os.fsdecode(item) for item in content.split(b"\0") if item]
    if b"\0" in content:
        raise UsageError(
            f"{source_name} has NUL bytes. If they separate its items, pass --null; if it is "
            "UTF-16, save it as UTF-8."
        )
    # Concatenated files have a byte-order mark at the start of each part.
    lines = (line.removeprefix(codecs.BOM_UTF8) for line in content.splitlines())
    items = [os.fsdecode(line) for line in lines if line.strip()]
    if padded_item := next((item for item in items if item.endswith((" ", "\t"))), None):
        logging.getLogger("spits").warning(
            "%s has items with trailing whitespace, such as %r. The whitespace is kept.",
            source_name,
            padded_item,
        )
    return items
