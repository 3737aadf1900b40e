"""The methods that change every tensor of a tree in place: arithmetic, autograd's state, and where the memory lies."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import view_base
from tdfunc.core.node import Node
from tdfunc.core.packed import pack_node, unpack_for_writing
from tdfunc.core.pairwise import map_nodes
from tdfunc.core.traverse import divide, entries_of, replace_leaves, tensors_in, walk
from tdfunc.errors import MismatchError
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.entry import Viewing
from tdfunc.leaves.ragged import Ragged, check_lent_rows, is_dense
from tdfunc.mutable.locks import Writable
from tdfunc.mutable.writes import Calls
from tdfunc.tree.arithmetic import Method, call_pointwise
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict

T = TypeVar("T")


def _tensors(entry: object) -> list[Tensor]:
    """The tensors of an entry. Unlike `tensors_in`, it gives those behind ragged rows, and not slices of them."""
    if isinstance(entry, Node):
        return [x for _, leaf in walk(entry) for x in _tensors(leaf)]
    if isinstance(entry, Ragged):
        return [x for block, _ in entry._samples() for x in _tensors(block)]
    return [] if entry is None else tensors_in(entry)


def _method(name: str, kernel: str | None = None) -> Method:
    def method(self: "InPlace", *args: Any, **kwargs: Any) -> Any:
        return self._in_place(kernel or name, args, kwargs)

    method.__name__, method.__qualname__ = name, f"InPlace.{name}"
    method.__doc__ = f"`Tensor.{kernel or name}` on every tensor, or on none if one would refuse."
    return method


def _operator(name: str) -> Callable[[T, Any], T]:
    def method(self: Any, other: Any) -> Any:
        return NotImplemented if self._frozen else self._in_place(name, (other,), {})

    return method


class InPlace(Writable):
    """The methods that change every tensor."""

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        for _, entry in [((), self), *walk(self, branches=True)]:
            if isinstance(entry, Node) and entry._frozen:
                raise entry._frozen_error()
            if isinstance(entry, Ragged):  # its rows reach an operation in groups, which may be copies
                return self._through_copy(name, args, kwargs)
        calls = Calls(name)
        batch = call_pointwise(calls.add, self, (self, *args), kwargs)._batch
        if batch != self._batch:
            raise MismatchError(
                f"{name} cannot grow the batch size {list(self._batch)} to {list(batch)}. Use its pure form."
            )
        check_lent_rows(call[0] for call in calls.calls)
        calls.run()
        return self

    def _through_copy(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        def op(x: Tensor, *rest: Any, **options: Any) -> Tensor:
            return getattr(x.clone(), name)(*rest, **options)

        return self._write((), call_pointwise(op, self, (self, *args), kwargs), allocate=False)

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, and lock the tree, since other processes would not see new keys.

        Columns and ragged rows become read-only for the same reason.

        Returns:
            This tree.
        """
        self._map(lambda x: x.share_memory_())
        for _, leaf in walk(self):
            if isinstance(leaf, Coded) and not leaf._read_only:
                leaf._read_only = "other processes would not see the change"
        return self.lock_()

    def is_shared(self) -> bool:
        """Test for shared memory.

        Returns:
            Whether there are tensors, and all are in shared memory.
        """
        flags = [leaf.is_shared() for _, leaf in walk(self) if isinstance(leaf, Tensor)]
        return bool(flags) and all(flags)

    def consolidate(self, *, num_threads: int = 0, inplace: bool = False, share_memory: bool = False) -> Self:
        """Copy the tensors into contiguous parts of one storage for each dtype and device.

        Args:
            num_threads: Has no effect; torch copies with its own threads.
            inplace: Put the copies into this tree.
            share_memory: Put the storage in shared memory.

        Returns:
            A new tree, or this one. It is locked.
        """
        leaves = dict(walk(self))
        flat = FrozenTensorDict._make({str(i): leaf for i, leaf in enumerate(leaves.values())}, ())
        packed = entries_of(unpack_for_writing(pack_node(flat))).values()
        result = replace_leaves(self, dict(zip(leaves, packed, strict=True)))
        result = self._become(result) if inplace else result
        return result.share_memory_() if share_memory else result.lock_()

    def is_consolidated(self) -> bool:
        """Test for what `consolidate` gives.

        Returns:
            Whether the tree is locked, and its tensors lie in one storage for each dtype and device.
        """
        tensors = [leaf for _, leaf in walk(self) if is_dense(leaf) and leaf.numel()]
        kinds = {(x.dtype, x.device, x.requires_grad) for x in tensors}
        return bool(self._locked) and len({x.untyped_storage().data_ptr() for x in tensors}) == len(kinds) > 0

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
        """Set `requires_grad` on every floating-point tensor.

        Args:
            requires_grad: The value to set.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        self._map(lambda x: x.requires_grad_(requires_grad) if x.is_floating_point() or x.is_complex() else x)
        return self

    def detach_(self) -> Self:
        """Take every tensor out of autograd's graph. A view, which torch cannot detach in place, is replaced.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        tracked = {path: leaf for path, leaf in walk(self) if any([x.requires_grad for x in _tensors(leaf)])}
        views = [path for path, leaf in tracked.items() if not isinstance(leaf, Tensor) or view_base(leaf) is not None]
        self.update(self.select(*views).detach())
        for path, leaf in tracked.items():
            if path not in views:
                leaf.detach_()
        return self

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Clear the gradient of every tensor.

        Args:
            set_to_none: Remove the gradients, rather than fill them with zeros.

        Returns:
            This tree.
        """
        for x in _tensors(self):
            if (x.is_leaf or x.retains_grad) and x.grad is not None:
                x.grad = None if set_to_none else x.grad.detach().zero_()
        return self

    def backward(
        self,
        gradient: Tree | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tree | Sequence[Tensor] | None = None,
    ) -> None:
        """One backward pass from all tensors that require gradients, as from a tree of losses.

        >>> w = torch.tensor(2.0, requires_grad=True)
        >>> tdfunc.TensorDict(fit=w * w, decay=w / 2).backward()
        >>> w.grad
        tensor(4.5000)

        Args:
            gradient: The gradient of each such tensor. Without it, each must have one element.
            retain_graph: Keep the graph for another pass.
            create_graph: Build the graph of the derivative.
            inputs: The only tensors whose `grad` is to be added to.
        """
        tracked = divide(self, lambda _, leaf: any([x.requires_grad for x in _tensors(leaf)]))[0]
        outputs: list[Tensor] = []
        cotangents: list[Tensor] = []

        def note(output: Tensor, cotangent: Tensor | None = None) -> Tensor:
            if cotangent is None and output.numel() != 1:
                raise MismatchError(
                    f"the shape {list(output.shape)} has several elements. Reduce it, or pass gradient."
                )
            outputs.append(output)
            cotangents.append(torch.ones_like(output) if cotangent is None else cotangent)
            return output

        paths = [path for path, _ in walk(tracked)]
        if not paths:
            raise RuntimeError("backward: no tensor of this tree requires gradients.")
        map_nodes(note, [tracked.select(*paths)] + ([] if gradient is None else [gradient.select(*paths)]))
        targets = [x for x in _tensors(inputs) if x.requires_grad] if isinstance(inputs, Tree) else inputs
        torch.autograd.backward(outputs, cotangents, retain_graph, create_graph, inputs=targets)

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
    acos_ = _method("acos_")
    add_ = _method("add_")
    addcdiv_ = _method("addcdiv_")
    addcmul_ = _method("addcmul_")
    asin_ = _method("asin_")
    atan2_ = _method("atan2_")
    atan_ = _method("atan_")
    bitwise_and_ = _method("bitwise_and_")
    bitwise_not_ = _method("bitwise_not_")
    bitwise_or_ = _method("bitwise_or_")
    bitwise_xor_ = _method("bitwise_xor_")
    ceil_ = _method("ceil_")
    clamp_ = _method("clamp_")
    clamp_max_ = _method("clamp_max_")
    clamp_min_ = _method("clamp_min_")
    clip_ = _method("clip_")
    cos_ = _method("cos_")
    cosh_ = _method("cosh_")
    div_ = _method("div_")
    erf_ = _method("erf_")
    erfc_ = _method("erfc_")
    exp_ = _method("exp_")
    expm1_ = _method("expm1_")
    floor_ = _method("floor_")
    floor_divide_ = _method("floor_divide_")
    fmod_ = _method("fmod_")
    frac_ = _method("frac_")
    lerp_ = _method("lerp_")
    lgamma_ = _method("lgamma_")
    log10_ = _method("log10_")
    log1p_ = _method("log1p_")
    log2_ = _method("log2_")
    log_ = _method("log_")
    logical_and_ = _method("logical_and_")
    logical_not_ = _method("logical_not_")
    logical_or_ = _method("logical_or_")
    logical_xor_ = _method("logical_xor_")
    mul_ = _method("mul_")
    nan_to_num_ = _method("nan_to_num_")
    neg_ = _method("neg_")
    normal_ = _method("normal_")
    pow_ = _method("pow_")
    reciprocal_ = _method("reciprocal_")
    relu_ = _method("relu_")
    remainder_ = _method("remainder_")
    round_ = _method("round_")
    rsqrt_ = _method("rsqrt_")
    sigmoid_ = _method("sigmoid_")
    sign_ = _method("sign_")
    sin_ = _method("sin_")
    sinh_ = _method("sinh_")
    sqrt_ = _method("sqrt_")
    square_ = _method("square_")
    sub_ = _method("sub_")
    tan_ = _method("tan_")
    tanh_ = _method("tanh_")
    trunc_ = _method("trunc_")
    uniform_ = _method("uniform_")
    zero_ = _method("zero_")
    maximum_ = _method("maximum_", "clamp_min_")
    minimum_ = _method("minimum_", "clamp_max_")
