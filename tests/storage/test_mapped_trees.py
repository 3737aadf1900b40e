"""Mapped leaves and trees in use: writes, other processes, lifetimes and scale."""

import copy
import io
import multiprocessing
import operator
import os
import pathlib
import pickle
import resource
import shutil
import sys
import tempfile
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from store_tools import in_child
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader

import tdfunc
from tdfunc import MemoryMappedTensor, TensorDict
from tdfunc.testing import assert_close, exact, indices, trees

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def sample(rows=4):
    ragged = tdfunc.lazy_stack([TensorDict(r=torch.ones(i % 3)) for i in range(rows)])
    entries = {"x": torch.arange(rows * 2.0).reshape(rows, 2), "s": [f"row {i}" for i in range(rows)], "c": "same"}
    return TensorDict(entries | {"n": ragged}, [rows])


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


@given(tree=trees(elements=exact, cls=TensorDict, min_batch_dims=1), data=st.data())
def test_row_writes_reach_the_files_as_they_would_memory(tree, data):
    index = data.draw(indices(tree.batch_size))
    with tempfile.TemporaryDirectory() as folder:
        tree.memmap(folder)[index] = tree[index] + 1
        tree[index] = tree[index] + 1
        assert_close(tdfunc.load(folder), tree)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("index", [[5, -1, 0], [2, 2, 3], [True, False, True, False, True, False]])
def test_large_rows_are_written_as_torch_writes_them(dtype, index):
    expected, source = torch.zeros(6, 80, 90, dtype=dtype).mT, (torch.rand(3, 90, 80) * 3).floor().to(dtype)
    td = TensorDict(x=expected.clone(), batch_size=[6])
    td[torch.tensor(index)] = {"x": source}
    expected[torch.tensor(index)] = source
    assert torch.equal(td["x"], expected)


def test_large_row_writes_are_seen_by_autograd_and_tracers():
    index, source = torch.tensor([2, 0]), torch.ones(2, 10_000)

    def written(source):
        td = TensorDict(x=torch.zeros(3, 10_000), batch_size=[3])
        td[index] = {"x": source}
        return td["x"]

    assert torch.func.grad(lambda x: written(x).sum())(source).eq(1).all()
    assert make_fx(written)(source)(source * 2).sum() == 40_000
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(written(forward_ad.make_dual(source, source))).tangent.sum() == 20_000
    td = TensorDict(x=written(source), batch_size=[3])
    loss = (torch.ones((), requires_grad=True) * td["x"]).sum()
    td[index] = {"x": source}
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_leaves_are_mapped_and_results_are_plain(tmp_path):
    td = sample().memmap(tmp_path)
    leaf = td["x"]
    assert isinstance(leaf, MemoryMappedTensor) and tmp_path in pathlib.Path(leaf.filename).parents
    assert not any(isinstance(x, MemoryMappedTensor) for x in (leaf + 1, leaf[[0, 0]], leaf.clone(), None))
    assert sent(leaf).filename == leaf.filename
    assert td.is_memmap() and td[1:].is_memmap() and td.is_locked
    assert not (sample().is_memmap() or td.clone().is_memmap() or td[[1, 2]].is_memmap() or TensorDict().is_memmap())


def test_mapped_leaves_work_under_transforms_and_in_modules():
    plain = sample().select("x")
    mapped = plain.memmap()
    square = lambda t: (t["x"] ** 2).sum()  # noqa: E731
    for fn in (tdfunc.vmap(square), tdfunc.grad(square), torch.compile(square, backend="aot_eager", fullgraph=True)):
        assert_close(fn(mapped), fn(plain))
    layer = torch.nn.Linear(2, 4, bias=False)
    layer.load_state_dict({"weight": mapped["x"]}, assign=True)
    copy.deepcopy(layer)(torch.ones(2)).sum().backward()
    layer(torch.ones(2)).sum().backward()
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.grad.eq(1).all()
    with torch.no_grad():
        sent(layer).weight.zero_()
    assert isinstance(sent(layer).weight, torch.nn.Parameter) and not mapped["x"].any()


