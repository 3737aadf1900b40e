"""Running independent members in shares, each on one thread from start to end.

A graph does not say which dims are those of a `vmap`, so they are found. A guess that some dim of one kernel runs over
`count` members is followed from block to block. It holds for a block if each access stays within the elements of the
member that it is made for, which its strides prove. Statements for which it holds throughout go into a `Shares`. Those
that combine members, such as a mean over them, stay outside, between one `Shares` and the next.

A share keeps its intermediate values in a small, private part of the workspace, which tends to stay in the cache. Where
each member has only a few numbers, they are laid out with the members innermost, so that a vector holds one number of
each. Rough costs decide on that, and on the size of a share.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tdfunc.backends.cpu.passes import place
from tdfunc.backends.cpu.rules import LANES, tile_vectors
from tdfunc.backends.cpu.statements import (
    Access,
    Block,
    Choose,
    Counter,
    InFirstShare,
    Kernel,
    Lowered,
    Nest,
    Raise,
    Repeat,
    Routine,
    Shares,
    Statement,
    Store,
    TorchCall,
    blocks_of,
    can_fail,
    read_by,
    walk,
    work_of,
    written_by,
)
from tdfunc.graph.operations import Effect
from tdfunc.typing import Shape

#: Less work than this is not looked into. From this much on, a single kernel is shared among threads.
_LEAST_WORK, WORTH_THREADS = 1 << 15, 1 << 20
#: About the cycles of calling a kernel, and of starting threads and waiting for them.
_CALL, _FORK = 12, 6000
#: The most private memory that a thread adds. Members that need more are divided evenly, so that all threads together
#: need what one would.
_MOST_MEMORY_OF_THREAD = 8 << 20
#: How many steps a loop without a length is taken to make.
_USUAL_STEPS = 20


class _Cut(NamedTuple):
    """`dim` of a statement runs over the members, with `inner` steps for each."""

    dim: int
    inner: int


def _weighted(statements: Sequence[Statement], times: float = 1) -> Iterator[tuple[Statement, float]]:
    """`walk`, with about how often each statement runs."""
    for statement in statements:
        yield statement, times
        if isinstance(statement, Repeat):
            yield from _weighted(
                statement.body, times * (_USUAL_STEPS if statement.length is None else statement.length)
            )
        elif isinstance(statement, Nest):
            for body in statement.bodies:
                yield from _weighted(body, times / len(statement.bodies))


def _accesses(statement: Statement) -> list[Access]:
    return statement.loads if isinstance(statement, Nest) else statement.targets + statement.loads


def _effect(statement: Statement) -> str | None:
    return (
        statement.step.op.kind if isinstance(statement, TorchCall) and isinstance(statement.step.op, Effect) else None
    )


def _filled_by_rows(statements: Sequence[Statement]) -> set[Block]:
    """The blocks of which some statements write one row, for the step of a loop around them."""
    inside = list(walk(statements))
    own = {each.counter for each in inside if isinstance(each, Repeat)}
    targets = [target for each in inside if not isinstance(each, Nest) for target in each.targets]
    return set(blocks_of([target for target in targets if not own.issuperset(dict(target.counters))]))


def _writes(statements: Sequence[Statement]) -> collections.Counter[Block]:
    leaves = [each for each in walk(statements) if not isinstance(each, Nest)]
    return collections.Counter(block for each in leaves for block in blocks_of(each.targets))


def _reads(statements: Sequence[Statement]) -> collections.Counter[Block]:
    return collections.Counter(block for each in walk(statements) for block in blocks_of(each.loads))


def _is_any_member(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.reduction == "any_member"


def _cuttable_dims(statement: Kernel | Routine) -> range:
    return range(statement.batch_ndim if isinstance(statement, Routine) else len(statement.shape))


class _Members:
    """What follows from one guess, for a list of statements.

    Attributes:
        strides: For the blocks that have members, how far apart those are. Element `i` belongs to the member
            `i // stride % count`.
        cuts: For the statements that work on each member apart, the dim along which they do.
    """

    def __init__(self, count: int, seed: Kernel | Routine, cut: _Cut, users: dict[Block, list[Kernel | Routine]]):
        self.count = count
        self.strides: dict[Block, int] = {}
        self.cuts: dict[Statement, _Cut] = {}
        #: For each statement with a cut, the blocks in which it keeps to the elements of each member.
        self.kept_apart: dict[Statement, set[Block]] = {}
        found = self._try(seed, cut)
        for block in found:
            for user in users.get(block, ()):
                if user not in self.cuts and (own := self._cut_through(user, block)):
                    found += self._try(user, own)

    def _cut_through(self, statement: Kernel | Routine, block: Block) -> _Cut | None:
        stride, access = self.strides[block], next(each for each in _accesses(statement) if each.block is block)
        for dim in _cuttable_dims(statement):
            step = access.strides[dim]
            if step > 0 and stride % step == 0 and statement.shape[dim] % (stride // step * self.count) == 0:
                return _Cut(dim, stride // step)
        return None

    def _stride_in(self, access: Access, shape: Shape, cut: _Cut) -> int:
        """The stride of the members in a block, if an access keeps to the elements of each. Otherwise 0."""
        assert access.block is not None
        stride = access.strides[cut.dim] * cut.inner
        if stride <= 0 or access.block.size % (period := stride * self.count):
            return 0
        terms = [(step, cut.inner if dim == cut.dim else shape[dim]) for dim, step in enumerate(access.strides)]
        terms += [(each.stride, each.size) for each in access.lookups] + [
            (step, n.count) for n, step in access.counters
        ]
        lowest = highest = access.offset % period
        for step, size in terms:
            if step % period and size > 1:
                lowest, highest = lowest + min(step, 0) * (size - 1), highest + max(step, 0) * (size - 1)
        return stride if 0 <= lowest and highest < stride else 0

    def _try(self, statement: Kernel | Routine, cut: _Cut) -> list[Block]:
        """Give a statement a cut, if its members write apart. Returns the blocks that this gives members."""
        strides: dict[Block, int] = {}
        for access in _accesses(statement):
            if access.block is not None:
                stride = self._stride_in(access, statement.shape, cut)
                is_same = strides.get(access.block, self.strides.get(access.block, stride)) == stride
                strides[access.block] = stride if is_same else 0
        if not _is_any_member(statement) and not all(strides[block] for block in blocks_of(statement.targets)):
            return []
        self.cuts[statement], self.kept_apart[statement] = cut, {block for block in strides if strides[block]}
        new = [block for block in strides if strides[block] and block not in self.strides]
        self.strides |= {block: strides[block] for block in new}
        return new

    def read_across(self, statement: Statement) -> set[Block]:
        """The blocks with members that a statement reads without keeping to one member."""
        return {
            block
            for each in walk([statement])
            if _effect(each) != "failure"
            for block in blocks_of(each.loads)
            if block in self.strides and block not in self.kept_apart.get(each, ())
        }

    def can_share(self, statement: Statement, may_run_again: bool) -> bool:
        """Whether a share can run a statement on its own, repeating the parts that are the same for all members."""
        for each in walk([statement]):
            if isinstance(each, TorchCall):
                if _effect(each) != "progress" and not (_effect(each) == "failure" and may_run_again):
                    return False
            elif not isinstance(each, Nest) and (each not in self.cuts or _is_any_member(each)):
                if any(block in self.strides for block in blocks_of(each.targets)):
                    return False
        if _filled_by_rows([statement]) - self.strides.keys():  # each share would copy all rows, in every step
            return False
        return self.read_across(statement).isdisjoint(written_by(statement))

    def stages(self, statements: Sequence[Statement], may_run_again: bool) -> list[list[Statement]]:
        """The statements in stages that run one after another. Those at odd positions can run in shares."""
        stages: dict[int, list[Statement]] = collections.defaultdict(list)
        written: dict[Block, int] = collections.defaultdict(int)
        read: dict[Block, int] = collections.defaultdict(int)
        last_ordered = 0
        for statement in statements:
            inside, reads, writes = list(walk([statement])), read_by(statement), written_by(statement)
            across, is_ordered = self.read_across(statement), any(map(_keeps_its_turn, inside))
            # Whatever crosses members must wait until all shares of an odd stage are done, and the other way round.
            waits = [written[block] + (written[block] % 2 if block in across else 0) for block in reads]
            waits += [max(written[block], read[block]) for block in writes]
            stage = max([last_ordered * is_ordered, *waits], default=0)
            has_members = any(each in self.cuts for each in inside)
            if not self.can_share(statement, may_run_again) or (_is_any_member(statement) and stage % 2 == 0):
                stage += stage % 2
            elif has_members:
                stage += 1 - stage % 2
            stages[stage].append(statement)
            for block in reads:
                read[block] = max(read[block], stage + (stage % 2 if block in across else 0))
            written |= dict.fromkeys(writes, stage)
            last_ordered = stage if is_ordered else last_ordered
        return [stages[stage] for stage in range(max(stages) + 1)]


def _keeps_its_turn(statement: Statement) -> bool:
    """Whether a statement has an effect, may raise or may not end, so that it must not pass another that does."""
    if isinstance(statement, Kernel):
        return any(can_fail(side) for store in statement.stores for side in store)
    return isinstance(statement, TorchCall) or (isinstance(statement, Repeat) and statement.length is None)


def _differing_among_shares(statements: Sequence[Statement]) -> set[Block]:
    """The blocks whose values depend on what `any_member` gave, which each share answers for itself."""
    found: set[Block] = set()
    everything = [(each, written_by(each)) for each in walk(statements)]
    while any(_is_any_member(each) for each, _ in everything):
        count = len(found)
        for each, writes in everything:
            if _is_any_member(each) or not found.isdisjoint(blocks_of(each.loads)):
                found |= writes
        if len(found) == count:
            break
    return found


# Costs, in rough cycles


def _reached(shape: Sequence[float], access: Access) -> float:
    """How many elements an access reaches."""
    return math.prod([size for size, step in zip(shape, access.strides, strict=True) if step])


def _vectors(run: float) -> float:
    """How many rounds a loop over so many elements takes."""
    return run // LANES + min(run % LANES, 1 + run % LANES / LANES, 2)


def _run(kernel: Kernel, shape: list[float], main: Access) -> float:
    """How many elements in a row all accesses reach evenly in a part of a kernel, starting as `main` does."""
    dims = [dim for dim, size in enumerate(shape) if size > 1 and main.strides[dim]]
    dims.sort(key=lambda dim: abs(main.strides[dim]))
    run = shape[dims[0]] if dims else 1
    for inner, outer in itertools.pairwise(dims):
        if any(each.strides[outer] != each.strides[inner] * kernel.shape[inner] for each in _accesses(kernel)):
            break
        run *= shape[outer]
    return run


class _Cost:
    """What one statement costs for a share of any size."""

    def __init__(self, statement: Statement, cut: _Cut | None, count: int) -> None:
        self.statement, self.cut, self.count = statement, cut, count
        self.work = work_of(statement)

    def __call__(self, size: int, in_lanes: bool) -> float:
        kernel, part = self.statement, 1 if self.cut is None else size / self.count
        if not isinstance(kernel, Kernel) or not self.work:
            return _CALL + self.work * part / (3 if in_lanes else 4)
        shape: list[float] = list(kernel.shape)
        if self.cut is not None:
            shape[self.cut.dim] *= part
        work, target = self.work * part, kernel.targets[0]
        if kernel.collides and any(each.position for each in target.lookups):
            return _CALL + work / 3
        if in_lanes and self.cut is not None:
            work += 4 * math.prod(shape) * sum(bool(each.lookups) for each in kernel.loads)  # each lane looks elsewhere
            is_tiled = kernel.reduction == "dot" and any(not each.strides[self.cut.dim] for each in kernel.loads)
            return _CALL + work / size * _vectors(size) * (1.2 if kernel.reduction == "dot" and not is_tiled else 0.5)
        if kernel.reduction is None:
            run = _run(kernel, shape, target)
            return _CALL + work / run * _vectors(run) / 2
        if kernel.reduction == "dot" and shape[2] >= 4:
            _, rows, columns, depth = shape
            return 3 * _CALL + work / rows / columns * max(rows, 2) * tile_vectors(int(columns)) / 2 * (1 + 4 / depth)
        main = max(kernel.loads or [target], key=lambda access: _reached(shape, access))
        run, results = _run(kernel, shape, main), _reached(shape, target)
        return _CALL + work / run * _vectors(run) * (1.2 if kernel.reduction == "dot" else 0.5) + 4 * results


def _slowdown(memory: float) -> float:
    """How much slower work is that goes through so many bytes."""
    return 1 + 0.08 * min(max(0, math.log2(1 + memory) - 17), 8)


def _cost_without_shares(statements: Sequence[Statement], threads: int, memory: float) -> float:
    total = 0.0
    for each, times in _weighted(statements):
        cost = _Cost(each, None, 1)
        alone = cost(1, False) * _slowdown(memory)
        total += times * (alone / threads + _FORK if threads > 1 and cost.work >= WORTH_THREADS else alone)
    return total


class _Way(NamedTuple):
    """How to run one stage in shares, and how many cycles that saves."""

    saving: float
    size: int
    in_lanes: bool
    threads: int


def _best_way(stage: Sequence[Statement], members: _Members, threads: int, elsewhere: set[Block]) -> _Way:
    count, weighted = members.count, list(_weighted(stage))
    costs = [(_Cost(each, members.cuts.get(each), count), times) for each, times in weighted]
    memory = place(stage, elsewhere)[1]
    in_loops = set[Block]().union(*[read_by(each) for each in stage if isinstance(each, Nest)])
    traffic = memory + sum(block.nbytes for block in elsewhere & members.strides.keys() & in_loops)
    unshared, even = _cost_without_shares(stage, threads, traffic), math.ceil(count / threads)
    turning = 1.5 * sum(block.size for block in elsewhere if members.strides.get(block, 1) > 1)  # to and from lanes
    has_progress = any(_effect(each) == "progress" for each, _ in weighted)  # a bar follows the first share
    near = [max(n for n in range(1, most + 1) if count % n == 0) for most in (8, 16, 64, 256)]
    ways = []
    for size in sorted({1, even, *near, LANES, 2 * LANES, 4 * LANES}):
        is_light = memory * size / count <= _MOST_MEMORY_OF_THREAD and not has_progress
        if size == even or (size < even and is_light):
            for in_lanes in [False, True][: 1 + (4 <= size <= 256 or has_progress)]:
                one = sum(times * cost(size, in_lanes) for cost, times in costs) * _slowdown(traffic * size / count)
                one += turning * size / count * in_lanes
                one *= 1.2 if count % size else 1  # a smaller last share doubles the time of compiling
                shares = math.ceil(count / size)
                ways.append(
                    _Way(unshared - math.ceil(shares / threads) * one - _FORK * (threads > 1), size, in_lanes, threads)
                )
                ways.append(_Way(unshared - shares * one, size, in_lanes, 1) if not has_progress else ways[-1])
    return max(ways, key=lambda way: way.saving)


# Rewriting


class _Share:
    """Rewrites statements for `size` members, from `counter` on.

    Args:
        private: The blocks of which it gets its own. In any other block it reaches the elements of its members.
    """

    def __init__(self, members: _Members, size: int, in_lanes: bool, counter: Counter, private: set[Block]) -> None:
        self.members, self.size, self.in_lanes, self.counter = members, size, in_lanes, counter
        self.own = {
            block: Block(block.dtype, block.size // members.count * size if block in members.strides else block.size)
            for block in private
        }

    def _private(self, access: Access, member_dim: int | None = None) -> Access:
        if access.block not in self.own:
            return access
        if access.block not in self.members.strides:
            return access._replace(block=self.own[access.block])
        stride, count = self.members.strides[access.block], self.members.count

        def moved(distance: int) -> int:
            if distance % (stride * count) == 0:
                return distance // count * self.size
            return distance * self.size if self.in_lanes else distance

        strides = [
            moved(step) if d != member_dim else 1 if self.in_lanes else stride for d, step in enumerate(access.strides)
        ]
        within = access.offset % (stride * count)
        return Access(
            self.own[access.block],
            tuple(strides),
            moved(access.offset - within) + moved(within),
            tuple([each._replace(stride=moved(each.stride)) for each in access.lookups]),
            tuple([(counter, moved(step)) for counter, step in access.counters]),
        )

    def _in_share(self, access: Access, dim: int) -> Access:
        """An access to shared memory, for a shape whose `dim` runs over this share's members."""
        step = access.strides[dim]
        return access._replace(counters=(*access.counters, (self.counter, step))) if step else access

    def _cut(self, statement: Kernel | Routine, cut: _Cut) -> Statement:
        (dim, inner), count, shape = cut, self.members.count, statement.shape
        # The dim becomes three: what lies outside the members, what lies inside, and the members.
        at = len(_cuttable_dims(statement)) + 1 if self.in_lanes else dim + 1

        def inserted(values: Sequence[int], outside: int, inside: int, member: int) -> Shape:
            result = [*values[:dim], outside, inside, *values[dim + 1 :]]
            return (*result[:at], member, *result[at:])

        def change(access: Access) -> Access:
            step = access.strides[dim]
            access = access._replace(strides=inserted(access.strides, step * inner * count, step, step * inner))
            has_only_share = access.block in self.own and access.block in self.members.strides
            return self._private(access, at) if has_only_share else self._in_share(self._private(access), at)

        return statement.changed(change, inserted(shape, shape[dim] // inner // count, inner, self.size))

    def rewritten(self, statements: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        for each in statements:
            if isinstance(each, (Repeat, Choose)):
                result.append(each.changed(self._private, list(map(self.rewritten, each.bodies))))
            elif isinstance(each, TorchCall):
                call = InFirstShare([[each.changed(self._private)]], self.counter)
                result.append(call if _effect(each) == "progress" else Raise())
            else:
                assert isinstance(each, (Kernel, Routine))
                cut = self.members.cuts.get(each)
                result.append(each.changed(self._private) if cut is None else self._cut(each, cut))
        return result

    def transfer(self, block: Block, inwards: bool) -> Kernel:
        """The copy of a share's part of a block into its own, or back."""
        if block not in self.members.strides:
            return _copy(block, self.own[block]) if inwards else _copy(self.own[block], block)
        stride, count = self.members.strides[block], self.members.count
        whole = Access(block, (stride * count, stride, 1))
        shared, own = self._in_share(whole, 1), self._private(whole, 1)
        shape = block.size // stride // count, self.size, stride
        return Kernel(shape, [Store(own, shared) if inwards else Store(shared, own)])


class _Planner:
    def __init__(self, lowered: Lowered, threads: int) -> None:
        self.threads, self.inputs, self.outputs = threads, set(lowered.inputs), set(lowered.outputs)
        self.reads, self.writes = _reads(lowered.statements), _writes(lowered.statements)
        calls = [each for each in walk(lowered.statements) if isinstance(each, TorchCall)]
        #: A failure must see all members, so then the program runs again without shares. That may repeat no effect.
        self.may_run_again = not any(call.step.is_random or _effect(call) == "callback" for call in calls)

    def _outside(self, stage: Sequence[Statement], carried: set[Block]) -> tuple[set[Block], set[Block]]:
        """Of the blocks that a stage uses, those that something else reads, and writes. A loop reads the `carried`."""
        reads, writes = _reads(stage), _writes(stage)
        used = {*reads, *writes}
        read = {block for block in used if reads[block] < self.reads[block]} | used & (self.outputs | carried)
        return read, {block for block in used if writes[block] < self.writes[block] or block in self.inputs}

    def _way(self, stage: Sequence[Statement], members: _Members, carried: set[Block]) -> _Way | None:
        read, written = self._outside(stage, carried)
        if not stage or any(block in read and block not in members.strides for block in _differing_among_shares(stage)):
            return None
        way = _best_way(stage, members, self.threads, read | written)
        return way if way.saving > 0 else None

    def _in_shares(self, stage: list[Statement], members: _Members, way: _Way, carried: set[Block]) -> list[Statement]:
        read, written = self._outside(stage, carried)
        changed = {block for each in stage for block in written_by(each)}
        stay = {block for each in stage for block in members.read_across(each)} | _filled_by_rows(stage)
        traffic: dict[Block | None, float] = collections.defaultdict(float)
        for each, times in _weighted(stage):
            if isinstance(each, (Kernel, Routine)) and each in members.cuts and times > 1:
                for access in _accesses(each):
                    traffic[access.block] += times * _reached(each.shape, access)

        def is_private(block: Block) -> bool:
            if block not in members.strides:
                return block in changed
            if block not in read and block not in written:
                return True
            # A block that is used again and again is worth a copy: in the layout of lanes, or away from other threads.
            is_crowded = block in changed and members.strides[block] * way.size * block.dtype.itemsize < 1024
            return (way.in_lanes or is_crowded) and block not in stay and traffic[block] >= 3 * block.size

        private = [block for each in walk(stage) for block in blocks_of(_accesses(each))]
        private = [block for block in dict.fromkeys(private) if is_private(block)]
        results = [block for block in private if block in read and block in changed]
        # The first share must not write what is the same for all members while another has yet to read it.
        drafts = {block: Block(block.dtype, block.size) for block in results if block not in members.strides}
        counter, bodies, own = Counter(members.count), [], set[Block]()
        for size in filter(None, [way.size, members.count % way.size]):
            share = _Share(members, size, way.in_lanes, counter, set(private))
            body: list[Statement] = [share.transfer(block, inwards=True) for block in private if block in written]
            body += share.rewritten(stage)
            body += [share.transfer(block, inwards=False) for block in results if block not in drafts]
            body.append(InFirstShare([[_copy(share.own[block], draft) for block, draft in drafts.items()]], counter))
            bodies.append(body)
            own.update(share.own.values())
        return [Shares(bodies, counter, way.size, way.threads, own), *[_copy(b, a) for a, b in drafts.items()]]

    def _guesses(self, statements: Sequence[Statement]) -> Iterator[_Members]:
        """A few guesses, from the dims of the statements that take longest."""
        weighted = [(each, times) for each, times in _weighted(statements) if isinstance(each, (Kernel, Routine))]
        users = collections.defaultdict(list)
        for each, _ in weighted:
            for block in dict.fromkeys(blocks_of(_accesses(each))):
                users[block].append(each)
        leading = collections.Counter(next((n for n in each.shape if n > 1), 1) for each, _ in weighted)
        counts = [count for count, _ in leading.most_common(4) if count > 1]
        heaviest = [each for each, _ in sorted(weighted, key=lambda pair: -work_of(pair[0]) * pair[1])[:3]]
        made: list[_Members] = []
        for count, seed in itertools.product(counts, heaviest):
            dims = [dim for dim in _cuttable_dims(seed) if seed.shape[dim] % count == 0]
            for dim in sorted(dims, key=lambda dim: seed.shape[dim] != count)[:2]:
                cut = _Cut(dim, seed.shape[dim] // count)
                if len(made) < 6 and not any(each.count == count and each.cuts.get(seed) == cut for each in made):
                    if (members := _Members(count, seed, cut, users)).cuts:
                        made.append(members)
                        yield members

    def planned(self, statements: list[Statement]) -> list[Statement]:
        """The statements with the best shares that were found among them, or else inside them."""
        work = {each: sum(work_of(inner) * times for inner, times in _weighted([each])) for each in statements}
        if sum(work.values()) < _LEAST_WORK:
            return statements
        carried = {block for block, count in _writes(statements).items() if count < self.writes[block]}
        best: tuple[float, _Members | None, list[tuple[list[Statement], _Way | None]]] = 0, None, [(statements, None)]
        for members in self._guesses(statements):
            stages = members.stages(statements, self.may_run_again)
            ways = [(stage, self._way(stage, members, carried) if i % 2 else None) for i, stage in enumerate(stages)]
            if (saving := sum(way.saving for _, way in ways if way)) > best[0]:
                best = saving, members, ways
            if max([sum(map(work.__getitem__, stage)) for stage in stages[1::2]], default=0) > 0.9 * sum(work.values()):
                break
        result: list[Statement] = []
        for stage, way in best[2]:
            if way is not None and best[1] is not None:
                result += self._in_shares(stage, best[1], way, carried)
                continue
            for each in stage:
                if isinstance(each, (Repeat, Choose)):
                    each = each.changed(lambda access: access, list(map(self.planned, each.bodies)))
                result.append(each)
        return result


def _copy(source: Block, target: Block) -> Kernel:
    return Kernel((source.size,), [Store(Access(target, (1,)), Access(source, (1,)))])


def in_shares(lowered: Lowered, threads: int) -> Lowered:
    """The same program with its independent members in shares, wherever that is faster on so many threads."""
    return lowered._replace(statements=_Planner(lowered, threads).planned(lowered.statements))
