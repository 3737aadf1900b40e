"""Writing one kernel as a C++ function, in a form that the compiler vectorizes."""

import math
from collections.abc import Sequence

import torch

from tdfunc.transforms.jit.native.pointwise import C_TYPES
from tdfunc.transforms.jit.native.statements import (
    Access,
    Block,
    Expression,
    Kernel,
    Store,
    accesses,
    with_dims,
)
from tdfunc.typing import Shape

#: From this many elements on, a kernel is shared among threads. Smaller ones would mostly wait for each other.
_WORTH_THREADS = 1 << 17
#: A float32 sum of more terms than this is accumulated in float64.
_LONG_SUM = 2048
#: How many results a reduction across rows accumulates at a time.
_STRIP = 256
_REDUCTIONS = {
    "sum": ("0", "{0} + {1}", "+"),
    "prod": ("1", "{0} * {1}", "*"),
    "max": ("td::lowest<{0}>()", "td::max({0}, {1})", None),
    "min": ("td::highest<{0}>()", "td::min({0}, {1})", None),
}


def memory_type(dtype: torch.dtype) -> str:
    """The C++ type of an element in memory."""
    return "uint8_t" if dtype == torch.bool else C_TYPES.get(dtype, f"td::Bytes<{dtype.itemsize}>")


def _value_type(dtype: torch.dtype) -> str:
    return C_TYPES.get(dtype) or memory_type(dtype)


def _all_accesses(stores: Sequence[Store]) -> list[Access]:
    return [access for store in stores for side in store for access in accesses(side)]


def _loop_nest(kernel: Kernel) -> tuple[Shape, list[Store]]:
    """The same kernel with as few dims as can be, and last the one that is best to vectorize."""
    shape, strides = kernel.shape, [access.strides for access in _all_accesses(kernel.stores)]
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    if kernel.reduction:  # follow the layout of the operand that varies most
        main = max(strides[1:] or strides, key=lambda each: math.prod([shape[d] for d in dims if each[d]]))
        dims.sort(key=lambda dim: -abs(main[dim]) or -math.inf)
    sizes: dict[int, int] = {}
    for dim in dims:
        outer = next(reversed(sizes), None)
        is_merged = outer is not None and all(each[outer] == each[dim] * shape[dim] for each in strides)
        sizes[dim] = shape[dim] * (sizes.popitem()[1] if is_merged else 1)

    def merit(dim: int) -> float:
        jumps = sum(abs(each[dim]) > 1 for each in strides)
        return min(sizes[dim], 16) / (len(strides) + 6 * jumps)

    order = list(sizes)
    if order and not kernel.updates:  # an update keeps its order, so that the last write to an element wins
        order.append(order.pop(order.index(max(reversed(order), key=merit))))
    new_dims: list[int | None] = [*order] or [None]
    stores = [Store(with_dims(target, new_dims), with_dims(value, new_dims)) for target, value in kernel.stores]  # type: ignore[arg-type]
    return tuple([sizes[dim] for dim in order]) or (1,), stores


