"""The private names of torch that `tdfunc.nn` relies on still mean what it takes them to mean."""

import pytest
import torch
from torch import nn

from tdfunc import _torch


def test_where_a_module_keeps_things():
    net, hook = nn.Module(), print
    net.p, net.b, net.m = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1), persistent=False), nn.ReLU()
    tables = (_torch.PARAMETERS, _torch.BUFFERS, _torch.MODULES, _torch.TRANSIENT_BUFFERS)
    assert [list(vars(net)[name]) for name in tables] == [["p"], ["b"], ["m"], ["b"]]
    for name, register in [
        (_torch.FORWARD_HOOKS, net.register_forward_hook),
        (_torch.FORWARD_PRE_HOOKS, net.register_forward_pre_hook),
        (_torch.BACKWARD_HOOKS, net.register_full_backward_hook),
        (_torch.BACKWARD_PRE_HOOKS, net.register_full_backward_pre_hook),
    ]:
        with register(hook):
            assert list(vars(net)[name].values()) == [hook]


def test_what_the_compiler_leaves_on_modules_and_functions():
    net = nn.ReLU()
    assert dict(torch.compile(net, backend="eager").named_children()) == {_torch.COMPILED_CHILD: net}
    net.compile(backend="eager")
    assert callable(vars(net)[_torch.COMPILED_CALL])

    def fn(x):
        return x

    assert _torch.uncompiled(torch.compile(fn, backend="eager")) is _torch.uncompiled(fn) is fn


def test_untraced_functions_run_at_compile_time():
    calls = []
    count = _torch.untraced(lambda: calls.append(1) or 2)
    fast = torch.compile(lambda x: x * count(), fullgraph=True, backend="eager")
    assert fast(torch.ones(())) == fast(torch.ones(())) == 2 and calls == [1]


def test_attention_resets_itself_under_a_private_name():
    layer = nn.MultiheadAttention(4, 1)
    before = layer.in_proj_weight.clone()
    getattr(layer, _torch.RESET_PARAMETERS)()
    assert not torch.equal(layer.in_proj_weight, before)


def test_batch_norms_share_a_forward_and_check_their_input():
    assert nn.BatchNorm1d.forward is nn.BatchNorm3d.forward is _torch.BatchNorm.forward
    with pytest.raises(ValueError, match="4D"):
        _torch.check_batch_norm_input(nn.BatchNorm2d(2), torch.ones(2, 2))


def test_the_class_of_spectral_norm():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))
    assert type(layer.parametrizations.weight[0]) is _torch.SpectralNorm


def test_seeing_through_transforms():
    x = torch.ones(2, 3)

    def check(row):
        inner, dim = _torch.unwrap_batched(row, _torch.transform_level())
        assert _torch.is_transformed() and _torch.is_batched(row) and inner is x and dim == 1
        return row

    torch.vmap(check, 1)(x)
    assert not _torch.is_transformed() and not _torch.is_batched(x)
    assert _torch.is_alias(x, x[1].data) and not _torch.is_alias(x, x.clone())


def test_counting_the_transforms_that_differentiate():
    seen, x = [], torch.ones(2)
    for transform in (torch.vmap, torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        transform(lambda x: seen.append(_torch.derivative_levels()) or x.sum())(x)
    assert seen == [0, 1, 1, 2] and _torch.derivative_levels() == 0


def test_instance_norms_share_a_forward():
    assert nn.InstanceNorm1d.forward is nn.InstanceNorm3d.forward is _torch.InstanceNorm.forward


def test_seeing_hooks_and_caches():
    x = torch.ones(1, requires_grad=True)
    for block, is_open in [
        (nn.utils.parametrize.cached, _torch.caches_parametrizations),
        (lambda: x.register_hook(print), lambda: _torch.has_gradient_hooks(x)),
        (lambda: x.register_post_accumulate_grad_hook(print), lambda: _torch.has_gradient_hooks(x)),
    ]:
        with block():
            assert is_open()
        assert not is_open()
