"""`explain`, `traces`, `eager` and `eval_shape`."""

import threading

import pytest
import torch
from jit_checks import replayed

import tdfunc
from tdfunc import debug, nn, random
from tdfunc.debug.inspection import eval_shape


def test_explain_lists_what_is_left_to_torch_and_runs_nothing():
    def g(x):
        return torch.linalg.eigvals(x.add_(1).tanh()) if "<b>" else x

    x = torch.ones(2, 2)
    found = debug.explain(replayed(g), x)
    assert "tanh" in found.graph and found.source and found.kernels >= 1 and x.tolist() == [[1, 1], [1, 1]]
    (fallback,) = found.fallbacks
    assert f"test_inspection.py:{g.__code__.co_firstlineno + 1}" in fallback and fallback in str(found)
    assert "<b>" not in found._repr_html_()


def test_explain_says_why_a_function_is_not_compiled_and_changes_nothing():
    log = []
    assert "changes log" in str(debug.explain(lambda x: log.append(x), torch.ones(1))) and log == []
    assert "plain Python" in str(debug.explain(lambda x: x * 2, torch.eye(2).to_sparse()))


def test_traces_name_arguments_variables_and_modes():
    class Model:
        gain = 1

        @replayed
        def run(self, x):
            return x * self.gain

    model, x = Model(), torch.ones(2, 2)
    model.run(x), model.run(x + 1), model.run(x.T)
    model.gain = 2
    model.run(x.T)
    with torch.no_grad():
        model.run(x.T)
    first, strides, gain, mode = debug.traces(model.run)
    assert "first" in first and "argument x" in strides and "self.gain" in gain and "grad mode" in mode
    with pytest.raises(TypeError, match="tdfunc.jit"):
        debug.traces(torch.sin)


def test_eager_is_for_this_thread_and_this_block():
    f = replayed(lambda x: x + 1)
    with debug.eager():
        assert f(torch.zeros(())) == 1 and debug.traces(f) == []
        (thread := threading.Thread(target=f, args=[torch.zeros(())])).start()
        thread.join()
    f(torch.zeros(1))
    assert len(debug.traces(f)) == 2


def test_eval_shape_chains_and_changes_nothing():
    def make():
        return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8))

    model, seen, state = make(), [], torch.get_rng_state()
    params = eval_shape(tdfunc.vmap(lambda key: nn.init(make, key)), random.split(random.key(0), 5))
    assert params.batch_size == (5,) and params["0", "weight"].is_meta

    def run(params, x):
        seen.append(x)
        return {"y": nn.call(model, params, x) + model(x) * torch.rand(8), "n": 3}

    found = eval_shape(run, params[0], x=torch.ones(10**6, 3, device="meta"))
    assert (found["y"].shape, found["y"].is_meta, found["n"]) == ((10**6, 8), True, 3)
    assert not seen and model[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())


def test_eval_shape_keeps_a_tree_whole():
    tree = tdfunc.freeze({"x": torch.ones(4, 2), "word": list("abcd")}, [4], device="cpu", names=["row"])
    found = eval_shape(lambda t: t[:3].set("y", t["x"][:3].long()), eval_shape(lambda t: t, tree))
    assert (found.batch_size, found.names, found.device.type, found["y"].dtype) == ((3,), ["row"], "meta", torch.int64)


@pytest.mark.parametrize("wrap", [tdfunc.vmap, replayed, lambda f: replayed(tdfunc.vmap(f))])
def test_eval_shape_inside_transforms(wrap):
    seen = []

    def noisy(x):
        debug.callback(seen.append, x)
        return torch.cat([x, x.add_(1)], -1)

    x = torch.ones(2, 3)
    assert wrap(lambda x: x * eval_shape(noisy, x).shape[-1])(x).tolist() == [[6] * 3] * 2 and not seen


def test_a_cause_says_what_changed_in_an_argument():
    f, tree = tdfunc.jit(lambda t: t["x"] * 2, compile=False), tdfunc.freeze({"x": torch.ones(2), "unit": "m"})
    for each in (tree, tree.set("x", torch.ones(3)), tree.set("x", torch.ones(3)).set("unit", "cm")):
        f(each)
    assert debug.traces(f)[1:] == [
        "the argument t changed at 'x' from float32[2] to float32[3]",
        "the argument t changed at 'unit' from 'm' to 'cm'",
    ]


def test_eval_shape_tries_no_operation_on_real_tensors(monkeypatch):
    tried = []
    monkeypatch.setattr("tdfunc._torch.fakes._trial", lambda op, *args, **kwargs: tried.append(op) or 1 / 0)
    assert tdfunc.eval_shape(lambda x: x @ x.T, torch.ones(2, 3)).shape == (2, 2) and not tried
    debug.explain(lambda x: x @ x.T, torch.ones(2, 3))
    assert tried
