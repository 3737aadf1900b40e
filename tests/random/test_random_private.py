"""The private names of torch that `tdfunc.random` relies on still mean what it takes them to mean."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tdfunc import _torch


class Counting(_torch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def test_opening_suspending_and_leaving_modes():
    x, mode, seen = torch.ones(2), Counting(), []

    def outside(row):
        with _torch.outside_modes():
            seen.append((_torch.is_transformed(), torch.ones(1).device.type))
        return row

    with _torch.in_this_thread(mode):
        x.neg()
        with _torch.suspended(mode):
            x.neg()
        with _torch.outside_modes():
            x.neg()
    x.neg()
    with torch.device("meta"):
        torch.vmap(outside)(x)
    assert mode.count == 1 and seen == [(False, "cpu")]


def test_named_arguments():
    given = _torch.named_arguments(torch.ops.aten.uniform_.default, ("x", 2), {"generator": "g"})
    assert given == {"self": "x", "from": 2, "to": 1, "generator": "g"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_running_checkpoint_holds_what_backward_runs(reentrant):
    runs = []

    def part(x):
        if not runs:
            ((holder, name),) = _torch.running_checkpoints()
            again = getattr(holder, name)
            setattr(holder, name, lambda *args: runs.append("replaced") or again(*args))
        runs.append("part")
        return x.sin()

    checkpoint(part, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert runs == ["part", "replaced", "part"] and _torch.running_checkpoints() == []


def test_new_hooks_are_ignored_and_then_forbidden_again():
    def hooked():
        with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
            torch.ones((), requires_grad=True).sin().backward()

    with torch.autograd.graph.disable_saved_tensors_hooks("forbidden"):
        with _torch.ignoring_new_saved_tensors_hooks():
            hooked()
        with pytest.raises(RuntimeError, match="forbidden"):
            hooked()


def test_the_kernels_behind_public_functions():
    shape = torch.tensor([0.5, 2.0], requires_grad=True)
    torch.manual_seed(0)
    samples = _torch.standard_gamma(shape), _torch.sample_dirichlet(shape), _torch.DirichletFunction.apply(shape)
    torch.manual_seed(0)
    assert_close(samples[0], torch.distributions.Gamma(shape, 1).sample())
    assert_close(samples[1:], tuple(torch.distributions.Dirichlet(shape).sample() for _ in range(2)))
    assert_close(_torch.weight_norm(torch.tensor([[3.0, 4.0]]), torch.tensor([[10.0]]), 0), torch.tensor([[6.0, 8.0]]))
    assert _torch.kaiming_fan(torch.empty(2, 3, 5), "fan_in") == 15
    given = {_torch.POOLING_SAMPLES: torch.zeros(1, 1, 2)}
    assert functional.fractional_max_pool2d(torch.arange(9.0).view(1, 3, 3), 2, 1, **given) == 8
