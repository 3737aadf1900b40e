"""Writing one kernel as a C++ function, in a form that the compiler vectorizes."""

import math
from collections.abc import Sequence

import torch

from tdfunc.backends.cpu.pointwise import C_TYPES
from tdfunc.backends.cpu.statements import Access, Block, Expression, Kernel, Store, accesses, with_dims
from tdfunc.typing import Shape

#: From this many elements on, a kernel is shared among threads. Smaller ones would mostly wait for each other.
_WORTH_THREADS = 1 << 17
#: A float32 sum of more terms than this is accumulated in float64.
_LONG_SUM = 2048
#: How many results a reduction across rows accumulates at a time, and how many parts one along a row has.
_STRIP, _PARTS = 256, 32
#: How many columns a transposing loop takes at a time, so that the rows that it jumps between stay in the cache.
_TILE = 16
#: For each reduction, the value to start from, and how to combine two.
_REDUCTIONS = {
    "sum": ("0", "{0} + {1}"),
    "prod": ("1", "{0} * {1}"),
    "max": ("td::lowest<{0}>()", "td::max({0}, {1})"),
    "min": ("td::highest<{0}>()", "td::min({0}, {1})"),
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


def _in_strips(shape: Shape, width: int, lines: list[str]) -> list[str]:
    """`lines` for each strip of the last dim, from `first` up to `last`."""
    size = shape[-1]
    last = f"first + {width}" if size % width == 0 else f"td::min<int64_t>(first + {width}, {size})"
    return [
        f"for (int64_t first = 0; first < {size}; first += {width}) {{",
        f"const int64_t last = {last};",
        *lines,
        "}",
    ]


def _across_strip(shape: Shape, lines: list[str], clauses: str = "") -> list[str]:
    i = f"i{len(shape) - 1}"
    return [f"#pragma omp simd{clauses}", f"for (int64_t {i} = first; {i} < last; {i}++) {{", *lines, "}"]


def _elementwise(shape: Shape, stores: list[Store], body: _Body, updates: bool) -> list[str]:
    for store in stores:
        body.store(*store)
    *outer, inner = range(len(shape))
    if updates and stores[0].target.lookups:  # two elements may go to one place
        return _loops(shape, [*outer, inner], body.lines)
    if not outer and (threads := _in_threads(shape, 1, body.clauses)):
        return [threads[0].replace(" for ", " for simd "), *_loops(shape, [inner], body.lines)]
    if outer and shape[inner] > 4 * _TILE and any(abs(each.strides[inner]) >= 128 for each in _all_accesses(stores)):
        tile = _loops(shape, outer, _across_strip(shape, body.lines, body.clauses))
        return _in_threads(shape, 1, body.clauses) + _in_strips(shape, _TILE, tile)
    vector_loop = [f"#pragma omp simd{body.clauses}", *_loops(shape, [inner], body.lines)]
    return _in_threads(shape, len(outer), body.clauses) + _loops(shape, outer, vector_loop)


def _reduction(shape: Shape, store: Store, body: _Body, kind: str) -> list[str]:
    """The last dim is taken in strips, with a running total for each place in a strip."""
    *outer, inner = range(len(shape))
    kept, reduced = [d for d in outer if store.target.strides[d]], [d for d in outer if not store.target.strides[d]]
    terms = math.prod([size for size, stride in zip(shape, store.target.strides, strict=True) if not stride])
    is_long = kind == "sum" and store.value.dtype == torch.float32 and terms > _LONG_SUM
    total_type = "double" if is_long else C_TYPES[store.value.dtype]
    (start, combine), value, target = _REDUCTIONS[kind], body.value(store.value), body.address(store.target)
    is_along_rows, total = not store.target.strides[inner], f"totals[i{inner} - first]"
    width = min(shape[inner], (_PARTS if shape[inner] > 4 * _PARTS else _PARTS // 4) if is_along_rows else _STRIP)
    begin = [f"{total_type} totals[{width}];", f"for (auto& total : totals) total = {start.format(total_type)};"]
    step = _across_strip(
        shape, [*body.lines, f"{total} = {combine.format(total, f'{total_type}({value})')};"], body.clauses
    )
    if is_along_rows:
        fold = f"td::fold(totals, []({total_type} a, {total_type} b) {{ return {combine.format('a', 'b')}; }})"
        lines = [*begin, *_loops(shape, reduced, _in_strips(shape, width, step)), f"{target} = {fold};"]
    else:
        finish = _across_strip(shape, [f"{target} = {total};"])
        lines = _in_strips(shape, width, [*begin, *_loops(shape, reduced, step), *finish])
    return _in_threads(shape, len(kept), body.clauses) + _loops(shape, kept, ["{", *lines, "}"])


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
