"""Gradients of gradients through normalization, against modules in a loop."""

import pytest
import torch
from nn_zoo import Net, build, flat, needs_traced_calls, score, trained
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tdfunc
from tdfunc.nn import buffers, call, call_with_state, parameters


def _functional(run):
    return lambda: Net(lambda self, x: run(x, self.w), w=nn.Parameter(torch.ones(4)))


NORMS = {
    "layer": lambda: nn.LayerNorm([4, 4]),
    "batch": lambda: nn.BatchNorm1d(4),
    "batch, eval": lambda: trained(nn.BatchNorm1d(4)),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "rms": lambda: nn.RMSNorm(4),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0),
    "functional layer": _functional(lambda x, w: functional.layer_norm(x, [4], w)),
    "functional batch": _functional(lambda x, w: functional.batch_norm(x, None, None, w, training=True)),
    "functional instance": _functional(lambda x, w: functional.instance_norm(x, weight=w)),
}


@pytest.fixture(autouse=True)
def _attention_with_second_derivatives():
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        yield


def _problem(kind):
    (net,) = build(lambda: nn.Sequential(nn.Linear(4, 4), NORMS[kind]()), 1)
    inputs, own, want = torch.randn(2, 3, 4, 4).double(), dict(net.named_parameters()), []
    for x in inputs:
        grads = torch.autograd.grad(score(net(x)), list(own.values()), create_graph=True)
        penalty = sum(g.square().sum() for g in grads)
        want.append(torch.autograd.grad(penalty, list(own.values()), materialize_grads=True))

    def task(params, x):
        return tdfunc.grad(lambda p: call(net, p, x).sin().sum())(params).square().sum(reduce=True)

    return net, inputs, task, {key: torch.stack(rows) for key, *rows in zip(own, *want, strict=True)}


@pytest.mark.parametrize("kind", NORMS)
def test_every_order_of_transforms(kind):
    net, inputs, task, want = _problem(kind)
    total = {key: x.sum(0) for key, x in want.items()}
    assert_close(flat(tdfunc.vmap(tdfunc.grad(task), (None, 0))(parameters(net), inputs)), want)
    assert_close(flat(tdfunc.grad(lambda p: tdfunc.vmap(task, (None, 0))(p, inputs).sum())(parameters(net))), total)
    params = dict(net.named_parameters())
    tdfunc.vmap(task, (None, 0))(tdfunc.freeze(params), inputs).sum().backward()
    assert_close({key: x.grad for key, x in params.items()}, total)


@pytest.mark.parametrize("kind", ["layer", "batch", "instance", "group", "rms"])
def test_hessians_of_the_weights(kind):
    net, (x, _), _, _ = _problem(kind)

    def loss(weight):
        return score(call(net, {"0.weight": weight}, x))

    weight = net[0].weight.detach()
    assert_close(torch.func.hessian(loss)(weight), torch.autograd.functional.hessian(loss, weight))


@pytest.mark.parametrize("kind", ["layer", "batch", "encoder", "functional instance"])
@needs_traced_calls
def test_compiled(kind):
    net, inputs, task, want = _problem(kind)
    torch.compiler.reset()
    step = tdfunc.grad(lambda p: tdfunc.vmap(task, (None, 0))(p, inputs).sum())
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(parameters(net))
    assert_close(flat(got), {key: x.sum(0) for key, x in want.items()})


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("kind", ["batch", "instance"])
def test_running_statistics_for_each_sample(kind, recorded):
    net, inputs = NORMS[kind](), torch.randn(2, 3, 4, 4, requires_grad=recorded)

    def loss(params, x):
        output, state = call_with_state(net, params, buffers(net), x)
        return score(output), state

    grads, state = tdfunc.vmap(tdfunc.grad(loss, has_aux=True), (None, 0))(parameters(net), inputs)
    for i, x in enumerate(inputs):
        alone = NORMS[kind]()
        score(alone(x)).backward()
        assert_close((grads[i]["weight"], flat(state[i])), (alone.weight.grad, dict(alone.named_buffers())))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("mapped", [False, True])
def test_weight_norm_under_plain_autograd(weight_norm, mapped):
    layer, x = weight_norm(nn.Linear(3, 2).double()), torch.randn(4, 3, dtype=torch.float64)
    params = dict(layer.named_parameters())

    def run(*tensors):
        forward = lambda x: call(layer, dict(zip(params, tensors, strict=True)), x)  # noqa: E731
        return tdfunc.vmap(forward)(x) if mapped else forward(x)

    assert torch.autograd.gradgradcheck(run, tuple(params.values()))
    assert mapped or torch.equal(run(*params.values()), layer(x))
