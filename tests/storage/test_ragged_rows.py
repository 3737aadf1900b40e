"""Ragged rows in one buffer, against a plain list of tensors."""

import io
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import tdfunc
from tdfunc import TensorDict, freeze, ragged
from tdfunc.testing import assert_close, indices

LENGTHS = st.lists(st.sampled_from([0, 1, 2, 3, 70]), min_size=1, max_size=6)
DTYPES = [torch.int32, torch.uint16, torch.uint64, torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2]


def rows_of(lengths, dtype=torch.int64, features=()):
    return [torch.randint(1, 99, (n, *features)).to(dtype) for n in lengths]


def tree_of(rows):
    return freeze({"r": ragged(rows), "i": torch.arange(len(rows))}, [len(rows)])


def holds(tree, rows):
    flat = tree.reshape(-1) if tree.ndim else tree[None]
    assert_close([row["r"] for row in flat], [rows[i] for i in flat["i"]], rtol=0, atol=0)


@given(lengths=LENGTHS, dtype=st.sampled_from(DTYPES), features=st.sampled_from([(), (2,)]), data=st.data())
def test_rows_follow_indexing_joining_and_pickling(lengths, dtype, features, data):
    rows = rows_of(lengths, dtype, features)
    tree = tree_of(rows)
    part = tree[data.draw(indices(tree.batch_size))]
    joined = [tdfunc.cat([tree.flip(0), tree[1:], tree_of(rows)]), tdfunc.stack([tree.clone(), tree], 1)]
    torch.save(part, file := io.BytesIO())
    for out in (part, torch.load(io.BytesIO(file.getvalue())), *joined):
        holds(out, rows)
        if out.ndim:
            assert out["r"].lengths().tolist() == torch.tensor(lengths)[out["i"]].tolist()
            assert out["r"].shape == (*out.shape, -1, *features) and out["r"].dtype == dtype


@given(lengths=LENGTHS, dtype=st.sampled_from(DTYPES), side=st.sampled_from(["left", "right"]), flat=st.booleans())
def test_padding_follows_torch(lengths, dtype, side, flat):
    rows = rows_of(lengths, features=(2,))
    typed = [row.to(dtype) for row in rows]
    tree = tree_of(typed) if flat else tdfunc.lazy_stack([{"r": row} for row in typed])
    out, want = tree.to_padded_tensor(0, "real", side), pad_sequence(rows, True, 0, side)
    assert_close(out["r"], want.to(dtype), rtol=0, atol=0)
    assert_close(out["real", "r"], want != 0)


def python_calls(fn):
    calls = []
    sys.setprofile(lambda frame, event, arg: calls.append(event))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    "act",
    [
        lambda tree: tree[torch.arange(len(tree)).flip(0)],
        lambda tree: tdfunc.cat([tree, tree.clone()[::2]]),
        lambda tree: tree.to_padded_tensor(0, "real"),
        lambda tree: pickle.loads(pickle.dumps(tree[1:])),
        lambda tree: (tree["r"].lengths(), tree.float()),
    ],
)
@pytest.mark.parametrize("length", [3, 50])
def test_no_python_call_is_made_for_each_row(act, length):
    tree = tree_of(rows_of([length, 1] * 5000))
    act(tree)
    assert python_calls(lambda: act(tree)) < 5000


def test_rows_may_be_lists_arrays_or_tensors():
    for rows in (
        [[1, 2], [], [3]],
        [np.array([1, 2]), np.array([]), np.array([3], ">i8")],
        [torch.tensor([1, 2]), [], (3,)],
    ):
        leaf = ragged(iter(rows))
        assert leaf.dtype == torch.int64 and [row.tolist() for row in leaf] == [[1, 2], [], [3]]
    assert ragged([[0.1]]).dtype == torch.float32 and ragged([[0.1]], torch.float64)[0].item() == 0.1
    assert ragged([], torch.int8).shape == (0, -1) and ragged(torch.ones(2, 3)).shape == (2, -1)


