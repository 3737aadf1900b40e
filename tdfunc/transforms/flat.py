"""Trees as flat tensors: `ravel` and `pack`."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.core.construct import require_tree
from tdfunc.core.node import Node
from tdfunc.core.packed import Packed, pack_node
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Shape

T = TypeVar("T", bound=Tree)


def _check_exact(path: Path, leaf: Tensor, dtype: torch.dtype) -> None:
    if leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == dtype or leaf.is_meta:
        return
    if (
        not torch.compiler.is_compiling()
        and not is_vmapped(leaf)
        and not (leaf.to(dtype).real.to(leaf.dtype) == leaf).all()
    ):
        raise ValueError(f"ravel: the integers at {show(path)} do not fit {dtype} exactly. Partition them out first.")


def _refill(node: Node, prefix: Path, leaves: dict[Path, Tensor], old: Shape, new: Shape) -> Any:
    data = {}
    for key, value in node._data.items():
        path = (*prefix, key)
        if isinstance(value, Coded) and old != new:
            raise MismatchError(
                f"unravel: the column at {show(path)} fits only the batch size {list(old)}. Exclude it."
            )
        if isinstance(value, Node):
            data[key] = _refill(value, path, leaves, old, new)
        else:
            data[key] = value._map(lambda x: x) if isinstance(value, (Constant, Coded)) else leaves[path]
    return node._like(data, *node._led_by(old, new, None if old == new else lambda _: (None,) * len(new)))


def ravel(tree: T) -> tuple[Tensor, Callable[[Tensor], T]]:
    """All tensors of a tree in one of shape `[*batch_size, n]`, and the function that turns such a tensor back.

    >>> flat, unravel = tdfunc.ravel(tdfunc.freeze({"w": torch.zeros(4, 2, 3), "b": torch.ones(4, 3)}, [4]))
    >>> flat.shape, unravel(flat[0])["w"].shape
    (torch.Size([4, 9]), torch.Size([2, 3]))

    Leaves lie in sorted key order, so trees built in different orders line up. Mixed dtypes are promoted, and `unravel`
    casts them back. It takes any leading dims as the batch size, and restores constants and columns.
    """
    require_tree(tree, "ravel")
    batch, n, template = tree._batch, len(tree._batch), tree._copy()
    found = dict(walk(template))
    for path, leaf in found.items():
        if isinstance(leaf, Ragged) or is_jagged(leaf):
            raise MismatchError(f"ravel: the rows at {show(path)} are ragged. Call to_padded_tensor() first.")
    leaves = {path: found[path] for path in sorted(found) if is_dense(found[path])}
    sizes, dtypes = [math.prod(x.shape[n:]) for x in leaves.values()], [x.dtype for x in leaves.values()]
    dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()
    mixed = any([other != dtype for other in dtypes])
    for path, leaf in leaves.items() if mixed else ():
        _check_exact(path, leaf, dtype)
    pieces = [x.reshape((*batch, size)).to(dtype) for x, size in zip(leaves.values(), sizes, strict=True)]

    def unravel(flat: Tensor) -> Any:
        if not flat.ndim or flat.shape[-1] != sum(sizes):
            raise MismatchError(f"unravel needs a tensor whose last dim is {sum(sizes)}, not {list(flat.shape)}.")
        lead, parts = tuple(flat.shape[:-1]), {}
        for (path, leaf), part in zip(leaves.items(), flat.split_with_sizes(sizes, -1), strict=True):
            if mixed:
                part = (part if leaf.is_complex() else part.real).to(leaf.dtype)
            parts[path] = part.reshape(lead + leaf.shape[n:])
        return _refill(template, (), parts, batch, lead)

    return torch.cat(pieces, -1) if pieces else torch.zeros((*batch, 0), device=tree._device), unravel


def pack(tree: Tree) -> Any:
    """A frozen copy of a tree, backed by one `[*batch_size, n]` buffer for each dtype and device.

    >>> t = tdfunc.pack(tdfunc.freeze({"a": torch.ones(4, 2), "b": torch.ones(4, 3)}, [4]))
    >>> (t + t)["b"][0]  # one addition, however many leaves
    tensor([2., 2., 2.])

    Arithmetic, indexing, shape operations, joins, `to`, `clone`, `vmap`, `grad` and optimizer steps cost one kernel
    for each buffer, and give packed trees. Anything else works on the leaves, which are views, and gives a plain tree.
    No value, shape or dtype changes, but with batch dims the leaves are not contiguous. A tensorclass keeps its class.
    """
    require_tree(tree, "pack")
    if type(tree._data) is Packed:
        return tree
    return pack_node(tree if tree._frozen else tree._recast(FrozenTensorDict))
