"""tensordict's directories and archives, laid out here by hand, and safetensors, with its library as the oracle."""

import json
import pickle
import shutil
import tempfile
import zipfile
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tdfunc
from tdfunc import MemoryMappedTensor, NonTensorData, TensorDict, freeze
from tdfunc.testing import assert_close, trees

X = torch.arange(6.0).reshape(2, 3)


def meta(cls, **fields):
    return {"meta.json": json.dumps({"_type": f"<class '{cls}'>", **fields}).encode()}


def under(name, files):
    return {f"{name}/{path}": content for path, content in files.items()}


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def node(batch, entries, names={}, **fields):  # noqa: B006
    """The files of a node, whose entries are tensors or the files of children. `names` respells keys."""
    files, listed = {}, {}
    for key, entry in entries.items():
        if isinstance(entry, dict):
            listed[key] = {"type": "TensorDict"}
            files |= under(names.get(key, key), entry)
        else:
            listed[key] = {"device": "cpu", "shape": list(entry.shape), "dtype": str(entry.dtype), "is_nested": False}
            files |= {f"{names.get(key, key)}.memmap": raw(entry)} if entry.numel() else {}
    return files | meta("tensordict._td.TensorDict", **listed | {"shape": batch, "device": "cpu"} | fields)


def constant(**fields):
    return meta("tensordict.tensorclass.NonTensorData", **fields)


def rows(data):
    return meta("tensordict.tensorclass.NonTensorStack", data=data, stack_dim=0)


def lazy(members, dim, **fields):
    files = meta("tensordict._lazy.LazyStackedTensorDict", stack_dim=dim, **fields)
    return files | {path: content for i, member in enumerate(members) for path, content in under(i, member).items()}


def as_folder(files, path):
    for name, content in files.items():
        (path / "td" / name).parent.mkdir(parents=True, exist_ok=True)
        (path / "td" / name).write_bytes(content)
    return path / "td"


