"""`nn.Ensemble` and `nn.EnsembleModule`."""

import copy
import operator
import pickle
import threading
import types

import pytest
import torch
from nn_zoo import LAYERS, Net, build, flat, frozen, hooked, loop, mlp, score, stacked, tied
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tdfunc
from tdfunc.nn import Ensemble, EnsembleModule, TensorDictModule

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

WAYS = {"shared": {}, "own inputs in chunks": {"in_dims": 0, "chunk_size": 2}, "loop": {"vectorize": False}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_gradients_and_buffers_match_separate_modules(kind, way):
    make, draw = LAYERS[kind]
    members, own = build(make), "in_dims" in WAYS[way]
    inputs = [draw() for _ in members] if own else [draw()] * len(members)
    ensemble = Ensemble(members, **WAYS[way])
    output = ensemble(torch.stack(inputs) if own else inputs[0])
    if score(output).requires_grad:
        score(output).backward()
    grads = {key: x.grad for key, x in flat(ensemble.params).items() if x.grad is not None}
    assert_close((output, grads, dict(ensemble.stacked.named_buffers())), loop(members, inputs))
    assert_close(ensemble.member(-1)(inputs[0]), members[-1](inputs[0]))


@pytest.mark.parametrize("kind", ["linear", "conv", "tied", "frozen", "encoder", "gru"])
def test_fused_adam_trains_as_it_does_separate_modules(kind):
    make, draw = LAYERS[kind]
    members, x = build(make, 2), draw()
    ensemble = Ensemble(members)
    for model in (ensemble, *members):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3, fused=model is ensemble)
        for _ in range(3):
            optimizer.zero_grad()
            score(model(x)).backward()
            optimizer.step()
    assert_close(ensemble.stacked.state_dict(), stacked([member.state_dict() for member in members]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [lambda: nn.Dropout(0.5), lambda: nn.GRU(64, 64, 2, dropout=0.5)])
def test_each_member_draws_its_own_dropout(make, way):
    ensemble, x = Ensemble([make()] * 3, **WAYS[way]), torch.ones(3, 1, 64)

    def outputs():
        return tdfunc.pytree.leaves(ensemble(x))[0].flatten(1)

    assert len(outputs().unique(dim=0)) == 3
    ensemble.eval()
    assert_close(outputs()[0], outputs()[2])


@pytest.mark.parametrize("training", [True, False])
def test_autocast(training):
    members = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).train(training) for _ in range(2)]
    ensemble, x = Ensemble(members), torch.randn(16, 4)
    with torch.autocast("cpu"):
        assert_close(ensemble(x), torch.stack([member(x) for member in members]), atol=0.05, rtol=0.05)


def test_it_is_an_ordinary_module():
    members, x = [nn.Sequential(nn.BatchNorm1d(4), hooked()) for _ in range(2)], torch.randn(5, 4)
    ensemble, blank = Ensemble(members), Ensemble(members[::-1])
    ensemble(x), loop(members, [x, x])
    blank.load_state_dict(ensemble.state_dict())
    duplicate, member = copy.deepcopy(ensemble), ensemble.member(1)
    for parameter in ensemble.parameters():
        parameter.data.zero_()
    want = torch.stack([m.eval().double()(x.double()) for m in members])
    for other in (blank, duplicate):
        assert_close(other.eval().double()(x.double()), want, rtol=1e-5, atol=1e-5)
    assert_close(member.eval().double()(x.double()), want[1], rtol=1e-5, atol=1e-5)
    assert ensemble.stacked[0].training and ensemble.params.batch_size == (2,) == (len(ensemble),)


def test_pickling_keeps_ties_and_recurrent_layers():
    for make, x in [(tied, torch.arange(3)), (lambda: nn.GRU(2, 2), torch.ones(3, 2))]:
        ensemble = Ensemble([make(), make()])
        loaded = pickle.loads(pickle.dumps(ensemble))
        assert_close(loaded(x), ensemble(x))
        assert flat(loaded.params).keys() == flat(ensemble.params).keys()


@pytest.mark.parametrize("vectorize", [True, False])
def test_trees_keywords_and_dims(vectorize):
    class Scale(nn.Linear):
        def forward(self, tree, shift, *, by):
            return {"tree": tree.set("y", super().forward(tree["x"]) * by + shift), "nothing": None}

    members, tree = [Scale(4, 1) for _ in range(3)], tdfunc.TensorDict(x=torch.randn(5, 3, 4), batch_size=[5, 3])
    got = Ensemble(members, vectorize=vectorize)(tree, 1.0, in_dims=(-1, None), by=2)["tree"]
    assert "y" not in tree and got.batch_size == (3, 5)
    assert_close(got["y"], torch.stack([m(tree[:, i], 1.0, by=2)["tree"]["y"] for i, m in enumerate(members)]))
    with pytest.raises(ValueError, match="5 inputs to 3 members"):
        Ensemble(members, in_dims=(0, None), vectorize=vectorize)(tree, 1.0, by=2)


