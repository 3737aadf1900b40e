"""The strategies, and the code that their examples print as."""

# ruff: noqa: F722
import collections
import math
import typing

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, find, given, settings
from hypothesis import strategies as st
from hypothesis.vendor.pretty import pretty
from torch import Tensor

import tdfunc
from tdfunc import freeze
from tdfunc.core.packed import is_packed
from tdfunc.testing import assert_close, batch_sizes, exact, tensors, trees

jaxtyping = pytest.importorskip("jaxtyping")
Bool, Float, Int = jaxtyping.Bool, jaxtyping.Float, jaxtyping.Int
FEW = settings(max_examples=20)
SEARCH = settings(max_examples=300, derandomize=True, database=None)


class Step(tdfunc.TensorClass):
    values: Float[Tensor, "*batch time+1"]
    obs: Float[Tensor, "*batch time 3"]
    done: "Bool[Tensor, '*batch time'] | None"


class Episode(tdfunc.TensorClass):
    step: Step
    action: Int[Tensor, "... time"]
    gamma: float = 0.5


class Rows(tdfunc.TensorClass):
    x: Float[Tensor, "n 2"]
    y: Float[Tensor, "n k"]


def rebuilt(example):
    return eval(pretty(example), {"torch": torch, "tdfunc": tdfunc, "Step": Step, "Episode": Episode})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_default_values_overflow_and_shrink(dtype):
    found = find(tensors(2, dtype), lambda x: x.exp().isinf().any(), settings=SEARCH)
    assert found.dtype == dtype and found.max() == math.ceil(math.log(torch.finfo(dtype).max))


@FEW
@given(st.data())
def test_a_tensor_of_any_dtype_is_finite_and_prints_as_itself(data):
    for name in "bool uint8 uint64 int64 float16 bfloat16 float8_e4m3fn float32 float64 complex64".split():
        x = data.draw(tensors(batch_sizes(max_batch_dims=2), getattr(torch, name)))
        assert x.to(torch.complex128).isfinite().all()
        assert (rebuilt(x).tolist(), rebuilt(x).shape, rebuilt(x).dtype) == (x.tolist(), x.shape, x.dtype)


@FEW
@given(tensors(8, torch.float16, st.floats(0, 1, exclude_min=True, exclude_max=True)), tensors(8, elements=exact))
def test_given_elements_keep_their_bounds_in_a_narrower_dtype(x, quarters):
    assert ((0 < x) & (x < 1)).all() and (quarters * 4 % 1 == 0).all() and quarters.abs().max() <= 8


@FEW
@given(st.data())
def test_elements_by_key(data):
    like = {"net": freeze({"w": torch.ones(2), "b": torch.ones(2), "tag": ["a", "b"]}, [2]), "n": torch.tensor(0)}
    elements = {"net": st.just(1.5), ("net", "b"): st.just(-1), ("net", "tag"): st.just("z"), "n": st.integers(5, 6)}
    drawn = data.draw(trees(like=like, elements=elements))
    assert_close(drawn["net"], freeze({"w": [1.5] * 2, "b": [-1.0] * 2, "tag": ["z"] * 2}, [2]))
    assert drawn["n"] in (5, 6)
    for options in ({"like": like}, {"cls": Episode}, {}):
        with pytest.raises(KeyError, match="elements has the key 'typo'"):
            trees(elements={"typo": st.just(0)}, **options)


@FEW
@given(trees(cls=Episode, elements={("step", "obs"): st.just(2)}), trees(cls=Rows), trees(cls=Rows, batch_size=[4, 5]))
def test_records_follow_their_annotations(episode, rows, grid):
    step = episode.step
    with jaxtyping.jaxtyped("context"):
        assert isinstance(step.obs, Float[Tensor, "*batch time 3"]) and isinstance(
            step.done, Bool[Tensor, "*batch time"]
        )
        assert isinstance(step.values, Float[Tensor, "*batch time+1"])
        assert isinstance(episode.action, Int[Tensor, "*batch time"])
        assert isinstance(rows.x, Float[Tensor, "n 2"]) and isinstance(rows.y, Float[Tensor, "n k"])
    assert step.obs.shape[:-2] == episode.batch_size and step.obs.dtype == step.values.dtype
    assert (step.obs == 2).all() and episode.gamma == 0.5 and grid.x.shape[:2] == (4, 5)
    assert_close(rebuilt(episode), episode, rtol=0, atol=0)


