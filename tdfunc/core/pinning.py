"""Keeping the batch size when the `DataLoader` of an older torch pins a tree.

torch 2.9 and 2.10 ask whether a batch is a mapping before they look for a `pin_memory` method. They then call the class
with a dict of pinned values and nothing else, so the constructor has to find the original tree itself.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tdfunc.core.node import Node
from tdfunc.leaves.base import Entry

#: 2.13 is the oldest version that is known not to. Where torch does not, the check finds nothing.
PINS_TREES_AS_MAPPINGS = torch.__version__ < "2.13"


def rebuild_if_pinning(node: Node, pinned: Mapping[str, Any]) -> bool:
    """If torch's `pin_memory` is constructing `node`, set it up like the tree that is being pinned, and say so."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tdfunc."):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "torch.utils.data._utils.pin_memory":
        return False
    original = frame.f_locals.get("data")
    if not isinstance(original, Node):
        return False
    node._data = {key: _pinned_entry(entry, pinned[key]) for key, entry in original._data.items()}
    node._batch, node._names, node._device = original._batch, original._names, original._device
    return True


def _pinned_entry(entry: Any, pinned: Any) -> Any:
    """What torch pinned, unless that is the plain value of a constant or a sequence, or a leaf that it passed over."""
    if not isinstance(entry, Entry) or (isinstance(entry, Node) and type(pinned) is type(entry)):
        return pinned
    return entry._map(lambda x: x.pin_memory())
