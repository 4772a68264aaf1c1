"""Circular doubly linked FIFO lists, stored together in one array of links.

An index into the array identifies either an item or a list's sentinel. The sentinel's index is the
list's id. An item is in at most one list.
"""

import numpy as np

from spits_apps.grid.model import RecordArray
from spits_apps.jit import jit_inline

NO_INDEX = -1

_LINK_DTYPE = np.dtype([("next", "i4"), ("previous", "i4"), ("list_id", "i4")])


def create_links(link_count: int) -> RecordArray:
    """Return links that each point to themselves: every list is empty, every item unlinked."""
    links = np.empty(link_count, _LINK_DTYPE)
    links["next"] = links["previous"] = np.arange(link_count)
    links["list_id"] = NO_INDEX
    return links


@jit_inline
def get_list_id(links: RecordArray, item: int) -> int:
    """Return the id of the list that contains `item`, or `NO_INDEX`."""
    return int(np.int64(links[item]["list_id"]))


@jit_inline
def get_first_item(links: RecordArray, list_id: int) -> int:
    """Return the item at the front of the list, or `NO_INDEX` if the list is empty."""
    item = int(np.int64(links[list_id]["next"]))
    return NO_INDEX if item == list_id else item


@jit_inline
def remove_item(links: RecordArray, item: int) -> None:
    """Remove `item` from its list, if it is in one."""
    link = links[item]
    next_index, previous_index = link["next"], link["previous"]
    links[previous_index]["next"] = next_index
    links[next_index]["previous"] = previous_index
    link["next"], link["previous"], link["list_id"] = item, item, NO_INDEX


@jit_inline
def move_item(links: RecordArray, item: int, list_id: int, to_front: bool) -> None:
    """Move `item` to the back of list `list_id`, or to its front if `to_front`."""
    remove_item(links, item)
    previous_index = list_id if to_front else links[list_id]["previous"]
    next_index = links[previous_index]["next"]
    link = links[item]
    link["next"], link["previous"], link["list_id"] = next_index, previous_index, list_id
    links[link["next"]]["previous"] = item
    links[previous_index]["next"] = item
