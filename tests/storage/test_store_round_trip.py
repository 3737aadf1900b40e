"""What is saved comes back, and what cannot come back is refused."""

import collections
import enum
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tdfunc
from tdfunc import NonTensorData, TensorDict, freeze
from tdfunc.storage import arrays, descriptions
from tdfunc.testing import assert_close, indices, trees

KINDS = ("tensor", "constant", "column", "ragged")
DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}, key=str)
TEXT = st.text(st.characters() | st.sampled_from("\ud83d\ude00/.\0"), max_size=4)
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=3)
VALUES = st.recursive(
    ATOMS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=5,
)


def reloaded(tree, **options):
    with tempfile.TemporaryDirectory() as folder:
        tdfunc.save(tree, folder)
        return tdfunc.load(folder, **options)


@given(tree=trees(kinds=KINDS, names=True), data=st.data())
def test_any_tree_comes_back_and_indexes_as_before(tree, data):
    back, index = reloaded(tree), data.draw(indices(tree.batch_size))
    assert_close(back, tree, rtol=0, atol=0)
    assert list(back.keys(True)) == list(tree.keys(True))
    assert_close(back[index], tree[index])
    assert_close(reloaded(back[index]), tree[index])


@given(tree=trees(kinds=KINDS, names=True, cls=TensorDict))
def test_any_tree_goes_into_a_temporary_store(tree):
    assert_close(tree.memmap(), tree)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_and_numpy_reads_them(dtype, tmp_path):
    bits = torch.randint(2 if dtype == torch.bool else 256, (3, 2 * dtype.itemsize), dtype=torch.uint8)
    leaf = bits.view(dtype)
    tdfunc.save({"x": leaf, "turned": leaf.T, "one": leaf[1, 1], "none": leaf[:0]}, tmp_path)
    back = tdfunc.load(tmp_path)
    assert back.dtype == dtype and back["one"].shape == () and back["none"].shape == (0, 2)
    assert torch.equal(back["x"].view(torch.uint8), bits)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    turned = np.load(tmp_path / manifest["generation"] / manifest["tree"]["entries"]["turned"]["file"])
    assert turned.shape == (2, 3) and turned.T.tobytes() == bits.numpy().tobytes()


