"""Parameters and gradients that are not a plain tree of dense tensors, and steps that keep their autograd graphs."""

import collections
import dataclasses
import warnings

import pytest
import torch

import tdfunc
from tdfunc import nn, optim
from tdfunc.testing import assert_close

Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Affine:
    w: torch.Tensor
    b: torch.Tensor


tdfunc.pytree.register_node(Affine, lambda a: ((a.w, a.b), None), lambda _, items: Affine(*items))


class Layer(tdfunc.TensorClass, frozen=True):
    w: torch.Tensor
    b: torch.Tensor


def run(opt, params, gradients):
    state = opt.init(params)
    for grads in gradients:
        params, state = opt.step(params, grads, state)
    return params, state


def wrapped(opt):
    clipped = optim.chain(lambda g: optim.clip_by_global_norm(g, 1.0), optim.groups({"all": opt}, lambda *_: "all"))
    return optim.ema(optim.skip_nonfinite(optim.accumulate(clipped, 2)), 0.5)


def descent(lr):
    return optim.custom(lambda p: None, lambda p, g, s, lr: (p - g * lr, None), lr=lr)


@pytest.mark.parametrize(
    "build",
    [
        lambda w, b: torch.cat([w, b]),
        lambda w, b: {"w": w, 3: b, "note": "x", "nothing": None, "count": torch.tensor(2)},
        lambda w, b: [{"w": w}, (b,)],
        lambda w, b: (tdfunc.freeze({"w": w}), tdfunc.TensorDict({"b": b})),
        lambda w, b: tdfunc.freeze({"layers": ({"w": w}, {"b": b})}),
        Pair,
        Affine,
        Layer,
    ],
)
@pytest.mark.parametrize("opt", [optim.adam(0.1), wrapped(optim.adam(0.1)), wrapped(descent(0.1))])
def test_any_pytree_trains_as_a_tree_does(build, opt):
    def loss(params):
        leaves = [x for x in tdfunc.pytree.leaves(params) if torch.is_tensor(x) and x.is_floating_point()]
        return sum(x.sin().sum() for x in leaves)

    def train(params):
        state = opt.init(params)
        for _ in range(4):
            params, state = opt.step(params, tdfunc.grad(loss)(params), state)
        return params

    w, b = torch.randn(3), torch.randn(2)
    got, want = train(build(w, b)), train(tdfunc.freeze({"w": w, "b": b}))
    assert type(got) is type(build(w, b)) and not torch.equal(want["w"], w)
    for leaf, wanted in zip(*map(tdfunc.pytree.leaves, (got, build(want["w"], want["b"]))), strict=True):
        assert_close(leaf, wanted)


def test_modules_and_gradients_for_python_numbers_are_refused():
    for params in (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).parameters()):
        with pytest.raises(TypeError, match=r"nn\.parameters"):
            optim.sgd().init(params)
    with pytest.raises(ValueError, match="'b'.*float tensors"):
        run(optim.sgd(), {"w": torch.ones(1), "b": 1.0}, [{"w": torch.ones(1), "b": 0.5}])


@pytest.mark.parametrize("params", [torch.ones(2), [torch.ones(2), torch.ones(1)], (torch.ones(2),)], ids=type)
def test_the_moving_average_has_the_form_of_the_parameters(params):
    average = run(optim.ema(optim.sgd(1.0), 0.5), params, [params])[1]["ema"]
    assert type(average) is type(params)
    assert_close(average, tdfunc.map(lambda x: x / 2, params))


def test_ragged_parameters_train_with_grad():
    params, opt = tdfunc.freeze({"w": [torch.ones(3, 4), torch.ones(1, 3)]}), optim.sgd(0.25, 0.5)
    got, state = params, opt.init(params)
    for _ in range(2):
        got, state = opt.step(got, tdfunc.grad(lambda p: p["w"][0].sum() + 2 * p["w"][1].sum())(got), state)
    assert_close([got["w"][0], got["w"][1]], [torch.full((3, 4), 0.375), torch.full((1, 3), -0.25)])


def test_trees_in_a_tuple_keep_their_members():
    actor, critic = tdfunc.freeze({"w": [3.0, 0.3]}, [2]), tdfunc.freeze({"w": [4.0, 0.4]}, [2])
    assert_close(optim.global_norm((actor, critic)), torch.tensor([5.0, 0.5]))
    opt = optim.chain(lambda g: (g[0], g[1] * 0), optim.sgd(torch.tensor([1.0, 2.0])))
    got, state = run(opt, (actor, critic), [(actor, critic)])
    assert_close(got, (actor * torch.tensor([0, -1]), critic))
    assert state.batch_size == (2,)