@pytest.mark.parametrize(
    "write",
    [
        lambda td: td.set("x", torch.ones(4, 2)),
        lambda td: td.set(("n", "new"), torch.ones(4)),
        lambda td: td.pop("c"),
        lambda td: td.update_at_({"x": 9.0, "s": "other"}, 0),
        lambda td: td.update_at_({"x": 9.0, "c": "other"}, 0),
        lambda td: td.update_at_({"x": 9.0, "n": {"r": torch.ones(5)}}, 0),
        lambda td: td.__setitem__(0, {"x": 9.0, "new": 1}),
        lambda td: td[1:].update_at_({"s": "other"}, 0),
        lambda td: td[1].update_({"c": "other"}),
        lambda td: td.add_(1),
    ],
)
@pytest.mark.parametrize("arrive", [lambda td: td, sent])
def test_a_write_that_cannot_reach_the_files_raises_and_changes_nothing(write, arrive, tmp_path):
    td = arrive(sample().memmap(tmp_path))
    with pytest.raises(RuntimeError, match="locked|read-only|view"):
        write(td)
    assert_close(td, sample())
    assert_close(tdfunc.load(tmp_path), sample())


def test_a_gathered_batch_is_free_to_change():
    mapped, plain = sample().memmap()[[3, 1, 2]], sample()[[3, 1, 2]]
    for batch in (mapped, plain):
        batch[0] = {"s": "other", "n": {"r": torch.ones(5)}}
    assert_close(mapped, plain)


def test_writing_to_a_store_that_was_saved_over_raises(tmp_path):
    td = TensorDict(x=torch.zeros(3), batch_size=[3]).memmap(tmp_path)
    message = ForkingPickler.dumps(td)
    tdfunc.save(td, tmp_path)
    for write in (td.zero_, td[1:].zero_, lambda: td.update_at_({"x": 1.0}, 0)):
        with pytest.raises(RuntimeError, match="saved again"):
            write()
    with pytest.raises(FileNotFoundError, match="0.npy, which has been moved, deleted or saved over"):
        pickle.loads(message)


def test_memmap_in_place_keeps_children_and_gives_each_key_its_file(tmp_path):
    child = TensorDict(x=torch.zeros(2), batch_size=[2])
    td = TensorDict(a=child, b=child, batch_size=[2])
    assert td.memmap_(prefix=tmp_path, num_threads=4) is td and td["a"] is child and child.is_locked
    child.add_(1)
    td["b"].add_(2)
    assert td["a", "x"].tolist() == [1, 1]
    assert_close(tdfunc.load(tmp_path), td)
    td.unlock_().set("new", torch.ones(2)).memmap_(tmp_path).memmap_().add_(1)
    assert tdfunc.load(tmp_path)["new"].tolist() == [2, 2]


def test_tensordicts_keywords(tmp_path):
    td = sample().memmap(tmp_path / "a")
    with pytest.raises(RuntimeError, match="at 'x'.*copy_existing=True"):
        td.memmap(tmp_path / "ab")
    assert_close(td.memmap(tmp_path / "ab", copy_existing=True), td)
    with pytest.raises(FileExistsError):
        sample().memmap(tmp_path / "a", existsok=False)
    with pytest.raises(TypeError, match="return_early"):
        sample().memmap(return_early=True)
    with pytest.raises(ValueError, match="Drop the suffix"):
        sample().memmap(tmp_path / "a.tdz")
    assert TensorDict.load_memmap(tmp_path / "a", device="meta")["x"].is_meta
    TensorDict.load_memmap(tmp_path / "a", mode="r")["x"].zero_()
    assert_close(td, sample())


