"""Second derivatives, autocast, checkpoints, other methods and sequences, against finite differences and loops."""

import concurrent.futures
import functools

import pytest
import torch
import torch.utils.checkpoint
from common_layers import ACTIVATIONS, COMMON, wrapped
from nn_zoo import Net, build, flat, mlp
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint, checkpoint_sequential

import tdfunc
from tdfunc import grad, vmap
from tdfunc.nn import Ensemble, buffers, call, call_with_state, parameters

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:Mismatch dtype")


def twice(x):
    return torch.stack([x, x])


@pytest.mark.parametrize("name", [name for name in COMMON if name != "embedding bag"])
def test_second_derivatives_match_finite_differences(name):
    net, x = wrapped(name).double(), torch.randn(3, 4, 4).double()
    weights, unravel = tdfunc.ravel(parameters(net))
    direction = torch.randn_like(weights)

    def loss(weights):
        return call(net, unravel(weights), x).sin().sum()

    def first(weights):
        return torch.autograd.grad(loss(weights.requires_grad_()), weights)[0]

    def slope(weights):
        return grad(loss)(weights) @ direction

    want = (first(weights + 1e-6 * direction) - first(weights - 1e-6 * direction)) / 2e-6
    recorded = weights.clone().requires_grad_()
    for got in (
        grad(slope)(weights),
        vmap(grad(slope))(twice(weights))[1],
        grad(lambda both: vmap(slope)(both).sum())(twice(weights))[1],
        torch.autograd.grad(slope(recorded), recorded)[0],
        torch.func.jvp(grad(loss), (weights,), (direction,))[1],
    ):
        assert_close(got, want, rtol=0, atol=1e-5 * (1 + want.abs().max()))


@pytest.mark.parametrize("name", [name for name in COMMON if name == "PReLU" or name not in [*ACTIVATIONS, "bilinear"]])
def test_autocast_under_vmap_gives_the_loops_dtype_and_values(name):
    net, x = wrapped(name), torch.randn(3, 4, 4)
    params = parameters(net)

    def run(params, x):
        with torch.autocast("cpu", torch.bfloat16):
            return call(net, params, x)

    def loss(params, x):
        return run(params, x).float().sin().sum()

    weights, unravel = tdfunc.ravel(params)
    (want,) = torch.autograd.grad(loss(unravel(weights.requires_grad_()), x), weights)
    for dims, args in [((None, 0), (params, twice(x))), ((0, None), (twice(params), x))]:
        assert_close(vmap(run, dims)(*args)[1], run(params, x), rtol=0.05, atol=0.06)
        assert_close(tdfunc.ravel(vmap(grad(loss), dims)(*args)[1])[0], want, rtol=0, atol=0.06 * want.abs().max())


class OpensAutocast(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


class DecoratedWithAutocast(nn.Linear):
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [OpensAutocast, DecoratedWithAutocast])
def test_a_member_that_opens_autocast_itself(kind):
    members, x = [kind(4, 2), kind(4, 2)], torch.randn(3, 4)
    assert_close(Ensemble(members)(x), torch.stack([member(x) for member in members]), rtol=0.02, atol=0.02)


def _saved_on_cpu(layers, x):
    with torch.autograd.graph.save_on_cpu():
        return layers(x)


RECOMPUTED = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "sequential": lambda layers, x: checkpoint_sequential(layers, 2, x, use_reentrant=False),
    "nested": lambda layers, x: checkpoint(RECOMPUTED["checkpoint"], layers, x, use_reentrant=False),
    "saved on the cpu": _saved_on_cpu,
}


@pytest.mark.parametrize("way", RECOMPUTED)
def test_modules_that_checkpoint(way):
    members = build(lambda: Net(lambda self, x: RECOMPUTED[way](self.rest, self.first(x)), first=mlp(), rest=mlp()), 2)
    x, ensemble = torch.randn(3, 4).double(), Ensemble(members)
    for member in members:
        member(x).sin().sum().backward()
    want = {key: torch.stack([m.get_parameter(key).grad for m in members]) for key, _ in members[0].named_parameters()}
    params = tdfunc.stack([parameters(member) for member in members])

    def loss(params):
        return call(members[0], params, x).sin().sum()

    assert_close(flat(grad(loss)(params[1])), {key: rows[1] for key, rows in want.items()})
    assert_close(flat(vmap(grad(loss))(params)), want)
    assert_close(flat(grad(lambda params: vmap(loss)(params).sum())(params)), want)
    ensemble(x).sin().sum().backward()
    assert_close({key: weight.grad for key, weight in ensemble.stacked.named_parameters()}, want)


