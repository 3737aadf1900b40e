"""Tree functions and transforms on tuples, lists, dicts and registered classes. optree's own map is the oracle."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tdfunc
from tdfunc import freeze
from tdfunc.testing import assert_close, exact, trees

Named = collections.namedtuple("Named", "first second")


class Box:
    def __init__(self, item, label="box"):
        self.item, self.label = item, label


@dataclasses.dataclass
class Unregistered:
    x: torch.Tensor


tdfunc.pytree.register_node(Box, lambda box: ((box.item,), box.label), lambda label, items: Box(*items, label))
TREES = trees(elements=exact, batch_size=[2], dtypes=[torch.float64], min_keys=1, finer=False)
LEAVES = TREES | st.integers(0, 9).map(lambda n: torch.arange(2.0 * n + 2, dtype=torch.float64).view(2, -1))
NESTED = st.recursive(
    LEAVES,
    lambda items: st.one_of(
        st.lists(items, min_size=1, max_size=2),
        st.builds(Named, items, st.none()),
        st.builds(Box, items),
        st.dictionaries(st.sampled_from("ab"), items, min_size=1),
        st.builds(lambda item: collections.OrderedDict(z=item), items),
    ),
    max_leaves=4,
)
PYTREES = st.tuples(TREES, NESTED)


@given(PYTREES)
def test_map_and_where(value):
    doubled = tdfunc.pytree.map(lambda x: 2 * x, value)
    assert_close(tdfunc.map(torch.add, value, value), doubled)
    assert tdfunc.pytree.structure(tdfunc.map(torch.neg, value)) == tdfunc.pytree.structure(value)
    assert_close(tdfunc.where(torch.tensor(False), value, doubled), doubled)
    assert_close(tdfunc.where(False, value, 0.0), tdfunc.pytree.map(torch.zeros_like, value))


@given(PYTREES)
def test_joins_and_vmap(value):
    assert_close(tdfunc.stack(tdfunc.unbind(value)), value)
    assert_close(tdfunc.cat([value, value]), tdfunc.pytree.map(lambda x: torch.cat([x, x]), value))
    assert_close(tdfunc.vmap(lambda row: tdfunc.map(torch.sin, row), chunk_size=1)(value), tdfunc.map(torch.sin, value))
    assert_close(tdfunc.scan(lambda carry, row: (carry, row), None, value)[1], value)


@given(PYTREES)
def test_ravel_vdot_and_grad(value):
    flat, unravel = tdfunc.ravel(value)
    rows = torch.cat([x.reshape(2, -1) for x in tdfunc.pytree.leaves(value)], 1)
    assert_close(flat.sort()[0], rows.sort()[0])
    assert_close(unravel(flat), value)
    assert_close(tdfunc.vdot(value, value), rows.square().sum(1))
    assert_close(tdfunc.grad(lambda v: tdfunc.vdot(v, v).sum() / 2)(value), value)


def test_paths_name_positions_and_fields():
    paths = []
    tdfunc.map_with_path(lambda path, x: paths.append(path) or x, [Named(freeze({"w": 1.0}), {"k": torch.ones(1)})])
    assert paths == [("0", "first", "w"), ("0", "second", "k")]


def test_vdot_conjugates_and_does_not_overflow():
    value = {"z": torch.tensor([1j]), "half": torch.full((100,), 100.0).half(), "byte": torch.tensor([100]).char()}
    assert tdfunc.vdot(value, value) == 1_010_001


def test_every_output_of_a_scan_counts():
    def outputs(*ys):
        return tdfunc.scan(lambda i, _: (i + 1, ys[i]), 0, length=len(ys))[1]

    exact = torch.tensor([0.3, 0.3], dtype=torch.float64, requires_grad=True)
    stacked = outputs(0.1, exact, 2)
    assert stacked.requires_grad and stacked.tolist() == [[0.1, 0.1], [0.3, 0.3], [2, 2]]
    assert outputs(True, 2).tolist() == [1, 2] and outputs("a", "b").tolist() == ["a", "b"]
    for ys in [(None, exact), (exact, None), ("a", exact), ((exact,), exact), (exact, {"a": exact})]:
        with pytest.raises(tdfunc.MismatchError):
            outputs(*ys)


def test_transformed_functions_keep_their_name_and_docstring():
    def loss(p):
        """What it is."""

    for transform in (tdfunc.grad, tdfunc.value_and_grad, tdfunc.vmap, tdfunc.jit, tdfunc.checkpoint):
        assert (transform(loss).__name__, transform(loss).__doc__) == ("loss", "What it is.")


X = torch.ones(2)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tdfunc.map(torch.add, [X, {"a": X}], [X, {"b": X}]), KeyError, "at '1'"),
        (lambda: tdfunc.map(torch.add, [X, 1.0], [X, X]), ValueError, "at '1'.*float"),
        (lambda: tdfunc.map(torch.add, Box(X), Box(X, "other")), ValueError, "static"),
        (lambda: tdfunc.map(torch.neg, [X, np.ones(2)]), TypeError, "NumPy"),
        (lambda: tdfunc.grad(lambda v: v[0].sum())([X, Unregistered(X)]), TypeError, "Register"),
        (lambda: tdfunc.stack([(X, X), (X,)]), ValueError, "structure"),
        (lambda: tdfunc.cat([(X, "a"), (X, "b")]), ValueError, "differ"),
        (lambda: tdfunc.vdot([X], [X[:1]]), ValueError, "shapes"),
        (lambda: tdfunc.grad(torch.sin)(0.1), ValueError, r"torch\.tensor\(0\.1\)"),
    ],
)
def test_nothing_is_passed_over_in_silence(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_python_bool_chooses_between_trees():
    a, b = freeze({"x": [1.0, torch.inf]}, [2]), freeze({"x": [0.0, 0.0]}, [2])
    assert_close(tdfunc.where(a.isfinite().all(), a, b), b)
