"""What is particular to packed trees: their views, and edits that keep them packed."""

import pickle
import threading

import pytest
import torch
from oracle import same
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import tdfunc
from tdfunc import freeze
from tdfunc.core.packed import is_packed


def test_views_of_one_buffer_pickle_in_linear_size():
    tree = freeze({f"layer{i}": {"w": torch.randn(256)} for i in range(50)})
    packed, (flat, unravel) = tdfunc.pack(tree), tdfunc.ravel(tree)
    for views in (packed, packed.thaw(), packed.copy(), tree.thaw().consolidate(), unravel(flat)):
        data = pickle.dumps(views)
        assert len(data) < 1.2 * len(pickle.dumps(tree))
        same(pickle.loads(data), tree)


def test_views_are_not_shared_with_a_transform_in_another_thread():
    packed, inside, done = tdfunc.pack(freeze({"a": torch.ones(2)})), threading.Event(), threading.Event()

    def loss(x):
        out = (x * packed["a"]).sum()
        inside.set()
        done.wait(20)
        return out

    thread = threading.Thread(target=tdfunc.grad(loss), args=(torch.ones(2),))
    thread.start()
    try:
        assert inside.wait(20)
        assert tdfunc.vmap(lambda x: x + packed["a"].sum())(torch.zeros(3)).tolist() == [2, 2, 2]
    finally:
        done.set()
        thread.join()


def test_views_do_not_outlive_a_trace():
    packed = tdfunc.pack(freeze({"a": torch.ones(2)}))
    make_fx(lambda x: x + packed["a"], tracing_mode="fake", _allow_non_fake_inputs=True)(torch.ones(2))
    assert packed["a"].tolist() == [1, 1]


@pytest.mark.parametrize("method", ["set", "add", "mul"])
def test_row_updates_keep_a_tree_packed(method):
    tree = freeze({"a": torch.randn(3, 2), "n": {"b": torch.randn(3)}}, [3])
    for value in (2, {"a": torch.ones(2)}, tdfunc.pack(tree)[1]):
        result = getattr(tdfunc.pack(tree).at[0], method)(value)
        assert is_packed(result)
        same(result, getattr(tree.at[0], method)(value))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older compiler cannot return an object from a region")
@pytest.mark.parametrize("prepare", [freeze, tdfunc.pack])
def test_trees_enter_compile_regions_and_checkpoints(prepare):
    def twice(tree):
        return tree.set("h", torch.cat([tree, tree])["h"].sin()[1:4])

    first = torch.compiler.nested_compile_region(twice)
    second = torch.compiler.nested_compile_region(lambda tree: tree * 3)

    def run(tree):
        return checkpoint(lambda tree: torch.cos(tree)["h"], second(first(first(tree))), use_reentrant=False)

    tree = prepare(freeze({"h": torch.randn(3, 2), "tag": "t"}, [3]))
    torch.testing.assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(tree), run(tree))


@pytest.mark.parametrize("wrap", [lambda f: f, tdfunc.jit])
def test_a_leaf_that_is_told_to_require_a_gradient_gets_one(wrap):
    packed, double = tdfunc.pack(tdfunc.freeze({"a": torch.ones(2, 3), "b": torch.ones(2)}, [2])), wrap(lambda t: t * 2)
    assert not double(packed)["a"].requires_grad
    leaf = packed["a"].requires_grad_()
    for _ in range(2):
        double(packed)[0]["a"].sum().backward()
    assert leaf.grad.tolist() == [[4, 4, 4], [0, 0, 0]] and packed["b"].grad is None
