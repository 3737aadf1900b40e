"""A test for each private name, so that a new torch or optree that changes one fails here first."""

import optree
import pytest
import torch
from torch.utils.data import default_collate

from tdfunc import _torch


@pytest.mark.parametrize("suffix", ["", "_eagerly"])
def test_the_parts_of_vmap(suffix):
    x = torch.randn(2, 3)
    _torch.load_vmap_rules()
    assert _torch.transform_level() is None
    with _torch.vmap_level(3, "error") as level:
        column = getattr(_torch, f"add_batch_dim{suffix}")(x, 1, level)
        assert column.shape == (2,) and _torch.transform_level() == level
        assert _torch.is_mapped_at(column, level) and not _torch.is_mapped_at(x, level)
        out = getattr(_torch, f"remove_batch_dim{suffix}")(column.cumsum(0), level, 3, 0)
    assert torch.equal(out, x.cumsum(0).T)


def test_is_vmapped_sees_through_grad():
    seen = []

    def note(x):
        seen.append(_torch.is_vmapped(x))
        return x.sum()

    for transform in (note, torch.func.grad(note), torch.vmap(note), torch.vmap(torch.func.grad(note))):
        transform(torch.ones(2))
    assert seen == [False, False, True, True]


class Rerouted(torch.overrides.TorchFunctionMode):
    def __init__(self, stand_ins):
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.stand_ins.get(func, func)(*args, **(kwargs or {}))


def test_call_without_skips_only_the_innermost_mode():
    x, mode = torch.zeros(()), Rerouted({torch.sin: torch.cos})
    with mode:
        assert _torch.call_without(mode, torch.sin, x) == 0 and torch.sin(x) == 1
        with Rerouted({}):
            assert _torch.call_without(mode, torch.sin, x) == 1


def test_shares_memory():
    x = torch.ones(3)
    assert _torch.shares_memory(x, x[1:]) and not _torch.shares_memory(x, x.clone())


def test_optrees_global_namespace():
    class Box(list):
        pass

    optree.register_pytree_node(
        Box, lambda b: (list(b), None), lambda _, xs: Box(xs), namespace=_torch.OPTREE_GLOBAL_NAMESPACE
    )
    assert optree.tree_leaves(Box([1, 2])) == [1, 2]


def test_the_collate_registry(monkeypatch):
    monkeypatch.setitem(_torch.default_collate_fn_map, complex, lambda batch, collate_fn_map: sum(batch))
    assert default_collate([1j, 2j]) == 3j


def test_torchs_pytree_flattens_one_level():
    value = {"a": [1], "b": 2}
    children, spec = _torch.torch_pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
    assert children == [[1], 2] and spec.unflatten(children) == value


def test_was_written():
    x = torch.zeros(4)
    assert not _torch.was_written(x[:2])
    x[3] = 1
    assert _torch.was_written(x[:2])


def test_the_parts_of_vjp():
    x = torch.randn(3)
    with _torch.grad_level() as level:
        used, unused = _torch.track_for_grad(x, level), _torch.track_for_grad(x, level)
        loss = used.sin().sum()
        value = _torch.unwrap_for_grad(loss, level)
    gradients = _torch.autograd_grad([loss], [used, unused], retain_graph=False, create_graph=False)
    torch.testing.assert_close((value, *gradients), (x.sin().sum(), x.cos(), torch.zeros(3)))
    assert not x.requires_grad and not value.requires_grad


def test_view_base():
    x = torch.zeros(2)
    assert _torch.view_base(x[:]) is x and _torch.view_base(x) is None


def test_fused_adam():
    param, grad, slots = torch.ones(3), torch.randn(3), [torch.zeros(3), torch.zeros(3)]
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 0.0, "weight_decay": 0.0, "maximize": False}
    _torch.fused_adam_(param, grad, slots, torch.tensor(1.0), options)
    torch.testing.assert_close([param, *slots], [1 - 0.1 * grad.sign(), 0.1 * grad, 0.01 * grad**2])
