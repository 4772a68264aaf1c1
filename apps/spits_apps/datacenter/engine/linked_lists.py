"""Intrusive doubly linked lists in record arrays.

The owner of a list has the fields `head` and `tail`, and a node has `previous` and `next`. All four
are indices into the array of nodes, or NONE.
"""

from typing import Any

from spits_apps.datacenter.engine.state import NONE, RecordArray
from spits_apps.jit import jit_inline


@jit_inline
def append_node(owner: Any, nodes: RecordArray, index: int) -> None:
    nodes[index].previous, nodes[index].next = owner.tail, NONE
    if owner.tail == NONE:
        owner.head = index
    else:
        nodes[owner.tail].next = index
    owner.tail = index


@jit_inline
def remove_node(owner: Any, nodes: RecordArray, index: int) -> None:
    previous_index, next_index = nodes[index].previous, nodes[index].next
    if previous_index == NONE:
        owner.head = next_index
    else:
        nodes[previous_index].next = next_index
    if next_index == NONE:
        owner.tail = previous_index
    else:
        nodes[next_index].previous = previous_index
