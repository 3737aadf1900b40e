"""Writes through rows and leaves that their source has replaced: they raise, and change nothing."""

import copy
import io
import pickle

import pytest
import torch

import tdfunc
from tdfunc import TensorDict
from tdfunc.testing import assert_close


class Step(tdfunc.TensorClass):
    x: torch.Tensor


def with_rows(rows):
    return TensorDict(x=torch.zeros(2), r=rows, batch_size=[2])


def members():
    return [TensorDict(x=torch.zeros(()), r=torch.zeros(n)) for n in (1, 2)]


SOURCES = {
    "flat": lambda: with_rows(tdfunc.ragged([[0.0], [0.0, 0.0]])),
    "jagged": lambda: with_rows(torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)], layout=torch.jagged)),
    "stacked": lambda: tdfunc.lazy_stack(members()),
}
WRITES = [lambda view: view.add_(1), lambda view: view.update_(view + 1)]


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("times", [1, 40])
def test_a_view_of_a_replaced_row_refuses_writes(make, write, times):
    td = make()
    view = td[0]
    write(view)
    for _ in range(times):
        td[0] = {"x": 5.0, "r": torch.full((3,), 5.0)}
    with pytest.raises(RuntimeError, match="replaced a ragged row"):
        write(view)
    write(td[0])
    assert (td[0]["x"].item(), td[0]["r"].tolist()) == (6, [6, 6, 6])


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_after_arithmetic_on_its_source_a_view_is_written_whole_or_not_at_all(make):
    td = make()
    view = td[0]
    td += 1
    try:
        view += 1
    except RuntimeError:
        assert td[0]["x"] == 1
    assert td[0]["r"].item() == td[0]["x"].item()


def test_the_other_rows_and_the_stacked_trees_stay_writable():
    trees = members()
    for td in (SOURCES["flat"](), tdfunc.lazy_stack(trees)):
        _, second = td[0], td[1]
        td[0] = {"x": 5.0, "r": torch.ones(3)}
        second += 1
        assert td[1]["r"].tolist() == [1, 1]
    assert trees[0].add_(1)["r"].tolist() == [1]


LEAF_WRITES = [
    lambda step: step.x.add_(1),
    lambda step: step.x.__setitem__(0, 1),
    lambda step: step.x.__iadd__(1),
    lambda step: step[0].x.copy_(torch.ones(2)),
    lambda step: step.x.data.fill_(1),
    lambda step: torch.add(step.x, 1, out=step.x),
    lambda step: torch.nn.init.uniform_(step.x, 1, 2),
]


@pytest.mark.parametrize("write", LEAF_WRITES)
def test_torch_cannot_write_into_a_leaf_that_was_saved_over(write, tmp_path):
    buffer = tdfunc.allocate(tmp_path, Step(torch.ones(2)), [3])
    tdfunc.save(buffer, tmp_path)
    with pytest.raises(RuntimeError, match="saved again"):
        write(buffer)
    assert not buffer.x.any()


def test_only_the_leaves_that_were_replaced_refuse_writes(tmp_path):
    buffer = tdfunc.allocate(tmp_path, {"x": 0.0, "y": 0.0}, [2])
    tdfunc.update_store(tmp_path, {"y": torch.ones(2)})
    buffer["x"][0] = 3
    with pytest.raises(RuntimeError, match="saved again"):
        buffer["y"][0] = 3
    assert tdfunc.load(tmp_path)[0].to_dict() == {"x": 3, "y": 1}


def test_a_tree_that_was_saved_over_reads_and_copies_as_before(tmp_path):
    buffer = tdfunc.allocate(tmp_path, {"x": 0.0}, [2]).add_(1)
    tdfunc.save(buffer, tmp_path)
    torch.save(buffer, file := io.BytesIO())
    copies = [buffer.clone(), buffer[[0, 1]], copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    for tree in [*copies, torch.load(io.BytesIO(file.getvalue()))]:
        assert_close(tree, buffer)
        assert type(tree["x"].add_(1)) is torch.Tensor
    assert repr(buffer["x"]) == "tensor([1., 1.])"
