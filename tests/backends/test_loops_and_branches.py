"""Graphs that are built by hand give the same results compiled as replayed."""

import itertools

import pytest
import torch

from tdfunc.backends.cpu.program import NativeProgram
from tdfunc.graph import operations
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.graph.steps import Branch, Buffer, Call, Carry, Case, Graph, Loop, Row, Stack, contiguous_strides
from tdfunc.graph.verifier import verify

aten = torch.ops.aten


def buffer(*shape, dtype=torch.float32):
    return Buffer(dtype, torch.device("cpu"), shape, contiguous_strides(shape))


def call(steps, op, *args, like):
    steps.append(Call(op, args, {}, [like.new_buffer()]))
    return steps[-1].results[0].whole


def both(graph):
    verify(graph)
    return NativeProgram(graph), ReplayedProgram(graph)


def test_cases_that_keep_swap_and_update_their_operands():
    a, b, picks = buffer(5), buffer(5), buffer(3, dtype=torch.int64)
    x, y, pick, updating, computing = buffer(5).whole, buffer(5).whole, buffer(dtype=torch.int64), [], []
    first_of_y = y.__class__(y.buffer, (), (), 0)
    written = call(updating, operations.overwrite, x.buffer.whole, first_of_y, (), (), 2, like=x)
    flipped = call(computing, aten.add.Tensor, call(computing, aten.flip.default, x, [0], like=x), y, like=x)
    cases = [Case([], [x, y]), Case([], [y, x]), Case(updating, [written, y]), Case(computing, [flipped, x])]
    branch = Branch(pick.whole, [*cases, Case([], [x, x])], [buffer(5), buffer(5)])
    carries = [
        Carry(now.buffer, first.whole, new.whole, buffer(5))
        for now, first, new in zip((x, y), (a, b), branch.results, strict=True)
    ]
    loop = Loop([branch], 3, False, carries, [Row(pick, picks.whole)], [Stack(branch.results[0].whole, buffer(3, 5))])
    native, replayed = both(Graph([a, b, picks], [loop], [result.whole for result in loop.results]))
    for order in itertools.product(range(5), repeat=3):
        inputs = [torch.arange(5.0), torch.arange(5.0) + 10, torch.tensor(order)]
        torch.testing.assert_close(native(inputs), replayed(inputs), rtol=0, atol=0)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_with_a_condition_a_limit_and_an_effect(reverse):
    seen = []

    def note(total):
        if total.sum() < 0:
            raise KeyError("negative")
        seen.append(total.tolist())

    start, rows, limit, go = buffer(2), buffer(6, 2), buffer(dtype=torch.int64), buffer(dtype=torch.bool)
    total, row, running, body = buffer(2), buffer(2), buffer(dtype=torch.bool), []
    new = call(body, aten.add.Tensor, total.whole, row.whole, like=total.whole)
    body += [Call(operations.Effect("callback", note), (each,), {}, []) for each in (new, start.whole)]
    small = call(body, aten.lt.Scalar, new, 12, like=buffer(2, dtype=torch.bool).whole)
    goes_on = call(body, operations.any_member, small, like=go.whole)
    carries = [Carry(running, go.whole, goes_on, go.whole.new_buffer()), Carry(total, start.whole, new, buffer(2))]
    stacks = [Stack(new, buffer(6, 2))]
    loop = Loop(body, 6, reverse, carries, [Row(row, rows.whole)], stacks, is_conditional=True, limit=limit.whole)
    programs = both(Graph([start, rows, limit, go], [loop], [result.whole for result in loop.results]))
    for count, starts in itertools.product([0, 2, 6], [False, True]):
        inputs, found = [torch.zeros(2), torch.arange(12.0).view(6, 2), torch.tensor(count), torch.tensor(starts)], []
        for program in programs:
            *final, stacked = program(inputs)
            visited = list(range(count))[:: -1 if reverse else 1][: len(seen) // 2]
            found.append([*[x.tolist() for x in final], stacked[visited].tolist(), seen[:]])
            seen.clear()
        assert found[0] == found[1]
    with pytest.raises(KeyError, match="negative"):
        programs[0]([torch.full((2,), -99.0), *inputs[1:]])
