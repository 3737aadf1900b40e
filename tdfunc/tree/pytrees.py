"""Walking any pytree: the tuples, lists, dicts, distributions and registered classes around trees and tensors.

The walks stop at trees, which have walks of their own in `tdfunc.core`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import optree
import torch
from torch import Tensor

from tdfunc._torch import torch_pytree, untraced
from tdfunc.core.batch import common_prefix
from tdfunc.core.contents import hides_tensors
from tdfunc.core.node import Node, as_sequence
from tdfunc.core.traverse import entries_of
from tdfunc.errors import KeyMismatchError, MismatchError, blame, show
from tdfunc.keys import Path
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.leaves.entry import Entry
from tdfunc.tree.base import Tree
from tdfunc.tree.distribution_parts import outline_of
from tdfunc.tree.frozen import FrozenTensorDict

F = TypeVar("F", bound=Callable[..., Any])
#: Trees and tensors, alone or in tuples, lists, dicts, named tuples and registered classes. No type can say that.
PyTree: TypeAlias = Any

_NEVER_CONTAINERS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Container(NamedTuple):
    """One level of a pytree."""

    keys: Sequence[Any]
    items: Sequence[Any]
    #: Makes a container like this one from a list of other items.
    rebuild: Callable[[list[Any]], Any]
    #: What else a registered class keeps, and needs to be equal in containers that are paired.
    metadata: Any = None


@untraced  # older versions of torch.compile cannot trace optree
def _is_registered_with_optree(kind: type) -> bool:
    return optree.register_pytree_node.get(kind, namespace="tdfunc") is not None


def open_container(value: object) -> Container | None:
    """The items of a container, or `None` for a tree, a tensor or any other leaf."""
    if type(value) is tuple or type(value) is list:
        return Container(range(len(value)), value, type(value))
    if type(value) is dict:
        keys = list(value)
        return Container(keys, list(value.values()), lambda items: dict(zip(keys, items, strict=True)))
    if type(value) in _NEVER_CONTAINERS or isinstance(value, (Tensor, Entry)):
        return None
    items, spec = torch_pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    if not spec.is_leaf():
        if isinstance(value, dict) and len(value) == len(items):
            return Container(list(value), items, spec.unflatten)
        return Container(getattr(value, "_fields", range(len(items))), items, spec.unflatten, spec.context)
    if not _is_registered_with_optree(type(value)):
        outline = outline_of(value)
        return None if outline is None else Container(outline.names, outline.items, outline.rebuild, outline.static)
    level = optree.tree_flatten_one_level(value, namespace="tdfunc")  # type: ignore[arg-type,var-annotated]
    return Container(level.entries, level.children, functools.partial(level.unflatten_func, level.metadata), level[1])


def map_structure(fn: Callable[..., Any], value: PyTree, *guides: Any) -> PyTree:
    """Apply `fn` to each tree, tensor or other leaf in `value`, and to what `guides` have in that place.

    A guide, such as `in_dims`, follows the structure of `value`, except that an int, a string or `None` stands for
    everything below it.
    """
    if type(value) is tuple and (not guides or (len(guides) == 1 and type(guides[0]) is int)):  # the usual arguments
        return tuple([map_structure(fn, item, *guides) for item in value])
    if isinstance(value, (Tensor, Entry)) or (container := open_container(value)) is None:
        return fn(value, *guides)
    columns = [_guide_items(guide, value, container) for guide in guides]
    return container.rebuild([map_structure(fn, *row) for row in zip(container.items, *columns, strict=True)])


def _guide_items(guide: Any, value: PyTree, container: Container) -> Sequence[Any]:
    count = len(container.items)
    if guide is None or isinstance(guide, (int, str)):
        return [guide] * count
    if isinstance(guide, dict) and isinstance(value, dict):
        if guide.keys() == value.keys():
            return [guide[key] for key in container.keys]
    elif (other := open_container(guide)) is not None and len(other.items) == count:
        return other.items
    raise ValueError(f"{guide!r} does not have the structure of the {type(value).__name__} with {count} items.")


def zip_structures(fn: Callable[..., Any], values: Sequence[PyTree], path: Path = ()) -> PyTree:
    """Call `fn(path, *leaves)` at each place of the first value that holds no container. The others must match it."""
    container = open_container(values[0])
    if container is None:
        try:
            return fn(path, *values)
        except Exception as error:
            blame(error, *path)
            raise
    columns = [container.items, *[_paired_items(values[0], container, other, path) for other in values[1:]]]
    rows = zip(container.keys, zip(*columns, strict=True), strict=True)
    return container.rebuild([zip_structures(fn, row, (*path, str(key))) for key, row in rows])


def _paired_items(value: PyTree, container: Container, other: PyTree, path: Path) -> Sequence[Any]:
    """The items of `other`, in the order of those of `value`."""
    place = f"at {show(path)}: " if path else ""
    if isinstance(value, dict) and isinstance(other, dict):
        if value.keys() != other.keys():
            raise KeyMismatchError(f"{place}the keys {list(value)} and {list(other)} differ. Give both the same keys.")
        return [other[key] for key in container.keys]
    theirs = open_container(other)
    alike = type(other) is type(value) or (type(other) in (tuple, list) and type(value) in (tuple, list))
    if theirs is None or not alike or len(theirs.items) != len(container.items):
        raise MismatchError(f"{place}{describe(value)} is paired with {describe(other)}. Give both one structure.")
    if not same_value(container.metadata, theirs.metadata):
        raise MismatchError(f"{place}the static parts {container.metadata!r} and {theirs.metadata!r} differ.")
    return theirs.items


def describe(value: object) -> str:
    """What kind of thing `value` is, for an error."""
    if value is None:
        return "None"
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype}{list(value.shape)}"
    container = open_container(value)
    return f"a {type(value).__name__}" + ("" if container is None else f" of {len(container.items)} items")


def refuse_hidden_tensors(leaf: object) -> None:
    """Raise if a leaf that is about to be passed over as a constant holds data."""
    if isinstance(leaf, np.ndarray):
        raise TypeError("a NumPy array would be passed over here. Convert it with torch.from_numpy or tdfunc.freeze.")
    if isinstance(leaf, (Tensor, Entry)):
        return
    is_module = isinstance(leaf, torch.nn.Module)
    if hides_tensors(leaf) or (is_module and len([*leaf.parameters(), *leaf.buffers()]) > 0):  # type: ignore[attr-defined]
        remedy = "Take a module's tensors out with nn.parameters, and run it with nn.call."
        if not is_module:
            remedy = (
                "Register the class with tdfunc.pytree.register_node, make it a TensorClass, or convert it with "
                f"tdfunc.freeze. {remedy} Wrap a constant in tdfunc.NonTensorData."
            )
        raise TypeError(f"the tensors in a {type(leaf).__name__} would be passed over here. {remedy}")


def leaves_of(value: PyTree) -> list[Any]:
    """The trees, tensors, columns and ragged rows in `value`."""
    if isinstance(value, (Tensor, Entry)):
        return [value]
    container = open_container(value)
    return [] if container is None else [leaf for item in container.items for leaf in leaves_of(item)]


def is_mutable(value: object) -> bool:
    """Whether `value` is a tree that can be changed in place."""
    return isinstance(value, Node) and not value._frozen


def cloned_if_mutable(value: PyTree) -> PyTree:
    """`value` with its mutable trees cloned, so that a user's function may write into them."""
    return map_structure(lambda leaf: leaf.clone() if is_mutable(leaf) else leaf, value)


