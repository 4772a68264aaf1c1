"""Encodes and decodes tasks and results.

Each value is encoded as soon as it is produced, because a job may mutate and reuse the object for
its next task. An encoded value is one of:

- an int, float, bool or None, unchanged: these are immutable, and need no separate pickle;
- `bytes`: a plain pickle;
- a tuple: a pickle that may name the job's own classes, then its out-of-band buffers;
- a list, for an Executor's call: see `adapters/call_packing.py`.

A batch is a pickled list of encoded values. Splitting a batch never runs the job's code.
"""

import io
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from pickle import dumps
from typing import Any

from spits.bundling.format1 import Format1Unpickler
from spits.bundling.module_restorer import ModuleRestorer
from spits.bundling.module_state import ModuleCapture
from spits.bundling.pickler import DefinitionPickler
from spits.bundling.registry import DefinitionRegistry, use_registry
from spits.bundling.value_pickler import SnapshotCache, ValuePickler, load_definition
from spits.errors import SpitsError
from spits.wire.messages import PYTHON_VERSION
from spits.wire.sockets import MAX_VALUE_BYTES, Frames

IMMUTABLE_SCALAR_TYPES = frozenset({int, float, bool, type(None)})

MAX_BATCH_BYTES = 2**20
"""A batch is sent once it reaches this size, so a buffer this large need not be copied."""

EncodedValue = Any


class Codec:
    """Encodes and decodes the values of one job.

    `classes` are those that the job holds by value, from a script or a notebook. Values name them,
    and carry a snapshot of any other such definition. The launcher's codec has the captured
    `modules`, and that of a process which has loaded the job has their `restorer`.
    """

    def __init__(
        self,
        classes: Mapping[str, type],
        registry: DefinitionRegistry | None = None,
        modules: ModuleCapture | None = None,
        restorer: ModuleRestorer | None = None,
    ) -> None:
        self.registry = registry or DefinitionRegistry()
        self.modules, self.restorer = modules, restorer
        self.snapshots = SnapshotCache(
            self.registry,
            modules.references if modules else None,
            restorer.resolve_reference if restorer else None,
        )
        self.job_pickler: DefinitionPickler | None = None
        """In the launcher: the pickler that recorded the job's functions and classes."""
        self.sends_tokens = False
        """True on both sides of an Executor, whose values no journal holds."""
        self.format1_python: str | None = None
        self.unpack_call: Callable[[list[EncodedValue]], Any] = list
        self._zero_copy_buffers: list[Any] = []
        self._classes = dict(classes)
        self._idle_writer: _ValueWriter | None = None
        self.class_names = {id(cls): name for name, cls in classes.items()}
        self.held_classes: dict[int, type] = {}
        self._lock = threading.RLock()

    def encode_value(
        self, value: Any, zero_copy: bool = False, is_call: bool = False
    ) -> tuple[EncodedValue, int]:
        """Return the encoded value and its size in bytes.

        With `zero_copy`, the result may share large buffers with `value`, and only one thread may
        use this codec. `is_call` means that `value` holds a CapturedValue.
        """
        try:
            data = (
                dumps(value, 5, buffer_callback=self._add_buffer) if zero_copy else dumps(value, 5)
            )
            is_plain = data.find(b"__main__") < 0  # faster than `in`
            if is_plain and data.find(pickle.STACK_GLOBAL) >= 0:
                is_plain = not _may_hold_exception(value, data)
            if is_plain and self.registry.has_markers:
                is_plain = data.find(b"\x8c\x06object") < 0  # the pickled name of the class
        except pickle.PicklingError, AttributeError, TypeError, NotImplementedError:
            is_plain = False
        except BaseException:
            self._zero_copy_buffers.clear()
            raise
        if is_call and is_plain:
            is_plain = data.find(b"random") < 0  # the module of any generator
        if is_plain and (size := len(data)) < MAX_BATCH_BYTES and not self._zero_copy_buffers:
            return data, size
        buffers, self._zero_copy_buffers = self._zero_copy_buffers, []
        if not is_plain:
            data, buffers = self._pickle_with_definitions(value, zero_copy)
        sizes = [len(data), *(memoryview(buffer).nbytes for buffer in buffers)]
        validate_size(size := sum(sizes))
        return (pickle.PickleBuffer(data) if size >= MAX_BATCH_BYTES else data, *buffers), size

    def decode_value(self, encoded: EncodedValue) -> Any:
        if type(encoded) is bytes:
            if not (self.format1_python and b"spits" in encoded):
                return pickle.loads(encoded)
            encoded = (encoded,)
        if type(encoded) is list:
            return self.unpack_call(encoded)
        if type(encoded) is not tuple:
            return encoded
        unpickler: _Unpickler | _UpgradingUnpickler
        if self.format1_python:
            unpickler = _UpgradingUnpickler(io.BytesIO(encoded[0]), buffers=encoded[1:])
            unpickler.can_run_code = self.format1_python == PYTHON_VERSION
            unpickler.find_script_class = self._find_script_class
        else:
            unpickler = _Unpickler(io.BytesIO(encoded[0]), buffers=encoded[1:])
        unpickler.codec = self
        with use_registry(self.registry):
            return unpickler.load()

    def decode_values(self, items: list[EncodedValue]) -> Iterable[Any]:
        if IMMUTABLE_SCALAR_TYPES.issuperset(item_types := set(map(type, items))):
            return items
        is_plain = item_types == {bytes} and not self.format1_python
        return map(pickle.loads if is_plain else self.decode_value, items)

    def get_job_class(self, name: str) -> type:
        if name not in self._classes:
            raise pickle.UnpicklingError(f"the job no longer has the class {name}")
        return self._classes[name]

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < MAX_BATCH_BYTES:
            return True
        self._zero_copy_buffers.append(pickle.PickleBuffer(buffer.raw()))
        return False

    def _pickle_with_definitions(self, value: Any, zero_copy: bool) -> tuple[bytes, list[Any]]:
        with self._lock:
            # The writer is not reentrant, and pickling a value may encode another.
            writer, self._idle_writer = self._idle_writer or _ValueWriter(self), None
            encoded = writer.pickle_value(value, zero_copy)
            self._idle_writer = writer
        return encoded

    def _find_script_class(self, name: str) -> type | None:
        return self._classes.get(name) or self.registry.find_script_definition("__main__", name)


