"""A private name that torch lacks, and the private names of autograd that control flow uses."""

import pytest
import torch

from tdfunc import _torch
from tdfunc._torch.lookup import private


@pytest.mark.parametrize("path", ["torch._C:_gone", "torch._gone:name"])
def test_a_missing_name_raises_only_when_it_is_used(path):
    missing = private(path, "tdfunc.jit")

    class Derived(missing):
        pass

    assert not isinstance(torch.ones(1), missing) and {missing: 1}[missing]
    for use in (missing, Derived, lambda: missing.attribute):
        with pytest.raises(RuntimeError, match=r"tdfunc\.jit needs torch\..*_gone.*does not have"):
            use()


def test_nodes_are_numbered_in_order_and_know_when_they_run():
    number, seen = _torch.next_node_number(), []
    y = torch.ones(1, requires_grad=True).sin()
    y.grad_fn.register_hook(lambda *_: seen.append(_torch.node_number(_torch.running_node())))
    y.backward()
    assert seen == [number] and _torch.running_node() is None


def test_leaving_inner_transforms_and_attaching_a_backward_pass():
    def f(x):
        with _torch.only_up_to(0):
            assert not _torch.is_transformed() and not _torch.is_forward_mode()
        return _torch.attach_backward([x], [x.detach() + 1], [True], [x], lambda saved, _, g: [g[0] * saved[0]])[0]

    assert torch.func.grad(f)(torch.tensor(5.0)) == 5
    assert torch.func.jvp(lambda x: x * _torch.is_forward_mode(), (torch.ones(()),), (torch.ones(()),))[1] == 1
    with pytest.raises(RuntimeError, match="why"):
        _torch.assert_on_device(torch.tensor(False), "why")
