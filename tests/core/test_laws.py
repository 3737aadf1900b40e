"""Law 1, the inverse pairs, and purity, over every kind of tree and leaf."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import any_trees, check_rows, leaves, row_ids, rows_of, same, tensor_trees

import tdfunc
from tdfunc.testing import indices


def dims_of(tree, extra=0):
    return st.integers(-tree.ndim - extra, tree.ndim + extra - 1)


@given(any_trees(), st.data())
def test_indexing_moves_rows_as_torch_does(tree, data):
    before = tree.clone()
    for _ in range(4):
        index = data.draw(indices(tree.shape))
        check_rows(tree[index], [tree], row_ids(tree)[index])
    same(tree, before)


def shape_arguments(name, tree, draw):
    n, dim = tree.ndim, draw(dims_of(tree))
    size, other = tree.shape[dim], draw(dims_of(tree))
    start = draw(st.integers(0, size))
    choices = {
        "reshape": [(tree.numel(),), (tuple(tree.shape[::-1]),), (1, tree.numel(), 1)]
        + [(-1, size)] * bool(tree.numel()),
        "flatten": [(), tuple(sorted([dim % n, other % n]))],
        "unflatten": [(dim, (1, size)), (dim, (-1, 1))],
        "squeeze": [(), (dim,)],
        "unsqueeze": [(draw(dims_of(tree, 1)),)],
        "permute": [(draw(st.permutations(range(-n, 0))),), tuple(draw(st.permutations(range(n))))],
        "transpose": [(dim, other)],
        "movedim": [(dim, other), (tuple(range(n)), tuple(draw(st.permutations(range(n)))))],
        "expand": [(2, *[3 if s == 1 else -1 for s in tree.shape])],
        "repeat": [tuple(draw(st.lists(st.integers(0, 2), min_size=n, max_size=n + 1)))],
        "repeat_interleave": [(2,), (2, dim), (torch.arange(size) % 3, dim)],
        "narrow": [(dim, start, draw(st.integers(0, size - start)))],
        "flip": [(dim,), (list(range(n)),)],
        "roll": [(1,), (-2, dim), ((1, 2), (dim, other))],
        "gather": [(dim, torch.randint(max(size, 1), [min(2, s) for s in tree.shape]))],
    }
    return draw(st.sampled_from(choices[name]))


SHAPE_METHODS = (
    "reshape flatten unflatten squeeze unsqueeze permute transpose movedim expand repeat repeat_interleave narrow flip "
    "roll gather"
).split()


@pytest.mark.parametrize("name", SHAPE_METHODS)
@given(tree=any_trees(min_batch_dims=1), data=st.data())
def test_shape_operations_move_rows_as_torch_does(name, tree, data):
    args, before = shape_arguments(name, tree, data.draw), tree.clone()
    result = getattr(tree, name)(*args)
    check_rows(result, [tree], getattr(row_ids(tree), name)(*args))
    assert len(result.names) == result.ndim
    same(tree, before)


@given(any_trees(min_batch_dims=1), st.data())
def test_splitting_follows_torch_and_cat_undoes_it(tree, data):
    dim, count = data.draw(dims_of(tree)), data.draw(st.integers(1, 3))
    cut = min(count, tree.shape[dim])
    for name, argument in [("split", count), ("split", [cut, 0, tree.shape[dim] - cut]), ("chunk", count)]:
        parts = getattr(torch, name)(tree, argument, dim)
        for part, ids in zip(parts, getattr(row_ids(tree), name)(argument, dim), strict=True):
            check_rows(part, [tree], ids)
        same(torch.cat(parts, dim), tree)


@given(any_trees(kinds=("tensor", "constant", "column"), min_batch_dims=1, min_side=1), st.data())
def test_stack_undoes_unbind(tree, data):
    dim = data.draw(dims_of(tree))
    names = tree.names
    names[dim] = None
    same(torch.stack(torch.unbind(tree, dim), dim), tree.rename(*names))


@given(any_trees(min_batch_dims=1, min_side=1), st.data())
def test_lazy_stack_undoes_unbind(tree, data):
    dim = data.draw(dims_of(tree))
    check_rows(tdfunc.lazy_stack(tdfunc.unbind(tree, dim), dim), [tree], row_ids(tree))


def variant(tree):
    """The same structure with other values, in tables of its own."""
    other = pickle.loads(pickle.dumps(tree.roll(1) if tree.ndim else tree)) * 2
    constants = {key: leaf + "!" for key, leaf in leaves(other).items() if isinstance(leaf, str)}
    return other.update(constants) if constants else other


@given(any_trees(finer=False), st.data())
def test_joins_take_each_row_from_its_tree(tree, data):
    other, ids = variant(tree), [row_ids(tree), row_ids(tree, tree.numel())]
    dim, mask = data.draw(dims_of(tree, 1)), torch.rand(tree.shape) < 0.5
    check_rows(torch.stack([tree, other], dim), [tree, other], torch.stack(ids, dim))
    check_rows(torch.where(mask, tree, other), [tree, other], torch.where(mask, *ids))
    if tree.ndim:
        check_rows(tdfunc.cat([tree, other], -1), [tree, other], torch.cat(ids, -1))


@given(any_trees(finer=False), st.data())
def test_at_set_replaces_just_those_rows(tree, data):
    index, other, before = data.draw(indices(tree.shape)), variant(tree), tree.clone()
    ids = row_ids(tree)
    ids[index] = row_ids(tree, tree.numel())[index]
    check_rows(tree.at[index].set(other[index]), [tree, other], ids)
    same(tree, before)


@given(tensor_trees(min_batch_dims=1, min_side=1), st.data())
def test_at_add_and_mul_count_repeated_rows(tree, data):
    rows = data.draw(st.lists(st.integers(0, len(tree) - 1), max_size=4))
    added, multiplied = tree.at[rows].add(tree[rows]), tree.at[rows].mul(2)
    for key, leaf in leaves(tree).items():
        for i in range(len(tree)):
            same(added[key][i], leaf[i] * (1 + rows.count(i)))
            same(multiplied[key][i], leaf[i] * 2 ** rows.count(i))


@given(
    any_trees(kinds=("tensor", "column"), min_batch_dims=1, min_side=1),
    st.lists(st.integers(0, 2), min_size=2, max_size=2),
)
def test_pad_surrounds_the_rows(tree, sides):
    out = tdfunc.pad(tree, sides, 7)
    check_rows(out[sides[0] : sides[0] + len(tree)], [tree], row_ids(tree))
    assert len(out) == len(tree) + sum(sides)
    assert (out[: sides[0]] == 7).all() and (out[sides[0] + len(tree) :] == 7).all()


@given(any_trees(("tensor", "constant", "column", "ragged"), finer=False))
def test_unflatten_keys_undoes_flatten_keys(tree):
    full = tdfunc.freeze(tree.select(*tree.keys(True, True)))
    flat = full.flatten_keys("/")
    assert list(flat.keys()) == ["/".join(key) if isinstance(key, tuple) else key for key in leaves(tree)]
    same(flat.unflatten_keys("/"), full)


def through_torch(tree):
    file = io.BytesIO()
    torch.save(tree, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@given(any_trees(), st.sampled_from([copy.copy, copy.deepcopy, through_torch, lambda t: pickle.loads(pickle.dumps(t))]))
def test_copies_are_equal(tree, duplicate):
    twin = duplicate(tree)
    same(twin, tree)
    assert type(twin) is type(tree) and list(twin.keys(True)) == list(tree.keys(True))
    assert tdfunc.spec(twin) == tdfunc.spec(tree) and hash(tdfunc.spec(twin)) == hash(tdfunc.spec(tree))
    assert repr(twin) == repr(tree)


@given(any_trees(kinds=("tensor", "ragged", "column"), min_side=1, finer=False))
def test_arithmetic_and_map_commute_with_taking_rows(tree):
    scale = torch.arange(math.prod(tree.shape)).reshape(tree.shape)
    results = tree * scale - tree.abs(), tdfunc.map(lambda a, b: a * b, tree, tree + 1)
    for i, (row, first, second) in enumerate(zip(rows_of(tree), *map(rows_of, results), strict=True)):
        for key, x in row.items():
            same((first[key], second[key]), (x, x) if isinstance(x, str) else (x * i - x.abs(), x * (x + 1)))