def test_ensembles_nest_and_run_under_transforms():
    members, x = build(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 4), torch.randn(5, 4).double()
    outer = Ensemble([Ensemble(members[:2]), Ensemble(members[2:])])
    want, _, state = loop(members, [x] * 4)
    assert_close(outer(x).flatten(0, 1), want)
    assert_close(outer.stacked.stacked[1].running_var.flatten(0, 1), state["1.running_var"])
    outer.eval()
    assert_close(torch.func.jacrev(outer)(x).flatten(0, 1), stacked([torch.func.jacrev(m.eval())(x) for m in members]))


def _with(net, **attributes):
    for name, value in attributes.items():
        setattr(net[1], name, value)
    return net


def _from_factory(by):
    class Scale(nn.Module):
        def forward(self, x):
            return x * by

    return Scale()


def _scaled(by):
    return _with(mlp(), fn=lambda x: x * by)


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        (mlp(), mlp()[:2], "'2', 'weight'"),
        (nn.Linear(2, 2), nn.Linear(2, 3), "'weight'"),
        (mlp(), mlp().double(), "'0', 'weight'"),
        (mlp(), frozen(), "'0', 'weight'"),
        (tied(), nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)), "'1', 'weight'"),
        (nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh()), "'0', '__class__'"),
        (nn.Dropout(0.1), nn.Dropout(0.2), "'p'"),
        (mlp(), mlp().eval(), "'training'"),
        (mlp(), hooked(), "'0', '_forward_pre_hooks'"),
        (_with(mlp(), mask=torch.zeros(2)), _with(mlp(), mask=torch.ones(2)), "'1', 'mask'"),
        (_with(mlp(), fn=torch.sin), _with(mlp(), fn=torch.cos), "'1', 'fn'"),
        (_scaled(1), _scaled(2), "'1', 'fn'"),
        (_with(mlp(), at=slice(2)), _with(mlp(), at=slice(2, 4)), "'1', 'at'"),
        (_with(mlp(), at=range(2)), _with(mlp(), at=range(3)), "'1', 'at'"),
        (_with(mlp(), at=operator.itemgetter(0)), _with(mlp(), at=operator.itemgetter(1)), "'1', 'at'"),
        (_from_factory(1), _from_factory(2), "'Scale.forward'"),
    ],
)
def test_members_that_differ_are_refused_by_key(first, second, key):
    with pytest.raises(ValueError, match=f"member 2 differs from member 0 at .?{key}"):
        Ensemble([first, first, second])


def test_a_layer_that_vmap_cannot_run_is_named_and_loops():
    def make():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), Net(lambda _, x: x if x.sum() > 0 else -x))

    members, x = [make() for _ in range(2)], torch.randn(5, 4)
    ensemble = Ensemble(members)
    with pytest.raises(RuntimeError, match=r"layer '2' \(Net\).*vectorize=False"):
        ensemble(x)
    assert not ensemble.stacked[0].num_batches_tracked.any()
    with pytest.raises(RuntimeError, match="^(?!.*vectorize)"):
        ensemble(torch.ones(5, 3))
    assert_close(Ensemble(members, vectorize=False)(x), torch.stack([member(x) for member in members]))


def test_ensemble_module_draws_trainable_parameters_anew():
    net = nn.Sequential(frozen(), nn.TransformerEncoderLayer(4, 1, 8, 0.0))
    module, before = TensorDictModule(net, ["x"], ["y"]), copy.deepcopy(net.state_dict())
    stack = flat(EnsembleModule(module, 2).ensemble.params["module"])
    for key in ("0.2.weight", "1.self_attn.in_proj_weight", "1.linear1.bias"):
        assert not torch.equal(*stack[key])
    assert_close(stack["0.0.weight"], net[0][0].weight.expand(2, 5, 4))
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="module.w"):
        EnsembleModule(TensorDictModule(Net(None, w=nn.Parameter(torch.randn(5))), ["x"], ["y"]), 2)


@pytest.mark.parametrize("expand", [True, False])
@pytest.mark.parametrize("make", [tdfunc.freeze, tdfunc.TensorDict])
def test_ensemble_module_adds_a_batch_dim(make, expand):
    module, x = EnsembleModule(TensorDictModule(mlp(), ["x"], [("out", "y")]), 3, expand), torch.randn(3, 4)
    tree = make({"x": x}, [3])
    want = torch.stack([module.ensemble.member(i)(x if expand else x[i]) for i in range(3)])
    for model in (module, tdfunc.nn.TensorDictSequential(module)):
        got = model(tree)
        assert (type(got), got.batch_size, "out" in tree) == (type(tree), want.shape[:-1], False)
        assert_close(got["out", "y"], want)
    assert_close(module(x), want)


def test_equal_settings_in_separate_objects_are_accepted():
    members = [_with(nn.Sequential(mlp(), _from_factory(2)), at=slice(2), lock=threading.Lock()) for _ in range(2)]
    x = torch.randn(4)
    assert_close(copy.deepcopy(Ensemble(members))(x), stacked([member(x) for member in members]))


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_refused_by_key(register):
    net = mlp()
    getattr(net[2].bias, register)(print)
    for make in (lambda: Ensemble([mlp(), net]), lambda: EnsembleModule(TensorDictModule(net, "x", "y"), 2)):
        with pytest.raises(ValueError, match="'2', 'bias'.* gradient hook"):
            make()


