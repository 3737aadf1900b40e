"""Exports, other programs' files, and the faults that all single files are open to."""

import codecs
import datetime
import fractions
import json
import os
import resource
import shutil
import tempfile
import threading

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet
from store_tools import documents, in_child, killed_at
from test_foreign_formats import X, as_archive, node
from test_store_round_trip import KINDS, VALUES, outer

import tdfunc
from tdfunc import MemoryMappedTensor, NonTensorData, freeze
from tdfunc.storage.formats import safetensors as our_safetensors
from tdfunc.storage.mapped_tensor import OpenFile
from tdfunc.testing import assert_close, trees

TABLES = [".parquet", ".h5", ".npz"]


def exported(tree, suffix):
    with tempfile.TemporaryDirectory() as folder:
        tdfunc.export(tree, path := f"{folder}/t{suffix}")
        return tdfunc.load(path)


@pytest.mark.parametrize("suffix", TABLES)
@given(tree=trees(kinds=KINDS, min_batch_dims=1, min_side=1, names=True))
def test_any_export_comes_back(suffix, tree):
    assert_close(back := exported(tree, suffix), tree, rtol=0, atol=0)
    assert list(back.keys(True)) == list(tree.keys(True))


@pytest.mark.parametrize("suffix", TABLES)
@settings(max_examples=settings().max_examples // 2)
@given(values=st.lists(VALUES, min_size=1, max_size=3) | st.lists(st.lists(st.integers(0, 9)), min_size=1))
def test_python_values_keep_their_types(suffix, values):
    back = exported(freeze({"c": tdfunc.column(values), "k": NonTensorData(values[0])}, [len(values)]), suffix)
    assert repr((back["c"].tolist(), back["k"])) == repr((values, values[0]))


@pytest.mark.parametrize("suffix", TABLES)
def test_what_the_format_lacks_comes_back_too(suffix):
    odd = {key: X for key in ("a/b", "a%2Fb", "", "..", "file", "__tdfunc__")}
    jagged = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    more = {"half": X.bfloat16(), "eight": X.to(torch.float8_e4m3fn), "layers": (X, [{"w": X}]), "none": {}}
    tree = freeze(odd | more | {"record": outer(), "jagged": jagged}, [2])
    for rows in (tree, tree.exclude("jagged")[:0], documents([])):
        assert_close(exported(rows, suffix), rows, rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_a_tree_without_rows_is_exported_where_the_format_has_none(suffix):
    assert_close(exported(documents([3])[0], suffix), documents([3])[0])
    with pytest.raises(ValueError, match="no batch dim"):
        exported(documents([3])[0], ".parquet")


@pytest.mark.parametrize("suffix", ["", ".safetensors", ".h5", ".npz"])
def test_unbatched_tensors_and_metadata_keep_their_kinds(suffix, tmp_path):
    tree = freeze({"x": X, "table": tdfunc.UnbatchedTensor(X.T), "unit": tdfunc.MetaData("m")}, [2])
    (tdfunc.export if suffix else tdfunc.save)(tree, path := tmp_path / f"t{suffix}")
    if not suffix:
        with tdfunc.writer(path, "open") as out:
            out.append(tree)
            with pytest.raises(ValueError, match="at 'table'.*the same"):
                out.append(tree + 1)
        with pytest.raises(TypeError, match="at 'table'"):
            tdfunc.export(tree, tmp_path / "t.parquet")
    back = tdfunc.load(path)[-2:]
    assert_close(back + 1, tree + 1)
    assert tdfunc.pad_sequence([back.clone(), tree])["unit"] == "m"


def test_other_readers_see_plain_data(tmp_path):
    for suffix in TABLES:
        tdfunc.export(documents([1, 2]), tmp_path / f"t{suffix}")
    assert parquet.read_table(tmp_path / "t.parquet").to_pylist()[1] == {
        "n": 2,
        "ids": [2, 2],
        "meta": {"title": "é 2", "split": "train"},
    }
    with h5py.File(tmp_path / "t.h5") as file, np.load(tmp_path / "t.npz") as archive:
        assert list(file["meta/title"].asstr()) == list(archive["meta/title"]) == ["é 1", "é 2"]
        assert list(file["ids/offsets"]) == list(archive["ids/offsets"]) == [0, 1, 3]


def test_changes_by_other_tools_are_kept(tmp_path):
    tdfunc.export(documents(range(3)).flatten_keys(), path := tmp_path / "t.parquet")
    table = parquet.read_table(path).slice(1).drop_columns("n").append_column("new", [[7, 8]])
    parquet.write_table(table.set_column(2, "meta.split", [["train", "test"]]), path)
    expected = documents([1, 2]).exclude("n").update({"new": [7, 8], ("meta", "split"): ["train", "test"]})
    assert_close(tdfunc.load(path), expected.flatten_keys())
    tdfunc.export(documents(range(3)), path := tmp_path / "t.h5")
    with h5py.File(path, "a") as file:
        file["short"] = [1]
    with pytest.raises(tdfunc.StoreError, match="has changed.*at 'short'.*remove the entry"):
        tdfunc.load(path)


def test_arrow_files_streams_and_folders_of_parquet(tmp_path):
    table = documents(range(5)).exclude(("meta", "split")).to_arrow()
    feather.write_feather(table, tmp_path / "file.arrow", compression="zstd", chunksize=2)
    with pa.ipc.new_stream(tmp_path / "stream.ARROW", table.schema) as stream:
        stream.write_table(table)
    (tmp_path / "parts.parquet").mkdir()
    for i in (0, 3):
        parquet.write_table(table.slice(i, 3), tmp_path / "parts.parquet" / f"{i}.parquet")
    for name in ("file.arrow", "stream.ARROW", "parts.parquet"):
        assert tdfunc.load(tmp_path / name).to_arrow().equals(table)


def test_a_folder_as_spark_writes_it(tmp_path):
    parts = {
        "year=2025/part-0.snappy.parquet": {"x": pa.array([0.5], "float32"), "n": pa.array([1], "int32")},
        "year=2026/part-0.snappy.parquet": {"n": [2**60 + 1], "x": [0.1], "new": [True]},
        "year=__HIVE_DEFAULT_PARTITION__/part-0.snappy.parquet": {"x": [2.0], "n": [None]},
    }
    for name, columns in parts.items():
        (tmp_path / name).parent.mkdir()
        parquet.write_table(pa.table(columns), tmp_path / name)
        (tmp_path / name).with_name(".part-0.snappy.parquet.crc").write_bytes(b"crc")
    (tmp_path / "_SUCCESS").touch()
    expected = {"x": [0.5, 0.1, 2], "n": [1, 2**60 + 1, None], "new": [None, True, None], "year": [2025, 2026, None]}
    assert tdfunc.load(tmp_path).to_arrow().to_pydict() == expected
    for misfit in ({"n": [0.5]}, {"n": ["text"]}):
        parquet.write_table(pa.table(misfit), tmp_path / "year=2025/part-1.parquet")
        with pytest.raises(tdfunc.StoreError, match="do not fit one table"):
            tdfunc.load(tmp_path)


def test_int96_times_are_exact_or_refused(tmp_path):
    def loaded(columns):
        parquet.write_table(pa.table(columns), tmp_path / "t.parquet", flavor="spark", store_schema=False)
        return tdfunc.load(tmp_path / "t.parquet").to_arrow().to_pydict()

    never, fine = datetime.datetime(9999, 12, 31, 1, 2, 3, 4), pd.Timestamp(-1001)
    columns = {"never": [never, None], "inner": [{"at": never}, {"at": datetime.datetime(1, 1, 2)}]}
    assert loaded(columns | {"fine": pd.Series([fine, fine])}) == columns | {"fine": [fine, fine]}


@pytest.mark.parametrize("name, recipe", [("t.csv", "read_csv"), ("t.csv.gz", "read_csv"), ("t.jsonl", "lines=True")])
def test_a_table_in_text_gets_its_recipe(name, recipe, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"tdfunc.freeze.*{recipe}"):
        tdfunc.load(tmp_path / name)


@pytest.mark.parametrize("name", ["last.ckpt", "pytorch_model.bin"])
def test_training_resumes_from_a_checkpoint_of_torchs(name, tmp_path):
    def start():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True), *model.parameters()], lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(X.T).square().sum().backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    train(*(first := start()))
    torch.save({"parts": [part.state_dict() for part in first]}, tmp_path / name)
    for part, state in zip(second := start(), tdfunc.load(tmp_path / name).to_dict()["parts"], strict=True):
        part.load_state_dict(state)
    torch.testing.assert_close(train(*second), train(*first), rtol=0, atol=0)


