import copy
import datetime
import decimal
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spits.bundling.fingerprint import compute_fingerprint, compute_fingerprints

scalars = st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3)
values = st.recursive(
    scalars | st.frozensets(scalars, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(scalars, inner, max_size=3),
    max_leaves=8,
)


class ValueHolder:
    def __init__(self, value):
        self.value = value


@given(values, values)
def test_fingerprints_are_equal_if_and_only_if_values_are(first, second):
    assert compute_fingerprint(first) == compute_fingerprint(copy.deepcopy(first))
    assert (compute_fingerprint(first) == compute_fingerprint(second)) == (first == second)


def test_objects_are_fingerprinted_by_content():
    def build_values(n):
        cyclic = ValueHolder(None)
        cyclic.value = [cyclic, n]
        return [
            np.arange(5000) + n * (np.arange(5000) == 2500),
            np.float32(n),
            ValueHolder(float("nan") if n else 0.0),
            Path(str(n)),
            datetime.date(2020, 1, n + 1),
            decimal.Decimal(n),
            range(n),
            np.random.default_rng(n),
            cyclic,
        ]

    for value, equal_value, different_value in zip(
        build_values(1), build_values(1), build_values(0), strict=True
    ):
        assert (
            compute_fingerprint(value)
            == compute_fingerprint(equal_value)
            != compute_fingerprint(different_value)
        ), value


def build_mesh(side, order=list):
    nodes = [ValueHolder({"n": n, "neighbors": set()}) for n in range(side * side)]
    for n in order(range(len(nodes))):
        for neighbor in (nodes[n - 1], nodes[n - side]):
            nodes[n].value["neighbors"].add(neighbor)
            neighbor.value["neighbors"].add(nodes[n])
    return nodes


def test_cyclic_graph_fingerprint_depends_on_nodes_and_edges_but_not_insertion_order():
    changed, relinked = build_mesh(20), build_mesh(20)
    changed[210].value["n"] = -1
    relinked[210].value["neighbors"] ^= {relinked[211], relinked[212]}
    assert compute_fingerprint(build_mesh(20)[0]) == compute_fingerprint(
        build_mesh(20, reversed)[0]
    )
    roots = [build_mesh(20)[0], build_mesh(20)[1], changed[0], relinked[0]]
    assert len(set(map(compute_fingerprint, roots))) == len(roots)


def test_deep_shared_structure_is_fingerprinted_in_linear_time():
    def build_nested_value(leaf):
        return functools.reduce(lambda inner, _: ValueHolder((inner, inner)), range(2000), leaf)

    assert (
        compute_fingerprint(build_nested_value(1))
        == compute_fingerprint(build_nested_value(1))
        != compute_fingerprint(build_nested_value(2))
    )


def test_closure_fingerprint_depends_on_captured_values():
    def build_closure(n):
        return lambda: n

    assert (
        compute_fingerprint(build_closure(1))
        == compute_fingerprint(build_closure(1))
        != compute_fingerprint(build_closure(2))
    )


def test_fingerprint_stored_in_run_directories_is_stable():
    cyclic = [1.5, "text", {b"key": {None}}]
    cyclic.append(cyclic)
    assert compute_fingerprint(cyclic) == "f6aa04c9d76ca3117052b7b57f98edda"


def test_script_fingerprint_is_independent_of_hash_seed():
    script = """
import dataclasses, enum, functools, sys
from spits.bundling.fingerprint import compute_fingerprint
LIMIT = int(sys.argv[1])
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Job:
    size: int = 3
    @functools.cache
    def work(self, task): return task in {"a", "b", "c"} and Colour.RED and LIMIT
print(compute_fingerprint(Job))
"""

    def compute_in_subprocess(limit, seed):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", script, limit], env=env)

    assert (
        compute_in_subprocess("1", "1")
        == compute_in_subprocess("1", "2")
        != compute_in_subprocess("2", "1")
    )


def test_batch_fingerprints_of_shared_values_equal_individual_fingerprints():
    table, ring = [(1, [2]), {"a": (3, [4])}], [[5]]
    ring += [ring, table]
    values = {"ring": ring, "table": table, "both": [table, ring], "again": table, "plain": 7}
    assert compute_fingerprints(values) == {
        label: compute_fingerprint(value) for label, value in values.items()
    }
