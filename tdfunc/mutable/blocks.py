"""What a mutable tree adds to shape operations and conversions: `inplace=True`, and `with` blocks."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from tdfunc._torch import same_view, shares_memory
from tdfunc.core.batch import as_batch, as_sizes, rebatch, relabel_
from tdfunc.core.edit import find
from tdfunc.core.node import Node
from tdfunc.core.pairwise import map_nodes
from tdfunc.core.traverse import walk
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.locks import Writable
from tdfunc.tree.arithmetic import Method
from tdfunc.tree.base import Tree
from tdfunc.tree.reading import IsLeaf
from tdfunc.typing import BatchSize

#: Takes the result of an operation, its source, and its arguments. Gives the result in the form of the source.
Inverse: TypeAlias = Callable[..., Tree]
F = TypeVar("F", bound=Callable[..., Any])


class _WriteBack:
    """Ends a block like `with td.flatten() as flat:` by undoing the operation, and updating `td` with the result."""

    def __init__(
        self, source: Writable, inverse: Inverse, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.source = weakref.ref(source)  # most results never open a block, and must not keep their source alive
        self.keeps_alive = source if source._writes_through else None
        self.inverse, self.args, self.kwargs = inverse, args, kwargs

    def __call__(self, result: Writable, failed: bool) -> None:
        source: Any = self.source()
        if failed or source is None or source is result:
            return
        restored = self.inverse(result, source, *self.args, **self.kwargs)
        same = [path for path, leaf in walk(restored) if _is_same(leaf, find(source, path))]
        source.update(restored.exclude(*same), inplace=bool(source._locked))


def _allow_block(
    result: Writable,
    source: Writable,
    inverse: Inverse,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> None:
    # Compiled code would have to return the source along with every result.
    if not source._frozen and not torch.compiler.is_compiling():
        result._on_exit = _WriteBack(source, inverse, args, kwargs or {})


def _is_same(new: object, old: object) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor) and not new.is_nested:
        return new is old or (shares_memory(new, old) and same_view(new, old))
    if isinstance(new, Column) and isinstance(old, Column):
        return _is_same(new._codes, old._codes)
    return isinstance(new, Constant) and isinstance(old, Constant) and new.data is old.data


def _reshaped_back(result: Tree, source: Tree, *args: object, **kwargs: object) -> Tree:
    return Tree.reshape(result, source.batch_size)


def _permuted_back(result: Tree, source: Tree, *dims: Any) -> Tree:
    order = source._dims(dims[0] if len(dims) == 1 else dims)
    return Tree.permute(result, [order.index(dim) for dim in range(len(order))])


def _flipped_back(result: Tree, source: Tree, *dims: Any) -> Tree:
    return Tree.flip(result, *dims)


def _rolled_back(result: Tree, source: Tree, shifts: Any, dims: Any = None) -> Tree:
    return Tree.roll(result, [-shift for shift in as_sizes([shifts])], dims)


def _converted_back(result: Tree, source: Tree) -> Tree:
    """Each tensor gets the dtype and device of the one that it came from."""

    def restore(path: Path, x: Tensor) -> Tensor:
        old = find(source, path)
        return x.to(old) if isinstance(old, Tensor) else x

    return map_nodes(restore, [result], ())


def _unflattened_keys(result: Tree, source: Tree, separator: str) -> Tree:
    paths = {separator.join(path): path for path, _ in walk(source)}
    entries = {paths.get(key, tuple(key.split(separator))): entry for key, entry in result._data.items()}
    return result._rekeyed().update(entries)


def _flattened_keys(result: Tree, source: Tree, separator: str) -> Tree:
    children = [key for key, entry in source._data.items() if isinstance(entry, Node) and key in result]
    return Tree.flatten_keys(result.exclude(*children), separator).update(result.select(*children))


def _as_block(pure: F, inverse: Inverse) -> F:
    """`pure`, whose result can also open a `with` block."""

    @functools.wraps(pure)
    def method(self: Writable, *args: Any, **kwargs: Any) -> Writable:
        result = pure(self, *args, **kwargs)
        _allow_block(result, self, inverse, args, kwargs)
        return result

    return cast(F, method)


def _with_inplace(pure: Callable[..., Any]) -> Method:
    """`pure`, with the option to put its result in the place of the tree's contents."""

    @functools.wraps(pure)
    def method(self: Writable, *args: Any, inplace: bool = False, **kwargs: Any) -> Writable:
        result = pure(self, *args, **kwargs)
        return self._replace_rows(result) if inplace else result

    signature, option = inspect.signature(pure), inspect.signature(method, follow_wrapped=False).parameters["inplace"]
    parameters = sorted([*signature.parameters.values(), option], key=lambda parameter: parameter.kind)
    method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    method.__doc__ = f"{inspect.getdoc(pure)}\n\nWith `inplace=True`, this tree takes the result's contents."
    return cast(Method, method)


