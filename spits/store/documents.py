"""The formats of the run directory's JSON files, and their reader."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from spits.errors import UsageError
from spits.formats import Upgrade, upgrade_document

RUN_UPGRADES: list[Upgrade] = [dict]
"""For run.json. Format 2 changes job.msgpack, which `RunDirectory.read_bundle` upgrades."""
JOURNAL_UPGRADES: list[Upgrade] = [dict]
"""For journal/journal.json. Format 2 lets a record list files, and hold snapshots."""


def read_document[Document](
    path: Path, document_type: type[Document], upgrades: Sequence[Upgrade]
) -> Document:
    """Read a JSON file of the current or an older format."""
    return decode_document(path.read_bytes(), document_type, path, upgrades)


def decode_document[Document](
    content: bytes, document_type: type[Document], source: Path | str, upgrades: Sequence[Upgrade]
) -> Document:
    try:
        document = upgrade_document(msgspec.json.decode(content), upgrades, source)
        return msgspec.json.decode(msgspec.json.encode(document), type=document_type)
    except msgspec.DecodeError as error:
        raise make_corruption_error(source, error) from None


def make_corruption_error(path: Path | str, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged: {error}.")
