"""In-place arithmetic, `apply`, and autograd's attributes."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import same_view
from tdfunc.core.node import Node
from tdfunc.core.rows import broadcasts
from tdfunc.core.traverse import divide, walk
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey
from tdfunc.leaves.base import Viewing
from tdfunc.leaves.ragged import Ragged
from tdfunc.mutable.assignment import RowMutation
from tdfunc.mutable.guards import check_writable, may_overlap, memories_of, memory_of
from tdfunc.transforms.map import map_trees
from tdfunc.tree.arithmetic import Method, call_pointwise

T = TypeVar("T")


class _Jobs:
    """The calls of one in-place method, checked one by one and then made together."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: list[tuple[Any, list[Any], dict[str, Any]]] = []
        self.by_memory: dict[int, list[int]] = {}
        self.rehearsed: list[Any] = []

    def note(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        check_writable(target)
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        for x in operands:
            if x.shape != target.shape and not broadcasts(tuple(x.shape), tuple(target.shape)):
                raise MismatchError(
                    f"{self.name} cannot fit {list(x.shape)} into {list(target.shape)}. Use its pure form."
                )
        dtypes = [(x.dtype, x.device) for x in (target, *operands)]
        if dtypes not in self.rehearsed and not torch.compiler.is_compiling():
            self.rehearsed.append(dtypes)  # a call on nothing raises whatever these dtypes would
            getattr(self._blank(target, 1), self.name)(
                *map(self._blank, args), **{k: self._blank(v) for k, v in kwargs.items()}
            )
        if not self._repeats(target, operands):
            self.calls.append((target, list(args), kwargs))
        return target

    @staticmethod
    def _blank(x: Any, least: int = 0) -> Any:
        return (
            torch.ones((0,) * max(least, min(x.ndim, 1)), dtype=x.dtype, device=x.device)
            if isinstance(x, Tensor)
            else x
        )

    def _repeats(self, target: Tensor, operands: Sequence[Tensor]) -> bool:
        """Whether `target` is already among the calls, as a tied weight is. It must be updated once only."""
        memory = memory_of(target)
        if torch.compiler.is_compiling():
            return any([call[0] is target for call in self.calls])
        earlier = self.by_memory.setdefault(target.data_ptr() if memory and target.numel() else id(target), [])
        for other, args, kwargs in [self.calls[i] for i in earlier]:
            if same_view(other, target):
                theirs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                if not all(torch.equal(a, b) for a, b in zip(operands, theirs, strict=True)):
                    raise MismatchError("another key holds this same tensor, and gets another operand. Clone the tree.")
                return True
        earlier.append(len(self.calls))
        return False

    def run(self) -> None:
        written = memories_of([call[0] for call in self.calls])

        def kept(x: Any, target: Any) -> Any:
            """An operand that an earlier call may overwrite is copied first."""
            return x.clone() if x is not target and may_overlap(x, written) else x

        calls = [(t, [kept(x, t) for x in args], {k: kept(x, t) for k, x in kw.items()}) for t, args, kw in self.calls]
        for target, args, kwargs in calls:
            getattr(target, self.name)(*args, **kwargs)


def _method(name: str) -> Method:
    def method(self: "ValueMutation", *args: Any, **kwargs: Any) -> Any:
        return self._in_place(name, args, kwargs)

    method.__name__, method.__qualname__ = name, f"ValueMutation.{name}"
    method.__doc__ = f"`Tensor.{name}` on every tensor, or on none if one would refuse."
    return method


def _operator(name: str) -> Callable[[T, Any], T]:
    def method(self: Any, other: Any) -> Any:
        return NotImplemented if self._frozen else self._in_place(name, (other,), {})

    return method


def _lost_all(after: Any, before: Any) -> bool:
    return isinstance(after, Node) and isinstance(before, Node) and not walk(after) and bool(walk(before))


class ValueMutation(RowMutation):
    """The methods that change every tensor."""

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        for _, entry in [((), self), *walk(self, branches=True)]:
            if isinstance(entry, Node) and entry._frozen:
                raise entry._frozen_error()
            if isinstance(entry, Ragged):  # what it gives per block may be a copy
                return self._through_copy(name, args, kwargs)
        jobs = _Jobs(name)
        batch = call_pointwise(jobs.note, self, (self, *args), kwargs)._batch
        if batch != self._batch:
            raise MismatchError(
                f"{name} cannot grow the batch size {list(self._batch)} to {list(batch)}. Use its pure form."
            )
        jobs.run()
        return self

    def _through_copy(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        def op(x: Tensor, *rest: Any, **options: Any) -> Tensor:
            return getattr(x.clone(), name)(*rest, **options)

        return self.update_(call_pointwise(op, self, (self, *args), kwargs))

    def fill_(self, key: NestedKey, value: float) -> Self:
        """Fill the tensor at `key`, or all tensors under it, with a number."""
        return self.update_(self.select(key)._map(lambda x: x.new_full((), value).expand(x.shape)))

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        batch_size: Sequence[int] | None = None,
        device: Any = None,
        names: Sequence[str | None] | None = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
    ) -> Self:
        """`tdfunc.map` as a method. Keys for which `fn` returns `None` are left out, and `others` may have more keys.

        Args:
            fn: Takes a tensor of this tree, and one from each of `others`.
            others: More trees.
            batch_size: The batch size of the result, if `fn` changes it.
            device: The device of the result.
            names: The dim names of the result.
            inplace: Write the results into this tree's tensors.
            filter_empty: Leave out the children that have no leaves: all, none, or by default those that lost theirs.
        """
        return self._apply_to_leaves(fn, others, None, batch_size, device, names, inplace, filter_empty)

    def named_apply(self, fn: Callable[..., Any], *others: Any, nested_keys: bool = False, **options: Any) -> Self:
        """As `apply`, with each leaf's own key, or with `nested_keys` its whole key, as the first argument of `fn`."""

        def named(path: tuple[str, ...], *leaves: Any) -> Any:
            return fn(path if nested_keys and len(path) > 1 else path[-1], *leaves)

        return self._apply_to_leaves(named, others, (), **options)

    def _apply_to_leaves(
        self,
        fn: Callable[..., Any],
        others: Sequence[Any],
        path: Any,
        batch_size: Any = None,
        device: Any = None,
        names: Any = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
    ) -> Self:
        keys = [key for key, v in walk(self, branches=True) if not isinstance(v, Node) or not v._data] if others else []
        rest = [other.select(*keys) if isinstance(other, Node) else other for other in others]  # type: ignore[attr-defined]
        result = map_trees(fn, self, rest, path, batch_size, prune=True)
        if inplace:
            return self.update_(result)
        if filter_empty:
            result = result.select(*[key for key, _ in walk(result)])
        elif filter_empty is None and len(walk(result)) < len(walk(self)):
            result = result.exclude(
                *[path for path, child in walk(result, branches=True) if _lost_all(child, self.get(path))]
            )
        result = result if device is None else result.to(device)
        return result if names is None else result.rename(*names)

    def apply_(self, fn: Callable[..., Any], *others: Any) -> Self:
        """`apply` with `inplace=True`."""
        return self.apply(fn, *others, inplace=True)

    @property
    def data(self) -> Self:
        """A tree of each tensor's `.data`: the same memory, which autograd does not watch."""
        return self._map(Viewing(lambda x: x.data))

    @property
    def grad(self) -> Self | None:
        """A tree of the gradients that exist, or `None` if none does."""
        having = divide(self, lambda _, leaf: isinstance(leaf, Tensor) and leaf.grad is not None)[0]
        return None if having.is_empty() else having._map(lambda x: x.grad)  # type: ignore[arg-type,return-value]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every floating-point tensor."""
        if self._frozen:
            raise self._frozen_error()
        self._map(lambda x: x.requires_grad_(requires_grad) if x.is_floating_point() or x.is_complex() else x)
        return self

    __iadd__ = _operator("add_")
    __isub__ = _operator("sub_")
    __imul__ = _operator("mul_")
    __itruediv__ = _operator("div_")
    __ifloordiv__ = _operator("floor_divide_")
    __imod__ = _operator("remainder_")
    __ipow__ = _operator("pow_")
    __iand__ = _operator("bitwise_and_")
    __ior__ = _operator("bitwise_or_")
    __ixor__ = _operator("bitwise_xor_")

    abs_ = _method("abs_")
    add_ = _method("add_")
    addcdiv_ = _method("addcdiv_")
    addcmul_ = _method("addcmul_")
    ceil_ = _method("ceil_")
    clamp_ = _method("clamp_")
    clamp_max_ = _method("clamp_max_")
    clamp_min_ = _method("clamp_min_")
    cos_ = _method("cos_")
    div_ = _method("div_")
    exp_ = _method("exp_")
    expm1_ = _method("expm1_")
    floor_ = _method("floor_")
    lerp_ = _method("lerp_")
    log_ = _method("log_")
    log1p_ = _method("log1p_")
    mul_ = _method("mul_")
    nan_to_num_ = _method("nan_to_num_")
    neg_ = _method("neg_")
    normal_ = _method("normal_")
    pow_ = _method("pow_")
    reciprocal_ = _method("reciprocal_")
    round_ = _method("round_")
    rsqrt_ = _method("rsqrt_")
    sigmoid_ = _method("sigmoid_")
    sign_ = _method("sign_")
    sin_ = _method("sin_")
    sqrt_ = _method("sqrt_")
    sub_ = _method("sub_")
    tanh_ = _method("tanh_")
    trunc_ = _method("trunc_")
    uniform_ = _method("uniform_")
    zero_ = _method("zero_")
