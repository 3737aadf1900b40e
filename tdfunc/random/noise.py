"""A draw for each leaf of a tree."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.keys import Path
from tdfunc.random.arguments import as_key
from tdfunc.random.continuous import standard_normal, unit_interval
from tdfunc.transforms.map import map_with_path
from tdfunc.typing import Shape

T = TypeVar("T")


@_torch.untraced
def _digest(path: Path, visit: int) -> tuple[int, int]:
    """Two words that stand for a path, and are the same in every process."""
    digest = hashlib.sha256(json.dumps([[str(part) for part in path], visit]).encode()).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])


def _draw_like(sampler: Callable[[Tensor, Shape, torch.dtype], Tensor], key: Tensor, tree: Any) -> Any:
    key = as_key(key)
    batch = key.shape[:-1]
    visits: dict[Path, int] = {}  # ragged rows come in several groups under one path

    def draw(path: Path, leaf: Tensor) -> Tensor:
        if not leaf.is_floating_point() or leaf.dtype.itemsize < 2:
            raise TypeError(f"a {leaf.dtype} leaf cannot hold noise. Convert it, or exclude this key.")
        if leaf.is_nested:
            raise TypeError("a nested tensor has no one shape to draw. Draw for its values(), or exclude this key.")
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"a batch of {list(batch)} keys needs leaves whose shapes start with it, not {list(leaf.shape)}."
            )
        visits[path] = visits.get(path, 0) + 1
        own_key = key.to(leaf.device) ^ torch.tensor(_digest(path, visits[path]), device=leaf.device)
        return sampler(own_key, tuple(leaf.shape[len(batch) :]), leaf.dtype)

    if isinstance(tree, Tensor):
        return draw((), tree)
    noise = map_with_path(draw, tree)
    return packed_as(tree, noise) if isinstance(tree, Node) else noise


def normal_like(key: Tensor, tree: T) -> T:
    """Standard normal noise with the structure, shapes, dtypes and devices of a tree.

    A leaf's noise depends on the key and on the leaf's path, so other leaves may come, go or change their order.

    >>> params = tdfunc.freeze({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)})
    >>> noise = tdfunc.random.normal_like(tdfunc.random.key(0), params)
    >>> (params + 0.1 * noise)["weight"].shape
    torch.Size([2, 3])

    Args:
        key: A key, or a batch of keys with one for each row of the tree.
        tree: A tree, other pytree or tensor, whose tensors are all floating-point. Constants and columns pass through.

    Returns:
        The noise, packed if `tree` is a packed tree.
    """
    return _draw_like(standard_normal, key, tree)


def uniform_like(key: Tensor, tree: T) -> T:
    """Noise spread evenly over [0, 1), with the structure, shapes, dtypes and devices of a tree.

    A leaf's noise depends on the key and on the leaf's path, so other leaves may come, go or change their order.

    >>> params = tdfunc.freeze({"weight": torch.zeros(2, 3)})
    >>> bool((tdfunc.random.uniform_like(tdfunc.random.key(0), params) < 1).all())
    True

    Args:
        key: A key, or a batch of keys with one for each row of the tree.
        tree: A tree, other pytree or tensor, whose tensors are all floating-point. Constants and columns pass through.

    Returns:
        The noise, packed if `tree` is a packed tree.
    """
    return _draw_like(unit_interval, key, tree)
