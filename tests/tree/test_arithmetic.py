import operator

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from oracle import leaves, same, tensor_trees

import tdfunc
from tdfunc.testing import assert_close, exact, trees
from tdfunc.tree.arithmetic import POINTWISE

OPERATORS = [getattr(operator, name) for name in "add sub mul truediv lt le gt ge eq ne".split()]
INTEGER_OPERATORS = [getattr(operator, name) for name in "floordiv mod pow and_ or_ xor lshift rshift".split()]
SCALARS = [2, 0.5, True, torch.tensor(3), torch.tensor(0.25, dtype=torch.float64), np.float32(2)]


@given(tensor_trees(), st.sampled_from(OPERATORS), st.sampled_from(SCALARS))
def test_operators_act_on_each_leaf_with_torchs_type_promotion(tree, op, scalar):
    assume(op is not operator.sub or scalar is not True)  # torch refuses it
    number = scalar.item() if isinstance(scalar, np.generic) else scalar
    same(leaves(op(tree, scalar)), {key: op(x, number) for key, x in leaves(tree).items()})
    same(leaves(op(scalar, tree)), {key: op(number, x) for key, x in leaves(tree).items()})
    same(leaves(op(tree, tree / 2)), {key: op(x, x / 2) for key, x in leaves(tree).items()})


@given(tensor_trees(dtypes=[torch.int64, torch.int32]), st.sampled_from(INTEGER_OPERATORS))
def test_integer_operators(tree, op):
    tree = abs(tree) % 3 + 1
    for a, b in [(tree, 2), (3, tree), (torch.tensor(3), tree), (tree, tree)]:
        want = {key: op(*[x if side is tree else side for side in (a, b)]) for key, x in leaves(tree).items()}
        same(leaves(op(a, b)), want)


@pytest.mark.parametrize("name", sorted(POINTWISE))
def test_every_pointwise_method_is_torchs(name):
    x = torch.tensor([[1, 2], [3, 1]]) if "bitwise" in name else torch.tensor([[0.25, 0.5], [0.75, 0.125]])
    for count in (1, 2, 3):
        try:
            want = getattr(torch, name)(*[x, x.T, x.flip(0)][:count])
            break
        except (TypeError, RuntimeError):
            continue
    operands = [tdfunc.freeze({"n": {"x": value}}, [2]) for value in [x, x.T, x.flip(0)][:count]]
    same(getattr(operands[0], name)(*operands[1:])["n", "x"], want)
    same(getattr(torch, name)(*operands)["n", "x"], want)


@pytest.mark.parametrize("form", [tdfunc.freeze, tdfunc.pack])
def test_batch_dims_meet_batch_dims_and_features_features(form):
    a, b = torch.randn(3, 1, 3, 3), torch.randn(3, 3)
    left = form(tdfunc.freeze({"x": a, "n": tdfunc.freeze({"y": a}, [3, 1, 3])}, [3, 1]))
    right = form(tdfunc.freeze({"n": {"y": b}, "x": b}, [3]))
    out = left - right
    assert (out.shape, out["n"].shape) == ((3, 3), (3, 3, 3))
    for i in range(3):
        for j in range(3):
            same(out[i, j].to_dict(), {"x": a[i, 0] - b[j], "n": {"y": a[i, 0] - b[j]}})
    same((right * b[0])["x"], b * b[0][:, None])
    same(right.clamp(min=right * 0, max=torch.tensor(0.5))["x"], b.clamp(0, 0.5))


def test_a_mapping_is_an_operand():
    assert (tdfunc.freeze({"x": [1, 2]}, [2]) + {"x": [10, 20]})["x"].tolist() == [11, 22]


def test_equality_looks_at_strings():
    a = tdfunc.freeze({"x": [1, 2], "word": ["u", "v"], "tag": "t"}, [2])
    assert (a == a).all() and not (a != a).any()
    assert (a == a.set("word", ["u", "w"]))["word"].tolist() == [True, False]
    assert not (a == a.set("tag", "other")).all()
    assert (a == None) is False  # noqa: E711


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", ["sum", "mean", "std", "var", "amin", "amax", "norm", "all", "any"])
@given(tree=tensor_trees(min_batch_dims=1, min_side=1, dtypes=[torch.float64]), keepdim=st.booleans(), data=st.data())
def test_reductions(name, tree, keepdim, data):
    op = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    method, dim, flat = getattr(tree, name), data.draw(st.integers(-tree.ndim, tree.ndim - 1)), leaves(tree)

    def close(actual, expected):
        assert_close(actual, expected, equal_nan=True)

    out = method(dim=dim, keepdim=keepdim)
    assert out.shape == torch.zeros(tree.shape).sum(dim, keepdim).shape
    close(leaves(out), {key: op(x, dim=dim % tree.ndim, keepdim=keepdim) for key, x in flat.items()})
    for key, x in leaves(method(dim="feature")).items():
        holder = tree[key[:-1]] if isinstance(key, tuple) else tree
        close(x, op(flat[key].reshape(*holder.shape, -1), dim=-1))
    if name in ("all", "any"):
        assert method() is {"all": all, "any": any}[name](bool(op(x)) for x in flat.values())
    else:
        close(leaves(method()), {key: op(x) for key, x in flat.items()})
        assert method().shape == ()
    if flat:
        rows = torch.cat([x.reshape(*tree.shape, -1) for x in flat.values()], -1)
        close((method(reduce=True), method(dim="feature", reduce=True)), (op(rows), op(rows, dim=-1)))


@given(
    trees(
        elements=exact,
    ),
    st.sampled_from(["float", "double", "half", "bfloat16", "int", "long", "bool", "cpu", "detach", "contiguous"]),
)
def test_conversions(tree, name):
    same(leaves(getattr(tree, name)()), {key: getattr(x, name)() for key, x in leaves(tree).items()})


def test_to_declares_a_device_that_new_entries_move_to():
    tree = tdfunc.freeze({"n": {"x": torch.ones(2)}, "word": ["a", "b"]}, [2])
    moved = tree.to("meta", torch.float64).set(("n", "y"), torch.ones(2))
    assert tree.device is None and moved.device == moved["n"].device == moved["n", "y"].device == torch.device("meta")
    assert moved["n", "x"].dtype == torch.float64 and moved[1]["word"] == "b"
    assert moved.to("meta") is moved and tree.to(torch.float32) is tree
    assert tdfunc.map(lambda x: torch.ones(2), moved).device is None


def test_numpy_shares_memory_and_keeps_strings():
    x = torch.zeros(2)
    arrays = tdfunc.freeze({"n": {"x": x}, "word": ["a", "b"], "tag": "t"}, [2]).numpy()
    arrays["n"]["x"][0] = 5
    assert x[0] == 5 and arrays["word"].tolist() == ["a", "b"] and arrays["tag"] == "t"