class _Body:
    """The lines that compute expressions for the element `i0, i1, ...`. Each distinct expression is computed once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.blocks: dict[Block, str] = {}
        self._variables: dict[Expression, str] = {}

    def address(self, access: Access) -> str:
        terms = [f"i{dim} * {stride}" for dim, stride in enumerate(access.strides) if stride]
        for position, size, stride, wraps in access.lookups:
            terms.append(f"td::checked<{size}, {int(wraps)}>({self.value(position)}, failed) * {stride}")
        address = " + ".join([*terms, str(access.offset)])
        if access.block is None:
            return address
        return f"{self.blocks.setdefault(access.block.root, f'p{len(self.blocks)}')}[{address}]"

    def value(self, expression: Expression) -> str:
        if expression not in self._variables:
            if isinstance(expression, Access):
                code = self.address(expression)
            else:
                code = expression.code.format(*map(self.value, expression.arguments))
            self._variables[expression] = name = f"v{len(self.lines)}"
            self.lines.append(f"const {_value_type(expression.dtype)} {name} = {code};")
        return self._variables[expression]

    def store(self, target: Access, value: Expression) -> None:
        name = self.value(value)
        if target.block is not None and not target.block.is_local:
            self.lines.append(f"{self.address(target)} = {name};")
        self._variables[target] = name

    @property
    def clauses(self) -> str:
        """What an OpenMP directive around these lines must say."""
        return " reduction(|: failed)" if any("failed" in line for line in self.lines) else ""


def _loops(shape: Shape, dims: Sequence[int], lines: list[str]) -> list[str]:
    return [f"for (int64_t i{dim} = 0; i{dim} < {shape[dim]}; i{dim}++) {{" for dim in dims] + lines + ["}"] * len(dims)


def _in_threads(shape: Shape, depth: int, clauses: str) -> list[str]:
    """The directive that shares the next `depth` loops among threads, if there is enough work."""
    if math.prod(shape) < _WORTH_THREADS or not depth:
        return []
    return [f"#pragma omp parallel for collapse({depth}) num_threads(threads){clauses}"]


def _elementwise(shape: Shape, stores: list[Store], body: _Body, updates: bool) -> list[str]:
    for store in stores:
        body.store(*store)
    *outer, inner = range(len(shape))
    if updates and stores[0].target.lookups:  # two elements may go to one place
        return _loops(shape, [*outer, inner], body.lines)
    if not outer and (threads := _in_threads(shape, 1, body.clauses)):
        return [threads[0].replace(" for ", " for simd "), *_loops(shape, [inner], body.lines)]
    vector_loop = [f"#pragma omp simd{body.clauses}", *_loops(shape, [inner], body.lines)]
    return _in_threads(shape, len(outer), body.clauses) + _loops(shape, outer, vector_loop)


def _reduction(shape: Shape, store: Store, body: _Body, kind: str) -> list[str]:
    *outer, inner = range(len(shape))
    kept, reduced = [d for d in outer if store.target.strides[d]], [d for d in outer if not store.target.strides[d]]
    terms = math.prod([size for size, stride in zip(shape, store.target.strides, strict=True) if not stride])
    is_long = kind == "sum" and store.value.dtype == torch.float32 and terms > _LONG_SUM
    total_type = "double" if is_long else C_TYPES[store.value.dtype]
    (start, combine, operator), value, target = _REDUCTIONS[kind], body.value(store.value), body.address(store.target)
    start, threads = start.format(total_type), _in_threads(shape, len(kept), body.clauses)
    if not store.target.strides[inner]:  # along rows
        vectorize = [f"#pragma omp simd reduction({operator}: total){body.clauses}"] * (operator is not None)
        step = _loops(shape, [inner], [*body.lines, f"total = {combine.format('total', value)};"])
        lines = [f"{total_type} total = {start};", *_loops(shape, reduced, vectorize + step), f"{target} = total;"]
        return threads + _loops(shape, kept, ["{", *lines, "}"])
    strip, size = min(shape[inner], _STRIP), shape[inner]
    end = f"first + {strip}" if size % strip == 0 else f"td::min<int64_t>(first + {strip}, {size})"
    across, total = f"for (int64_t i{inner} = first; i{inner} < last; i{inner}++) {{", f"totals[i{inner} - first]"
    step = [f"#pragma omp simd{body.clauses}", across, *body.lines, f"{total} = {combine.format(total, value)};", "}"]
    lines = [
        f"for (int64_t first = 0; first < {size}; first += {strip}) {{",
        f"const int64_t last = {end};",
        f"{total_type} totals[{strip}];",
        *[across, f"{total} = {start};", "}"],
        *_loops(shape, reduced, step),
        *[across, f"{target} = {total};", "}"],
        "}",
    ]
    return threads + _loops(shape, kept, lines)


def kernel_function(kernel: Kernel) -> tuple[str, list[Block]]:
    """A function's parameters and body, and the block for each pointer that it takes. It returns what has failed."""
    (shape, stores), body = _loop_nest(kernel), _Body()
    if kernel.reduction is None:
        lines = _elementwise(shape, stores, body, kernel.updates)
    else:
        lines = _reduction(shape, stores[0], body, kernel.reduction)
    pointers = [f"{memory_type(block.dtype)}* __restrict {name}" for block, name in body.blocks.items()]
    text = "\n".join(
        [f"({', '.join(['int threads', *pointers])}) {{", "int failed = 0;", *lines, "return failed;", "}"]
    )
    return text, list(body.blocks)