@pytest.mark.parametrize(
    "rows, dtype, message",
    [
        ([[70_000]], torch.uint16, "do not fit"),
        ([[-1]], torch.uint64, "do not fit"),
        ([[0.5]], torch.int64, "do not fit"),
        (["ab", "c"], None, "tdfunc.column"),
        ([1, 2], None, "each row is a list"),
        ([torch.ones(1, 2), torch.ones(1, 3)], None, "lazy_stack"),
    ],
)
def test_rows_that_do_not_fit_are_refused(rows, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ragged(rows, dtype)


def test_gradients_reach_the_rows():
    rows = [torch.ones(n, requires_grad=True) for n in (60, 90)]
    (tree_of(rows)[[1, 1, 0]].to_padded_tensor()["r"] * 2).sum().backward()
    assert [row.grad.unique().tolist() for row in rows] == [[2], [4]]


def test_rows_can_be_written_and_computed_with():
    rows = rows_of([2, 0, 3])
    td = tree_of(rows).thaw()
    td[1] = {"r": torch.tensor([7, 7])}
    td[2:][0]["r"].add_(1)
    rows = [rows[0], torch.tensor([7, 7]), rows[2] + 1]
    for out in (td, td[[2, 0]], tdfunc.cat([td, td]), pickle.loads(pickle.dumps(td))):
        holds(out, rows)
    assert (td * 2)[1]["r"].tolist() == [14, 14] and td["r"].lengths().tolist() == [2, 2, 3]


@pytest.mark.parametrize(
    "view",
    [
        lambda td: td[0, :, :2],
        lambda td: td[1].permute(1, 0)[::2],
        lambda td: td.permute(2, 1, 0)[1:, :, 0],
        lambda td: td.reshape(2, 6)[1, 1:5],
        lambda td: td[0, 1, 2],
        lambda td: td.detach(),
        lambda td: td.data[1:],
    ],
)
@pytest.mark.parametrize("contiguous", [True, False])
def test_a_write_through_a_view_lands_whole_or_raises(view, contiguous):
    def member(k):
        r = torch.zeros(2, 3, k) if contiguous else torch.zeros(3, 2, k).transpose(0, 1)
        return TensorDict(x=torch.zeros(2, 3), r=r, batch_size=[2, 3])

    td = tdfunc.lazy_stack([member(1), member(2)])
    try:
        view(td).add_(1)
    except RuntimeError:
        assert not contiguous and not td["x"].any()
    else:
        assert td["x"].any()
    assert_close(td.amax("feature")["r"], td["x"])


def test_padding_values_and_empty_rows_are_not_rounded():
    big = 2**53 + 1
    rows = [freeze({"ids": ids, "xy": [[i, i] for i in ids]}) for ids in ([], [big, 2], [7])]
    sized = [freeze(row, row["ids"].shape) for row in rows]
    padded = [tdfunc.pad_sequence(trees, padding_value=big) for trees in (rows, sized)]
    for out in (*padded, tdfunc.lazy_stack(rows).to_padded_tensor(big)):
        assert out["ids"].tolist() == out["xy"][..., 1].tolist() == [[big, big], [big, 2], [7, big]]
    assert tdfunc.pad(sized[2], [0, 1], big)["ids"].tolist() == [7, big]


@pytest.mark.parametrize("ids", [[[1, 2], [3]], [[1, 2], [3, 4]]])
@pytest.mark.parametrize("batch", [[], [2]])
def test_a_tokenizers_lists_are_padded_and_always_get_a_mask(ids, batch):
    out = freeze({"ids": ids, "words": [["a"], []]}, batch).to_padded_tensor(0, "real")
    assert_close(out["ids"], pad_sequence(list(map(torch.tensor, ids)), True))
    assert_close(out["real"].to_dict(), {"ids": out["ids"] != 0})


def test_a_default_device_leaves_ragged_rows_alone():
    rows = rows_of([2, 0, 70])
    for tree in (tree_of(rows), tdfunc.lazy_stack(list(tree_of(rows)))):
        with torch.device("meta"):
            out, sizes = tdfunc.cat([tree, tree.clone()]).flip(0), tree["r"].lengths()
            padded = out.to_padded_tensor(0, "real")
        holds(out, rows)
        assert sizes.tolist() == [2, 0, 70] and padded["real", "r"].sum() == 144


def test_rows_follow_their_trees_device():
    rows = rows_of([2, 0, 70])
    for tree in (tree_of(rows), tdfunc.lazy_stack(list(tree_of(rows)))):
        moved = freeze({"child": tree.select("r")}, [3], device="meta")[[2, 0]]
        assert moved["child", "r"].device.type == "meta" and moved[0]["child", "r"].is_meta
        assert moved.to_padded_tensor(0, "real")["real", "child", "r"].is_meta


def test_many_separate_rows_reach_a_forkserver_worker():
    rows = rows_of([1 + i % 7 for i in range(300)])
    tree = freeze({"r": rows, "i": torch.arange(300)}, [300])
    holds(tdfunc.cat(list(DataLoader(tree, 100, num_workers=1, multiprocessing_context="forkserver"))), rows)


def test_even_and_uneven_lists_join():
    even, uneven = freeze({"ids": [[1, 2], [3, 4]]}, [2]), freeze({"ids": [[5], []]}, [2])
    joined = tdfunc.cat([even, uneven, freeze({"ids": ragged([[6]])}, [1])])
    assert [row.tolist() for row in joined["ids"]] == [[1, 2], [3, 4], [5], [], [6]]
    assert tdfunc.cat([freeze({"ids": [[], []]}, [2]), uneven])["ids"].dtype == torch.int64
    with pytest.raises(ValueError, match="'ids'"):
        tdfunc.cat([even, freeze({"ids": ["a"]}, [1])])


def test_equal_strings_make_a_column_in_pad_sequence():
    out = tdfunc.pad_sequence([freeze({"x": torch.ones(n), "label": "cat", "unset": None}) for n in (1, 2)])
    assert out["label"].tolist() == ["cat", "cat"] and out["unset"] is None
