"""Migration of stored JSON documents to the current format. Any package may import this.

It uses only the standard library, because the Lambda's zip includes it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spits.errors import UsageError

type Document = dict[str, Any]
type Upgrade = Callable[[Document], Document]


def upgrade_document(document: object, upgrades: Sequence[Upgrade], source: Path | str) -> Document:
    """Return a parsed JSON `document` in the current format, which is `len(upgrades) + 1`.

    `upgrades[0]` converts format 1 to 2, `upgrades[1]` converts 2 to 3, and so on. This function
    sets the key "format" after each step.

    Raises UsageError, whose message starts with `source`, if the document is damaged or has a
    newer format.
    """
    if not isinstance(document, dict) or "format" not in document:
        raise UsageError(f'{source} is damaged: the key "format" is missing.')
    stored_format, current_format = document["format"], len(upgrades) + 1
    if type(stored_format) is not int or stored_format < 1:
        raise UsageError(
            f'{source} is damaged: "format" must be a positive integer, not {stored_format!r:.80}.'
        )
    if stored_format > current_format:
        raise UsageError(
            f"{source} has format {stored_format}, and this version of SPITS reads up to format "
            f"{current_format}; install a newer SPITS."
        )
    for version in range(stored_format, current_format):
        try:
            document = upgrades[version - 1](document) | {"format": version + 1}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(
                f"{source} is damaged: it is not a valid document of format {version} ({error!r})."
            ) from error
    return document