def test_a_training_checkpoint_of_torchs(tmp_path):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    model(X.T).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict(), "loss": 0.1}, tmp_path / "run.pt")
    run = tdfunc.load(tmp_path / "run.pt")
    assert_close(run["opt", "state", "0", "exp_avg"], optimizer.state[model.weight]["exp_avg"])
    assert run["loss"].item() == run["opt", "param_groups"][0]["lr"] == 0.1
    torch.save(documents(range(3)).thaw(), tmp_path / "tree.pth")
    tree = tdfunc.load(tmp_path / "tree.pth")
    assert type(tree) is tdfunc.FrozenTensorDict
    assert_close(tree, documents(range(3)))


def test_pickles_need_permission(tmp_path):
    torch.save({"x": fractions.Fraction(1, 3)}, tmp_path / "t.pt")
    np.savez(tmp_path / "t.npz", x=np.array(fractions.Fraction(1, 3)))
    for path in tmp_path.iterdir():
        with pytest.raises(tdfunc.StoreError, match="allow_pickle=True"):
            tdfunc.load(path)
        assert tdfunc.load(path, allow_pickle=True)["x"] == fractions.Fraction(1, 3)


@pytest.mark.parametrize("suffix", [*TABLES, ".safetensors", ".pt", ".arrow"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_was_cut_short_is_named(suffix, kept, tmp_path):
    tree, path = freeze({"x": torch.arange(1000)}, [1000]), tmp_path / f"t{suffix}"
    write = {".pt": torch.save, ".arrow": lambda tree, path: feather.write_feather(tree.to_arrow(), path)}
    write.get(suffix, tdfunc.export)(tree, path)
    with pytest.raises(tdfunc.StoreError, match="reading only"):
        tdfunc.load(path, "r+")
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(tdfunc.StoreError, match=f"t{suffix} (is damaged|cannot be read)"):
        tdfunc.load(path)


@pytest.mark.parametrize("name", ["t.parquet", "t.safetensors", "t.PT"])
def test_save_to_another_formats_name_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="tdfunc.export"):
        tdfunc.save(documents([0]), tmp_path / name)
    assert not list(tmp_path.iterdir())


def write(name, path, value, size=2):
    x = torch.full((size,), value)
    if name == "raw":
        MemoryMappedTensor.from_tensor(x, filename=path, existsok=True)
    else:
        tdfunc.export(freeze({"x": x}, [size]), path)


def read(name, path):
    return (
        MemoryMappedTensor.from_filename(path, torch.int64, [2]) if name == "raw" else tdfunc.load(path)["x"]
    ).tolist()


NAMES = ["raw", "t.safetensors", *[f"t{suffix}" for suffix in TABLES]]


@pytest.mark.parametrize("name", NAMES)
def test_writing_onto_a_link_leaves_its_target(name, tmp_path):
    write(name, blob := tmp_path / "blobs" / name, 1)
    (link := tmp_path / name).symlink_to(blob)
    write(name, tmp_path / "blobs" / ".." / name, 2)
    assert (read(name, blob), read(name, link)) == ([1, 1], [2, 2])


def test_an_empty_tensor_on_a_link_starts_as_a_copy_of_its_target(tmp_path):
    write("raw", tmp_path / "blob", 1)
    (tmp_path / "link").symlink_to(tmp_path / "blob")
    MemoryMappedTensor.empty(2, dtype=torch.int64, filename=tmp_path / "link", existsok=True)[0] = 5
    assert (read("raw", tmp_path / "blob"), read("raw", tmp_path / "link")) == ([1, 1], [5, 1])


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_is_an_os_error_and_keeps_the_old_file(name, tmp_path):
    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        with pytest.raises(OSError):
            write(name, tmp_path / name, 2, size=100_000)

    write(name, tmp_path / name, 1)
    assert in_child(cramped) == 0
    assert read(name, tmp_path / name) == [1, 1] and os.listdir(tmp_path) == [name]


def test_a_killed_export_leaves_a_whole_file_and_the_next_clears_its_draft(tmp_path):
    seen, name = [], "t.safetensors"
    write(name, tmp_path / name, 1)
    while killed_at(len(seen), lambda: write(name, tmp_path / name, 2)):
        seen.append(read(name, tmp_path / name)[0])
        write(name, tmp_path / "other.safetensors", 0)
        assert sorted(os.listdir(tmp_path)) == ["other.safetensors", name]
    assert seen == sorted(seen) and seen.count(1) > 8 and 2 in seen


def test_exports_into_one_folder_leave_each_others_drafts_alone(tmp_path):
    def work(i):
        for value in range(20):
            write("t.npz", tmp_path / f"{i}.npz", value)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [read("t.npz", path) for path in tmp_path.iterdir()] == [[19, 19]] * 3


@pytest.mark.parametrize("suffix", [".safetensors", ".tdz"])
def test_a_file_that_is_replaced_while_it_loads_gives_one_version(suffix, tmp_path, monkeypatch):
    def version(n):
        tensors = {"a": X * n, "b": X * n}
        if suffix == ".tdz":
            return as_archive(node([], tensors), tmp_path).rename(tmp_path / "t.tdz")
        tdfunc.export(tensors, tmp_path / "t.safetensors")

    tensor = OpenFile.tensor
    version(1)
    monkeypatch.setattr(OpenFile, "tensor", lambda *args: (tensor(*args), version(2))[0])
    assert_close(tdfunc.load(tmp_path / f"t{suffix}"), freeze({"a": X, "b": X}))


def test_sound_safetensors_are_not_called_damaged(tmp_path, monkeypatch):
    path, bits = tmp_path / "t.safetensors", torch.arange(6, dtype=torch.uint8).view(2, 3)
    safetensors.torch.save_file({"w": bits.view(torch.float4_e2m1fn_x2)}, path, {"card": "x" * (33 << 20)})
    tdfunc.export(tdfunc.load(path), path)
    assert safetensors.torch.load_file(path)["w"].view(torch.uint8).equal(bits)
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"abc")
    with pytest.raises(tdfunc.StoreError, match="cannot be read: 'w' has the dtype F6_E2M3"):
        tdfunc.load(path)
    monkeypatch.setattr(our_safetensors, "MAX_HEADER_BYTES", 10)
    with pytest.raises(tdfunc.StoreError, match="cannot be read.*limit is 10"):
        tdfunc.load(path)


