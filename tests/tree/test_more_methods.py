"""The methods and options that tensordict's users expect, against torch on each leaf."""

import io

import pytest
import torch
from oracle import check_rows, leaves, row_ids, same

import tdfunc
from tdfunc import UnbatchedTensor, freeze
from tdfunc._torch import torch_pytree


@pytest.fixture
def numbers():
    return freeze({"a": torch.randn(2, 3, 4), "n": freeze({"b": torch.randn(2, 3, 2).double()}, [2, 3, 2])}, [2, 3])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("tile", [(2,)]),
        ("tile", [(2, 1, 2)]),
        ("swapaxes", [0, -1]),
        ("swapdims", [0, 1]),
        ("moveaxis", [0, 1]),
        ("broadcast_to", [(2, 2, 3)]),
    ],
)
def test_shape_operations(numbers, name, args):
    tree = numbers.set("word", tdfunc.column([list("abc"), list("def")], [2, 3]))
    check_rows(getattr(torch, name)(tree, *args), [tree], getattr(row_ids(tree), name)(*args))


@pytest.mark.parametrize("cuts", [2, 5, [1, 1, 7], [2, 1], torch.tensor([-1])])
def test_tensor_split(numbers, cuts):
    for part, ids in zip(numbers.tensor_split(cuts, 1), row_ids(numbers).tensor_split(cuts, 1), strict=True):
        check_rows(part, [numbers], ids)


def test_expand_as_pad_and_refine_names(numbers):
    assert numbers.expand_as(torch.ones(5, 2, 3)).expand_as(freeze({}, [1, 5, 2, 3])).shape == (1, 5, 2, 3)
    same(numbers.pad([1, 0], 2), tdfunc.pad(numbers, [1, 0], 2))
    assert numbers.refine_names(..., "t").refine_names("env", ...).names == ["env", "t"]
    with pytest.raises(RuntimeError, match="rename"):
        numbers.rename("a", "b").refine_names("c", "b")


