"""Key-routed modules, and their settings."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import functorch
import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import tdfunc
from tdfunc import TensorDict
from tdfunc.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    interaction_type,
    set_interaction_type,
    set_skip_existing,
    skip_existing,
)

X = torch.tensor([1.0, 2.0])


def pair():
    return TensorDictModule(lambda x, y: (x + y, None, x * y), ["x", ("in", "y")], ["sum", "_", ("out", "product")])


def chain():
    return TensorDictSequential(
        TensorDictModule(torch.add, ["x", ("in", "y")], ["sum"]),
        TensorDictModule(lambda a, b: a * b, {"b": "x", "a": ("in", "y")}, [("out", "product")]),
    )


class Custom(TensorDictModuleBase):
    in_keys, out_keys = ["x", ("in", "y")], ["sum", ("out", "product")]

    @set_skip_existing(None)
    def forward(self, tree):
        tree["sum"], tree["out", "product"] = tree["x"] + tree["in", "y"], tree["x"] * tree["in", "y"]
        return tree


MODULES = [pair, chain, lambda: TensorDictSequential(Custom())]
INPUTS, OUTPUTS = {"x": X, "in": {"y": X + 2}}, {"sum": 2 * X + 2, "out": {"product": X * (X + 2)}}


@pytest.mark.parametrize("make", MODULES)
def test_every_way_of_calling(make):
    module, mutable, frozen = make(), TensorDict(INPUTS, [2]), tdfunc.freeze(INPUTS, [2])
    for target in (TensorDict(), tdfunc.freeze({})):
        assert_close(module(mutable, tensordict_out=target).to_dict(), OUTPUTS)
    assert_close(mutable.to_dict(), INPUTS)
    assert module(mutable) is mutable
    for result in (mutable, module(frozen), module(tensordict=tdfunc.pack(frozen))):
        assert_close(result.to_dict(), INPUTS | OUTPUTS)
    assert module(frozen)["in"] is frozen["in"] and "sum" not in frozen
    for result in (module(X, X + 2), module(X, in_y=X + 2), module(in_y=X + 2, x=X)):
        assert_close(result, (2 * X + 2, X * (X + 2)))
    assert module(torch.ones(3, 1), torch.ones(5))[0].shape == (3, 5)


class OwnKeys(Custom):
    listed = Custom().out_keys
    out_keys = property(lambda self: self.listed, lambda self, keys: setattr(self, "listed", keys))


@pytest.mark.parametrize("make", [*MODULES, Custom, OwnKeys])
def test_select_out_keys(make):
    module = make().select_out_keys("sum")
    assert module.out_keys == ["sum"]
    assert set(module(TensorDict(INPUTS)).keys(True, True)) == {"x", ("in", "y"), "sum"}
    assert ("out", "product") in module.reset_out_keys()(TensorDict(INPUTS))
    with pytest.raises(KeyError, match="nothing.*sum"):
        module.select_out_keys("nothing")


@pytest.mark.parametrize("frozen", [False, True])
def test_records_keep_their_class(frozen):
    class Step(tdfunc.TensorClass, frozen=frozen):
        x: torch.Tensor
        y: torch.Tensor = None

    result = TensorDictModule(torch.neg, "x", "y")(Step(X, batch_size=[2]))
    assert type(result) is Step and result.y.tolist() == [-1, -2]


def test_outputs_alone_from_mappings_and_from_functions():
    module = TensorDictModule(lambda x: {"b": -x, "a": x}, "x", ["a", "b"], inplace=False)
    assert_close(module(TensorDict(x=X, batch_size=2)).to_dict(), {"a": X, "b": -X})
    steps = TensorDictSequential({"first": lambda tree: tree.set("z", X), "second": TensorDictModule(abs, "z", "y")})
    assert list(steps(tdfunc.freeze({})).keys()) == ["z", "y"] and steps["second"] is steps[-1]


def test_errors_name_the_module_and_change_nothing():
    tree = TensorDict(x=X, other={"key": X}, batch_size=2)
    with pytest.raises(KeyError, match=r"Linear.*'obs'.*\['x', \('other', 'key'\)\]"):
        TensorDictModule(nn.Linear(2, 2), "obs", "y")(tree)
    with pytest.raises(ValueError, match="1 outputs.*'a', 'b'"):
        TensorDictModule(torch.neg, "x", ["a", "b"])(tree)
    with pytest.raises(RuntimeError, match="'b'.*batch"):
        TensorDictModule(lambda x: (x, x.sum()), "x", ["a", "b"])(tree)
    with pytest.raises(TypeError, match="'z'"):
        pair()(X, z=X)
    with pytest.raises(TypeError, match="only tensordict_out"):
        pair()(tree, x=X)
    assert list(tree.keys()) == ["x", "other"]


def test_subsequences_and_partial_inputs():
    steps = [TensorDictModule(torch.neg, a, b) for a, b in [("a", ("n", "b")), ("n", "c"), ("x", "y"), ("c", "d")]]
    net = TensorDictSequential(*steps, partial_tolerant=True)
    assert net.in_keys == ["a", "x"]
    assert list(net.select_subsequence(out_keys=["c"])) == steps[:2] == list(net[:2])
    assert list(net.select_subsequence(in_keys=["c", "x"])) == steps[2:]
    assert list(net.select_subsequence(["n"], ["d"])) == steps[1::2]
    with pytest.raises(ValueError, match="'d'"):
        net.select_subsequence(["x"], ["y", "d"])
    assert list(net(TensorDict(x=X)).keys()) == ["x", "y"]


def test_copies_and_attributes():
    net = TensorDictSequential(TensorDictModule(nn.Linear(2, 3), "x", "y"))
    assert list(net.state_dict()) == ["module.0.module.weight", "module.0.module.bias"] and net[0].out_features == 3
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_close(twin(X), net(X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1])
def test_functorch_keeps_batch_dims_in_order(dim):
    module, tree = TensorDictModule(nn.Linear(4, 5), "x", "y"), TensorDict(x=torch.randn(2, 3, 4), batch_size=[2, 3])
    fn, params = functorch.make_functional(module)
    result = functorch.vmap(fn, (None, dim), dim)(params, tree)
    assert result.batch_size == (2, 3)
    assert_close(result["y"], module.module(tree["x"]))


@pytest.mark.parametrize("make", [pair, chain])
@pytest.mark.parametrize(("mode", "kept"), [(True, 2), (False, 0), (["sum"], 1), (["sum", ("out", "product")], 2)])
def test_skip_existing(make, mode, kept):
    tree = TensorDict(INPUTS | {"sum": 0 * X, "out": {"product": 0 * X}})
    with set_skip_existing(mode), set_skip_existing(None):
        make()(tree)
        assert_close(make()(TensorDict(INPUTS)).to_dict(), INPUTS | OUTPUTS)
        assert_close(TensorDictModule(torch.neg, "sum", "sum")(X), -X)
    assert [not tree[key].any() for key in ("sum", ("out", "product"))] == [kept > 0, kept > 1]


def test_a_decorated_forward_is_skipped():
    with set_skip_existing():
        assert Custom()(TensorDict(OUTPUTS)).keys() == OUTPUTS.keys()


def test_settings_are_local_to_a_thread_and_end_with_their_block():
    def read():
        return interaction_type(), skip_existing()

    with ThreadPoolExecutor(1) as pool, set_interaction_type("random"), set_skip_existing():
        assert pool.submit(read).result() == (None, False)
        assert pool.submit(set_interaction_type("mode")(read)).result() == ("mode", False)
        assert read() == ("random", True)
    assert read() == (None, False)


def _policy(**options):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(NormalParamExtractor("exp"), "h", ["loc", ("p", "scale")]),
        ProbabilisticTensorDictModule(
            ["loc", ("p", "scale")], ("n", "a"), distribution_class=distributions.LogNormal, **options
        ),
    )


@pytest.mark.parametrize("kind", ["random", "mean", "mode", "deterministic"])
def test_values_and_log_probabilities_are_the_distributions(kind):
    h = torch.randn(3, 2, requires_grad=True)
    policy, dist = _policy(return_log_prob=True), distributions.LogNormal(h[:, :1], h[:, 1:].exp())
    with torch.random.fork_rng():
        want = {"random": dist.rsample(), "mode": dist.mode}.get(kind, dist.mean)
    with set_interaction_type(kind):
        tree = policy(TensorDict(h=h, batch_size=3))
    assert_close(tree["n"].to_dict(), {"a": want, "a_log_prob": dist.log_prob(want)})
    later = tree.select("h", "n")
    assert_close(policy.log_prob(later), dist.log_prob(want))
    assert tree["n", "a"].requires_grad and "loc" not in later


def test_a_kept_value_gets_its_own_log_probability():
    for mode in (True, [("n", "a")]):
        with set_skip_existing(mode):
            tree = _policy(return_log_prob=True, log_prob_key="lp")(TensorDict(h=X, n={"a": X[:1]}))
        assert_close(tree["lp"], distributions.LogNormal(X[:1], X[1:].exp()).log_prob(tree["n", "a"]))


def test_fallbacks_for_distributions_that_lack_a_statistic():
    pick = ProbabilisticTensorDictModule({"logits": "x"}, "a", distribution_class=distributions.Categorical)
    assert pick(X) == 1

    def squashed(loc):
        return distributions.TransformedDistribution(distributions.Normal(loc, 0.01), distributions.TanhTransform())

    module = ProbabilisticTensorDictModule("loc", "a", distribution_class=squashed)
    assert_close(module(X), X.tanh(), atol=0.01, rtol=0)
    with set_interaction_type("median"), pytest.raises(NotImplementedError, match="no median"):
        module(X)


@pytest.mark.parametrize(
    ("mapping", "scales"),
    [("biased_softplus_1.0", [1, 0.01]), ("biased_softplus_0.5_0.1", [0.5, 0.1]), ("expln", [1, 1e-4])],
)
def test_scale_mappings(mapping, scales):
    assert_close(NormalParamExtractor(mapping)(torch.tensor([1.0, 2.0, 0.0, -50.0])), (X, torch.tensor(scales)))


@pytest.mark.parametrize(
    "step",
    [
        lambda t: t.exclude("x", "n").set("y", t["x"]),
        lambda t: t.rename_key_("x", "y"),
        TensorDictModule(torch.neg, "x", "y", inplace=False),
    ],
)
def test_steps_remove_keys_from_frozen_and_mutable_trees_alike(step):
    net, entries = TensorDictSequential(step), {"x": X, "n": {"z": X}}
    got = net(tdfunc.freeze(entries))
    assert "x" not in got
    assert_close(got.to_dict(), net(TensorDict(entries)).to_dict())


def test_appending_a_step():
    net = TensorDictSequential(TensorDictModule(torch.neg, "x", "h")).append(
        TensorDictModule(torch.mul, ["h", "k"], "y")
    )
    assert (net.in_keys, net.out_keys) == (["x", "k"], ["h", "y"])
    assert_close(net(X, X)[1], -X * X)
    with pytest.raises(TypeError, match="have names"):
        TensorDictSequential({"first": net}).append(net)


def step(source, target, **options):
    return TensorDictModule(lambda *xs: sum(xs) + 1, source, target, **options)


def test_editing_a_sequence_updates_its_keys():
    net = TensorDictSequential(step("h", "y")).insert(0, step("x", "h")).extend([step("y", "z")])
    assert (net.in_keys, net.out_keys) == (["x"], ["h", "y", "z"]) and isinstance(net, TensorDictModule)
    net.select_out_keys("y", "z")[0] = step("w", "h")
    del net[-1]
    assert (net.in_keys, net.out_keys, net(w=X).tolist()) == (["w"], ["y"], [3, 4])


def test_subsequences_are_found_inside_nested_sequences():
    first, second, other, last = step("x", "h"), step("h", "y"), step("u", "v"), step("y", "z")
    inner = TensorDictSequential(first, TensorDictSequential({"second": second, "other": other}))
    net = TensorDictSequential(inner, last)
    for options, want in [
        ({"out_keys": ["h"]}, [first]),
        ({"out_keys": ["z"]}, [first, second, last]),
        ({"in_keys": ["h"]}, [second, last]),
        ({"in_keys": ["x", "u"], "out_keys": ["v"]}, [other]),
    ]:
        assert [m for m in net.select_subsequence(**options).modules() if type(m) is TensorDictModule] == want
    assert net.select_subsequence()[0] is inner and len(inner[1]) == 2
    inner.select_out_keys("y", "v")
    assert list(net.select_subsequence(["x"])(TensorDict(x=X)).keys()) == ["x", "y", "z"]


@pytest.mark.parametrize("make", [TensorDict, tdfunc.freeze])
def test_a_sequence_in_place_writes_into_its_input(make):
    tree = make({"x": X})
    out = TensorDictSequential(step("x", "h", inplace=False), step(["x", "h"], "y"), inplace=True)(tree)
    assert list(out.keys()) == ["x", "h", "y"] and (out is tree) == (make is TensorDict)


def test_the_in_keys_of_a_subclass_are_normalized():
    class Declared(TensorDictModuleBase):
        in_keys = [("a",), ("b", ("c",))]

    assigned = TensorDictModuleBase()
    assigned.in_keys = (("a",), ("b", ("c",)))
    assert Declared().in_keys == assigned.in_keys == ["a", ("b", "c")]


def test_methods_keywords_and_missing_inputs():
    class Scaler(nn.Module):
        def scale(self, x, shift, factor):
            return x * factor if shift is None else x * factor + shift

    options = {"method": "scale", "method_kwargs": {"factor": 2}, "out_to_in_map": False}
    module = TensorDictModule(Scaler(), {("n", "a"): "x", "b": "shift"}, "y", strict=False, **options)
    assert module(TensorDict(n={"a": X}))["y"].tolist() == [2, 4] and module(X, X).tolist() == [3, 6]
    with pytest.raises(KeyError, match="did not find"):
        module(TensorDict(b=X))


def test_wrappers():
    wrapper = tdfunc.nn.TensorDictModuleWrapper(pair())
    assert (wrapper.in_keys, wrapper.out_keys) == (pair().in_keys, pair().out_keys)
    assert set(copy.deepcopy(wrapper).select_out_keys("sum")(TensorDict(INPUTS)).keys(True, True)) == {
        "x",
        ("in", "y"),
        "sum",
    }
    tree = TensorDict(x=X)
    assert tdfunc.nn.WrapModule(lambda t: TensorDict(y=-t["x"]), inplace=True)(tree) is tree and "y" in tree


def test_dispatch():
    @tdfunc.nn.dispatch(separator="__", source=["a", ("n", "b")], dest=["sum", "_", "rows"])
    def add(tensordict, factor=1):
        return tensordict.update(
            sum=(tensordict["a"] + tensordict["n", "b"]) * factor, rows=torch.ones(tensordict.shape)
        )

    for got in (add(X, X, 2), add(X, n__b=X, factor=2)):
        assert_close(got, (4 * X, torch.ones(2)))
    assert add(tensordict=TensorDict(a=X, n={"b": X}))["rows"].shape == () and add.__name__ == "add"
    with pytest.raises(TypeError, match="'a' both"):
        add(X, a=X)


def test_reset_parameters_recursive():
    net = TensorDictSequential(TensorDictModule(nn.Sequential(nn.Linear(2, 2)), "x", "y"))
    own, outside = tdfunc.from_module(net), torch.zeros_like(tdfunc.from_module(net))
    before = own.clone()
    assert (net.reset_parameters_recursive(outside) == outside).all() and outside.all() and (own == before).all()
    assert net.reset_parameters_recursive() is None and (own != before).all()
    with pytest.raises(RuntimeError, match="has reset_parameters"):
        TensorDictModule(Scaled(), ["x"], ["y"]).reset_parameters_recursive()


class Scaled(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(size))


@pytest.mark.parametrize("layers", [[Scaled()], [nn.LayerNorm(3), Scaled()], [nn.Linear(3, 3), Scaled(3)]])
def test_an_ensemble_whose_members_would_start_alike_is_refused(layers):
    with pytest.raises(ValueError, match="start with the same"):
        tdfunc.nn.EnsembleModule(TensorDictModule(nn.Sequential(*layers), ["x"], ["y"]), 2)


def test_members_may_start_at_the_constants_that_their_layers_reset_to():
    ensemble = tdfunc.nn.EnsembleModule(TensorDictModule(nn.LayerNorm(3), ["x"], ["y"]), 2).ensemble
    assert ensemble.params["module", "weight"].tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize("wrap", [tdfunc.nn.WrapModule, TensorDictSequential])
def test_a_function_that_declares_no_keys_may_write_any(wrap):
    net = TensorDictSequential(wrap(lambda tree: tree.set("h", X)), step("h", "y"), step("y", "z"))
    assert list(net(tdfunc.freeze({})).keys()) == ["h", "y", "z"] and len(net.select_subsequence(out_keys=["y"])) == 2


def test_a_step_that_writes_in_place_leaves_a_frozen_input_alone():
    tree = tdfunc.freeze({"obs": {"x": torch.zeros(2)}}, [2])
    inner = tdfunc.nn.TensorDictModule(lambda obs: obs.add_(1)["x"], ["obs"], ["y"])
    for module in (
        inner,
        tdfunc.nn.TensorDictSequential(inner),
        tdfunc.nn.TensorDictSequential(lambda tree: tree.add_(1)),
    ):
        assert module(tree).sum(reduce=True) == 2 and not tree["obs", "x"].any()
