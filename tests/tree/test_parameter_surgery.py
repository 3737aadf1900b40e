"""Choosing, renaming, casting and measuring the leaves of a model's parameters."""

import numpy as np
import pytest
import torch

import tdfunc
from tdfunc import freeze, matching
from tdfunc.tree import reductions


@pytest.fixture
def params():
    layer = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    return freeze({"layers": (layer, layer), "head": layer, "steps": 3})


def dotted(tree):
    return list(tree.flatten_keys().keys())


def test_patterns_divide_a_tree(params):
    chosen = matching("layers.[1].*", "*.bias")
    inside, outside = (
        ["layers.0.bias", "layers.1.weight", "layers.1.bias", "head.bias"],
        ["layers.0.weight", "head.weight", "steps"],
    )
    assert [dotted(part) for part in tdfunc.partition(params, chosen)] == [inside, outside]
    assert dotted(params.select(chosen)) == inside and dotted(params.thaw().exclude(chosen, inplace=True)) == outside
    assert list(params.exclude(matching("layers.*"), "steps").keys()) == ["head"]
    assert dotted(params.select(lambda path, x: not x.is_floating_point())) == ["steps"]


@pytest.mark.parametrize(
    "pattern, hint", [("*.bais", r"keys are \['[\w.]*bias"), ("head", r"'head\.\*'"), ("bias", r"'\*\.bias'")]
)
def test_a_pattern_that_matches_nothing_raises(params, pattern, hint):
    for use in (params.select, params.exclude, lambda chosen: tdfunc.partition(params, chosen)):
        with pytest.raises(KeyError, match=hint):
            use(matching("steps", pattern))
    assert params.select(matching(pattern), strict=False).is_empty()


def test_map_keys(params):
    moved = params.map_keys(lambda path: ("model", *path) if path[0] != "head" else f"out_{path[-1]}")
    assert type(moved["model", "layers"]) is tuple and moved["out_bias"] is params["head", "bias"]
    assert list(moved.keys()) == ["model", "out_weight", "out_bias"]
    with pytest.raises(KeyError, match=r"\('layers', '0', 'weight'\) and \('layers', '1', 'weight'\) collide"):
        params.map_keys(lambda path: path[-1])
    with pytest.raises(KeyError, match="'head'.*collide"):
        params.map_keys(lambda path: "head" if path == ("steps",) else path)


def test_cast_floats(params):
    for tree in (params.cast_floats(torch.bfloat16), tdfunc.pack(params).cast_floats(torch.bfloat16)):
        assert (tree["head", "bias"].dtype, tree["steps"].dtype) == (torch.bfloat16, torch.int64)
    half = params.cast_floats(torch.half)
    assert half["head", "bias"] is half["layers", "0", "bias"]
    with pytest.raises(TypeError, match="floating-point"):
        params.cast_floats(torch.int8)


def test_vdot_broadcasts_batch_dims():
    a, b = torch.randn(3, 1, 2), torch.randn(4, 2)
    found = tdfunc.vdot(freeze({"w": a}, [3, 1]), freeze({"w": b}, [4]))
    torch.testing.assert_close(found, a[:, 0] @ b.T)
    with pytest.raises(ValueError, match="equal shapes"):
        tdfunc.vdot(freeze({"w": b}, [4]), {"w": b})


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles_of_more_elements_than_torch_sorts(interpolation, monkeypatch):
    monkeypatch.setattr(reductions, "_MAX_SORTED", 4)
    x = torch.randn(2, 11)
    x[1, 3] = torch.nan
    for q in (0.0, 0.25, 0.33, 0.5, 1.0):
        found = freeze({"x": x}, [2]).quantile(q, "feature", interpolation=interpolation)["x"]
        np.testing.assert_allclose(found, np.quantile(x.numpy(), q, 1, method=interpolation), rtol=1e-5)
    assert freeze({"x": torch.arange(3).bfloat16()}).quantile(0.5, reduce=True) == 1


def test_a_dotted_key_inside_a_child_is_not_passed_over():
    with pytest.raises(KeyError, match="'model', '0.weight'"):
        tdfunc.freeze({"model": {"0.weight": 1.0}}).exclude(("model", "0", "weight"))
