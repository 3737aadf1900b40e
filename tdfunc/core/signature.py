"""What identifies a node apart from its entries, for caches."""

from collections.abc import Hashable, Mapping
from typing import Any

from tdfunc.core.node import Node
from tdfunc.core.packed import Packed


def signature_and_parts(node: Node) -> tuple[Hashable, Mapping[str, Any]]:
    """A value that is equal for nodes that `with_parts` rebuilds alike, and the node's `parts_of`."""
    data, layout = node._data, None
    if type(data) is Packed:
        data, layout = data.parts, (data.layout.signature, *data.layout.plan)
    return (type(node), node._frozen, node._batch, node._names, node._device, layout, *data), data