def test_allocate_reserves_zeros(tmp_path):
    row = TensorDict(x=torch.ones(3, 1000, device="meta"), c="same", batch_size=[3], names=["time"])
    expected = TensorDict(x=torch.zeros(50, 2, 3, 1000), c="same", batch_size=[50, 2, 3], names=[None, None, "time"])
    for td in (tdfunc.allocate(tmp_path / "a", row, [50, 2]), (expected + 1).memmap_like(tmp_path / "b")):
        assert os.stat(td["x"].filename).st_blocks * 512 >= td["x"].nbytes
        assert_close(td, expected)
    with pytest.raises(TypeError, match="at 's': columns"):
        tdfunc.allocate(tmp_path / "c", sample()[0], 5)


def test_read_only_files_open():
    def as_another_user():
        if os.getuid() == 0:
            os.setuid(65534)
        assert_close(tdfunc.load(folder), sample())
        assert_close(TensorDict.load_memmap(folder), sample())
        with pytest.raises(PermissionError, match="npy"):
            tdfunc.load(folder, "r+")

    with tempfile.TemporaryDirectory() as folder:
        assert_close(sample().memmap(folder), sample())
        for path in [pathlib.Path(folder), *pathlib.Path(folder).rglob("*")]:
            path.chmod(0o555)
        assert in_child(as_another_user) == 0


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("snapshot", [copy.deepcopy, lambda td: pickle.loads(pickle.dumps(td)), saved_and_loaded])
def test_pickles_and_copies_take_the_values(snapshot, tmp_path):
    td = sample().memmap(tmp_path)
    kept = snapshot(td)
    td["x"].zero_()
    assert_close(kept, sample())
    assert not hasattr(kept["x"], "filename") and not isinstance(kept["x"], MemoryMappedTensor)
    assert not kept.is_memmap() and not kept.is_locked


@given(tree=trees(elements=exact, cls=TensorDict, kinds=("tensor", "column", "ragged"), min_side=1), data=st.data())
def test_any_index_of_a_mapped_tree_arrives_equal(tree, data):
    index = data.draw(indices(tree.batch_size, advanced=False))
    with tempfile.TemporaryDirectory() as folder:
        assert_close(sent(tree.memmap(folder)[index]), tree[index])


def test_views_of_every_kind_of_leaf_are_sent_by_reference(tmp_path):
    td = sample(1000).memmap(tmp_path)
    view = td.reshape(10, 100).permute(1, 0)[1:]
    assert len(ForkingPickler.dumps(view)) < 2500
    sent(view)["x"].fill_(-1)
    sent(td["x"].view(torch.int32)[0]).share_memory_().fill_(0)
    td.share_memory_()["x"][100] = 5
    assert tdfunc.load(tmp_path)["x"][[0, 1, 100], 1].tolist() == [0, -1, 5]


def test_a_jagged_tensor_is_sent_by_reference():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    td = TensorDict(j=jagged, batch_size=[2]).memmap()
    sent(td)["j"].mul_(2)
    assert td.is_memmap() and td["j"].values().tolist() == [2] * 5


def test_what_differs_from_the_file_is_sent_by_value(tmp_path):
    tdfunc.save({"x": torch.zeros(3), "z": torch.tensor([1j])}, tmp_path)
    with torch.inference_mode():
        tree = tdfunc.load(tmp_path)
        tree["x"][1:].add_(1)
    assert sent(tree["x"]).tolist() == [0, 1, 1] and sent(tree["z"].conj()).tolist() == [-1j]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_writes_into_named_and_temporary_stores(method, tmp_path):
    both = TensorDict(
        a=sample().select("x").memmap(tmp_path),
        b=TensorDict(x=[1, 1, 1, 1], y=[2] * 4, batch_size=[4]).memmap(),
        batch_size=[4],
    )
    worker = multiprocessing.get_context(method).Process(target=operator.imul, args=(both[1::2], 0))
    worker.start()
    worker.join()
    assert tdfunc.load(tmp_path)["x"][:, 1].tolist() == [1, 0, 5, 0] and both["b", "y"].tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("batch_size, join", [(None, tdfunc.lazy_stack), (3, tdfunc.cat)])
def test_a_data_loader_worker_sends_rows_back(batch_size, join):
    loader = DataLoader(
        sample().memmap(), batch_size=batch_size, num_workers=1, collate_fn=lambda x: x, multiprocessing_context="fork"
    )
    assert_close(join(list(loader)), sample())


