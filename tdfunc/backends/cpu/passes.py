"""Making statements cheaper: dropping copies, merging kernels, and placing blocks in one workspace."""

import bisect
import collections
import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence

import torch

from tdfunc.backends.cpu.statements import (
    Access,
    Apply,
    Block,
    Choose,
    Copy,
    Kernel,
    Leaf,
    Lowered,
    Nest,
    Repeat,
    Routine,
    Shares,
    Statement,
    Store,
    TorchCall,
    blocks_of,
    in_fewest_dims,
    read_by,
    restrided,
    walk,
    written_by,
)
from tdfunc.typing import Shape

# Dropping copies. Lowering gives each value new memory, and copies it wherever it must go: into a carry, the result of
# a branch, an output, or a buffer that is about to be updated. The two blocks of a copy become one unless they *clash*,
# which they do if one is written while the other holds a value that is still needed.


def _is_elementwise(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.reduction is None and not statement.collides


class _Clashes:
    """Which of the blocks that are copied clash with each other."""

    def __init__(self, lowered: Lowered, copied: set[Block]) -> None:
        self.copied = copied
        self.of: dict[Block, set[Block]] = {block: set() for block in copied}
        self._needed_before(lowered.statements, copied.intersection(lowered.outputs), notes=True)
        for block, others in list(self.of.items()):
            for other in list(others):
                self.of[other].add(block)

    def _needed_before(self, statements: Sequence[Statement], after: set[Block], notes: bool) -> set[Block]:
        needed = set(after)
        for statement in reversed(statements):
            reads = self.copied.intersection(blocks_of(statement.loads))
            if isinstance(statement, Repeat):
                needed |= reads | self._needed_before(statement.body, set(), notes=False)
                if notes:
                    self._needed_before(statement.body, needed, notes)
                needed.difference_update(statement.stacks)
            elif isinstance(statement, Nest):
                needed = reads.union(*[self._needed_before(body, needed, notes) for body in statement.bodies])
            else:
                writes = self.copied.intersection(blocks_of(statement.targets))
                for block in writes if notes else ():
                    self.of[block] |= needed - reads if isinstance(statement, Copy) else needed | writes
                    self.of[block] |= self._overtaken(statement)
                needed = needed | reads | writes if getattr(statement, "updates", False) else needed - writes | reads
        return needed

    def _overtaken(self, statement: Leaf) -> set[Block]:
        """The blocks that a statement may read after it has written the same element of its target."""
        if isinstance(statement, Copy):
            return set()
        is_safe = isinstance(statement, Kernel) and _is_elementwise(statement) and not statement.updates
        loads = [x for x in statement.loads if not (is_safe and _is_same_place(statement, x, statement.targets[0]))]
        return self.copied.intersection(blocks_of(loads))


def _is_same_place(kernel: Leaf, a: Access, b: Access) -> bool:
    """Whether two accesses would reach the same element in each round of a kernel, if their blocks were one."""
    assert isinstance(kernel, Kernel)
    is_alike = all(size == 1 or x == y for size, x, y in zip(kernel.shape, a.strides, b.strides, strict=True))
    return is_alike and a.offset == b.offset and a.counters == b.counters and not a.lookups and not b.lookups


def _copies(statements: Sequence[Statement], depth: int = 0) -> Iterator[tuple[tuple[bool, int], Copy]]:
    """Each copy with its rank. One that follows the computing of its whole source matters least."""
    computed = {
        block
        for each in statements
        if isinstance(each, Kernel) and not each.updates
        for block in blocks_of(each.targets)
    }
    for statement in statements:
        if isinstance(statement, Copy):
            yield (statement.source in computed, -depth), statement
        for body in statement.bodies if isinstance(statement, Nest) else ():
            yield from _copies(body, depth + 1)


def without_copies(lowered: Lowered) -> Lowered:
    """The same program with the blocks of each copy made one where they can be. The other copies become kernels."""
    copies = [copy for _, copy in sorted(_copies(lowered.statements), key=operator.itemgetter(0))]
    copied = {block for copy in copies for block in (copy.source, copy.target)}.difference(lowered.inputs)
    clashes, outputs = _Clashes(lowered, copied).of, set(lowered.outputs)
    homes, groups = {block: block for block in copied}, {block: {block} for block in copied}
    for copy in copies:
        if copy.source in copied:
            kept, dropped = sorted([homes[copy.source], homes[copy.target]], key=lambda block: block not in outputs)
            if kept is not dropped and dropped not in outputs and clashes[kept].isdisjoint(groups[dropped]):
                clashes[kept] |= clashes[dropped]
                groups[kept] |= groups[dropped]
                homes |= dict.fromkeys(groups[dropped], kept)
    moved = {block: home for block, home in homes.items() if home is not block}

    def at_home(access: Access) -> Access:
        return access._replace(block=moved[access.block]) if access.block in moved else access

    def rewritten(statements: Sequence[Statement]) -> Iterator[Statement]:
        for statement in statements:
            if isinstance(statement, Copy):
                target, source = at_home(statement.targets[0]), at_home(statement.loads[0])
                if target != source:
                    yield Kernel((statement.target.size,), [Store(target, source)])
            elif isinstance(statement, (Repeat, Choose)):
                yield statement.changed(at_home, [list(rewritten(body)) for body in statement.bodies])
            else:
                assert isinstance(statement, (Kernel, Routine, TorchCall))
                is_moved = any(access.block in moved for access in statement.loads + statement.targets)
                yield statement.changed(at_home) if is_moved else statement

    return lowered._replace(statements=list(rewritten(lowered.statements)))


# Merging kernels

#: How many statements back a kernel looks for another to join, and the most blocks that one kernel may stream through.
_REACH, _MOST_BLOCKS = 40, 32
#: A kernel has one bit for each of its checks.
MOST_CHECKS = 30
#: Kernels of up to this many elements are merged even if they share nothing, since calling one takes as long.
_TINY = 64
#: Up to this many intermediate booleans are stored as int32.
_LARGEST_WIDE_MASK = 1 << 16


def _common_shape(a: Shape, b: Shape) -> Shape | None:
    """A shape that comes from each of two by splitting dims, unless that would leave only short runs to vectorize."""
    if a == b:
        return a
    steps = sorted({*itertools.accumulate(reversed(a), operator.mul), *itertools.accumulate(reversed(b), operator.mul)})
    pairs = list(itertools.pairwise([1, *steps]))
    is_long = a[-1] == b[-1] or steps[0] % 16 == 0 or steps[0] > 100
    if any(outer % inner for inner, outer in pairs) or not is_long:
        return None
    return tuple([outer // inner for inner, outer in reversed(pairs)])


def _with_shape(kernel: Kernel, shape: Shape) -> Kernel:
    if kernel.shape == shape:
        return kernel
    sources, dim, within = [], len(kernel.shape) - 1, 1
    for size in reversed(shape):
        sources.append((dim, within))
        dim, within = (dim - 1, 1) if within * size == kernel.shape[dim] else (dim, within * size)
    return kernel.changed(lambda x: restrided(x, [x.strides[dim] * step for dim, step in reversed(sources)]), shape)


def _never_meet(shape: Shape, a: Access, b: Access) -> bool:
    """Whether two accesses of one block are sure to reach different elements, as the parts of a `cat` do."""
    if a.strides != b.strides or a.counters != b.counters or a.lookups or b.lookups:
        return False
    gaps, dims = {a.offset - b.offset}, sorted([(abs(x), n) for x, n in zip(a.strides, shape, strict=True) if x])
    while dims:
        stride, size = dims.pop()
        if sum(x * (n - 1) for x, n in dims) >= stride:
            return False
        gaps = {gap - k * stride for gap in gaps for k in (gap // stride, gap // stride + 1) if abs(k) < size} | gaps
    return 0 not in gaps


class _Group:
    """A statement, and what it and the kernels that have joined it read and write."""

    def __init__(self, statement: Statement) -> None:
        self.kernel = None
        if isinstance(statement, Kernel) and _is_elementwise(statement):
            strides = statement.targets[0].strides
            statement = self.kernel = in_fewest_dims(statement, sorted(range(len(strides)), key=lambda d: -strides[d]))
        self.statement, self.reads, self.writes = statement, read_by(statement), written_by(statement)
        applied = [x for x in statement.parts() if isinstance(x, Apply)] if isinstance(statement, Kernel) else None
        #: How many checks it has. Any other statement that may raise, or not end, counts as one.
        self.checks = 1 if applied is None else sum(x.failure is not None for x in applied)
        self.is_serial = any(x.operation.is_serial for x in applied or ())

    def take(self, later: "_Group") -> bool:
        """Merge a later kernel into this one, if it needs only the same element of what this one touches."""
        if (
            self.kernel is None
            or later.kernel is None
            or (size := math.prod(self.kernel.shape)) != math.prod(later.kernel.shape)
        ):
            return False
        theirs, ours = self.reads | self.writes, later.reads | later.writes
        is_worth = not theirs.isdisjoint(ours) or (size <= _TINY and self.kernel.shape == later.kernel.shape)
        if not is_worth or len(theirs | ours) > _MOST_BLOCKS or self.checks + later.checks > MOST_CHECKS:
            return False
        if self.is_serial != later.is_serial and size >= 8:
            return False
        if (shape := _common_shape(self.kernel.shape, later.kernel.shape)) is None:
            return False
        first, second = _with_shape(self.kernel, shape), _with_shape(later.kernel, shape)
        for targets, others in [(first.targets, second.loads + second.targets), (second.targets, first.loads)]:
            for a, b in itertools.product(targets, others):
                if a.block is b.block and a != b and not _never_meet(shape, a, b):
                    return False
        self.statement = self.kernel = Kernel(shape, first.stores + second.stores)
        self.reads, self.writes = self.reads | later.reads, self.writes | later.writes
        self.checks += later.checks
        return True

    def must_precede(self, later: "_Group") -> bool:
        is_apart = self.writes.isdisjoint(later.reads) and self.writes.isdisjoint(later.writes)
        return not (is_apart and self.reads.isdisjoint(later.writes)) or bool(self.checks and later.checks)


def _fused(statements: Sequence[Statement]) -> list[Statement]:
    groups: list[_Group] = []
    for statement in statements:
        for body in statement.bodies if isinstance(statement, Nest) else ():
            body[:] = _fused(body)
        group, candidates = _Group(statement), []
        for earlier in groups[: -_REACH - 1 : -1] if group.kernel else ():
            candidates.append(earlier)
            if earlier.must_precede(group):
                break
        if not any(earlier.take(group) for earlier in reversed(candidates)):
            groups.append(group)
    return [group.statement for group in groups]


def fused(lowered: Lowered) -> Lowered:
    """Move each elementwise kernel into an earlier one where it can, and mark the blocks that need no memory."""
    statements = _fused(lowered.statements)
    users = collections.Counter(lowered.outputs)
    for each in walk(statements):
        users.update({*blocks_of(each.loads), *blocks_of(each.targets if isinstance(each, Leaf) else ())})
    for each in walk(statements):
        if isinstance(each, Kernel) and _is_elementwise(each):
            for block in blocks_of(each.targets):
                block.is_local = users[block] == 1 and all(x in each.targets for x in each.loads if x.block is block)
    # With bytes among them, a compiler would use vectors of a quarter of the size for the short rows of other numbers.
    seen = {
        block
        for each in walk(statements)
        if isinstance(each, TorchCall)
        for block in blocks_of(each.loads + each.targets)
    }
    for block in users.keys() - {*lowered.inputs, *lowered.outputs, *seen}:
        block.is_wide = block.dtype == torch.bool and block.size <= _LARGEST_WIDE_MASK
    return lowered._replace(statements=statements)


# Placing blocks

ALIGNMENT = 64


def _lifetimes(statements: Sequence[Statement]) -> dict[Block, list[int]]:
    """For each block, the first and last moment at which it is in use. A loop keeps all that it shares alive."""
    spans: dict[Block, list[int]] = {}
    clock = 0

    def touch(blocks: Collection[Block]) -> None:
        for block in blocks:
            spans.setdefault(block, [clock, clock])[1] = clock

    def visit(statements: Sequence[Statement]) -> None:
        nonlocal clock
        for statement in statements:
            start = clock = clock + 1
            if isinstance(statement, Leaf):
                touch(blocks_of(statement.loads + statement.targets))
            elif isinstance(statement, Shares):  # its shares are at different places at one time
                inside = walk([statement])
                touch([block for each in inside for block in blocks_of(each.loads + getattr(each, "targets", []))])
            else:
                touch(blocks_of(statement.loads) + getattr(statement, "stacks", []))
                for body in statement.bodies:
                    visit(body)
                if isinstance(statement, Repeat):
                    touch([block for block, (first, last) in spans.items() if first <= start <= last])

    visit(statements)
    return spans


def place(statements: Sequence[Statement], elsewhere: Collection[Block]) -> tuple[dict[Block, int], int]:
    """An offset for each block in one workspace, where those that are alive together do not overlap; and its size."""
    offsets, size = {}, 0
    alive: list[tuple[int, int, int]] = []  # the start, end and last moment of each, by address
    for block, (first, last) in _lifetimes(statements).items():
        if block.is_local or block in elsewhere:
            continue
        length = math.ceil(block.nbytes / ALIGNMENT) * ALIGNMENT
        length += ALIGNMENT * (length % 512 == 0)  # or blocks would compete for the same sets of the cache
        alive, offset = [each for each in alive if each[2] >= first], 0
        for start, end, _ in alive:
            if offset + length <= start:
                break
            offset = end
        bisect.insort(alive, (offset, offset + length, last))
        offsets[block], size = offset, max(size, offset + length)
    return offsets, size