@pytest.mark.parametrize("name", ["prod", "nansum", "nanmean", "logsumexp", "max", "min", "quantile"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions_along_a_batch_dim(numbers, name, keepdim):
    args = [0.3] * (name == "quantile")
    result = getattr(numbers, name)(*args, -1, keepdim)
    for key, leaf in leaves(numbers).items():
        want = getattr(leaf, name)(*args, 1, keepdim)
        got = (result.values[key], result.indices[key]) if isinstance(want, tuple) else result[key]
        torch.testing.assert_close(got, want)


def test_reductions_over_everything_and_over_several_dims(numbers):
    a, everything = numbers["a"], torch.cat([x.flatten() for x in leaves(numbers).values()])
    same((numbers.max()["a"], numbers.min(reduce=True)), (a.max(), everything.min()))
    same(numbers.max(0, return_indices=False), numbers.amax(0))
    torch.testing.assert_close(numbers.prod((1, 0), keepdim=True)["a"], a.prod(0, True).prod(1, True))
    torch.testing.assert_close(numbers.logsumexp()["a"], a.logsumexp((0, 1)))
    q = torch.tensor([0.25, 0.5])
    same(numbers.quantile(q, "feature")["a"], a.quantile(q, 2))


def test_operations_along_a_batch_dim(numbers):
    b = numbers["n", "b"]
    same(numbers.softmax(-1)["n", "b"], b.softmax(1))
    same([part["n", "b"] for part in numbers.cummax(1)], list(b.cummax(1)))
    same(numbers.cummin(0, return_indices=False)["n", "b"], b.cummin(0).values)
    with pytest.raises(ValueError, match="'r'.*padded"):
        freeze({"r": [torch.ones(1), torch.ones(2)]}, [2]).softmax(0)


def test_new_trees_and_casts(numbers):
    b = numbers["n", "b"]
    same(numbers.new_ones(5)["n", "b"], b.new_ones(5, 2))
    same(numbers.new_full((), 7, dtype=torch.int8)["n", "b"], torch.full((2,), 7, dtype=torch.int8))
    assert numbers.new_empty(1, 1, device="meta", requires_grad=True)["a"].requires_grad
    same(numbers.new_tensor([0.1, 0.2])["n", "b"], b.new_tensor([0.1, 0.2]))
    same(numbers.new_tensor(numbers[0].half()), numbers[0].half().float().update(n=numbers[0]["n"].half().double()))
    assert (numbers.uint8().dtype, numbers.type(torch.int16).dtype) == (torch.uint8, torch.int16)


def test_sizes():
    w = torch.ones(2, 3)
    tree = freeze({"w": w, "n": {"tied": w, "r": [torch.ones(1).half(), torch.ones(4).half()]}, "s": ["a", "b"]}, [2])
    assert (tree.param_count(), tree.bytes(), tree.bytes(count_duplicates=False), tree.depth) == (17, 58, 34, 1)
    assert tree.is_floating_point() and tree.is_contiguous() and tree.cpu().is_cpu and not tree.is_cuda
    assert not tree.set("i", [1, 2]).is_floating_point() and not tree.set("w", w[:, :2]).is_contiguous()


def test_key_methods():
    tree = freeze({"a": 1, "s": "x", "n": {"b": 2, "t": None}})
    parts = tree.split_keys([("n", "b"), "a"], [("n", "t")])
    assert [list(part.keys(True)) for part in parts] == [["n", ("n", "b"), "a"], ["n", ("n", "t")], ["s"]]
    assert tree.non_tensor_items(True) == (("s", "x"), (("n", "t"), None)) and tree.is_non_tensor("s")
    tensors = tree.keys(True, True, lambda cls: issubclass(cls, torch.Tensor))
    assert list(tensors) == list(tree.filter_non_tensor_data().keys(True, True)) == ["a", ("n", "b")]
    assert "s" not in tensors and "n" in tree.keys(leaves_only=True, is_leaf=lambda cls: True)
    assert tree.to_dict(retain_none=False, convert_tensors=True) == {"a": 1, "s": "x", "n": {"b": 2}}
    keys = ["a", ("a", ("b",)), ["a"], (), ("a", 1)]
    assert [isinstance(key, tdfunc.NestedKey) for key in keys] == [True, True, False, False, False]


def test_keys_that_only_one_tree_has():
    a, b = freeze({"x": [1, 2], "n": {"y": [3, 4]}}, [2]), freeze({"x": [10, 20], "z": [5, 6]}, [2])

    def plain(tree):
        return tree.to_dict(convert_tensors=True)

    assert plain(a.add(b, default=0.5)) == {"x": [11, 22], "n": {"y": [3.5, 4.5]}, "z": [5.5, 6.5]}
    assert plain(a.mul(b, default="intersection")) == {"x": [10, 40]}
    assert plain(a.sub(b[0], default=torch.tensor(0))) == {"x": [-9, -8], "n": {"y": [3, 4]}, "z": [-5, -5]}
    assert plain(a.where(torch.tensor([True, False]), b, pad=-1)) == {"x": [1, 20], "n": {"y": [3, -1]}, "z": [-1, 6]}


def test_masks_line_up_with_the_leading_dims():
    tree, mask = freeze({"x": torch.ones(2, 2)}, [2, 2]), torch.tensor([True, False])
    for result in (tree.masked_fill(mask, 0), tree.where(~mask, 0), torch.where(mask, 0, tree)):
        assert result["x"].tolist() == [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match=r"leading.*mask\[None\]"):
        tree[[0, 0, 0]].masked_fill(mask, 0)
    assert tree[[0, 0, 0]].masked_fill(mask[None], 0)["x"].tolist() == [[0, 1]] * 3


def test_an_unbatched_tensor_follows_values_but_not_rows():
    table = torch.arange(5.0)
    tree, file = freeze({"x": torch.ones(3), "u": UnbatchedTensor(table)}, [3]), io.BytesIO()
    torch.save(tree, file)
    for moved in (
        torch.stack([tree, tree])[1, 2],
        tree.thaw(copy=False).unbind()[0],
        torch_pytree.tree_map(torch.neg, tree),
    ):
        assert moved["u"] is table and moved.double()["u"].dtype == torch.float64
    loaded = torch.load(io.BytesIO(file.getvalue()))
    same([(loaded + tree)["u"], tdfunc.map(torch.sum, tree, batch_size=[])["u"]], [table * 2, table.sum()])
    with pytest.raises(ValueError, match="'u'.*no rows"):
        tree * torch.ones(3)


def test_torchs_tree_map_reaches_each_ragged_row():
    tree = tdfunc.lazy_stack([{"x": torch.zeros(2)}, {}, {"x": torch.zeros(1)}, {"x": "n/a"}])
    same(
        torch_pytree.tree_map(lambda x: x + len(x), tree)["x"].tolist(),
        [torch.full((2,), 2.0), None, torch.ones(1), "n/a"],
    )


def test_densify():
    tree = freeze({"r": [torch.ones(2), torch.ones(1), torch.ones(2)]}, [3])
    same(tree[::2].densify()["r"], torch.ones(2, 2))
    assert tree.densify(torch.jagged)["r"].offsets().tolist() == [0, 2, 3, 5]
    with pytest.raises(ValueError, match="'r'.*jagged"):
        tree.densify()


def test_torch_max_of_two_trees_and_a_bool_as_a_condition(numbers):
    same((torch.max(numbers, -numbers), torch.min(numbers, -numbers)), (numbers.abs(), -numbers.abs()))
    same(numbers.where(numbers.isnan().any(), -numbers), -numbers)
