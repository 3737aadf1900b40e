"""Whole-graph compilation and export of functional calls, ensembles and key-routed modules."""

import copy
import io

import pytest
import torch
from nn_zoo import LAYERS, REFERENCES, build, flat, mlp, needs_traced_calls, referring, score
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import tdfunc
from tdfunc.nn import Ensemble, TensorDictModule, buffers, call, call_with_state, parameters

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture
def compiled():
    """Compiles a function whole, and checks afterwards that it needed one graph."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    yield lambda fn: torch.compile(fn, fullgraph=True, backend=counter)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("kind", "form"), [("used twice", tdfunc.freeze), ("conv", tdfunc.pack), ("tied", tdfunc.TensorDict)]
)
@needs_traced_calls
def test_a_training_loop(compiled, kind, form):
    make, draw = LAYERS[kind]
    members, x = build(make, 2), draw()

    def loss(params, state):
        output, state = call_with_state(members[0], params, state, x)
        return score(output), state

    def step(params, state):
        grads, state = tdfunc.vmap(tdfunc.grad(loss, has_aux=True))(params, state)
        return params - 0.1 * grads, state

    got = want = [form(tdfunc.stack([get(member) for member in members])) for get in (parameters, buffers)]
    fast = compiled(step)
    for _ in range(3):
        got, want = fast(*got), step(*want)
    assert_close([flat(tree) for tree in got], [flat(tree) for tree in want])


@pytest.mark.parametrize("kind", ["conv", "attention, eval", "encoder, eval", "gru cell", "padding", "instance norm"])
@needs_traced_calls
def test_an_ensemble(compiled, kind):
    make, draw = LAYERS[kind]
    ensemble, x = Ensemble(build(make, 2)), draw()
    plain = copy.deepcopy(ensemble)
    fast = compiled(ensemble)
    for _ in range(2):
        got, want = fast(x), plain(x)
        score((got, want)).backward()
        assert_close(got, want)
    assert_close([x.grad for x in ensemble.parameters()], [x.grad for x in plain.parameters()])
    assert_close(ensemble.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", ["method", "partial", "list", "object", "compiled in place", "compiled wrapper"])
@needs_traced_calls
def test_references_to_itself(compiled, kind):
    (net, other), x = [referring(*REFERENCES[kind]) for _ in range(2)], torch.randn(4)
    with torch.compiler.set_stance("force_eager"):
        want = other(x)
    assert_close(compiled(lambda p: call(net, p, x))(parameters(other)), want)


@needs_traced_calls
def test_a_closure_over_the_module_is_refused():
    (net, other), x = [referring(*REFERENCES["closure"]) for _ in range(2)], torch.randn(4)
    with pytest.raises(Exception, match="Net.held"):
        torch.compile(lambda p: call(net, p, x), fullgraph=True, backend="eager")(parameters(other))


def _policy():
    return tdfunc.nn.ProbabilisticTensorDictSequential(
        TensorDictModule(mlp(), "x", "h"),
        TensorDictModule(lambda h: (h[..., :2], h[..., 2:].exp()), "h", [("p", "loc"), ("p", "scale")]),
        tdfunc.nn.ProbabilisticTensorDictModule(
            [("p", "loc"), ("p", "scale")],
            "a",
            distribution_class=torch.distributions.Normal,
            distribution_kwargs={"validate_args": False},
            return_log_prob=True,
        ),
    )


@pytest.mark.parametrize("make", [tdfunc.freeze, tdfunc.TensorDict])
@pytest.mark.parametrize(
    "wrap", [lambda m: m, pytest.param(lambda m: tdfunc.nn.EnsembleModule(m, 2), marks=needs_traced_calls)]
)
def test_key_routed_modules(compiled, make, wrap):
    policy = wrap(_policy())
    fast = compiled(policy)
    for x in torch.randn(2, 3, 4):
        assert_close(flat(fast(make({"x": x}, [3]))), flat(policy(make({"x": x}, [3]))))


@needs_traced_calls
def test_key_routed_modules_under_transforms(compiled):
    policy, x = _policy().select_out_keys("a"), torch.randn(3, 4)
    step = tdfunc.vmap(tdfunc.grad(lambda p: call(policy, p, x=x).sum()))
    params = tdfunc.stack([parameters(_policy()) for _ in range(2)])
    assert_close(flat(compiled(step)(params)), flat(step(params)))


def test_compiled_code_follows_the_settings():
    torch.compiler.reset()
    policy, x = _policy().select_out_keys("a"), torch.randn(3, 4)
    fast = torch.compile(policy, fullgraph=True, backend="eager")
    assert_close(fast(x), policy(x))
    with tdfunc.nn.set_interaction_type("random"):
        assert not torch.equal(fast(x), fast(x))


@needs_traced_calls
def test_stacked_modules_swapped_in_under_vmap(compiled):
    members, x = [mlp(), mlp()], torch.randn(4)
    params, template = tdfunc.from_modules(*members, as_module=True), mlp()

    def run(p):
        with p.to_module(template):
            return template(x)

    assert_close(compiled(lambda: torch.vmap(run)(params))(), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("make", [tdfunc.freeze, tdfunc.TensorDict, lambda entries, _: entries["x"]])
def test_export_with_a_dynamic_batch(make):
    policy, file = tdfunc.nn.TensorDictSequential(TensorDictModule(nn.Linear(4, 2), "x", ("n", "y"))), io.BytesIO()
    x, shapes = torch.randn(3, 4), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    torch.export.save(torch.export.export(policy, (make({"x": x}, [3]),), dynamic_shapes=shapes), file)
    x = torch.randn(6, 4)
    assert_close(torch.export.load(file).module()(make({"x": x}, [6])), policy(make({"x": x}, [6])))


def test_an_older_torch_runs_calls_uncompiled_or_names_the_version(monkeypatch):
    monkeypatch.setattr("tdfunc.modules.copies.COMPILER_COPIES_MODULES", False)
    net, x = mlp(), torch.randn(4)
    params = tdfunc.stack([parameters(mlp()) for _ in range(2)])

    def step(params):
        return params - tdfunc.vmap(tdfunc.grad(lambda p: call(net, p, x).sin().sum()))(params)

    torch.compiler.reset()
    with pytest.raises(Exception, match=r"needs torch 2\.13"):
        torch.compile(step, fullgraph=True, backend="aot_eager")(params)
    assert_close(flat(torch.compile(step, backend="aot_eager")(params)), flat(step(params)))