@linux
def test_a_temporary_store_goes_with_its_last_user(tmp_path, monkeypatch):
    def users():
        links = [os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir()]
        return (pathlib.Path("/proc/self/maps").read_text() + "".join(links)).count(f"{tmp_path}/")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    view = sample().memmap()["x"][1]
    assert users() and view.tolist() == [2, 3]
    del view
    assert not users() and not list(tmp_path.iterdir())


def test_a_temporary_store_outlives_its_sender_while_it_is_on_the_way():
    message = ForkingPickler.dumps(sample().memmap())
    assert_close(pickle.loads(message), sample())


def test_single_tensors(tmp_path):
    path, values = tmp_path / "x.bin", torch.arange(6, dtype=torch.int16).reshape(2, 3)
    leaf = MemoryMappedTensor.from_tensor(values.T, filename=path)
    assert leaf.filename == str(path) and path.read_bytes() == values.T.numpy().tobytes()
    MemoryMappedTensor.from_filename(path, torch.int16, [6])[0] = 9
    MemoryMappedTensor.from_filename(path, torch.int16, [6], mode="r")[1] = 9
    with pytest.raises(ValueError, match="x.bin is damaged: it has 12 bytes and should have 14"):
        MemoryMappedTensor.from_filename(path, torch.int16, [7])
    with pytest.raises(FileExistsError, match="existsok"):
        MemoryMappedTensor.empty(3, filename=path)
    assert MemoryMappedTensor.zeros((1,), filename=path, existsok=True).tolist() == [0]
    assert leaf.tolist() == [[9, 3], [1, 4], [2, 5]] and list(tmp_path.iterdir()) == [path]
    assert MemoryMappedTensor.empty(0, 2).filename is None and MemoryMappedTensor.zeros(()).item() == 0


def resident(kind):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(kind))


@linux
def test_500_gb_open_and_gather_in_flat_memory(tmp_path):
    row = {"image": torch.ones(100_000, dtype=torch.uint8)}
    tdfunc.allocate(tmp_path, row, 5_000_000, sparse=True)[-1] = row
    before = resident("VmRSS")
    data = sent(tdfunc.load(tmp_path)[1:])
    assert data[torch.tensor([0, 4_999_998])]["image"].sum(1).tolist() == [0, 100_000]
    assert resident("VmRSS") - before < 50 << 20
    shutil.rmtree(tmp_path)


def test_saving_a_strided_mapped_view_copies_a_piece_at_a_time(tmp_path):
    view = tdfunc.allocate(tmp_path, {"x": torch.zeros(2, 10_000)}, [1, 2000], sparse=True)["x"][:, :, 0]
    tracemalloc.start()  # it sees NumPy's copies
    try:
        tdfunc.save({"x": view}, tmp_path)
        assert 1 << 20 < tracemalloc.get_traced_memory()[1] < view.nbytes / 2
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)


@linux
def test_5000_leaves_with_256_descriptors(tmp_path):
    def cramped():
        os.fsync = lambda fd: None  # durability is not at issue, and on some disks it would take a minute
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        td = TensorDict({str(i): torch.tensor([i]) for i in range(5000)})
        for mapped in (td.memmap(tmp_path), sent(tdfunc.load(tmp_path)), td.memmap()):
            assert [int(leaf) for leaf in mapped.values()] == list(range(5000))

    assert in_child(cramped) == 0


@linux
def test_wide_batches_leave_a_worker_under_the_file_system_strategy():
    def cramped():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        torch.multiprocessing.set_sharing_strategy("file_system")
        td = TensorDict({str(i): torch.tensor([i, -i]) for i in range(600)}, [2]).memmap()
        loader = DataLoader(td, batch_size=1, num_workers=1, timeout=60, multiprocessing_context="fork")
        assert tdfunc.cat(list(loader))["599"].tolist() == [599, -599]

    assert in_child(cramped) == 0