class _ValueWriter:
    """A reusable pickler. Creating one costs more than pickling a small value."""

    def __init__(self, codec: Codec) -> None:
        self._snapshots = codec.snapshots
        self._stream = io.BytesIO()
        self._buffers: list[Any] = []
        self._is_zero_copy = False
        pickler = self._pickler = ValuePickler(self._stream, codec.registry, None, self._add_buffer)
        pickler.snapshots, pickler.sends_tokens = codec.snapshots, codec.sends_tokens
        pickler.class_names, pickler.name_class = codec.class_names, resolve_job_class
        pickler.held_classes = codec.held_classes

    def pickle_value(self, value: Any, zero_copy: bool) -> tuple[bytes, list[Any]]:
        self._is_zero_copy = zero_copy
        self._pickler.dump(value)
        self._pickler.reset()
        data, buffers, self._buffers = self._stream.getvalue(), self._buffers, []
        self._stream.seek(0)
        self._stream.truncate()
        return data, buffers

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Return True to have the buffer copied into the pickle."""
        memory = buffer.raw()
        if self._snapshots.holds_buffer(memory.obj):
            self._buffers.append(memory.obj)
        elif self._is_zero_copy and memory.nbytes >= MAX_BATCH_BYTES:
            self._buffers.append(pickle.PickleBuffer(memory))
        else:
            return True
        return False


class _CodecLookup:
    """Substitutes a codec's methods for the two functions that pickles name in their place."""

    codec: Codec

    def find_class(self, module: str, name: str) -> Any:
        definition = super().find_class(module, name)  # type: ignore[misc]
        if definition is resolve_job_class:
            return self.codec.get_job_class
        return self.codec.snapshots.load_definition if definition is load_definition else definition


class _Unpickler(_CodecLookup, pickle.Unpickler):
    pass


class _UpgradingUnpickler(_CodecLookup, Format1Unpickler):
    pass


def _may_hold_exception(value: Any, data: bytes) -> bool:
    """Return True if `value`, whose plain pickle is `data`, may contain an exception.

    Plain pickle passes an exception's `args` to its constructor, which may change its message.

    One that is nested in `value` is recognized by the conventional name of its class.
    """
    return (
        isinstance(value, BaseException) or data.find(b"Error") >= 0 or data.find(b"Exception") >= 0
    )


def resolve_job_class(name: Any) -> type:
    """Stored pickles name this placeholder, which a codec replaces by `Codec.get_job_class`."""
    raise pickle.UnpicklingError(f"only its job can load the class {name}")


class ValueTooLargeError(SpitsError):
    pass


def validate_size(size: int) -> None:
    if size > MAX_VALUE_BYTES:
        raise ValueTooLargeError(
            f"A value of {size:,} bytes is past the limit of {MAX_VALUE_BYTES:,} for one task, "
            "result or job. Split it, or pass it as a file."
        )


def encode_batch(items: list[EncodedValue]) -> bytes:
    """Encode a batch as one frame."""
    return pickle.dumps(items, 5)


def encode_batch_zero_copy(items: list[EncodedValue]) -> list[Any]:
    """Encode a batch as a pickle frame followed by one frame for each large buffer."""
    buffers: list[pickle.PickleBuffer] = []
    return [
        pickle.dumps(items, 5, buffer_callback=buffers.append),
        *(buffer.raw() for buffer in buffers),
    ]


def decode_batch(frames: Frames) -> list[EncodedValue]:
    return pickle.loads(frames[0], buffers=frames[1:])  # type: ignore[no-any-return]
