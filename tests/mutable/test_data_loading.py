import pytest
import torch
from oracle import Pair, same
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch.utils.data._utils.pin_memory import pin_memory

import tdfunc


def dataset(kind):
    pair = Pair(torch.arange(10.0).view(5, 2), tdfunc.column("a b c d e".split()), batch_size=[5])
    tree = tdfunc.freeze({"pair": pair, "tag": "t"}, [5])
    ragged = tree.set("x", [torch.ones(n) for n in range(5)])
    return {"frozen": tree, "mutable": tree.thaw(), "record": pair, "packed": tdfunc.pack(tree), "ragged": ragged}[kind]


KINDS = ["frozen", "mutable", "record", "packed", "ragged"]


def check(batches, data):
    same(list(batches), list(data.split(2)))
    assert all(type(batch) is type(data) for batch in batches)


def unchanged(batch):
    return batch


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("collate_fn", [None, torch.stack, tdfunc.stack, unchanged])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_tree_is_a_dataset(kind, collate_fn, workers):
    data = dataset(kind)
    check(list(DataLoader(data, 2, collate_fn=collate_fn, num_workers=workers)), data)


def test_spawned_workers():
    data = tdfunc.TensorDict({kind: dataset(kind) for kind in KINDS}, [5])
    check(list(DataLoader(data, 2, num_workers=1, multiprocessing_context="spawn")), data)


def test_shuffling_keeps_rows_together():
    data = dataset("record")
    out = torch.cat(list(DataLoader(Subset(data, [4, 1, 3]), 2, shuffle=True)))
    assert sorted((row.right, row.left[0].item()) for row in out) == [("b", 2), ("d", 6), ("e", 8)]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_rows_collate_inside_tuples_and_dicts(kind):
    data = dataset(kind)

    class Stream(IterableDataset):
        def __iter__(self):
            return ((row, {"again": row}) for row in data)

    batches = list(DataLoader(Stream(), 2))
    check([first for first, _ in batches], data)
    check([second["again"] for _, second in batches], data)


@pytest.mark.parametrize("kind", KINDS)
def test_pinning_reaches_every_tensor(kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: -x)  # the real one needs an accelerator
    same(pin_memory({"batch": dataset(kind)})["batch"], -dataset(kind))
