"""Tuples and lists in trees, and the law that no tensor hides in a constant."""

import collections
import dataclasses
import types

import numpy as np
import optree
import pytest
import torch
from hypothesis import find, given
from oracle import any_trees, same

import tdfunc
from tdfunc import NonTensorData, TensorDict, freeze
from tdfunc._torch import torch_pytree
from tdfunc.testing import assert_close, exact, trees

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Pair = collections.namedtuple("Pair", "first second")


def layers(*batch):
    return [{"w": torch.randn(*batch, 3, 2), "act": "relu"}, {"w": torch.randn(*batch, 1, 3)}]


@pytest.mark.parametrize(
    ("value", "batch"),
    [
        (layers(), []),
        (layers(4), [4]),
        (tuple(layers(2)), [2]),
        ((torch.ones(2), torch.ones(2)), [2]),
        ([torch.ones(4, 2), torch.ones(4, 3)], [4]),
        ([(torch.ones(2), torch.ones(3)), (torch.ones(1), None)], []),
        (["relu", torch.ones(4), None], [4]),
        ((0.5, torch.ones(4)), [4]),
        ([[{"w": torch.ones(1)}], [{"w": torch.ones(2)}]], []),
    ],
)
@pytest.mark.parametrize("make", [freeze, TensorDict])
def test_a_sequence_comes_back_as_it_was_given(make, value, batch):
    tree = make({"s": value}, batch)
    assert type(tree["s"]) is type(tree.get("s")) is type(value)
    same(tree.to_dict()["s"], value)
    assert len(optree.tree_leaves(tree)) == sum(isinstance(x, torch.Tensor) for x in optree.tree_leaves(value))


@pytest.mark.parametrize(
    ("value", "batch", "kind"),
    [
        ([torch.ones(3), torch.ones(3)], [2], torch.Tensor),
        ([torch.ones(3), torch.ones(1)], [], tdfunc.Ragged),
        ([freeze({"x": 1}), freeze({"x": 2})], [], tdfunc.FrozenTensorDict),
        ([{"box": torch.ones(5)}, {"box": torch.ones(7)}], [2], tdfunc.NonTensorStack),
        ([[], [7]], [2], tdfunc.NonTensorStack),
        ((1, 2), [], torch.Tensor),
    ],
)
def test_lists_of_rows_are_not_sequences(value, batch, kind):
    assert type(freeze({"s": value}, batch)["s"]) is kind


def test_a_list_of_rows_stays_one_whenever_the_batch_size_comes():
    source = {"x": torch.zeros(2), "meta": [{"box": torch.ones(5)}, {"box": torch.ones(7)}]}
    late = TensorDict(source)
    late.batch_size = [2]
    for tree in (freeze(source, "auto"), late):
        assert tree.shape == (2,) and tree[1]["meta"]["box"].shape == (7,)
    assert freeze({"x": torch.zeros(4, 3), "layers": layers(4)}, "auto").shape == (4,)
    late[0] = {"meta": ({"box": torch.ones(1)},)}
    assert late[0]["meta"][0]["box"].shape == (1,)


def test_a_list_that_could_be_rows_or_children_is_refused():
    with pytest.raises(TypeError, match="'layers'.*tuple.*column"):
        freeze({"layers": layers(2)}, [2])


def test_pytrees_list_items_in_order_with_paths_that_lead_to_them():
    tree = freeze({"s": tuple(torch.full((1,), float(i)) for i in range(12))})
    assert torch.cat(torch_pytree.tree_leaves(tree)).tolist() == list(range(12))
    assert [access(tree).item() for access in optree.tree_accessors(tree)] == list(range(12))
    assert all(torch_pytree.key_get(tree, path) is x for path, x in torch_pytree.tree_leaves_with_path(tree))


def test_editing_items():
    tree = freeze({"layers": layers()})
    assert [len(layer.keys()) for layer in tree.set("layers", tree["layers"][::-1])["layers"]] == [1, 2]
    assert tree.set(("layers", "2", "w"), torch.ones(1))["layers"][2]["w"] == 1
    assert tree.exclude(("layers", "0"))["layers"][0] is None
    same(tdfunc.combine(*tdfunc.partition(tree, lambda path, _: path[1] == "1")), tree)
    with pytest.raises(KeyError, match="keys of a list"):
        tree.set(("layers", "last"), 1)


def test_rows_and_operands_pair_item_by_item():
    tree = freeze({"s": [torch.zeros(3, 2), torch.zeros(3, 2, dtype=torch.float64)]}, [3])
    assert [x[1].tolist() for x in tree.at[1].set({"s": [torch.ones(2), 0.1]})["s"]] == [[1, 1], [0.1, 0.1]]
    assert (tree + {"s": [torch.ones(3, 2), torch.ones(3, 2)]} == 1).all()


def test_sequences_are_shown_and_described():
    tree = freeze({"t": (torch.ones(1),), "l": [{"w": torch.ones(1)}]})
    assert "t: (\n        0: float32[1] = [1.],\n    )," in repr(tree) and "l: [" in repr(tree)
    assert "tuple, 1 leaf" in tree._repr_html_()
    assert [entry.kind for _, entry in tdfunc.spec(tree).entries] == ["list", "tuple"]


