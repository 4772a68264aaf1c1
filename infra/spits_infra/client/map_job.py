"""A fleet's `spits.map`: a job that reads its items from a file and writes its results to one.

Items are encoded by the client's codec, and only a slot decodes them. Results are ordinary pickles,
in which the script's definitions have the tokens that the client's registry resolves to its own.
"""

import itertools
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from spits.bundling.builder import list_held_paths
from spits.bundling.path_rewriting import PathRewriter
from spits.bundling.pickler import DefinitionPickler
from spits.bundling.registry import use_registry
from spits.error_info import capture_error
from spits.errors import UsageError
from spits.job import Job, MapJob, declare_paths
from spits.paths import Input, Output, get_relocations
from spits.serialization import IMMUTABLE_SCALAR_TYPES, Codec, EncodedValue
from spits_infra.path_mapping import map_paths_to_client, rewrite_encoded_paths

_ITEMS_PER_PICKLE = 1000


class EncodedItem:
    """Stored pickles name this class."""

    codec: ClassVar[Codec]
    rewriter: ClassVar[PathRewriter]
    """These belong to the process that has loaded the job."""

    def __init__(self, encoded_value: EncodedValue) -> None:
        self.encoded_value = encoded_value

    def decode_item(self) -> Any:
        return self.codec.decode_value(rewrite_encoded_paths(self.encoded_value, self.rewriter))

    def __repr__(self) -> str:
        return repr(self.decode_item())


class Map(Job):
    """Its name appears in the status of a run, and `calls` is the job of a local `map`."""

    ordered = True
    _sends_exceptions = True

    def __init__(self, calls: MapJob, items: Input, results: Output) -> None:
        self.calls, self.items, self.results = calls, items, results
        for name in ("speculate", "task_cores", "task_memory", "task_gpus"):
            setattr(self, name, getattr(calls, name))
        declare_paths(
            self,
            (
                path.absolute() if isinstance(path, Output) else path
                for path in list_held_paths(calls)
            ),
        )

    def tasks(self) -> Iterator[Any]:
        return enumerate(_iter_stored_items(self.items))

    def work(self, task: Any) -> Any:
        item = task[1]
        return self.calls.work(item.decode_item() if type(item) is EncodedItem else item)

    def begin(self) -> None:
        self._file = self.results.open("wb")

    def commit(self, task: Any, result: Any) -> None:
        DefinitionPickler(self._file, EncodedItem.codec.registry).dump([(task[0], result)])

    def finish(self) -> None:
        self._file.close()

    def _set_codec(self, codec: Codec) -> None:
        EncodedItem.codec = codec
        relocations = get_relocations().items()
        EncodedItem.rewriter = PathRewriter({k: v for k, v in relocations if os.path.isabs(k)})


def get_results_path(directory: Path, run_id: str) -> Path:
    return directory / f"{run_id}-results.pickle"


def write_items(path: Path, items: Iterable[Any], codec: Codec) -> None:
    """Write `items` to `path` as consecutive pickles, each of a list."""
    encoded_items = (_encode_item(index, item, codec) for index, item in enumerate(items))
    with path.open("wb") as file:
        for batch in itertools.batched(encoded_items, _ITEMS_PER_PICKLE, strict=False):
            pickle.dump(list(batch), file, 5)


def iter_stored_results(path: Path, codec: Codec, files_root: str) -> Iterator[Any]:
    """Yield the results in `path`, with the client's own classes and paths."""
    rewriter = PathRewriter({files_root: ""})
    with path.open("rb") as file:
        while file.peek(1):
            start = file.tell()
            with use_registry(codec.registry):
                pairs = pickle.load(file)
                size_bytes = file.tell() - start
                file.seek(start)
                pickled = file.read(size_bytes)
                if os.fsencode(files_root) in pickled:
                    pairs = pickle.loads(rewriter.rewrite_pickles(pickled))
                    pairs = map_paths_to_client(pairs, files_root)
            yield from (result for _, result in pairs)


def _encode_item(index: int, item: Any, codec: Codec) -> Any:
    if type(item) in IMMUTABLE_SCALAR_TYPES:
        return item
    try:
        return EncodedItem(codec.encode_value(item)[0])
    except Exception as error:
        cause = capture_error(error).summary
        raise UsageError(f"Item {index} cannot be pickled. {cause}") from error


def _iter_stored_items(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.peek(1):
            yield from pickle.load(file)
