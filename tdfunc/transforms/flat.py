"""Trees as flat tensors: `ravel`, `vdot` and `pack`."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.core.construct import require_tree
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.pairwise import broadcast, map_nodes
from tdfunc.core.traverse import batch_of, numeric_leaves, replace_leaves, walk
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged
from tdfunc.tracing.context import is_recording
from tdfunc.tree.base import TensorDictBase, Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import as_tree

V = TypeVar("V")
Record = TypeVar("Record", bound=Tree)


def _check_exact(path: Path, leaf: Tensor, dtype: torch.dtype) -> None:
    if leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == dtype or leaf.is_meta:
        return
    if not is_recording() and not is_vmapped(leaf) and not (leaf.to(dtype).real.to(leaf.dtype) == leaf).all():
        raise ValueError(f"ravel: the integers at {show(path)} do not fit {dtype} exactly. Partition them out first.")


def ravel(tree: V) -> tuple[Tensor, Callable[[Tensor], V]]:
    """Lay all tensors of a tree end to end in one.

    >>> flat, unravel = tdfunc.ravel(tdfunc.freeze({"w": torch.zeros(4, 2, 3), "b": torch.ones(4, 3)}, [4]))
    >>> flat.shape, unravel(flat[0])["w"].shape
    (torch.Size([4, 9]), torch.Size([2, 3]))

    Args:
        tree: A tree, or any other pytree. Leaves lie in sorted key order, so trees built in different orders line up.

    Returns:
        A tensor of shape `[*batch_size, n]`, in which mixed dtypes are promoted, and the function `unravel` that turns
        such a tensor back. That takes any leading dims as the batch size, and restores dtypes, constants and columns.
    """
    node, restore = as_tree(tree)
    batch, template = batch_of(node), node._copy()
    n = len(batch)
    found = dict(walk(template))
    for path, leaf in numeric_leaves(template).items():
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
        for path, leaf in found.items():
            if isinstance(leaf, Coded) and lead != batch:
                raise MismatchError(
                    f"unravel: the column at {show(path)} fits only the batch size {list(batch)}. Exclude it."
                )
            if not is_dense(leaf):
                parts[path] = leaf._map(lambda x: x)
        for (path, leaf), part in zip(leaves.items(), flat.split_with_sizes(sizes, -1), strict=True):
            if mixed:
                part = (part if leaf.is_complex() else part.real).to(leaf.dtype)
            parts[path] = part.reshape(lead + leaf.shape[n:])
        model = template if lead == batch else template._move(lambda x: x, batch, lead, lambda _: (None,) * len(lead))
        return restore(replace_leaves(model, parts))

    return torch.cat(pieces, -1) if pieces else torch.zeros((*batch, 0), device=node.device), unravel


def vdot(a: object, b: object) -> Tensor:
    """The inner product over all leaves, for each row.

    >>> t = tdfunc.freeze({"w": [[1.0, 2.0], [0.0, 0.0]], "b": [3.0, 1.0]}, [2])
    >>> tdfunc.vdot(t, t)
    tensor([14.,  1.])

    Args:
        a: A tree, or any other pytree. Complex numbers in it are conjugated, as by `torch.vdot`.
        b: Another with the same keys and feature shapes. The batch sizes broadcast, as in arithmetic.

    Returns:
        A tensor shaped like the batch size. Products are summed in at least 32 bits, or 64 for integers.
    """
    first, second = as_tree(a)[0], as_tree(b)[0]
    if batch_of(first) != batch_of(second):
        first, second = broadcast([first, second])
    batch = batch_of(first)
    products = map_nodes(_product, [first, second]).sum("feature")
    sums = [x.reshape((*batch, math.prod(x.shape[len(batch) :]))).sum(-1) for _, x in walk(products) if is_dense(x)]
    if not sums:
        return torch.zeros(batch, device=first.device)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in sums])
    return functools.reduce(torch.add, [x.to(sums[0].device, dtype) for x in sums])


def _product(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        raise MismatchError(f"vdot: the shapes {list(x.shape)} and {list(y.shape)} differ. Reshape one of them.")
    dtype = torch.promote_types(x.dtype, y.dtype)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else torch.int64
    return x.to(wide).conj() * y.to(wide)


@overload
def pack(tree: TensorDictBase) -> FrozenTensorDict: ...
@overload
def pack(tree: Record) -> Record: ...
def pack(tree: Tree) -> Any:
    """A frozen copy of a tree, backed by one `[*batch_size, n]` buffer for each dtype and device.

    >>> t = tdfunc.pack(tdfunc.freeze({"a": torch.ones(4, 2), "b": torch.ones(4, 3)}, [4]))
    >>> (t + t)["b"][0]  # one addition, however many leaves
    tensor([2., 2., 2.])

    Arithmetic, indexing, shape operations, joins, `to`, `clone`, `vmap`, `grad` and optimizer steps cost one kernel
    for each buffer, and give packed trees. Anything else works on the leaves, which are views, and gives a plain tree.
    No value, shape or dtype changes, but with batch dims the leaves are not contiguous.

    Args:
        tree: Any tree.

    Returns:
        A frozen tree. A tensorclass keeps its class.
    """
    require_tree(tree, "pack")
    if is_packed(tree):
        return tree
    return pack_node(tree if tree._frozen else tree._recast(FrozenTensorDict))
