"""Constants, columns, ragged rows and jagged tensors."""

import pickle

import pytest
import torch
from oracle import same

import tdfunc
from tdfunc import NonTensorData, NonTensorStack, TensorDict, freeze


def test_the_kind_does_not_depend_on_the_values():
    tree = freeze({"word": ["a", "a"], "tag": "t"}, [2])
    for rows in ([tree[0]], [tree[0], tree[1]], [TensorDict(word=tree.thaw()[0].get("word"), tag="t")]):
        out = tdfunc.stack(rows)
        assert out["word"].tolist() == ["a"] * len(rows) and out["tag"] == "t"


@pytest.mark.parametrize("values", [["", "é", "\ud800", "a\0b"], [1, True, 1.0, None], [{"a": 1}, [], "s", b"b"]])
def test_unequal_constants_stack_to_a_column_of_the_same_values(values):
    out = pickle.loads(pickle.dumps(tdfunc.stack([freeze({"v": NonTensorData(value)}) for value in values])))
    assert [(type(v), v) for v in out["v"]] == [(type(v), v) for v in values]


def test_a_few_rows_do_not_bring_the_whole_table():
    tree = freeze({"word": [f"word {i}" for i in range(50_000)]}, [50_000])
    assert not tree["word"]._table.objects
    joined = torch.cat([tree[[7, 49_999]], freeze({"word": ["other"]}, [1])])
    assert joined["word"].tolist() == ["word 7", "word 49999", "other"] and len(joined["word"]._table) == 3
    assert len(pickle.dumps(tree[[1, 2]])) < 2000


def test_tensordicts_wrappers():
    td = TensorDict({"word": NonTensorStack("a", NonTensorData("b"))}, [2]).set_non_tensor("step", 3)
    assert td["step"] == td.get("step").data == td.get_non_tensor("step") == 3 and td.get("step").tolist() == [3, 3]
    assert list(td["word"]) == [row.data for row in td.get("word")] == td.get_non_tensor("word") == ["a", "b"]
    assert list(td.set("again", td.get("word"))["again"]) == ["a", "b"] and type(td["again"][0]) is str
    assert td.entry_class("step") is NonTensorData and td.get_non_tensor("absent", 5) == 5
    assert NonTensorStack.from_list([["a", "b"], ["c", "d"]]).shape == (2, 2)
    assert NonTensorStack.from_list([NonTensorData(["a", "b"])]).shape == (1,)
    assert tdfunc.column([["a"], ["b"]], [2, 1])[1, 0] == "b"


def test_writing_a_row_keeps_every_value():
    td = TensorDict({"x": torch.zeros(3), "tag": "old", "word": ["a", "b", "c"]}, [3])
    copies = td.clone(), td + 1, td[[0, 1, 2]]
    td[1] = {"tag": "new", "word": 7}
    td[1:][1].copy_({"tag": "last", "word": "z"})
    assert td.select("tag", "word").to_dict() == {"tag": ["old", "new", "last"], "word": ["a", 7, "z"]}
    assert [(other["tag"], list(other["word"])) for other in copies] == [("old", ["a", "b", "c"])] * 3


def test_a_new_constant_is_not_lost_in_a_view():
    td = TensorDict({"x": torch.zeros(3), "tag": "old"}, [3])
    with pytest.raises(RuntimeError, match="'tag'.*view"):
        td[0].copy_({"x": 1.0, "tag": "new"})
    for view in (td[:], td.select("tag")[0]):
        with pytest.raises(RuntimeError, match="'tag'.*view"):
            view.update_({"tag": "new"})
    td[0].copy_({"x": 2.0, "tag": "old"})
    assert td["x"].tolist() == [2, 0, 0]


def test_a_ring_buffer_frees_what_it_overwrites_but_not_what_copies_hold():
    buffer, kept = TensorDict({}, [8]), []
    buffer[:2] = tdfunc.lazy_stack([freeze({"word": word, "x": torch.ones(len(word))}) for word in ("a", "bb")])
    for i in range(1000):
        buffer[i % 8] = {"word": str(i), "x": torch.full((i % 3,), float(i))}
        if i % 100 == 50:
            kept.append((i, buffer[[i % 8]]))
    for i, rows in kept + [(i, buffer[i % 8][None]) for i in range(992, 1000)]:
        same(rows[0].to_dict(), {"word": str(i), "x": torch.full((i % 3,), float(i))})
    assert len(buffer["word"]._table) < 100 and len(buffer["x"]._table) < 100


@pytest.fixture
def uneven():
    extras = [{"only": torch.ones(3)}, {"n": {"y": torch.ones(3, 2), "tag": "t"}}, {}]
    return [
        freeze({"x": torch.randn(3, n, 2), "id": torch.full((3,), n)} | more, [3]) for n, more in enumerate(extras, 1)
    ]


