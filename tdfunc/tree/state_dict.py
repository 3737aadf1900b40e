"""A tree's leaves in the form in which a module gives its state, and back."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from tdfunc.core.crossing import crossed
from tdfunc.core.edit import Edit
from tdfunc.core.node import SEQUENCE_KINDS, Node, as_sequence, by_position, sequence_kind
from tdfunc.core.traverse import walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.column import Column, column
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import Entry
from tdfunc.tree.base import Tree


def _flat_state(state: Mapping[str, Any], is_leaf: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    """A nested state with dotted keys. A leaf's value may be a dict or a list too, so `is_leaf` tells by the key."""
    flat = {}
    for key, value in state.items():
        if isinstance(value, (Mapping, tuple, list)) and not is_leaf(prefix + key):
            flat.update(
                _flat_state(value if isinstance(value, Mapping) else by_position(value), is_leaf, f"{prefix}{key}.")
            )
        else:
            flat[prefix + key] = value
    return flat


def for_keeping(state: Any, holder: Node) -> Any:
    """A nested state whose tensors `holder` may keep: the trees in it have `crossed` over."""
    if isinstance(state, Node) or type(state) not in (dict, OrderedDict):
        return crossed(state, holder)
    kept = copy.copy(state)  # with its `_metadata`
    kept.update({key: for_keeping(value, holder) for key, value in state.items()})
    return kept


def _description(node: Node) -> dict[str, object]:
    kind = sequence_kind(node)
    unbatched = [key for key, entry in node._data.items() if isinstance(entry, UnbatchedTensor)]
    return {"batch_size": list(node._batch), "unbatched": unbatched} | (
        {} if kind is None else {"sequence": kind.__name__}
    )


def _like_leaf(path: Path, leaf: Any, value: Any) -> Any:
    """A stored value as the kind of leaf that it came from, which a list alone does not tell."""
    if isinstance(leaf, Column):
        return column(value, leaf.shape) if leaf.shape else Constant(value)
    if isinstance(leaf, Tensor) and isinstance(value, Tensor) and not leaf.is_nested and leaf.shape != value.shape:
        raise MismatchError(
            f"at {show(path)} the state has the shape {list(value.shape)}, and the tree {list(leaf.shape)}."
        )
    return type(leaf)(value) if isinstance(leaf, Constant) else value


def rebuilt(blank: Node, state: Mapping[str, Any]) -> Node:
    """The tree that a state came from. Its `_metadata` has the `_description` of each node, by dotted path."""
    nodes = {name: node for name, node in getattr(state, "_metadata", {}).items() if "batch_size" in node}
    tree = blank._like({}, tuple(nodes[""]["batch_size"]) if "" in nodes else blank._batch, None)
    with Edit(tree) as edit:
        for name in [name for name in nodes if name]:
            child, kind = tree._plain()._make({}, tuple(nodes[name]["batch_size"])), nodes[name].get("sequence")
            edit.put(tuple(name.split(".")), child if kind is None else as_sequence(child, SEQUENCE_KINDS[kind]))
        for key, value in _flat_state(state, lambda name: name not in nodes).items():
            parent, _, last = key.rpartition(".")
            value = UnbatchedTensor(value) if last in nodes.get(parent, {}).get("unbatched", ()) else value
            is_constant = nodes and not isinstance(value, (Tensor, Entry, list))
            edit.put(tuple(key.split(".")), Constant(value) if is_constant else value)
    return edit.tree


def state_of(tree: Tree, destination: dict[str, Any] | None, prefix: str, flatten: bool) -> dict[str, Any]:
    """The leaves of a plain tree, added to `destination`, or in a new dict from which `rebuilt` makes it again."""
    state: Any = destination
    if state is None:
        state = OrderedDict()
        nodes = [(path, node) for path, node in [((), tree), *walk(tree, branches=True)] if isinstance(node, Node)]
        state._metadata = {".".join(path): _description(node) for path, node in nodes}
    entries = (tree.flatten_keys() if flatten else tree).to_dict()
    state.update((prefix + key, value) for key, value in entries.items())
    return state


def entries_for(tree: Tree, state: Mapping[str, Any], strict: bool) -> dict[Path, Any]:
    """The values in a flat or nested state, by the paths of the leaves of `tree` that they are for."""
    Tree.flatten_keys(tree)  # refuses keys that collide
    own = {".".join(path): (path, leaf) for path, leaf in walk(tree)}
    given = _flat_state(state, own.__contains__)
    if strict and own.keys() != given.keys():
        raise KeyMismatchError(
            f"load_state_dict: the state lacks {[key for key in own if key not in given]}, and the tree lacks "
            f"{[key for key in given if key not in own]}. Pass strict=False to load the rest."
        )
    return {path: _like_leaf(path, leaf, given[key]) for key, (path, leaf) in own.items() if key in given}
