"""Preparing the operands of pointwise operations, and the rules for those that are constants or columns."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.construct import admit
from tdfunc.core.defaults import with_same_keys
from tdfunc.core.edit import find
from tdfunc.core.join import Join, longest
from tdfunc.core.node import Node
from tdfunc.core.numbers import numbers_for
from tdfunc.core.packed import is_packed, may_be_differentiated, parts_of
from tdfunc.core.pairwise import Special, pointwise
from tdfunc.core.rows import broadcasts
from tdfunc.core.sequence import by_position, sequence_kind
from tdfunc.errors import MismatchError, warn
from tdfunc.keys import as_path
from tdfunc.leaves.base import Leaf, is_python_value, on_device_of, with_ndim
from tdfunc.leaves.column import Column, as_column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.equality import equal_value
from tdfunc.leaves.ragged import is_jagged
from tdfunc.leaves.shared_values import UnbatchedTensor
from tdfunc.typing import Shape

#: Operations whose slope is finite everywhere.
_SMOOTH = frozenset([operator.add, operator.sub, operator.mul, torch.add, torch.sub, torch.mul, torch.neg, torch.lerp])


def as_operand(tree: Node, value: Any) -> Any:
    """A mapping becomes a tree with the batch size of `tree`, and an array a tensor."""
    if isinstance(value, (Node, Tensor, int, float)) or value is None:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, (Mapping, np.ndarray)):
        return value
    if isinstance(value, np.ndarray):
        return admit(tree._plain()._make({}, ()), value, 0)
    return admit(tree._plain()._make({}, tree._batch, None, tree._device), _like_leaves(value, tree), 0)


def _like_leaves(value: Any, entry: Any) -> Any:
    """A mapping with doubles where `entry` has doubles, and children where it has sequences."""
    if isinstance(entry, Node) and isinstance(value, Mapping) and not isinstance(value, Node):
        return {key: _like_leaves(part, find(entry, as_path(key))) for key, part in value.items()}
    if sequence_kind(entry) is not None and isinstance(value, (tuple, list)):
        return _like_leaves(by_position(value), entry)
    is_double = isinstance(entry, Tensor) and entry.dtype in (torch.float64, torch.complex128)
    return numbers_for(value, entry.dtype, cast=False) if is_double else value


def by_leading_dims(mask: Any, trees: Sequence[Any]) -> Any:
    """Line a mask with too few dims up with the leading batch dims, as indexing does."""
    if isinstance(mask, bool):  # as `tree.all()` gives it
        return torch.tensor(mask, device="cpu")
    batch = longest([tree._batch for tree in trees if isinstance(tree, Node)] or [()])
    if not isinstance(mask, Tensor) or not 0 < mask.ndim < len(batch):
        return mask
    if broadcasts(tuple(mask.shape), batch[: mask.ndim]):
        return with_ndim(mask, len(batch))
    if broadcasts(tuple(mask.shape), batch) and not torch.compiler.is_compiling():
        warn(
            f"masks line up with the leading batch dims, but one of shape {list(mask.shape)} fits the batch size "
            f"{list(batch)} only from the right, and is used so. Give it a dim for each batch dim, as in mask[None]."
        )
    return mask


def safe_for_gradients(op: Any, operand: Any) -> Any:
    """Unpack a tree that autograd watches, unless `op` has finite slopes.

    An unused leaf gets the gradient 0, and in a shared buffer that would meet a slope like that of `sqrt` at 0 as NaN.
    """
    if isinstance(operand, Node) and is_packed(operand) and op not in _SMOOTH and torch.is_grad_enabled():
        if any([isinstance(part, Tensor) and may_be_differentiated(part) for part in parts_of(operand).values()]):
            return operand._copy()
    return operand


def call_pointwise(
    op: Callable[..., Any], tree: Node, args: Sequence[Any], kwargs: Mapping[str, Any], special: Special | None = None
) -> Any:
    """`op(*args, **kwargs)`, leaf by leaf. The keyword `default` is not passed on, but makes the trees' keys agree."""
    default = kwargs.get("default")
    if "default" in kwargs:
        kwargs = {name: value for name, value in kwargs.items() if name != "default"}
    operands = [safe_for_gradients(op, as_operand(tree, value)) for value in (*args, *kwargs.values())]
    if default is not None:
        operands = with_same_keys(operands, default)
    if special is choose_rows:
        operands[0] = by_leading_dims(operands[0], operands)
    if not kwargs:
        return pointwise(op, operands, special)
    n, names = len(args), list(kwargs)
    return pointwise(lambda *xs: op(*xs[:n], **dict(zip(names, xs[n:], strict=True))), operands, special)


def equal_values(args: Sequence[Any], batch: Shape) -> Any:
    """Python values are compared, so that `(a == b).all()` does not overlook them."""
    if not all([is_python_value(arg) and not isinstance(arg, UnbatchedTensor) for arg in args]):
        return NotImplemented
    if all([isinstance(arg, Constant) for arg in args]):
        return torch.full(batch, equal_value(args[0].data, args[1].data), device="cpu")
    shape = longest([tuple(arg.shape) for arg in args if isinstance(arg, Column)])
    return as_column(args[0], shape)._matches(as_column(args[1], shape))


def unequal_values(args: Sequence[Any], batch: Shape) -> Any:
    equal = equal_values(args, batch)
    return equal if equal is NotImplemented else ~equal


def keep_python_values(args: Sequence[Any], batch: Shape) -> Any:
    """An operation on some rows leaves every constant as it is, even an `UnbatchedTensor`."""
    return args[0].clone() if is_python_value(args[0]) else NotImplemented


def choose_rows(args: Sequence[Any], batch: Shape) -> Any:
    """`where` takes each row's string or ragged tensor from the side that the condition names."""
    condition, *sides = args
    special = [isinstance(side, Leaf) or (len(batch) > 0 and is_jagged(side)) for side in sides]
    if is_python_value(condition) and all(special):  # a tree of masks passed it through
        equal = equal_values(sides, batch)
        if equal is NotImplemented or not equal.all():
            raise MismatchError("the two sides differ here, and the condition has no mask for this key. Set one.")
        return sides[0].clone()
    if not isinstance(condition, Tensor) or not all(special):
        return NotImplemented
    join = Join(
        lambda xs: torch.where(with_ndim(on_device_of(condition, xs[0]), xs[0].ndim), xs[0], xs[1]), len(batch), batch
    )
    return join.entries(sides, [batch, batch])