def test_a_row_of_a_lazy_stack_is_its_tree_again(uneven):
    out = tdfunc.lazy_stack(uneven)
    assert "x: float32[3, 3, *, 2]" in repr(out) and out.get_item_shape("x") == (3, 3, -1, 2)
    nested = tdfunc.lazy_stack([out, out.flip(0)], 1)
    for i, tree in enumerate(uneven):
        views = [out[i], out.unbind()[i], nested[i, 0], nested[2 - i][1], torch.cat([out, out])[3 + i]]
        for row in [*views, tdfunc.lazy_stack(uneven, 1)[:, i], (out + out)[i] - tree, out.clone()[i]]:
            same(row, tree)
        same(out[:, 1][i], tree[1])
        same(out.reshape(-1)[3 * i + 2], tree[2])
    assert out[0]["x"] is uneven[0]["x"]


def test_ragged_rows_in_place_and_reduced(uneven):
    out = tdfunc.lazy_stack([tree.thaw(copy=True) for tree in uneven])
    out *= 2
    out[2] = uneven[0].select("x")
    same([out[i]["x"] for i in range(3)], [uneven[0]["x"] * 2, uneven[1]["x"] * 2, uneven[0]["x"]])
    xs = tdfunc.lazy_stack(uneven).select("x")
    same(xs.amax("feature")["x"], torch.stack([tree["x"].amax((1, 2)) for tree in uneven]))
    same(xs.amax()["x"], max(tree["x"].max() for tree in uneven))
    with pytest.raises(ValueError, match="'x'.*to_padded_tensor"):
        xs.sum(0)


def test_gradients_reach_ragged_rows():
    rows = [torch.ones(n, requires_grad=True) for n in (1, 2)]
    (tdfunc.lazy_stack([freeze({"x": row}) for row in rows]) * torch.tensor([2.0, 3.0])).sum()["x"].backward()
    assert [row.grad.tolist() for row in rows] == [[2], [3, 3]]


@pytest.mark.parametrize("dim", [1, 2])
def test_jagged_tensors_follow_their_rows(dim):
    rows = [torch.randn(n, 2).movedim(0, dim - 1) for n in (3, 1, 0, 2)]
    jagged = torch.nested.nested_tensor_from_jagged(
        torch.cat(rows, dim - 1), torch.tensor([0, 3, 4, 4, 6]), jagged_dim=dim
    )
    tree = freeze({"x": jagged, "id": torch.arange(4)}, [4])
    assert tree["x"] is jagged and "*" in repr(tree)
    results = [
        tree[[3, 0]],
        tree[1:],
        tree[:0][:0],
        torch.cat([tree[:0], tree[:0]]),
        tree.flip(0),
        torch.cat(tree.chunk(2)[::-1]),
        tree.reshape(2, 2)[1],
    ]
    results += [pickle.loads(pickle.dumps(tree)), tdfunc.vmap(lambda row: row)(tree), torch.stack([tree, tree])[1]]
    for out in [*results, tree.at[0].set(tree[1]), tdfunc.pack(tree)[[1, 3]], tree.clone()]:
        assert out["x"].is_nested
        same([row["x"] for row in out], [rows[i] for i in out["id"]])
    same(tree.sum("feature")["x"], torch.stack([row.sum() for row in rows]))
    same((tree + tree)[0]["x"], rows[0] * 2)
    same((tree[1:] * tree[1:] * torch.tensor([1, 2, 3]))[2]["x"], rows[3] * rows[3] * 3)
    same(
        tree.to_padded_tensor(-1.0)["x"].movedim(dim, 1)[3], torch.cat([rows[3].movedim(dim - 1, 0), -torch.ones(1, 2)])
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batched", [False, True])
def test_pad_sequence_follows_torch(side, batched):
    rows = [torch.randn(n, 2) for n in (2, 0, 3)]
    trees = [freeze({"n": {"x": row}, "tag": "t"}, row.shape[:batched]) for row in rows]
    out = tdfunc.pad_sequence(trees, padding_value=9, return_mask=True, padding_side=side)
    want = torch.nn.utils.rnn.pad_sequence(rows, True, 9, side)
    same((out["n", "x"], out["masks", "n", "x"], set(out["tag"].tolist()[0])), (want, want[..., 0] != 9, {"t"}))
    assert out.shape == (3, 3)[: 1 + batched]


def test_to_padded_tensor_pads_every_dim_and_absent_rows():
    tree = tdfunc.lazy_stack([freeze({"x": torch.ones(1, 2)}), freeze({"x": torch.ones(2, 1)}), freeze({})])
    out = tree.to_padded_tensor(mask_key="real")
    assert out["x"].tolist() == out["real", "x"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]], [[0, 0], [0, 0]]]