KINDS = ("tensor", "constant", "column", "ragged", "sequence")


@given(trees(kinds=KINDS, names=True, max_batch_dims=2), st.sampled_from([lambda t: t, tdfunc.pack, tdfunc.TensorDict]))
def test_a_tree_prints_as_code_that_rebuilds_it(tree, convert):
    again = rebuilt(tree := convert(tree))
    assert_close(again, tree, rtol=0, atol=0)
    assert type(again) is type(tree) and is_packed(again) == is_packed(tree)


def test_a_large_tensor_prints_briefly():
    x = torch.full((100, 100), 0.1).index_put_((torch.tensor([3]), torch.tensor([4])), torch.tensor(-1e30))
    assert len(pretty(x)) < 100 and torch.equal(rebuilt(x), x)


def test_examples_of_any_size_are_varied_and_shrink():
    like = freeze(
        {"big": torch.zeros(300, 300), "words": ["a"] * 300, **{str(i): torch.zeros(300) for i in range(60)}}, [300]
    )
    search = settings(SEARCH, max_examples=20, suppress_health_check=[HealthCheck.too_slow])
    tree = find(trees(like=like.select("big")), lambda t: not torch.equal(t["big"], t["big"].T), settings=search)
    assert set(tree["big"].unique().tolist()) == {0, 1} and len(pretty(tree)) < 200
    assert_close(rebuilt(tree), tree, rtol=0, atol=0)

    @settings(search, max_examples=5)
    @given(trees(like=like))
    def passes_the_health_checks(tree):
        assert tdfunc.spec(tree) == tdfunc.spec(like)

    passes_the_health_checks()


Point = collections.namedtuple("Point", "x")


def test_a_named_tuple_prints_as_code():
    point = find(trees(like=Point(torch.zeros(1))), lambda point: 0 < point.x < 0.3, settings=SEARCH)
    assert_close(eval(pretty(point)), point, rtol=0, atol=0)


class Sample(tdfunc.TensorClass):
    x: Tensor
    more: tdfunc.TensorDict
    text: list[str]
    mode: typing.Literal["a", "b"]
    dims: tuple[int, ...] = (1, 2)


@FEW
@given(trees(cls=Sample, batch_size=[2]), tensors((st.integers(1, 2), 3), st.just(torch.int8)))
def test_plain_annotations_and_drawn_sizes(sample, x):
    assert isinstance(sample.x, Tensor) and isinstance(sample.more, tdfunc.Tree) and isinstance(sample[1].text, str)
    assert sample.mode in ("a", "b") and sample.dims == (1, 2) and x.shape[1:] == (3,) and x.dtype == torch.int8


@pytest.mark.parametrize(
    "make, remedy",
    [
        (lambda: trees(cls=Point), "like="),
        (lambda: trees(like=[torch.zeros(1), np.zeros(1)]), "from_numpy"),
        (lambda: tensors(2, elements=tensors(2)), "single numbers"),
        (lambda: tensors(2, np.float32), "one of torch's"),
    ],
)
def test_what_cannot_be_drawn_is_refused(make, remedy):
    with pytest.raises(TypeError, match=remedy):
        find(make(), lambda example: True, settings=SEARCH)


def test_what_has_no_literal_is_rebuilt_too():
    odd = {"'\n": [-0.0, math.inf, math.nan], "t": np.array([1, 2, 3], "M8[s]"), "c": tdfunc.NonTensorData({1})}
    assert_close(rebuilt(tree := freeze(odd, [3])), tree, equal_nan=True)
    assert rebuilt(tree)["'\n"][0].signbit()
