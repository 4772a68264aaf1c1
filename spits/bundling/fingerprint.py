"""Fingerprints: digests that, unlike pickles, are equal for equal values in any process."""

import copyreg
import hashlib
import types
from collections.abc import Iterable, Mapping
from typing import Any, cast

from spits.bundling.introspection import (
    get_used_globals,
    is_pickled_by_value,
    is_singledispatch,
    list_class_attributes,
    read_cell,
)
from spits.bundling.random_streams import describe_generator, is_generator_type
from spits.bundling.special_objects import find_special_reducer

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str})
_MAX_REFINEMENT_ROUNDS = 24
"""Enough to propagate a difference across several objects, each of which is several nodes."""
_CLASS_DOCUMENTATION = ("__annotations__", "__doc__", "__firstlineno__")


def compute_fingerprints(values: Mapping[str, Any], with_code: bool = True) -> dict[str, str]:
    """Return the fingerprint of each value. An object that several hold is read once.

    Without `with_code`, a by-value class counts by its name and a function by its defaults and
    closure, so that the result does not depend on a Python version's bytecode.
    """
    final_nodes: dict[int, _Node] = {}
    return {label: _hash_graph(value, final_nodes, with_code) for label, value in values.items()}


def compute_fingerprint(value: Any) -> str:
    """Classes and functions count by name, or by content if they are pickled by value.

    Run directories hold these, so a change to the result for a value needs a new format.
    """
    return _hash_graph(value, {}, with_code=True)


def _hash_graph(value: Any, final_nodes: dict[int, _Node], with_code: bool) -> str:
    root = final_nodes.get(id(value)) or _Node(value, with_code)
    nodes = {id(value): root}
    stack = [] if root.is_final else [root]
    while stack:  # depth first, and each object once, however many others refer to it
        node = stack[-1]
        for part in node.pending_parts:
            if type(part) in _SCALAR_TYPES:
                node.parts.append(_hash_scalar(part))
            elif known_node := nodes.get(id(part)) or final_nodes.get(id(part)):
                node.parts.append(known_node)
            else:
                node.parts.append(nodes.setdefault(id(part), _Node(part, with_code)))
                stack.append(nodes[id(part)])
                break
        else:
            node.is_final = all(type(part) is bytes or part.is_final for part in node.parts)
            if node.is_final:
                node.digest, node.parts = node.combine_digests(), []
                final_nodes[id(node.value)] = nodes.pop(id(node.value))
            stack.pop()
    cyclic_nodes = [node for node in nodes.values() if not node.is_final]
    _refine_cyclic_digests(cyclic_nodes)
    return _hash_bytes(root.digest, *sorted(node.digest for node in cyclic_nodes)).hex()


class _Node:
    """An object in the graph. Its digest never becomes final if a cycle is reachable from it."""

    __slots__ = ("digest", "is_final", "is_ordered", "parts", "pending_parts", "value")

    def __init__(self, value: Any, with_code: bool) -> None:
        self.value = value  # kept, so that no other object gets its id
        self.parts: list[Any] = []
        self.is_final = False
        self.is_ordered = not (type(value) is dict or isinstance(value, set | frozenset))
        value_type, content, parts = type(value), b"", cast(Iterable[Any], ())
        if value_type in _SCALAR_TYPES:
            content = _hash_scalar(value)
        elif value_type in (bytes, bytearray):
            content = value
        elif value_type in (list, tuple) and _SCALAR_TYPES.issuperset(map(type, value)):
            content = ascii(value).encode()
        elif value_type in (list, tuple) or not self.is_ordered:
            parts = value.items() if value_type is dict else value
        else:
            parts = [_list_parts(value, with_code)]
        self.digest, self.pending_parts = (
            _hash_bytes(value_type.__qualname__.encode(), content),
            iter(parts),
        )

    def combine_digests(self) -> bytes:
        digests = [part if type(part) is bytes else part.digest for part in self.parts]
        return _hash_bytes(self.digest, *(digests if self.is_ordered else sorted(digests)))


def _refine_cyclic_digests(nodes: list[_Node]) -> None:
    """Hash each node with its parts' digests until a round distinguishes no more nodes."""
    distinct_count = 0
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        digests = [node.combine_digests() for node in nodes]
        for node, digest in zip(nodes, digests, strict=True):
            node.digest = digest
        previous_count, distinct_count = distinct_count, len(set(digests))
        if distinct_count == previous_count:
            return


def _hash_scalar(value: Any) -> bytes:
    return _hash_bytes((hex(value) if type(value) is int else ascii(value)).encode())


def _hash_bytes(*pieces: bytes) -> bytes:
    return hashlib.sha256(b"".join(pieces)).digest()[:16]


def _list_parts(value: Any, with_code: bool) -> Any:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.CodeType):
        return (value.co_code, value.co_consts, value.co_names) if with_code else None
    if isinstance(value, type | types.FunctionType):
        if not is_pickled_by_value(value):
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            return _list_class_parts(value) if with_code else value.__qualname__
        return _list_function_parts(value, with_code)
    if (callable(value) or isinstance(value, classmethod)) and hasattr(value, "__wrapped__"):
        return value.__wrapped__  # A decorator's state, like Numba's random id, is irrelevant.
    if isinstance(value, property):
        return value.fget, value.fset
    if is_generator_type(type(value)):
        return describe_generator(value)
    try:
        reduction = (find_special_reducer(value) or _return_not_implemented)(value)
        if reduction is NotImplemented:
            reduce = copyreg.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # Only cloudpickle can reduce it, so only its type is compared.
        return None
    if isinstance(reduction, str):
        return reduction
    return [*reduction[:3], *(list(items or ()) for items in reduction[3:5])]


def _return_not_implemented(_: Any) -> Any:
    return NotImplemented


def _list_class_parts(cls: type) -> Any:
    attributes = list_class_attributes(cls)
    for name in _CLASS_DOCUMENTATION:
        attributes.pop(name, None)
    return cls.__qualname__, cls.__bases__, attributes


def _list_function_parts(function: types.FunctionType, with_code: bool) -> Any:
    if is_singledispatch(function):
        return list(function.registry.items())  # type: ignore[attr-defined]
    cells = [read_cell(cell) for cell in function.__closure__ or ()]
    data = function.__qualname__, function.__defaults__, function.__kwdefaults__, cells
    return (function.__code__, data, get_used_globals(function)) if with_code else data
