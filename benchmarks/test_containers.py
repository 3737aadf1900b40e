"""Operations on trees of small leaves, beside tensordict and beside plain dicts, which are the floor."""

import pytest
import torch

import tdfunc

ROWS = 64


def on_dicts(fn, *dicts):
    return {group: {key: fn(*[d[group][key] for d in dicts]) for key in leaves} for group, leaves in dicts[0].items()}


def plain(source, index):
    return {
        "construct": lambda: {group: dict(leaves) for group, leaves in source.items()},
        "index int": lambda: on_dicts(lambda x: x[3], source),
        "index tensor": lambda: on_dicts(lambda x: x.index_select(0, index), source),
        "reshape": lambda: on_dicts(lambda x: x.reshape(8, 8, 4), source),
        "add": lambda: on_dicts(torch.add, source, source),
        "stack": lambda: on_dicts(lambda *xs: torch.stack(xs), *[source] * 4),
        "vmap": lambda: torch.vmap(lambda row: row)(source),
    }


def batched(make, vmap, source, index):
    tree = make(source, [ROWS])
    return {
        "construct": lambda: make(source, [ROWS]),
        "index int": lambda: tree[3],
        "index tensor": lambda: tree[index],
        "reshape": lambda: tree.reshape(8, 8),
        "add": lambda: tree + tree,
        "stack": lambda: torch.stack([tree] * 4),
        "vmap": lambda: vmap(lambda row: row)(tree),
    }


SIDES = {
    "plain dicts": plain,
    "tdfunc": lambda *data: batched(tdfunc.freeze, tdfunc.vmap, *data),
    "tdfunc, packed": lambda *data: batched(lambda *args: tdfunc.pack(tdfunc.freeze(*args)), tdfunc.vmap, *data),
    "tensordict": lambda *data: batched(pytest.importorskip("tensordict").TensorDict, torch.vmap, *data),
}


@pytest.mark.parametrize("leaves", [16, 1000, 10_000])
@pytest.mark.parametrize("operation", ["construct", "index int", "index tensor", "reshape", "add", "stack", "vmap"])
def test_containers(measure, wanted, device, operation, leaves):
    source = {f"g{i}": {f"k{j}": torch.rand(ROWS, 4, device=device) for j in range(4)} for i in range(leaves // 4)}
    index = torch.randint(ROWS, (16,), device=device)
    sides = {side: SIDES[side](source, index)[operation] for side in wanted(SIDES)}
    measure(sides, "containers", f"{operation}, {leaves:,} leaves")
