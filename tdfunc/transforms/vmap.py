"""Vectorization over a batch dim.

Entering and leaving a `vmap` are batch operations like any other, so empty trees, dim names, columns and packed trees
need nothing of their own here.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.entry import inserted, removed
from tdfunc.stand_ins import standing_in
from tdfunc.tracing.context import captured, current, is_tracing
from tdfunc.transforms.stacking import cat_leaves
from tdfunc.tree.pytrees import PyTree, map_structure, named_after, protected, tensors_of
from tdfunc.typing import Dim, Shape

P = ParamSpec("P")
R = TypeVar("R")
Randomness: TypeAlias = Literal["error", "different", "same"]
#: A dim, or `None` for no dim, for a whole pytree or for each of its items.
Dims: TypeAlias = "Dim | Sequence[Dims] | Mapping[Any, Dims] | None"
_SHARED_TARGET = (
    "Under vmap, each member's values cannot be written into a tensor that all members share, such as a new "
    "torch.zeros. Compute a new tensor instead (total = total + x, or index_put), or make it from a mapped one, as in "
    "key.new_zeros(shape, dtype=torch.float32). For a module's buffer, map over the buffers too: buffers.expand(n)."
)


def has_rows(value: object) -> bool:
    """Whether `value` is a tree, a tensor, a column or ragged rows."""
    return isinstance(value, (Node, Tensor, Coded))


def mapped_dim(value: Any, dim: Any, extra: int = 0) -> tuple[Shape, int]:
    """The batch size of a tree, or the shape of a leaf, and the position of `dim` in it."""
    if not isinstance(dim, (int, str)):
        raise ValueError(f"a tree or tensor takes one dim, an int or None, not {dim!r}. Split the tree to mix them.")
    if isinstance(value, Node):
        return batch_of(value), value._dim(dim, extra)
    if not isinstance(value, (Tensor, Coded)):
        raise ValueError(f"a {type(value).__name__} cannot be mapped. Give it None in {'out' if extra else 'in'}_dims.")
    shape = tuple(value.shape if isinstance(value, Tensor) else value.batch_size)
    n = len(shape) + extra
    if isinstance(dim, str) or not -n <= dim < n:
        raise IndexError(f"dim {dim!r} is out of range for a tensor of shape {list(shape)}.")
    return shape, dim + n if dim < 0 else dim


def mapped_size(values: Any, dims: Dims) -> int:
    """The size that all mapped dims share."""
    sizes = []

    def note(value: Any, dim: Any) -> None:
        if dim is not None and value is not None:
            if isinstance(value, Node) and not batch_of(value):
                raise IndexError(
                    "a tree with no batch dims cannot be mapped over. To share it, give it None in in_dims."
                )
            shape, at = mapped_dim(value, dim)
            sizes.append(shape[at])

    map_structure(note, values, dims)
    if not sizes:
        raise ValueError("there is no tree or tensor to map over. Give at least one a dim other than None.")
    if any([size != sizes[0] for size in sizes]):
        raise MismatchError(f"the mapped dims have different sizes, {sizes}. Give shared arguments the dim None.")
    return sizes[0]


def _add_remedy(error: RuntimeError) -> None:
    """Say what to do about torch's errors for a write of mapped values into a tensor that is not mapped."""
    is_such = "there exists a Tensor `other`" in str(error) or "doesn't match the broadcast shape" in str(error)
    if is_such and _SHARED_TARGET not in getattr(error, "__notes__", ()):
        error.add_note(_SHARED_TARGET)


