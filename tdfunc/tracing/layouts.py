"""How the tensors of a call lie in memory.

A program takes contiguous tensors and gives new ones. A function's tensors have any strides, which decide whether
`flatten` or `contiguous` copies, and its results may be views of its inputs or of each other. This joins the two.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph.steps import View, contiguous_strides, is_dense
from tdfunc.tracing.wrappers import Kind
from tdfunc.typing import Shape

if TYPE_CHECKING:
    from tdfunc.tracing.scope import Scope
    from tdfunc.tracing.tracer import Tracer


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    dims = zip(shape, strides, contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == usual for size, stride, usual in dims)


def _is_lazy(x: Tensor) -> bool:
    return x.is_conj() or x.is_neg()


def strides_of(x: Tensor) -> Shape | None:
    """The strides that a trace gives an input, or `None` for contiguous ones."""
    is_strided = x.layout == torch.strided and not x.is_nested
    return x.stride() if is_strided and not x.is_contiguous() and not _is_lazy(x) else None


def input_placeholder(root: "Scope", x: Tensor) -> Tensor:
    """A placeholder with the strides of `x`. If those are not contiguous, its buffer is all that `x` spans."""
    with _torch.plain_kernels(), _torch.without_transforms():
        if (strides := strides_of(x)) is None:
            placeholder = root.placeholder(x, Kind())
        else:
            memory = x.as_strided([_span(x.shape, strides)], [1])
            placeholder = root.tracer.strided(root.placeholder(memory, Kind()), x.shape, strides)
        if isinstance(x, torch.nn.Parameter):
            _torch.mark_as_parameter(placeholder)
        return _torch.require_grad(placeholder) if x.requires_grad else placeholder


def as_input(x: Tensor, strides: Shape | None) -> Tensor:
    """`x` as a program takes it, if its placeholder has these strides."""
    if _torch.is_zero_tensor(x):
        x = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    elif _is_lazy(x):
        x = x.detach().resolve_conj().resolve_neg()
    if strides is None:
        return x if x.is_contiguous() else x.detach().contiguous()
    x = x.detach() if x.stride() == strides else _spread(x.detach(), strides)
    return x.as_strided([_span(x.shape, strides)], [1])


def _spread(x: Tensor, strides: Shape) -> Tensor:
    """A copy of `x` with these strides. Where one is 0, all rows of `x` are equal."""
    first_rows = x[tuple([slice(None if stride else 1) for stride in strides])]
    memory = x.new_zeros(_span(x.shape, strides))
    memory.as_strided(first_rows.shape, strides).copy_(first_rows)
    return memory.as_strided_(x.shape, strides)


def any_overlap(tensors: Sequence[Tensor], written: Sequence[int]) -> bool:
    """Whether the stretch of memory that a written tensor spans has a byte in common with that of another."""
    is_written = set(written)
    stretches = sorted(
        (x.data_ptr(), x.nbytes if x.is_contiguous() else x.itemsize * _span(x.shape, x.stride()), i in is_written)
        for i, x in enumerate(tensors)
        if not x.is_meta and x.numel()
    )
    end = written_end = 0
    for start, size, writes in stretches:
        if start < (end if writes else written_end):
            return True
        end, written_end = max(end, start + size), max(written_end, start + size) if writes else written_end
    return False


class _Output(NamedTuple):
    """How to make one result from a tensor that the program took or gave."""

    #: A position among the program's inputs followed by its outputs.
    source: int
    shape: Shape
    strides: Shape
    offset: int = 0
    #: Whether other tensors show the same memory. If not, the source has just the result's elements, in their order.
    is_shared: bool = False
    requires_grad: bool = False
    has_gaps: bool = False


class Outputs:
    """The results of a trace, as outputs of a program that can be laid out as the results were.

    Attributes:
        views: What the program is to compute.
        are_plain: Whether those are the results themselves.
    """

    def __init__(self, tracer: "Tracer", results: list[Tensor], placeholders: list[Tensor | None]) -> None:
        self.views: list[View] = []
        self._input_count = len(placeholders)
        inputs = {(id(x.untyped_storage()), x.dtype): i for i, x in enumerate(placeholders) if x is not None}
        outputs: dict[int, _Output] = {}
        for group in _overlapping(results):
            first, views = results[group[0]], [tracer.view(results[i]) for i in group]
            source = inputs.get((id(first.untyped_storage()), first.dtype))
            if _is_lazy(first) or not first.numel() or (source is None and len(group) == 1):
                compact = _compact(views[0])
                has_gaps = not is_dense(compact.shape, compact.strides)
                outputs[group[0]] = _Output(self._add(compact), views[0].shape, views[0].strides, has_gaps=has_gaps)
                continue
            start = 0
            if source is None:
                start, end = views[0].offset, max(view.offset + _span(view.shape, view.strides) for view in views)
                source = self._add(View(views[0].buffer, (end - start,), (1,), start))
            for i, view in zip(group, views, strict=True):
                outputs[i] = _Output(
                    source, view.shape, view.strides, view.offset - start, True, results[i].requires_grad
                )
        self._outputs = [outputs[i] for i in range(len(results))]
        self._is_ready = [not each.is_shared and _is_contiguous(each.shape, each.strides) for each in self._outputs]
        self.are_plain = all(self._is_ready) and [x.source for x in self._outputs] == sorted(
            x.source for x in self._outputs
        )

    def _add(self, view: View) -> int:
        self.views.append(view)
        return self._input_count + len(self.views) - 1

    def __call__(self, inputs: Sequence[Tensor], computed: Sequence[Tensor]) -> list[Tensor]:
        """The results, from the tensors that the program took and gave."""
        sources = [*inputs, *computed]
        pairs = zip(self._outputs, self._is_ready, strict=True)
        return [sources[each.source] if is_ready else _laid_out(sources[each.source], each) for each, is_ready in pairs]


def _overlapping(results: list[Tensor]) -> list[list[int]]:
    """The positions of the results, in groups that show the same stretch of memory, each from its start on."""
    by_storage: dict[object, list[int]] = {}
    for i, x in enumerate(results):
        by_storage.setdefault(i if _is_lazy(x) or not x.numel() else (id(x.untyped_storage()), x.dtype), []).append(i)
    groups: list[list[int]] = []
    for positions in by_storage.values():
        end = 0
        for i in sorted(positions, key=lambda i: results[i].storage_offset()):
            if (start := int(results[i].storage_offset())) >= end:
                groups.append([])
            groups[-1].append(i)
            end = max(end, start + _span(results[i].shape, results[i].stride()))
    return sorted(groups)


def _memory_order(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _without_repeats(shape: Shape, strides: Shape) -> Shape:
    return tuple([size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)])


def _compact(view: View) -> View:
    """The distinct elements of a view. Unless it is contiguous, its dims come in the order that they have in memory."""
    if _is_contiguous(view.shape, view.strides):
        return View(view.buffer, view.shape, contiguous_strides(view.shape), view.offset)
    shape, order = _without_repeats(view.shape, view.strides), _memory_order(view.strides)
    return View(
        view.buffer, tuple([shape[dim] for dim in order]), tuple([view.strides[dim] for dim in order]), view.offset
    )


def _laid_out(source: Tensor, output: _Output) -> Tensor:
    shape, strides = output.shape, output.strides
    if output.is_shared:
        view = source.detach().as_strided(shape, strides, source.storage_offset() + output.offset)
        return view if output.requires_grad else view.detach()  # autograd refuses a write into a view that it has lost
    source = source.contiguous()
    if output.has_gaps:
        source = _spread(source, tuple([strides[dim] for dim in _memory_order(strides)]))
    return source.as_strided_(shape, strides)
