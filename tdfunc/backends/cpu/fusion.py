"""Making a list of statements cheaper: dropping copies, and merging kernels."""

import collections
from collections.abc import Sequence

from tdfunc.backends.cpu.statements import Block, Copy, Kernel, Repeat, Statement, Store, accesses, can_fail, with_dims

#: How many statements back a kernel looks for another to join, and the most blocks that one kernel may stream through.
_REACH, _MOST_BLOCKS = 40, 40


def share_memory(statements: Sequence[Statement], targets: set[Block], carries: dict[Block, Block]) -> list[Statement]:
    """Drop each copy whose two blocks can be one.

    Args:
        statements: A function's or a loop body's.
        targets: The blocks for its results, whose place is fixed.
        carries: For each block that gets a carry's next value, the one with its current value.
    """
    last_read = {block: i for i, statement in enumerate(statements) for block in statement.reads()}
    # The blocks that an inner loop swaps have no fixed address that another could share.
    swapping = {block for each in statements if isinstance(each, Repeat) for pair in each.swapped for block in pair}
    own = {block for statement in statements for block in statement.writes()} - targets - swapping
    kept = []
    for i, statement in enumerate(statements):
        if isinstance(statement, Copy):
            source, target = statement.source.root, statement.target
            if carries.get(target) is source:  # the carry is unchanged, or was changed in place
                target.same_as = source
                continue
            if target in targets and source in own:  # compute it in its place
                source.same_as = target
                continue
            if target in own and (source in own or source in carries.values()) and last_read[statement.source] == i:
                target.same_as = source  # nothing needs the old values, so update them in place
                continue
        kept.append(statement)
    return kept


def _in_memory_order(kernel: Kernel) -> Kernel:
    """A kernel of one store, without dims of size 1, and with the others in the order of the target's layout."""
    target, value = kernel.stores[0]
    dims = sorted([d for d, size in enumerate(kernel.shape) if size != 1], key=lambda d: -target.strides[d])
    store = Store(with_dims(target, dims), with_dims(value, dims))  # type: ignore[arg-type]
    return Kernel(tuple([kernel.shape[d] for d in dims]), [store], kernel.origin)


def _is_elementwise(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.reduction is None and not statement.updates


def _can_join(earlier: Kernel, kernel: Kernel) -> bool:
    """Whether both have one shape and share memory, and `kernel` needs only the same element of earlier results."""
    if earlier.shape != kernel.shape:
        return False
    theirs, ours = {*earlier.reads(), *earlier.writes()}, {*kernel.reads(), *kernel.writes()}
    if theirs.isdisjoint(ours) or len(theirs | ours) > _MOST_BLOCKS or can_fail(kernel.stores[0].value):
        return False
    stored, written = {store.target for store in earlier.stores}, {block.root for block in earlier.writes()}
    loads = [access for access in accesses(kernel.stores[0].value) if access.block is not None]
    return all(access in stored for access in loads if access.block and access.block.root in written)


def fuse(statements: Sequence[Statement], targets: set[Block]) -> list[Statement]:
    """Move each elementwise kernel into an earlier one where it can, and mark the results that need no memory."""
    fused: list[Statement] = []
    last_write: dict[Block, int] = {}
    for statement in statements:
        position = len(fused)
        if isinstance(statement, Kernel) and _is_elementwise(statement):
            statement = _in_memory_order(statement)
            earliest = max([0, position - _REACH, *[last_write.get(block.root, 0) for block in statement.reads()]])
            for i in range(earliest, position):
                if (
                    isinstance(earlier := fused[i], Kernel)
                    and _is_elementwise(earlier)
                    and _can_join(earlier, statement)
                ):
                    earlier.stores += statement.stores
                    position = i
                    break
        if position == len(fused):
            fused.append(statement)
        for block in statement.writes():
            last_write[block.root] = max(position, last_write.get(block.root, 0))
    _mark_local_results(fused, targets)
    return fused


def _mark_local_results(statements: Sequence[Statement], targets: set[Block]) -> None:
    users = collections.Counter(
        block for statement in statements for block in {each.root for each in statement.reads() + statement.writes()}
    )
    for statement in statements:
        if isinstance(statement, Kernel) and _is_elementwise(statement):
            for block in statement.writes():
                block.is_local = users[block] == 1 and block.same_as is None and block not in targets