def test_gradients_in_a_dict_are_clipped_for_each_member_of_the_parameters():
    params, opt = tdfunc.freeze({"w": [0.0, 0.0]}, [2]), wrapped(optim.sgd(1.0))
    assert_close(run(opt, params, [{"w": torch.tensor([5.0, 0.5])}] * 2)[0]["w"], torch.tensor([-1.0, -0.5]))


@pytest.mark.parametrize(
    "make", [optim.sgd, optim.adamw, optim.adafactor, optim.muon, lambda lr: wrapped(optim.adam(lr))]
)
def test_members_of_different_widths_train_as_they_do_alone(make):
    def members():
        return [tdfunc.freeze({"w": torch.randn(n, 4), "v": torch.randn(2, 2)}) for n in (3, 5, 3)]

    start, *gradients = [members() for _ in range(5)]
    rates = torch.tensor([0.1, 0.2, 0.3])
    got, _ = run(make(rates), tdfunc.lazy_stack(start), map(tdfunc.lazy_stack, gradients))
    for i in range(3):
        assert_close(got[i], run(make(rates[i]), start[i], [grads[i] for grads in gradients])[0])


@pytest.mark.parametrize("form", [list, lambda rows: torch.nested.as_nested_tensor(rows, layout=torch.jagged)])
@pytest.mark.parametrize("opt", [optim.adam(0.1), optim.adafactor(), wrapped(optim.sgd(0.1, 0.9))])
def test_ragged_rows_train_as_separate_parameters(form, opt):
    start, *gradients = [[torch.randn(3, 4), torch.randn(1, 4)] for _ in range(5)]
    got, _ = run(opt, tdfunc.freeze({"w": form(start)}), [tdfunc.freeze({"w": form(rows)}) for rows in gradients])
    assert_close([got["w"][0], got["w"][1]], run(opt, start, gradients)[0])


@pytest.mark.parametrize(
    ("opt", "peer"),
    [
        (optim.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (optim.skip_nonfinite(optim.accumulate(optim.sgd(0.1, 0.9), 1)), lambda p: torch.optim.SGD(p, 0.1, 0.9)),
        (optim.chain(lambda g: optim.clip_by_global_norm(g, 1e3), optim.adagrad()), torch.optim.Adagrad),
    ],
)
@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(opt, peer, form):
    table = torch.nn.Embedding(5, 2, sparse=True)
    params, peer, gradients = form(nn.parameters(table).clone()), peer(table.parameters()), []
    for ids in ([0, 0, 3], [3, 1]):
        peer.zero_grad()
        table(torch.tensor(ids)).sin().sum().backward()
        gradients.append(tdfunc.freeze({"weight": table.weight.grad.clone()}))
        peer.step()
    assert_close(run(opt, params, gradients)[0], nn.parameters(table))


def fine_tune(net, steps, change=lambda tree: tree, transform=lambda step: step):
    """Trains the last layer of two members. The first layer is the module's own."""
    params, opt = tdfunc.stack([nn.parameters(net).select("1")] * 2), optim.adam()
    state = opt.init(params)

    def step(params, state):
        grads = tdfunc.grad(lambda p: nn.call(net, p, torch.ones(2)).sum())(params)
        return opt.step(params, grads, state)

    step = transform(tdfunc.vmap(step))
    for _ in range(steps):
        params, state = step(params, state)
        params = change(params)


@pytest.fixture
def net():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))


@pytest.mark.parametrize("change", [lambda p: p.clamp(-1, 1)[[1, 0]], lambda p: p.detach()], ids=["edited", "state"])
def test_a_chain_of_steps_that_keeps_growing_warns_once(net, change):
    with pytest.warns(UserWarning, match="requires_grad") as caught:
        fine_tune(net, 110, change)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_chain_of_jitted_steps_warns_too(net):
    with pytest.warns(UserWarning, match="requires_grad"):
        fine_tune(net, 110, transform=lambda step: tdfunc.jit(step, compile=False))


def test_chains_that_end_or_are_differentiated_do_not_warn(net):
    opt, w = optim.sgd(0.1), torch.ones(1, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            run(opt, w, [w] * 50)[0].backward()
        tdfunc.grad(lambda x: run(opt, w, [x] * 110)[0].sum())(w)
        fine_tune(net.requires_grad_(False), 110)