def test_a_list_follows_its_rows_whenever_the_batch_size_comes():
    def unbatched():
        return TensorDict(word=["a", "b"], x=torch.ones(2, 3))

    late = [freeze(unbatched(), [2]), unbatched().auto_batch_size_(1), TensorDict(n=unbatched(), batch_size=2)["n"]]
    assert [tree[1]["word"] for tree in late] == ["b"] * 3
    assert freeze(unbatched().to_dict(), "auto")[1, 2]["word"] == freeze({"word": ["a", "b"]}, "auto")[1]["word"] == "b"


def test_a_column_is_copied_or_viewed_as_the_tensors_beside_it_are():
    for derive in (tdfunc.pack, TensorDict.consolidate, TensorDict.detach, lambda t: t.data, lambda t: t[:], abs):
        source = TensorDict({"x": torch.zeros(2), "word": ["old", "old"]}, [2])
        derived = derive(source)
        source[0] = {"x": 1.0, "word": "new"}
        assert derived["word"][0] == ["old", "new"][int(derived["x"][0])]


def test_bare_wrappers_join_and_convert():
    stacked = torch.stack([NonTensorData({"id": i}) for i in range(2)], dim=0)
    td = TensorDict({"meta": torch.cat([stacked, stacked]), "tag": "t"}, [4])
    td["meta"][1], td["meta"][2:] = "one", ["two", "three"]
    moved = TensorDict({key: value.to("cpu").clone() for key, value in td.items()}, [4])
    assert moved.to_dict() == {"meta": [{"id": 0}, "one", "two", "three"], "tag": "t"}


def test_comparing_a_column_with_a_value_gives_a_mask():
    tree = freeze({"word": ["a", "b", "a"], "x": [0, 1, 2]}, [3])
    assert tree[tree["word"] == "a"]["x"].tolist() == [0, 2] and tree[tree["word"] != "a"]["x"].tolist() == [1]
    assert tree["word"] == ["a", "b", "a"] and tree["word"] != tree[:2]["word"]


def test_equal_arrays_stay_a_constant():
    trees = [freeze({"sizes": NonTensorData(torch.tensor([1, last]))}) for last in (2, 2, 3)]
    assert isinstance(tdfunc.stack(trees[:2])["sizes"], torch.Tensor)
    assert isinstance(tdfunc.stack(trees)["sizes"], NonTensorStack)


def test_a_tree_of_masks_does_not_choose_strings_by_accident():
    tree = freeze({"word": ["a", "b"], "x": [0, 1]}, [2])
    assert tdfunc.where(tree > 0, tree, -tree)["word"].tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="'word'.*mask"):
        tdfunc.where(tree > 0, tree, tree.flip(0))


@pytest.mark.parametrize(
    ("derive", "is_view"),
    [
        (lambda t: t[:2], True),
        (lambda t: t[:, ::2], True),
        (lambda t: t[[0, 0]], False),
        (lambda t: torch.cat([t, t]), False),
    ],
)
def test_ragged_rows_are_copied_or_viewed_as_the_tensors_beside_them_are(uneven, derive, is_view):
    source = tdfunc.lazy_stack([tree.select("x", "id").thaw() for tree in uneven])
    derived = derive(source)
    derived[0].zero_()
    assert derived[1]["x"].all() and (source[0, 2]["x"] == 0).all() == (source[0, 2]["id"] == 0) == is_view


def test_jagged_leaves_stay_combinable_and_a_slice_refuses_writes():
    jagged = torch.nested.as_nested_tensor([torch.ones(n) for n in (1, 2, 3)], layout=torch.jagged)
    td = TensorDict({"a": jagged, "b": jagged * 2}, [3])
    for part in (td.chunk(2)[0], td[[2, 0]], torch.cat([td, td])):
        assert (part["a"] + part["b"]).values().unique().tolist() == [3]
    for write in (lambda: td[:2].zero_(), lambda: td[:2].copy_(td[:2] * 2)):
        with pytest.raises(RuntimeError, match="'a'.*source"):
            write()
    td[:2] = td[:2].clone().zero_()
    assert td["a"].values().tolist() == [0, 0, 0, 1, 1, 1]


def test_strings_and_ragged_rows_can_be_read_under_grad():
    tree = freeze({"x": [1.0, 2.0], "w": ["a", "b"], "r": [torch.ones(1), torch.ones(2)]}, [2])

    def loss(x):
        rows = torch.cat([tree.flip(0), tree[:1].set("w", ["c"])]).at[0].set({"w": "z"})
        assert rows["w"].tolist() == ["z", "a", "c"] and rows[1]["w"] == "a"
        return (x * (rows["w"] == "a")).sum() * rows[0]["r"].sum()

    assert tdfunc.grad(loss)(torch.ones(3)).tolist() == [0, 2, 0]
