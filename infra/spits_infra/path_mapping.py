"""Maps the head's paths in results to the client's.

`files_root` is the directory on the head that corresponds to the client's `/`.
"""

from pathlib import PurePath
from typing import Any

from spits.bundling.path_rewriting import PathRewriter
from spits.report import Report
from spits.serialization import EncodedValue


def rewrite_encoded_paths(encoded: EncodedValue, rewriter: PathRewriter) -> EncodedValue:
    """Rewrite the paths in a value that a `Codec` has encoded."""
    if type(encoded) is bytes:
        return rewriter.rewrite_pickles(encoded)
    if type(encoded) is tuple:
        return rewriter.rewrite_pickles(bytes(encoded[0])), *encoded[1:]
    return encoded


def map_encoded_paths_to_client(encoded: EncodedValue, files_root: str) -> EncodedValue:
    """Remove `files_root` from the paths in an encoded value."""
    return rewrite_encoded_paths(encoded, PathRewriter({files_root: ""}))


def map_paths_to_client(value: Any, files_root: str) -> Any:
    """Remove `files_root` from strings and paths, also inside lists, tuples, dicts and Reports."""
    if type(value) is str or isinstance(value, PurePath):
        text = str(value)
        return type(value)(text.replace(files_root, "")) if files_root in text else value
    if type(value) in (list, tuple):
        return type(value)(map_paths_to_client(item, files_root) for item in value)
    if type(value) is dict:
        return {
            map_paths_to_client(key, files_root): map_paths_to_client(item, files_root)
            for key, item in value.items()
        }
    if type(value) is Report:
        return Report(**map_paths_to_client(vars(value), files_root))
    return value
