"""A node apart from its entries, for caches that must recognize it and make it again."""

from collections.abc import Callable, Mapping
from typing import Any

from tdfunc.core.node import Node
from tdfunc.core.packed import Packed, is_packed, with_parts


def rebuilder_of(node: Node) -> Callable[[dict[str, Any]], Node]:
    """`with_parts` for this node, as a function that is quick to call and keeps none of its parts."""
    blank, batch, names = with_parts(node, {}), node._batch, node._names
    build = blank._repacked if is_packed(node) else blank._like
    return lambda parts: build(parts, batch, names)


def signature_and_parts(node: Node) -> tuple[object, Mapping[str, Any]]:
    """A value that is equal for nodes that `with_parts` rebuilds alike, and the node's `parts_of`."""
    data, layout = node._data, None
    if type(data) is Packed:
        layout = data.layout.signature, *data.layout.plan
        data = data.parts
    return (type(node), node._frozen, node._batch, node._names, node._device, layout, *data), data
