"""The laws on another device. The meta device stands in for a GPU, and refuses to mix with the CPU as one does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import any_trees, same
from test_laws import SHAPE_METHODS, shape_arguments, variant
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.pin_memory import pin_memory

import tdfunc
from tdfunc import TensorDict, freeze
from tdfunc.core.traverse import tensors_in
from tdfunc.testing import indices

DEVICES = ["meta", *["cuda"] * torch.cuda.is_available()]


def draw_operation(tree, draw):
    """One of the operations of the law suite, as a function of two trees. Its indices and masks are on the CPU."""
    index, mask = draw(indices(tree.shape)), torch.rand(tree.shape) < 0.5
    name = draw(st.sampled_from(SHAPE_METHODS))
    args = shape_arguments(name, tree, draw)

    def write(a, b):
        td = a.thaw(copy=True)
        td[index] = b[index].thaw()
        return td

    operations = {
        "index": lambda a, b: a[index],
        "shape": lambda a, b: getattr(a, name)(*args),
        "split": lambda a, b: torch.cat(a.chunk(2)[::-1]),
        "unbind": lambda a, b: tdfunc.lazy_stack(a.unbind(-1)),
        "stack": lambda a, b: torch.stack([a, b], -1),
        "cat": lambda a, b: torch.cat([a, b]),
        "where": lambda a, b: torch.where(mask, a, b),
        "masked_fill": lambda a, b: a.masked_fill(mask, 1),
        "at": lambda a, b: a.at[index].set(b[index]),
        "write": write,
        "pad": lambda a, b: a.pad([1, 1]),
        "arithmetic": lambda a, b: a * np.ones(a.shape, np.float32) - a,
        "compare": lambda a, b: a == a.clone(),
        "map": lambda a, b: tdfunc.map(torch.add, a, a),
    }
    return [operations[key] for key in draw(st.lists(st.sampled_from(list(operations)), min_size=4, max_size=4))]


@pytest.mark.parametrize("device", DEVICES)
@given(tree=any_trees(min_batch_dims=1, min_side=1, finer=False), data=st.data())
def test_operations_commute_with_moving_to_a_device(device, tree, data):
    other = variant(tree)
    for op in draw_operation(tree, data.draw):
        got, want = op(tree.to(device), other.to(device)), op(tree, other).to(device)
        assert tdfunc.spec(got) == tdfunc.spec(want) and got.device == want.device
        assert {x.device.type for x in tensors_in(got)} <= {device}
        if device != "meta":
            same(got, want)


@given(tree=any_trees(min_batch_dims=1, min_side=1, finer=False), data=st.data())
def test_a_default_device_leaves_trees_on_the_cpu_alone(tree, data):
    other = variant(tree)
    for op in draw_operation(tree, data.draw):
        with torch.device("meta"):
            got = op(tree, other)
        same(got, op(tree, other))


def test_strings_work_under_a_default_device():
    with torch.device("meta"):
        td = TensorDict({"w": ["a", "b"], "tag": "t"}, [2])
        td[0] = {"w": "z"}
        assert td[td["w"] == "z"].to_dict() == {"w": ["z"], "tag": "t"} and td.get("tag")[:1].tolist() == ["t"]


def test_every_kind_of_leaf_moves_to_the_trees_device():
    ragged = TensorDict({"r": [torch.zeros(n) for n in (1, 2)], "u": tdfunc.UnbatchedTensor(torch.ones(1))}, [2])
    td = TensorDict({"c": ragged}, [2], device="meta")
    td[0] = {"c": {"r": torch.zeros(5)}}
    assert all(x.is_meta for x in tensors_in(td))


@pytest.mark.parametrize("leaf", [torch.ones(2), [torch.ones(1), torch.ones(2)], {"x": torch.ones(2)}])
def test_map_forgets_a_device_that_the_leaves_have_left(leaf):
    tree = freeze({"x": leaf}, [2], device="cpu")
    for source in (tree, tdfunc.pack(tree)):
        assert tdfunc.map(lambda x: x.to("meta"), source).device is None
        assert tdfunc.map(torch.neg, source).device == tree.device


def test_masks_of_strings_pool_with_those_of_tensors():
    tree = freeze({"w": ["a", "b"], "x": torch.ones(2, device="meta")}, [2])
    assert (tree == tree).all("feature", reduce=True).is_meta


class HostCopies(TorchDispatchMode):
    """Counts the operations that take a CPU tensor to another device."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        inputs = [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
        from_host = any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in inputs)
        self.count += from_host and getattr(out, "is_meta", False)
        return out


ROWS, MASK = torch.tensor([1, 0]), torch.tensor([True, False])


@pytest.mark.parametrize(
    "op",
    [
        lambda t: t[[1, 0]],
        lambda t: t[[-1]],
        lambda t: t[MASK],
        lambda t: t[None][:, MASK],
        lambda t: t.gather(0, ROWS),
        lambda t: t.repeat_interleave(2),
        lambda t: t.at[ROWS].set(t),
        lambda t: t.at[0].set(1.0),
        lambda t: t.where(MASK, t),
        lambda t: t * np.ones(2, np.float32),
        lambda t: t.thaw().update_at_(t, ROWS),
    ],
)
def test_an_index_is_not_copied_for_each_leaf(op):
    tree = freeze({f"layer{i}": {"w": torch.ones(2, 3)} for i in range(5)}, [2], device="meta")
    with HostCopies() as copies:
        op(tree)
    assert 1 <= copies.count <= 2  # a write also sends which of its rows repeat


@pytest.mark.parametrize("prepare", [freeze, TensorDict, tdfunc.pack])
def test_a_data_loader_pins_the_tensors_and_keeps_the_rest(prepare, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *device: x + 1)  # pinning needs an accelerator
    source = {"s": (torch.ones(2), {"x": [1, 2]}), "r": [torch.ones(1), torch.ones(2)], "w": ["a", "b"]}
    tree = prepare(freeze({"n": source, "step": tdfunc.NonTensorData(3), "y": [3, 4]}, [2], names=["row"]))
    pinned = pin_memory({"batch": [tree]})["batch"][0]
    same(pinned, tree + 1)
    assert type(pinned) is type(tree)