@pytest.mark.parametrize("piece", [1, 24, 100])
def test_views_are_written_piece_by_piece(piece, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", piece)
    monkeypatch.setattr("tdfunc.storage.encode._ROWS_AT_ONCE", 2)
    z = torch.randn(3, 4, 5, dtype=torch.complex64)
    views = {"conj": z.conj(), "neg": z.conj().imag, "wide": z[:, :1].expand(3, 7, 5), "gaps": z.mT[:, ::2]}
    tree = freeze(views | {"grad": torch.ones(3, requires_grad=True) * 2, "s": ["", "bé", "c"]}, [3])
    assert_close(reloaded(tree), tree)


@given(entries=st.dictionaries(TEXT, VALUES, max_size=3))
def test_keys_and_values_keep_their_types(entries):
    constants = reloaded({key: NonTensorData(value) for key, value in entries.items()})
    assert repr([(key, constants[key]) for key in constants.keys()]) == repr(list(entries.items()))
    for values in (list(entries), list(entries.values())):
        assert repr(reloaded({"c": tdfunc.column(values)})["c"].tolist()) == repr(values)


def test_keys_stay_out_of_file_names(tmp_path):
    tdfunc.save({"../secret": torch.ones(1), "secret": {"secret": torch.ones(1)}}, tmp_path / "store")
    assert [p.name for p in tmp_path.iterdir()] == ["store"]
    assert not list(tmp_path.rglob("*secret*"))


def test_a_slice_of_a_column_stores_only_its_own_strings(tmp_path):
    tdfunc.save(freeze({"s": ["public", "private"]}, [2])[:1], tmp_path)
    assert not any(b"private" in file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file())


def test_lazy_stacks_keep_absent_rows_and_dense_members():
    members = [
        freeze({"x": torch.randn(2, 3), "child": {"y": torch.ones(2), "s": ["a", "b"]}}, [2]),
        freeze({"x": torch.arange(2), "only": "here"}, [2]),
        freeze({"x": torch.randn(2, 5)}, [2]),
    ]
    back = reloaded(tdfunc.lazy_stack(members, 1))
    for i, member in enumerate(members):
        assert_close(back[:, i], member)


def test_many_ragged_rows_take_a_few_files(tmp_path):
    rows = [freeze({"x": torch.arange(i % 7)} | ({"odd": torch.ones(1)} if i % 2 else {})) for i in range(300)]
    tdfunc.save(tdfunc.lazy_stack(rows), tmp_path)
    assert len(list(tmp_path.rglob("*.npy"))) == 8
    assert_close(list(tdfunc.load(tmp_path)), rows)


def test_jagged_tensors_stay_jagged_and_still_combine():
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    holes = torch.nested.narrow(torch.randn(2, 5, 3), 1, torch.tensor([1, 0]), torch.tensor([2, 3]), torch.jagged)
    tree = freeze({"x": x, "twice": x * 2, "holes": holes, "turned": x.transpose(1, 2)}, [2])
    back = reloaded(tree)
    assert_close(back, tree)
    assert_close(back["x"] + back["twice"], x * 3)
    assert back["x"].to_padded_tensor(0).shape == (2, 4, 3)


def test_a_packed_tree_is_stored_as_its_leaves():
    tree = freeze({"a": torch.randn(3, 2), "n": {"b": torch.randn(3)}}, [3])
    assert_close(reloaded(tdfunc.pack(tree)), tree)


def endless():
    value = []
    value.append(value)
    return NonTensorData(value)


@pytest.mark.parametrize(
    "leaf",
    [
        lambda: Fraction(1, 3),
        lambda: enum.IntEnum("Level", "low").low,
        lambda: NonTensorData({"deep": [object()]}),
        lambda: tdfunc.column(["fine", {1}]),
        endless,
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_key_before_any_write(leaf, tmp_path):
    with pytest.raises((TypeError, ValueError), match=r"at \('n', 'bad'\)"):
        tdfunc.save(freeze({"good": torch.ones(2), "n": {"bad": leaf()}}, [2]), tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_save_refuses_what_load_would(tmp_path, monkeypatch):
    td = TensorDict({"child": {}}, [2])
    td["child"].batch_size = [3]
    with pytest.raises(RuntimeError, match="'child'"):
        tdfunc.save(td, tmp_path)
    monkeypatch.setattr(descriptions, "MAX_MANIFEST_BYTES", 1000)
    with pytest.raises(ValueError, match="limit is 1000"):
        tdfunc.save({"s": "x" * 1000}, tmp_path)
    with pytest.raises(ValueError, match="limit of 62"):
        tdfunc.save({"s": NonTensorData([[]] * 62)}, tmp_path)
    assert reloaded({"s": '\\"[' * 70})["s"] == '\\"[' * 70
    monkeypatch.setattr(descriptions, "MAX_FILES", 1)
    with pytest.raises(ValueError, match="at most 1 arrays"):
        tdfunc.save({"a": 1, "b": 2}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_deepest_tree_and_value_come_back():
    value = 1
    for _ in range(32):
        value = {"k": value}
    assert reloaded({("k",) * 100: NonTensorData(value)})[("k",) * 100] == value


def test_a_store_can_be_copied_and_moved(tmp_path):
    tree = freeze({"x": torch.arange(3), "s": ["a", "b", "c"]}, [3])
    tdfunc.save(tree, str(tmp_path / "deep" / "a"))
    shutil.copytree(tmp_path / "deep" / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "deep")
    opened = tdfunc.load(tmp_path / "b", "r+")
    os.rename(tmp_path / "b", tmp_path / "c")
    opened[0] = {"x": 7}
    assert_close(tdfunc.load(tmp_path / "c"), tree.set("x", torch.tensor([7, 1, 2])))


def test_progress_counts_the_bytes(tmp_path, capsys):
    tdfunc.save({"x": torch.ones(500, dtype=torch.uint8)}, tmp_path, progress=True)
    assert "500/500" in capsys.readouterr().err


class Inner(tdfunc.TensorClass, frozen=True):
    y: torch.Tensor


class Outer(tdfunc.TensorClass):
    x: torch.Tensor
    inner: Inner
    count: int = 3
    unset: torch.Tensor | None = None


def outer():
    return Outer(torch.randn(2), Inner(torch.randn(2, 3), batch_size=[2, 3]), batch_size=[2])


def test_tensorclasses_come_back_frozen_or_writable(tmp_path):
    record = outer()
    assert_close(record.memmap(tmp_path), record)
    assert_close(tdfunc.load(tmp_path), record)
    with pytest.raises(AttributeError, match="frozen"):
        tdfunc.load(tmp_path).x = torch.ones(2)
    Outer.load_memmap(tmp_path)[0] = {"x": 9.0}
    assert TensorDict.load_memmap(tmp_path).x[0] == 9
    assert type(tdfunc.allocate(None, record[0], 5)) is Outer


def test_cls_chooses_the_type():
    assert type(reloaded(outer(), cls=TensorDict)) is TensorDict
    assert type(reloaded({"y": torch.ones(2)}, cls=Inner)) is Inner
    with pytest.raises(ValueError, match=r"\['x', .* which Inner lacks"):
        reloaded(outer(), cls=Inner)
    with pytest.raises(TypeError, match="cls is"):
        reloaded(outer(), cls=dict)


def test_a_class_from_main_is_found_by_name_and_fields(tmp_path):
    script = "import sys, tdfunc\nclass Photo(tdfunc.TensorClass):\n x: int\ntdfunc.save(Photo(1), sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)

    def define(module, field):
        return type("Photo", (tdfunc.TensorClass,), {"__annotations__": {field: torch.Tensor}, "__module__": module})

    define("other_fields", "y")
    assert_close(tdfunc.load(tmp_path), freeze({"x": 1}))
    define("notebook", "x")
    again = define("notebook", "x")
    assert type(tdfunc.load(tmp_path)) is again
    rival = define("elsewhere", "x")
    with pytest.raises(tdfunc.StoreError, match="cls="):
        tdfunc.load(tmp_path)
    assert type(rival(1).memmap()) is rival


class Version1(tdfunc.TensorClass):
    x: torch.Tensor
    note: str


def version_1_tree():
    """What `version1/` holds. That folder is never written again: every release must open it as it is."""
    rows = [{"r": torch.ones(2, 2), "c": {"k": 1}}, {"r": torch.arange(3)}, {"r": torch.zeros(1, 2)}]
    return freeze(
        {
            "float": torch.arange(6.0).reshape(3, 2),
            "a/b é": torch.tensor([0.5, -1, 2], dtype=torch.bfloat16),
            "empty": torch.zeros(3, 0, dtype=torch.bool),
            "constant": NonTensorData({"t": (1, 2.5), 3: [None, True, b"\xff", float("inf")]}),
            "words": ["", "日本", "c"],
            "objects": tdfunc.column([None, [1], {"k": "v"}]),
            "finer": freeze({"x": torch.arange(6, dtype=torch.int16).reshape(3, 2)}, [3, 2], names=["row", "time"]),
            "record": Version1(torch.tensor([1j, 2, 3]), "hello", batch_size=[3]),
            "ragged": tdfunc.lazy_stack([freeze(row) for row in rows]),
            "jagged": torch.nested.nested_tensor([torch.ones(n) * n for n in (1, 3, 2)], layout=torch.jagged),
        },
        [3],
        names=["row"],
    )


def test_a_version_1_store_opens():
    found, expected = tdfunc.load(pathlib.Path(__file__).with_name("version1")), version_1_tree()
    assert_close(found, expected, rtol=0, atol=0)
    assert list(found.keys(True)) == list(expected.keys(True))


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_any_pytree_comes_back_with_its_structure(tmp_path, mode):
    x, params = torch.arange(2.0), tdfunc.freeze({"w": torch.ones(2, 3)}, [2])
    tdfunc.save((params, [params, 0.1], None, "adam"), tmp_path / "s")
    first, (second, rate), *rest = loaded = tdfunc.load(tmp_path / "s", mode)
    assert (type(loaded), type(loaded[1]), rate.item(), rest) == (tuple, list, 0.1, [None, "adam"])
    assert_close([first, second], [params, params])
    for value in ([x, x + 1], (x,), x):
        tdfunc.save(value, tmp_path / "s")
        loaded = tdfunc.load(tmp_path / "s", mode)
        assert type(loaded) is type(value)
        assert_close(loaded, value)
    loaded += 1
    assert_close(tdfunc.load(tmp_path / "s"), x + (mode == "r+"))


def test_lists_inside_a_saved_tuple_are_not_stacked(tmp_path):
    x = torch.arange(2.0)
    tdfunc.save(([[x, x + 1], collections.deque([x])], {"layers": [x, x]}), tmp_path)
    nested, named = tdfunc.load(tmp_path)
    assert [type(part) for part in (nested[0], nested[1], named["layers"])] == [list, tuple, list]
    assert_close(nested, [[x, x + 1], (x,)])
    with pytest.raises(TypeError, match="besides its tensors"):
        tdfunc.save((torch.distributions.Normal(x, 1.0),), tmp_path)


def test_one_of_torchs_optimizers_resumes_from_a_store(tmp_path):
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    first, second = torch.optim.Adam(weights[:1], lr=0.1), torch.optim.Adam(weights[1:])
    weights[0].grad = weights[1].grad = torch.tensor([1.0, -2.0])
    first.step()
    weights[1].data.copy_(weights[0])
    tdfunc.save({"optimizer": first.state_dict()}, tmp_path)
    second.load_state_dict(tdfunc.load(tmp_path).to_dict()["optimizer"])
    weights[0].grad = weights[1].grad = torch.tensor([-3.0, 1.0])
    first.step(), second.step()
    assert torch.equal(*weights)


@pytest.mark.parametrize("name", ["t.csv", "t.JSONL", "t.npy", "t.pkl"])
def test_a_store_does_not_take_the_name_of_a_file(tmp_path, name):
    with pytest.raises(ValueError, match="export"):
        tdfunc.save({"x": torch.ones(1)}, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_integer_keys_at_the_top_come_back(tmp_path):
    numbered = {3: torch.ones(1), 0: torch.zeros(1)}
    torch.save(numbered, tmp_path / "a.pt")
    tdfunc.save(numbered, tmp_path / "a")
    for tree in map(tdfunc.load, (tmp_path / "a.pt", tmp_path / "a")):
        assert tree.to_dict() == numbered and tree["3"] == 1