def as_archive(files, path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path / "td.tdz", "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path / "td.tdz"


def as_compressed(files, path):
    return as_archive(files, path, zipfile.ZIP_DEFLATED)


class Spot(tdfunc.TensorClass):
    x: torch.Tensor
    count: int = 0
    unset: str | None = None


NESTED = {"r": {"shape": [2, 1], "dtype": "torch.float32", "is_nested": True}}
CASES = {
    "tensors": (
        node([], {"x": X, "h": X.bfloat16(), "b": X > 2, "one": X[1, 1], "none": X[:0]}) | {"x.memmap": raw(X) * 2},
        freeze({"x": X, "h": X.bfloat16(), "b": X > 2, "one": X[1, 1], "none": X[:0]}),
    ),
    "children": (
        node([2], {"n": node([2, 3], {"x": X}, _names=["a", "b"]), "e": node([2], {}, _names=["a"])}, _names=["a"]),
        freeze({"n": freeze({"x": X}, [2, 3], names=["a", "b"]), "e": {}}, [2], names=["a"]),
    ),
    "escaped keys": (
        node(
            [],
            {"a b": X, "a%20b": -X, "": X, "..": node([], {})},
            {"a b": "a%20b", "a%20b": "a%2520b", "": "%", "..": "%2E%2E"},
        ),
        freeze({"a b": X, "a%20b": -X, "": X, "..": {}}),
    ),
    "verbatim keys": (node([], {"a b": X, "a%20b": -X}), freeze({"a b": X, "a%20b": -X})),
    "values": (
        node([2], {"c": constant(data=["p", "q"]), "s": rows(["p", "q"]), "lists": rows([[1, 2], [3, 4]])}),
        freeze({"c": NonTensorData(["p", "q"]), "s": ["p", "q"], "lists": tdfunc.column([[1, 2], [3, 4]])}, [2]),
    ),
    "lazy stack": (
        lazy([node([2], {"x": X}), node([2], {"x": -X})], 1, stack_dim_name="k"),
        freeze({"x": torch.stack([X, -X], 1)}, [2, 2], names=[None, "k"]),
    ),
    "ragged stack": (
        lazy([node([], {"x": X}), node([], {"x": X[0], "y": X})], 0),
        tdfunc.lazy_stack([freeze({"x": X}), freeze({"x": X[0], "y": X})]),
    ),
    "nested tensor": (
        node([2], {}, **NESTED) | {"r.memmap": raw(X), "r.shape.memmap": raw(torch.tensor([[2], [4]]))},
        tdfunc.lazy_stack([freeze({"r": part}) for part in X.flatten().split([2, 4])]),
    ),
    "tensorclass": (
        meta("no.such.module.Spot", count=5) | under("_tensordict", node([2], {"x": X, "unset": constant(data=None)})),
        Spot(X, 5, batch_size=[2]),
    ),
}


@pytest.mark.parametrize("lay_out", [as_folder, as_archive, as_compressed])
@pytest.mark.parametrize("case", CASES)
def test_tensordicts_layouts(case, lay_out, tmp_path):
    files, expected = CASES[case]
    assert_close(tdfunc.load(lay_out(files, tmp_path)), expected)


def test_writes_reach_a_directory_and_are_refused_where_they_cannot(tmp_path):
    folder = as_folder(node([2], {"x": X, "s": rows(["p", "q"])}), tmp_path)
    td = TensorDict.load_memmap(folder)
    td[0] = {"x": 7.0}
    assert (folder / "x.memmap").read_bytes() == raw(torch.tensor([7.0, 7, 7, 3, 4, 5]))
    with pytest.raises(RuntimeError, match="read-only"):
        td[0] = {"s": "other"}
    stack = CASES["lazy stack"][0]
    for path in (as_folder(stack, tmp_path / "lazy"), as_archive(stack, tmp_path)):
        with pytest.raises(ValueError, match="Convert it|convert it"):
            tdfunc.load(path, "r+")
    with pytest.raises(tdfunc.StoreError, match='writes cannot reach.*mode="r"'):
        TensorDict.load_memmap(tmp_path / "lazy" / "td")
    assert_close(TensorDict.load_memmap(tmp_path / "lazy" / "td", mode="r"), CASES["lazy stack"][1])


def test_a_directory_is_converted_in_place_and_keeps_its_files(tmp_path):
    folder = as_folder(node([2], {"x": X}), tmp_path)
    tdfunc.save(tdfunc.load(folder)[1:], folder)
    assert_close(tdfunc.load(folder)["x"], X[1:])
    assert (folder / "x.memmap").read_bytes() == raw(X)


@pytest.mark.parametrize("lay_out", [as_folder, as_archive])
@pytest.mark.parametrize(
    "entry, expected",
    [
        (constant() | {"other.pickle": pickle.dumps({"data": Fraction(1, 3)})}, Fraction(1, 3)),
        (rows("pickle.pkl") | {"pickle.pkl": pickle.dumps([{1}, {2}])}, [{1}, {2}]),
    ],
)
def test_pickles_need_permission(entry, expected, lay_out, tmp_path):
    path = lay_out(node([2], {"o": entry}), tmp_path)
    for load in (tdfunc.load, TensorDict.load_memmap):
        with pytest.raises(ValueError, match="is a pickle.*allow_pickle=True"):
            load(path)
        assert load(path, allow_pickle=True)["o"] == expected


def test_a_key_that_tensordict_lost_is_reported(tmp_path):
    folder = as_folder(node([2], {"shape": X, "x": X}), tmp_path)
    with pytest.raises(tdfunc.StoreError, match="the key 'shape'.*To open the rest, move .*shape.memmap"):
        tdfunc.load(folder)
    (folder / "shape.memmap").unlink()
    assert_close(tdfunc.load(folder), freeze({"x": X}, [2]))


def without(files, name):
    return {path: content for path, content in files.items() if path != name}


def nested_deeply(levels):
    return node([], {"k": nested_deeply(levels - 1)} if levels else {})


@pytest.mark.parametrize("lay_out", [as_folder, as_archive])
@pytest.mark.parametrize(
    "files, message",
    [
        (node([2], {"x": X}) | {"x.memmap": raw(X)[:-1]}, "x.memmap is damaged: it has 23 bytes"),
        (without(node([2], {"x": X}), "x.memmap"), "x.memmap"),
        (node([3], {"x": X}), "meta.json is damaged: at 'x'"),
        (node([2], {"s": rows(["p"])}), "s/meta.json is damaged"),
        (node([2], {}, _format_version=2), "format 2, not 1"),
        (node([2], {"../x": X}), r"\.\.%2Fx.memmap"),
        (without(lazy([node([], {})] * 3, 0), "1/meta.json"), "member 1 of the lazy stack"),
        (meta("tensordict.new.Kind"), "describes a Kind"),
        (nested_deeply(100), "limit of 100 levels"),
    ],
)
def test_damage_is_named(files, message, lay_out, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tdfunc.load(lay_out(files, tmp_path))


@pytest.mark.parametrize("name", ["n", "n/x.memmap", "n/meta.json"])
def test_a_link_out_of_a_directory_is_refused(name, tmp_path):
    folder = as_folder(node([2], {"n": node([2], {"x": X})}), tmp_path)
    (folder / name).symlink_to((folder / name).rename(tmp_path / "outside"))
    with pytest.raises(ValueError, match=f"{name} is a link"):
        tdfunc.load(folder)


def test_safetensors_from_the_library_are_mapped(tmp_path):
    dtypes = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn float8_e5m2"
    tensors = {f"layer.{name}": X.to(getattr(torch, name)) for name in dtypes.split()} | {
        "one": X[0, 1].clone(),
        "": X[:0],
    }
    safetensors.torch.save_file(tensors, tmp_path / "m.safetensors", {"any": "thing"})
    tree = tdfunc.load(tmp_path / "m.safetensors")
    assert_close(tree, freeze(tensors), rtol=0, atol=0)
    assert all(isinstance(leaf, MemoryMappedTensor) for leaf in tree.values())


@given(tree=trees(kinds=("tensor", "constant"), names=True))
def test_an_export_is_flat_for_the_library_and_whole_for_us(tree):
    with tempfile.TemporaryDirectory() as folder:
        tdfunc.export(tree, path := f"{folder}/t.safetensors")
        flat = {key: leaf for key, leaf in tree.flatten_keys().items() if isinstance(leaf, torch.Tensor)}
        assert_close(safetensors.torch.load_file(path), flat)
        assert_close(tdfunc.load(path), tree)


def test_an_export_takes_views_and_refuses_what_it_cannot_hold(tmp_path):
    path, tree = tmp_path / "t.safetensors", freeze({"a": X, "tied": X, "row": X[1], "turned": X.T})
    tdfunc.export(tree, path)
    tdfunc.export(tdfunc.load(path), path)
    for bad in ({"s": tdfunc.column(["p"])}, {"s": X.cdouble()}, {"n.s": X, "n": {"s": X}}):
        with pytest.raises((TypeError, ValueError), match="at .*'s'"):
            tdfunc.export(bad, path)
    assert_close(tdfunc.load(path), tree)
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_that_another_tool_extended_shows_every_tensor(tmp_path):
    tdfunc.export({"n": {"x": X}}, path := tmp_path / "t.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        kept = file.metadata()
    safetensors.torch.save_file({"n.x": X, "new": -X}, path, kept)
    assert_close(tdfunc.load(path), freeze({"n.x": X, "new": -X}))


def damage(data, content):
    at = data.draw(st.integers(0, len(content) - 1))
    junk = st.binary(min_size=1, max_size=1) | st.sampled_from([b"0", b"9", b"-", b"[", b'"'])
    return content[:at] + (data.draw(junk) + content[at + 1 :] if data.draw(st.integers(0, 4)) < 4 else b"")


@pytest.mark.filterwarnings("ignore:the store holds a tensorclass")
@settings(max_examples=max(200, settings().max_examples))
@given(data=st.data())
def test_any_damage_gives_a_valid_tree_or_names_a_file(tmp_path_factory, data):
    root, (files, _) = tmp_path_factory.mktemp("damaged"), CASES[data.draw(st.sampled_from(list(CASES)))]
    lay_out = data.draw(st.sampled_from([as_folder, as_archive, as_compressed, None]))
    if lay_out is None:
        tdfunc.export(freeze({"x": X, "n": {"y": -X, "c": "p"}}, [2]), path := root / "t.safetensors")
    else:
        path = lay_out(files, root)
    victim = path / data.draw(st.sampled_from(sorted(files))) if path.is_dir() else path
    victim.write_bytes(damage(data, victim.read_bytes()))
    try:
        tree = tdfunc.load(path)
    except (ValueError, FileNotFoundError) as error:
        assert str(path) in str(error)
    else:
        freeze(tree, tree.batch_size, names=tree.names)  # which checks it anew
    shutil.rmtree(root)