@pytest.mark.parametrize("options", [{}, {"chunk_size": 1}, {"vectorize": False}])
def test_a_write_into_the_input_reaches_no_other_member(options):
    members, x = [nn.Sequential(nn.LeakyReLU(0.1, inplace=True), nn.Linear(4, 2)) for _ in range(3)], -torch.ones(4)
    assert_close(Ensemble(members, **options)(x.clone()), stacked([member(x.clone()) for member in members]))


def test_sparse_gradients_are_refused_in_forward_by_layer():
    members, x = [nn.Sequential(nn.Embedding(3, 2, sparse=True)) for _ in range(2)], torch.arange(3)
    with pytest.raises(RuntimeError, match="layer '0'.*vectorize=False"):
        Ensemble(members)(x)
    with torch.no_grad():
        assert_close(Ensemble(members)(x), stacked([member(x) for member in members]))


def test_a_checkpoint_around_the_ensemble():
    members, x = [nn.LayerNorm(4) for _ in range(2)], torch.randn(3, 4)
    ensemble = Ensemble(members)
    score(checkpoint(ensemble, x, use_reentrant=False)).backward()
    assert_close(ensemble.stacked.weight.grad, loop(members, [x, x])[1]["weight"])


def test_copies_are_independent():
    def make():
        layer, config = parametrizations.weight_norm(nn.Linear(4, 2)), types.SimpleNamespace(k=2)
        return Net(lambda self, x: self.layer(x) * self.config.k * self.t, layer=layer, config=config, t=torch.ones(2))

    members, x = [make(), make()], torch.randn(4)
    ensemble = Ensemble(members)
    want = stacked([member(x) for member in members])
    duplicate, inner = copy.deepcopy((ensemble, ensemble.stacked))
    assert duplicate.stacked is inner
    for other in (inner, ensemble.member(0)):
        other.config.k = 5
        other.t.mul_(3)
    parametrize.remove_parametrizations(ensemble.member(0).layer, "weight")
    assert_close((ensemble(x), duplicate(x)), (want, 7.5 * want))


@pytest.mark.parametrize("count", [1, 2, 5, 20])
@pytest.mark.parametrize("duplicate", [lambda e: copy.deepcopy(e).stacked, lambda e: e.member(0)])
def test_copies_share_only_what_cannot_be_copied(duplicate, count):
    def make():
        guarded = types.SimpleNamespace(lock=threading.Lock())
        tensors = {f"t{i}": torch.ones(2) for i in range(count)}
        configs = {f"c{i}": types.SimpleNamespace(k=2) for i in range(count)}
        return _with(nn.Sequential(nn.ReLU(), nn.Linear(2, 2)), guarded=guarded, again=guarded, **tensors, **configs)

    ensemble = Ensemble([make(), make()])
    old, new = ensemble.stacked[1], duplicate(ensemble)[1]
    assert [name for i in range(count) for name in (f"t{i}", f"c{i}") if getattr(new, name) is getattr(old, name)] == []
    assert new.guarded is old.guarded and new.again is old.guarded


@pytest.mark.parametrize("way", WAYS)
def test_cached_parametrizations(way):
    members, x = [parametrizations.weight_norm(nn.Linear(4, 2)) for _ in range(3)], torch.randn(4)
    ensemble, want = Ensemble(members, **WAYS[way]), stacked([member(x) for member in members])
    with parametrize.cached():
        assert_close(ensemble(x, in_dims=None), want)
        assert_close(stacked([tdfunc.nn.call(members[0], tdfunc.nn.parameters(m), x) for m in members]), want)


@pytest.mark.parametrize("way", WAYS)
def test_outputs_that_are_not_tensors(way):
    x = torch.ones(3)
    assert Ensemble([Net(lambda _, x: (x, "tag"))] * 3, **WAYS[way])(x)[1] == "tag"
    with pytest.raises(TypeError, match="the int 1.*Return a tensor"):
        Ensemble([Net(lambda _, x: (x, 1))] * 3, **WAYS[way])(x)


@pytest.mark.parametrize("options", [{}, {"vectorize": False}, {"chunk_size": 2}])
def test_one_dim_maps_keyword_arguments_too(options):
    class Masked(torch.nn.Linear):
        def forward(self, x, mask, scale=1):
            return super().forward(x)[..., 0] * mask * scale

    members, x, masks = [Masked(4, 1) for _ in range(3)], torch.randn(3, 5, 4), torch.randn(3, 5)
    ensemble = tdfunc.nn.Ensemble(members, in_dims=0, **options)
    want = torch.stack([member(*row, 2) for member, *row in zip(members, x, masks, strict=True)])
    torch.testing.assert_close(ensemble(x, mask=masks, scale=2), want)
    torch.testing.assert_close(ensemble(x=x, mask=masks, scale=2), want)
    torch.testing.assert_close(ensemble(x, mask=masks[0], scale=2, in_dims=(0,))[0], want[0])
    with pytest.raises(tdfunc.MismatchError):
        ensemble(x, mask=masks[0])