def test_a_hook_that_asks_for_gradients_as_those_of_transformers_do():
    net, x = mlp(), torch.randn(4)
    net[0].register_forward_hook(lambda layer, args, output: output.requires_grad_(True))
    net(x).sum().backward()
    got = vmap(grad(lambda p, x: call(net, p, x).sum()), (None, 0))(parameters(net), twice(x))
    assert_close(got[1]["0", "weight"], net[0].weight.grad)


def test_torchs_checkpoint_still_recomputes_beside_and_after_a_transformed_call():
    def count_runs():
        runs, x = [], torch.ones(2, requires_grad=True)
        for reentrant in (True, False):
            checkpoint(lambda x: runs.append(1) or x.sin(), x, use_reentrant=reentrant).sum().backward()
        return len(runs)

    def forward(self, x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(count_runs).result() == 4
        return self.layer(x)

    net = Net(forward, layer=mlp())
    grad(lambda p: call(net, p, torch.ones(4)).sum())(parameters(net))
    assert count_runs() == 4 and "apply" not in vars(CheckpointFunction)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.BatchNorm1d(4), nn.GRUCell(4, 2)

    def encode(self, x, scale=1):
        return self.inner(self.norm(x)) * scale


def test_another_method_than_forward():
    (net, other), x = build(Coder, 2), torch.randn(3, 4).double()
    both = tdfunc.stack([parameters(net), parameters(other)])
    got = vmap(grad(lambda p: call(net.encode, p, x, scale=2).sin().sum()))(both)[1]
    output, state = call_with_state(net.encode, parameters(other), buffers(other), x, 2)
    want = other.encode(x, 2)
    want.sin().sum().backward()
    assert_close((output, flat(state)), (want, dict(other.named_buffers())))
    assert_close(flat(got), {key: weight.grad for key, weight in other.named_parameters()})
    assert net.norm.num_batches_tracked == 0
    with pytest.raises(TypeError, match="one of its methods, not a function"):
        call(lambda x: net.encode(x), {}, x)


def test_a_base_classs_method():
    net, x = OpensAutocast(4, 2), torch.randn(4)
    got = call(super(OpensAutocast, net).forward, {"bias": torch.zeros(2)}, x)
    assert_close(got, net.weight @ x)


@pytest.mark.parametrize("form", [dict, tdfunc.freeze, tdfunc.TensorDict, lambda x: tdfunc.pack(tdfunc.freeze(x))])
@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize("gap", [{}, None])
def test_sequences_stand_for_numbered_children(form, sequence, gap):
    net, other = [Net(lambda self, x: self.layers(x), layers=mlp()) for _ in range(2)]
    layers, x = sequence(dict(layer.named_parameters()) or gap for layer in other.layers), torch.randn(4)
    assert_close(call(net, form({"layers": layers}), x), other(x))
    assert_close(call(net.layers, layers, x), other(x))


def test_only_trainable_parameters():
    net = mlp()
    net[0].requires_grad_(False)
    assert list(flat(parameters(net, trainable=True))) == ["2.weight", "2.bias"]
    assert len(flat(parameters(net))) == 4


def test_members_iterate_spectral_norm_from_shared_buffers():
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(3, 2))
    params, x = tdfunc.map(torch.randn_like, parameters(layer).expand(4)), torch.randn(3)

    def run(params):
        return call_with_state(layer, params, buffers(layer), x)

    tdfunc.testing.assert_close(tdfunc.vmap(run)(params), tdfunc.stack([run(member) for member in params]))


def test_a_write_into_shared_buffers_names_a_remedy_that_works():
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.total += x

    layer, xs = Summing(), torch.randn(3, 2)
    state = buffers(layer)

    def run(state, x):
        return call_with_state(layer, {}, state, x)[1]["total"]

    with pytest.raises(RuntimeError, match=r"buffers\.expand"):
        tdfunc.vmap(run, (None, 0))(state, xs)
    assert torch.equal(tdfunc.vmap(run)(state.expand(3), xs), xs) and not state["total"].any()