def _batch_dim_functions() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The functions with which a tensor enters and leaves a vmap here."""
    if torch.compiler.is_compiling():
        return _torch.add_batch_dim, _torch.remove_batch_dim
    if not is_tracing() and current.only_some is None:
        return _add_batch_dim, _torch.remove_batch_dim_eagerly
    return (
        lambda x, *args: _add_batch_dim(captured(x), *args),
        lambda x, *args: _torch.remove_batch_dim_eagerly(captured(x), *args),
    )


def _add_batch_dim(x: Tensor, dim: int, level: int) -> Tensor:
    """As in a loop, the members get a view, so that their gradient hooks do not stay on `x`."""
    needs_view = type(x) is not torch.nn.Parameter and x.requires_grad  # for speed, a parameter refuses such hooks
    return _torch.add_batch_dim_eagerly(x[...] if needs_view else x, dim, level)


def _run(
    fn: Callable[..., Any], args: Any, kwargs: Any, in_dims: Any, out_dims: Any, members: slice, randomness: str
) -> Any:
    size, compiling = members.stop - members.start, torch.compiler.is_compiling()
    add_batch_dim, remove_batch_dim = _batch_dim_functions()

    def enter(value: Any, dim: Any) -> Any:
        if dim is None or value is None:
            return protected(value)
        old, at = mapped_dim(value, dim)
        if isinstance(value, Tensor):
            return add_batch_dim(value, at, level)
        return value._move(lambda x: add_batch_dim(x, at, level), old, old[:at] + old[at + 1 :], removed(at))

    def leave(value: Any, dim: Any) -> Any:
        if value is None or isinstance(value, str):  # a constant, which is the same for all rows
            return value
        if dim is None:
            return value._move(unmapped, (), ()) if isinstance(value, (Node, Coded)) else unmapped(value)
        old, at = mapped_dim(value, dim, 1)
        if isinstance(value, Tensor):
            return remove_batch_dim(value, level, size, at)
        new = (*old[:at], size, *old[at:])
        return value._move(lambda x: remove_batch_dim(x, level, size, at), old, new, inserted(at))

    def unmapped(x: Any) -> Any:
        if isinstance(x, Tensor) and _torch.is_mapped_at(x, level):
            raise ValueError("an output whose out_dims is None depends on a mapped input. Give it a dim.")
        return x

    _torch.load_vmap_rules()
    with _torch.vmap_level(size, randomness) as level:
        args, kwargs = map_structure(enter, args, in_dims), protected(kwargs) if kwargs else kwargs
        if not compiling:
            outer, current.vmaps = current.vmaps, (*current.vmaps, (level, members.start))
        try:
            with standing_in():
                out = fn(*args, **kwargs)
        except RuntimeError as error:
            _add_remedy(error)
            raise
        finally:
            if not compiling:
                current.vmaps = outer
        single = isinstance(out, (Tensor, Node)) and isinstance(out_dims, tuple) and len(out_dims) == 1
        return map_structure(leave, out, out_dims[0] if single else out_dims)


def rows_at(value: Any, dim: Dim | None, index: int | slice) -> Any:
    """One row, or a slice of rows, along `dim` of a tree or leaf. What is not mapped stays as it is."""
    if dim is None or value is None:
        return value
    return value[(slice(None),) * mapped_dim(value, dim)[1] + (index,)]


def _rejoin(first: Any, dim: Any, *rest: Any) -> Any:
    dim = dim[0] if isinstance(dim, tuple) else dim
    return first if dim is None else cat_leaves([first, *rest], dim)


def _same_draws(args: PyTree) -> contextlib.AbstractContextManager[None]:
    """A block after which the random generators are as before it. Only those of the devices in use are touched."""
    devices = {x.device for x in tensors_of(args) if x.device.type not in ("cpu", "meta")}
    if not devices and torch.cuda.is_initialized():  # the function may close over tensors on the current GPU
        devices = {torch.device("cuda", torch.cuda.current_device())}
    return torch.random.fork_rng(list(devices), device_type=next(iter(devices)).type if devices else "cuda")


def vmap(
    fn: Callable[P, R],
    in_dims: Dims = 0,
    out_dims: Dims = 0,
    randomness: Randomness = "error",
    chunk_size: int | None = None,
) -> Callable[P, R]:
    """Vectorize `fn` over a batch dim: `vmap(fn)(tree)` is `stack([fn(row) for row in unbind(tree)])`.

    >>> t = tdfunc.freeze({"x": torch.ones(4, 3)}, [4])
    >>> tdfunc.vmap(lambda row: row.set("total", row["x"].sum()))(t)["total"]
    tensor([3., 3., 3., 3.])

    Args:
        fn: Takes and returns trees and tensors, alone or in any pytree. Keywords are not mapped.
        in_dims: The dim to map over, for all arguments or for each. `None` shares an argument. For a tree, it counts
            batch dims, from either end, or is a dim's name.
        out_dims: Where the mapped dim goes in the outputs. As after `stack`, it has no name.
        randomness: `"error"`, `"different"` or `"same"`, as for `torch.vmap`. It concerns torch's global generator;
            for draws that each row can repeat alone, map over keys from `tdfunc.random`.
        chunk_size: Map over this many rows at a time, to bound memory.

    Returns:
        A function with the arguments of `fn`, whose results have one more batch dim.
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f'randomness is "error", "different" or "same", not {randomness!r}.')
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size is None or at least 1, not {chunk_size}.")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        size = mapped_size(args, in_dims)
        if chunk_size is None or size <= chunk_size:
            return _run(fn, args, kwargs, in_dims, out_dims, slice(0, size), randomness)
        outs = []
        for start in range(0, size, chunk_size):
            members = slice(start, min(start + chunk_size, size))
            part = map_structure(functools.partial(rows_at, index=members), args, in_dims)
            if randomness == "same" and members.stop < size:
                with _same_draws(args):  # the next chunk draws the same numbers
                    outs.append(_run(fn, part, kwargs, in_dims, out_dims, members, randomness))
            else:
                outs.append(_run(fn, part, kwargs, in_dims, out_dims, members, randomness))
        return map_structure(_rejoin, outs[0], out_dims, *outs[1:])

    return named_after(fn, mapped)