def test_sharded_checkpoints(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for i in (1, 2):
        safetensors.torch.save_file({f"w{i}": X * i}, blobs / f"{i}.safetensors")
    with pytest.raises(tdfunc.StoreError, match="no one index"):
        tdfunc.load(blobs)
    index, where = blobs / "model.safetensors.index.json", {"w2": "2.safetensors", "w1": "1.safetensors"}
    index.write_bytes(codecs.BOM_UTF8 + json.dumps({"weight_map": where}).encode())
    shutil.copytree(blobs, tmp_path / "snapshot", copy_function=os.symlink)
    for tree in (tdfunc.load(blobs), tdfunc.load(index), tdfunc.load(tmp_path / "snapshot", follow_links=True)):
        assert_close(tree, freeze({"w1": X, "w2": X * 2}))
        assert isinstance(tree["w1"], MemoryMappedTensor)
    with pytest.raises(tdfunc.StoreError, match="follow_links"):
        tdfunc.load(tmp_path / "snapshot")
    for shard, message in [("../blobs/1.safetensors", "outside"), ("2.safetensors", "lacks it"), ("3", "blobs/3")]:
        index.write_text(json.dumps({"weight_map": {"w1": shard}}))
        with pytest.raises((tdfunc.StoreError, FileNotFoundError), match=message):
            tdfunc.load(blobs)
    for name in (index.name, "2.safetensors"):
        (blobs / name).unlink()
    assert list(tdfunc.load(blobs).keys()) == ["w1"]
