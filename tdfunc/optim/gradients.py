"""Matching gradients with parameters, for optimizers that work on whole trees."""

from typing import Any

import torch
from torch import Tensor

from tdfunc.core.packed import packed_alike, packed_as
from tdfunc.core.traverse import replace_leaves, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.optim.members import densified, is_ragged
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict


def is_absent(grad: object, param: object) -> bool:
    """Whether an entry among the gradients stands for no gradient: it is `None`, or what `map` passed through."""
    if isinstance(grad, Constant):
        return grad.data is None or (isinstance(param, Constant) and grad == param)
    return grad is None or (isinstance(grad, Column) and isinstance(param, Column))


def mismatch(param: Any, other: Any) -> str:
    """The message for a gradient or a piece of state that does not fit its parameter."""
    got = [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in (param, other)]
    return f"a parameter, its gradient and state are float tensors of one shape, not {got[0]} and {got[1]}."


def gradients_by_path(params: Tree, grads: Tree) -> dict[Path, Any]:
    """The gradients that are present, as dense tensors or ragged rows. Raises if one fits no parameter."""
    leaves, found = dict(walk(params)), {}
    for path, grad in walk(grads):
        param = leaves.get(path)
        if is_absent(grad, param):
            continue
        if param is None:
            raise KeyMismatchError(f"there is a gradient for {show(path)}, but no such parameter. Exclude it.")
        fits = has_gradient(param) and has_gradient(grad)
        if not fits or not (is_ragged(param) or is_ragged(grad) or grad.shape == param.shape):
            raise MismatchError(f"at {show(path)}: {mismatch(param, grad)}")
        found[path] = densified(grad)
    return found


def completed(trained: FrozenTensorDict, params: Tree, grads: Tree) -> tuple[FrozenTensorDict, list[Path]]:
    """A gradient for every leaf of `trained`, with zeros for those that `grads` lacks, and the paths of those."""
    if packed_alike([trained, grads]) and type(grads) is FrozenTensorDict:
        return grads, []
    found, missing = gradients_by_path(params, grads), []
    for path, leaf in walk(trained):
        if path not in found:
            missing.append(path)
            found[path] = torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf._map(torch.zeros_like)
    return packed_as(trained, replace_leaves(trained, found)), missing


def with_leaves(params: Tree, leaves: dict[Path, Any]) -> Tree:
    """`params` with some of its leaves replaced, and packed if it was."""
    return packed_as(params, replace_leaves(params, dict(walk(params)) | leaves))


def check_made_for(params: Tree, kept: Tree, key: str) -> None:
    """Refuse the child of a state under `key` unless it has a leaf of the same shape for each float of `params`."""
    if packed_alike([params, kept]):
        return
    shapes = [
        {path: None if is_ragged(leaf) else leaf.shape for path, leaf in walk(tree) if has_gradient(leaf)}
        for tree in (params, kept)
    ]
    for path in (*shapes[0], *shapes[1]):
        if shapes[0].get(path, "absent") != shapes[1].get(path, "absent"):
            raise KeyMismatchError(
                f"the state's {key!r} and the parameters differ at {show(path)}. Call init with these parameters."
            )