class Blocks(Writable):
    """After `with td.flatten() as flat:`, what the block did to `flat` is in `td`, in the shape of `td`."""

    reshape = _as_block(Tree.reshape, _reshaped_back)
    view = _as_block(Tree.view, _reshaped_back)
    squeeze = _as_block(Tree.squeeze, _reshaped_back)
    unsqueeze = _as_block(Tree.unsqueeze, _reshaped_back)
    permute = _as_block(Tree.permute, _permuted_back)  # `transpose` and `movedim` call it
    flip = _as_block(Tree.flip, _flipped_back)
    flatten = _with_inplace(_as_block(Tree.flatten, _reshaped_back))
    unflatten = _with_inplace(_as_block(Tree.unflatten, _reshaped_back))
    roll = _with_inplace(_as_block(Tree.roll, _rolled_back))
    repeat = _with_inplace(Tree.repeat)
    repeat_interleave = _with_inplace(Tree.repeat_interleave)
    gather = _with_inplace(Tree.gather)
    masked_select = _with_inplace(Tree.masked_select)
    pad = _with_inplace(Tree.pad)
    contiguous = _with_inplace(Tree.contiguous)
    pin_memory = _with_inplace(Tree.pin_memory)

    def masked_select_(self, mask: Tensor) -> Self:
        """Keep only some rows. The children are replaced, since other trees may share them.

        Args:
            mask: True for the rows to keep. It covers the leading batch dims, which become one.

        Returns:
            This tree.
        """
        return self._replace_rows(Tree.masked_select(self, mask))

    def to(self, *args: Any, batch_size: BatchSize | None = None, inplace: bool = False, **kwargs: Any) -> Self:
        """`Tensor.to` on every tensor. As `with td.to(device) as moved:`, the block's changes come back afterwards.

        Args:
            args: A device, a dtype, or a tensor or tree whose device and dtype to take.
            batch_size: The batch size of the result.
            inplace: Put the converted tensors into this tree.
            kwargs: More arguments of `Tensor.to`.

        Returns:
            A new tree, or this one if `inplace` or if it is on that device already.
        """
        if "other" in kwargs:
            args = (kwargs.pop("other"), *args)
        result = super().to(*args, **kwargs)
        if batch_size is not None:
            result = rebatch(result._copy(), as_batch(batch_size))
        if inplace and result is not self:
            relabel_(self._become(result), None, result._device)
            return self
        _allow_block(result, self, _converted_back)
        return result

    def flatten_keys(self, separator: str = ".", inplace: bool = False, is_leaf: IsLeaf = None) -> Self:
        """Join each leaf's path into one key. The result can open a `with` block, whose changes then come back.

        Args:
            separator: What goes between the parts of a path.
            inplace: Change this tree, and make no new one.
            is_leaf: Tells by its class whether an entry stays whole.

        Returns:
            The new tree, or this one.
        """
        whole: dict[Path, Node] = {}
        for path, child in [] if is_leaf is None else walk(self, branches=True):
            if isinstance(child, Node) and is_leaf(type(child)) and not any([path[: len(p)] == p for p in whole]):  # type: ignore[misc]
                whole[path] = child
        result = Tree.flatten_keys(self.exclude(*whole) if whole else self, separator)
        for path, child in whole.items():
            result._data[separator.join(path)] = child
        return self._with_new_keys(result, inplace, _unflattened_keys, separator)

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Split the top-level keys into paths. The result can open a `with` block, whose changes then come back.

        Args:
            separator: Where to split a key.
            inplace: Change this tree, and make no new one.

        Returns:
            The new tree, or this one.
        """
        return self._with_new_keys(super().unflatten_keys(separator), inplace, _flattened_keys, separator)

    def _with_new_keys(self, result: Self, inplace: bool, inverse: Inverse, separator: str) -> Self:
        if inplace:
            return self._become(result)
        _allow_block(result, self, inverse, (separator,))
        return result
