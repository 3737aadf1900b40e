"""The text of a graph, and its verifier."""

import dataclasses

import pytest
import torch

import tdfunc
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.graph.steps import Branch, Buffer, Call, Carry, Case, Graph, Loop, View, pruned
from tdfunc.graph.verifier import MalformedGraph, verify

aten = torch.ops.aten


def buffer(*shape, dtype=torch.float32):
    return Buffer(dtype, torch.device("cpu"), shape, (1,) * len(shape))


def doubling():
    """Doubles `x` three times if `flag` is true."""
    x, flag, carried, doubled, final, result = buffer(2), buffer(dtype=torch.bool), *[buffer(2) for _ in range(4)]
    body = [Call(aten.mul.Tensor, (carried.whole, 2), {}, [doubled])]
    loop = Loop(body, 3, False, [Carry(carried, x.whole, doubled.whole, final)], [], [])
    branch = Branch(flag.whole, [Case([], [x.whole]), Case([loop], [final.whole])], [result])
    return Graph([x, flag], [branch], [result.whole]), branch, loop


def test_a_graph_made_by_hand_prints_and_runs():
    graph = doubling()[0]
    verify(graph)
    assert [ReplayedProgram(graph)([torch.ones(2), torch.tensor(flag)])[0][0] for flag in (False, True)] == [1, 8]
    assert str(graph).splitlines() == [
        "graph(v0: float32[2], v1: bool[]):",
        "  v2: float32[2] = branch(v1):",
        "    case 0:",
        "      give v0",
        "    case 1:",
        "      v3: float32[2] = loop(3 steps):",
        "        carry v4: float32[2], at first v0",
        "        v5: float32[2] = mul(v4, 2)",
        "        next v5",
        "      give v3",
        "  return v2",
    ]
    assert pruned(graph.steps, [])[0] == []


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda graph, branch, loop: graph.outputs.append(loop.results[0].whole), "outside the body"),
        (lambda graph, branch, loop: graph.steps.append(dataclasses.replace(branch)), "filled twice"),
        (lambda graph, branch, loop: graph.outputs.append(View(graph.inputs[0], (2,), (1,), 1)), "reaches outside"),
        (lambda graph, branch, loop: branch.cases[0].outputs.clear(), "do not fit"),
        (lambda graph, branch, loop: branch.cases.append(branch.cases[0]), "cannot pick"),
        (lambda graph, branch, loop: setattr(loop, "length", None), "no end"),
        (lambda graph, branch, loop: setattr(loop, "is_conditional", True), "no boolean"),
        (lambda graph, branch, loop: setattr(loop.carries[0].buffer, "dtype", torch.int8), "changes its shape"),
    ],
)
def test_the_verifier_finds(spoil, message):
    graph, branch, loop = doubling()
    spoil(graph, branch, loop)
    with pytest.raises(MalformedGraph, match=message):
        verify(graph)


def test_a_step_of_a_backward_pass_has_its_forward_line():
    def loss(x):
        y = x.sin()
        return y.sum()

    lines = tdfunc.debug.explain(tdfunc.grad(loss), torch.ones(2)).graph.splitlines()
    at = next(i for i, line in enumerate(lines) if "cos(" in line)
    assert "backward of test_graph.py" in lines[at - 1] and lines[at - 1].endswith("y = x.sin()")