def test_sequences_compile():
    def step(tree):
        h, layer = tree[1:]["s"]
        return freeze({"s": (h + layer["w"], layer)}, [2])

    tree = freeze({"s": (torch.randn(3), {"w": torch.randn(3)})}, [3])
    same(torch.compile(step, backend="eager", fullgraph=True)(tree), step(tree))


class InOptree:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class InTorch(InOptree):
    __slots__ = ()


tdfunc.pytree.register_node(InOptree, lambda box: ((box.x,), None), lambda _, items: InOptree(*items))
torch_pytree.register_pytree_node(InTorch, lambda box: ([box.x], None), lambda items, _: InTorch(*items))


@pytest.mark.parametrize(
    "value",
    [
        layers(),
        ("relu", torch.ones(3)),
        Pair({"w": torch.ones(3)}, "name"),
        [{1: torch.ones(4)}],
        collections.deque([torch.ones(4)]),
        InOptree(torch.ones(4)),
        InTorch([torch.ones(4)]),
        [InOptree(torch.ones(4))],
        types.SimpleNamespace(w=torch.ones(4)),
        torch.nn.Linear(4, 4),
        type("OtherArray", (), {"__array__": lambda self: np.ones(4)})(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_constant_that_holds_tensors_is_refused_unless_it_was_asked_for(value):
    with pytest.raises((TypeError, ValueError), match="'v'.*holds tensors.*NonTensorData"):
        freeze({"v": value}, [4])
    assert freeze({"v": NonTensorData(value)}, [4])["v"] is value


def test_a_list_of_numbers_with_gaps_stays_numbers():
    td = TensorDict({"f": [0.5, None], "n": [1, None], "word": ["a", None]}, [2])
    assert td["f"].isnan().tolist() == [False, True] and td["n"].tolist() == [1, None]
    for compute in (lambda: td + 1, td.sum, lambda: tdfunc.ravel(td), lambda: td.at[0].add(1), td.zero_):
        with pytest.raises(TypeError, match="'n'.*gaps"):
            compute()
    td[:] = {"n": [None, 2], "word": [1.5, None]}
    assert (td["n"].tolist(), td["word"].tolist()) == ([None, 2], [1.5, None])


def test_tensors_deep_in_a_record_make_it_a_child():
    tree = TensorDict({"r": Pair((torch.ones(4), {"w": np.ones(4)}), "name")}, [4])
    assert tree[:2]["r", "first", "1", "w"].shape == (2,)


def test_values_without_tensors_stay_constants_without_a_word():
    cycle = ["a"]
    cycle.append(cycle)
    for value in (cycle, ("a", {"b": 1}), types.SimpleNamespace(lr=0.1), torch.nn.ReLU(), torch, len, InOptree(1)):
        assert freeze({"v": value}, [4])["v"] is value


def test_numbers_and_tensors_in_one_list_count_alike_in_any_order():
    x = torch.tensor(0.25, dtype=torch.float64, requires_grad=True)
    for values in ([0.1, x], [x, 0.1], [[1, 0.1], [x, 2]], [[x, 2], [1, 0.1]]):
        leaf = freeze({"v": values}, [2])["v"]
        assert leaf.dtype == torch.float64 and 0.1 in leaf.flatten().tolist()
        assert torch.autograd.grad(leaf.sum(), x) == (1,)


@given(any_trees())
def test_a_tree_can_be_rebuilt_from_its_pytree(tree):
    same(optree.tree_map(lambda x: x, tree), tree)


def test_drawn_trees_can_have_sequences():
    tree = find(
        trees(elements=exact, kinds=["sequence"], max_keys=1),
        lambda tree: any(type(value) is list for value in tree.values()),
    )
    assert all(type(value) is list and value for value in tree.values())


LIKE = freeze({"s": (torch.ones(2, 3), {"n": [1, 2]}), "word": ["a", "b"], "unit": "m"}, [2], names=["env"])


@given(
    trees(elements=exact, like=LIKE),
    trees(elements=exact, like=(LIKE, {"step": torch.tensor(0)})),
    trees(elements=exact, like=LIKE, batch_size=[3, 1]),
)
def test_trees_like_a_given_one(tree, pair, rebatched):
    assert tdfunc.spec(tree) == tdfunc.spec(pair[0]) == tdfunc.spec(LIKE) and pair[1]["step"].dtype == torch.int64
    assert tree["unit"] == "m" and set(tree["word"]) <= {"a", "b"} and rebatched["s"][0].shape == (3, 1, 3)


def test_trees_like_a_given_one_have_new_values():
    assert (find(trees(elements=exact, like=LIKE), lambda tree: True)["s"][0] != 1).any()


def test_assert_close_looks_into_any_pytree():
    @dataclasses.dataclass
    class Plain:
        x: torch.Tensor

    for box in (InOptree, InTorch, Plain, lambda x: collections.deque([x]), lambda x: Pair(x, None)):
        assert_close([box(torch.ones(2))], [box(torch.ones(2) + 1e-7)])
        with pytest.raises(AssertionError, match=r"at \(0, "):
            assert_close([box(torch.ones(2))], [box(torch.zeros(2))])
    with pytest.raises(AssertionError, match="InOptree.*InTorch"):
        assert_close(InOptree(1), InTorch(1))