def protected(value: PyTree) -> PyTree:
    """`value` with the nesting of its mutable trees copied, so that a user's function cannot change their keys."""
    return map_structure(lambda x: x._copy() if is_mutable(x) else x, value)


def map_tensors(fn: Callable[[Tensor], Tensor], value: PyTree) -> PyTree:
    """Apply `fn` to the tensors in `value`, always in one order. A packed tree gives its buffers."""
    return map_structure(lambda x: fn(x) if isinstance(x, Tensor) else x._map(fn) if isinstance(x, Entry) else x, value)


def tensors_of(value: PyTree) -> list[Tensor]:
    """The tensors that `map_tensors` visits."""
    found = []

    def note(x: Tensor) -> Tensor:
        found.append(x)
        return x

    map_tensors(note, value)
    return found


def as_tree(value: PyTree) -> tuple[Any, Callable[[Tree], PyTree]]:
    """Any pytree as one tree, and the function that turns a tree with the same paths back.

    A tree is itself. Otherwise the keys are the positions and keys as strings, and the batch size is what the trees
    inside share with each other and with any tensors beside them. Without a tree inside, there are no batch dims.
    A path that is missing on the way back becomes `None`.
    """
    if isinstance(value, Node):
        return value, lambda tree: tree
    leaves = leaves_of(value)
    if not leaves:
        map_structure(refuse_hidden_tensors, value)
        raise TypeError(f"{describe(value)} holds no tree or tensor. Convert it with tdfunc.freeze.")
    shapes = [tuple(x.shape) for x in leaves if not isinstance(x, Constant)]
    batch = common_prefix(shapes) if any([isinstance(x, Node) for x in leaves]) else ()
    wrapped = value if open_container(value) is not None else {"value": value}

    def restore(tree: Tree) -> PyTree:
        restored = _from_entry(wrapped, tree)
        return restored if wrapped is value else restored["value"]

    return _as_entry(wrapped, batch), restore


def _as_entry(value: PyTree, batch: tuple[int, ...]) -> Any:
    if isinstance(value, Node):
        return value if value._frozen else value._recast(FrozenTensorDict)
    container = open_container(value)
    if container is None:
        refuse_hidden_tensors(value)
        return value if isinstance(value, (Tensor, Entry)) else Constant(value)
    entries = {str(key): _as_entry(item, batch) for key, item in zip(container.keys, container.items, strict=True)}
    if len(entries) != len(container.items):
        raise KeyMismatchError(f"the keys {list(container.keys)} are not distinct as strings. Rename one of them.")
    node = FrozenTensorDict._make(entries, batch)
    return as_sequence(node, type(value)) if type(value) in (tuple, list) else node


def _from_entry(model: PyTree, entry: Any) -> PyTree:
    container = open_container(model)
    if container is not None:
        entries = entries_of(entry) if isinstance(entry, Node) else {}
        pairs = zip(container.keys, container.items, strict=True)
        return container.rebuild([_from_entry(item, entries.get(str(key))) for key, item in pairs])
    if isinstance(entry, Node) and not model._frozen:
        return entry._recast(model._plain())
    return entry.data if isinstance(entry, Constant) and not isinstance(model, Constant) else entry


def named_after(fn: Callable[..., Any], transformed: F) -> F:
    """Give a transformed function the name and docstring of `fn`."""
    if not torch.compiler.is_compiling():
        functools.update_wrapper(transformed, fn, updated=())
    return transformed
