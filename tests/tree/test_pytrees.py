"""Plain optree, torch's pytree and torch.func, with nothing patched."""

import json

import functorch
import optree
import pytest
import torch
from functorch.dim import dims
from hypothesis import given
from hypothesis import strategies as st
from oracle import any_trees, leaves, same
from torch.utils import _pytree

import tdfunc
from tdfunc import freeze
from tdfunc.testing import assert_close

MAPS = [optree.tree_map, tdfunc.pytree.map, _pytree.tree_map]


@given(any_trees(), st.sampled_from(MAPS))
def test_flattening_loses_nothing(tree, tree_map):
    out = tree_map(lambda x: x, tree)
    same(out, tree)
    assert type(out) is type(tree) and list(out.keys(True)) == list(tree.keys(True))
    assert optree.tree_structure(tree_map(type, tree)) == optree.tree_structure(tree)


@given(any_trees(("tensor", "constant"), min_batch_dims=1, min_side=1, min_keys=1, names=False), st.data())
def test_plain_vmap_gives_the_right_batch_sizes(tree, data):
    tree = tree.update({"left": torch.randn(tree.shape)})
    inner, outer = (data.draw(st.integers(0, tree.ndim - 1)) for _ in range(2))

    def double(row):
        assert tdfunc.spec(row) == tdfunc.spec(tree.unbind(inner)[0])
        return row * 2

    out = torch.vmap(double, inner, outer, chunk_size=data.draw(st.sampled_from([None, 2])))(tree)
    same(out, (tree * 2).movedim(inner, outer))


@given(any_trees(("tensor",), min_side=1), st.sampled_from([lambda x: x.sum(), lambda x: x[..., None], torch.flatten]))
def test_a_foreign_map_always_gives_a_valid_tree(tree, fn):
    out = optree.tree_map(fn, tree)
    same(leaves(out), {key: fn(x) for key, x in leaves(tree).items()})
    for key, value in out.items(True):
        holder = out[key[:-1]] if isinstance(key, tuple) else out
        assert value.shape[: holder.ndim] == holder.shape


def test_changed_features_keep_the_batch_size():
    tree = freeze({"a": torch.ones(3, 5), "n": {"b": torch.ones(3, 3)}}, [3])
    out = optree.tree_map(lambda x: x.sum(-1), tree)
    assert out.shape == out["n"].shape == (3,)


@pytest.mark.parametrize("tree_map", MAPS)
def test_trees_pair_by_key_and_never_drop_a_constant(tree_map):
    a, b = freeze({"p": 1, "q": 2, "tag": "t"}), freeze({"tag": "t", "q": 20, "p": 10})
    assert tree_map(torch.sub, b, tdfunc.pack(a)).to_dict() == {"tag": "t", "q": 18, "p": 9}
    for other in (b.set("tag", "u"), b.rename_key("q", "r")):
        with pytest.raises(ValueError):
            tree_map(torch.sub, a, other)


def test_a_column_is_a_leaf_that_cannot_be_misaligned():
    tree = freeze({"x": [0, 1], "word": ["a", "b"]}, [2])
    assert optree.tree_map(lambda leaf: leaf[[1, 0]], tree)["word"].tolist() == ["b", "a"]
    with pytest.raises(TypeError):
        optree.tree_map(lambda leaf: leaf + 1, tree)


def test_paths():
    tree = freeze({"n": {"x": 1}})
    assert optree.tree_paths(tree) == [("n", "x")] and optree.tree_accessors(tree)[0](tree) == 1
    assert _pytree.keystr(_pytree.tree_flatten_with_path(tree)[0][0][0]) == "['n']['x']"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", [freeze, tdfunc.TensorDict])
def test_torch_func_agrees_with_plain_dicts(make):
    source = {"w": torch.randn(4, 2), "n": {"b": torch.randn(4)}}
    tree = make(source, [4])

    def scalar(t):
        return (t["w"].sum(-1) * t["n"]["b"]).square().sum()

    for transform in (torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        assert_close(transform(scalar)(tree).to_dict(), transform(scalar)(source))
    assert torch.func.grad(scalar)(tree).shape == (4,)
    assert_close(torch.func.jvp(lambda t: t * t, (tree,), (tree,))[1], tree * tree * 2)
    assert_close(torch.func.vjp(lambda t: t * t, tree)[1](tree)[0], tree * tree * 2)
    assert_close(torch.func.functionalize(lambda t: t + 1)(tree), tree + 1)
    outer = functorch.vmap(functorch.vmap(lambda a, b: a * b, (None, 0)), (0, None))(tree, tree)
    assert_close(outer, tree[:, None] * tree)


@pytest.mark.parametrize("make", [freeze, tdfunc.TensorDict])
def test_first_class_dims(make):
    x = torch.randn(6, 4, 5)
    tree = make({"x": x, "n": make({"y": x}, [6, 4, 5]), "tag": "t"}, [6, 4])
    i, j, k = dims(3)
    i.size = 2
    bound = tree[(i, j), k]
    assert bound.shape == () and bound["n"].shape == (5,) and "dims" in repr(bound)
    same((bound * 2).order(k, (j, i)), (tree * 2).unflatten(0, (2, 3)).permute(2, 1, 0).flatten(1))
    assert bound.set("new", torch.ones(7)).order(i, j, k)["new"].shape == (2, 3, 4, 7)
    row = dims(1)
    for leaf in (x, x[row]):
        given = make({"x": leaf}, [row, 4])
        assert given.shape == (4,)
        same(given.order(row), tree.select("x"))
    with pytest.raises(TypeError, match="'word'"):
        make({"word": ["a"] * 6}, [6])[row]


def test_the_structure_in_a_first_release_export_still_loads():
    context = {"keys": ["x"], "constants": {"tag": "t"}, "order": ["x", "tag"], "shapes": [[None, 3]], "batch": [None]}
    context |= {"names": ["row"], "device": "cpu", "frozen": True}
    leaf = {"type": None, "context": None, "children_spec": []}
    node = {"type": "tdfunc.FrozenTensorDict", "context": json.dumps(context), "children_spec": [leaf]}
    out = _pytree.treespec_loads(json.dumps([1, node])).unflatten([torch.ones(5, 3)])
    same(out, freeze({"x": torch.ones(5, 3), "tag": "t"}, [5], names=["row"]))
