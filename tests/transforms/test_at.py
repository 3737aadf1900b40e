"""`tdfunc.at` against NumPy's `ufunc.at`, and `narrow` of a tree at a start that is a tensor."""

import numpy as np
import pytest
import torch
from jit_checks import check

import tdfunc
from tdfunc import at, freeze
from tdfunc.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error")  # jit warns if it runs plain Python
UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
INDICES = [
    -1,
    (1, 2),
    (..., 0),
    (slice(1, None), None),
    torch.tensor([2, 0, 2, -1]),
    (slice(None), torch.tensor([1, 1])),
    (torch.tensor([0, 0]), slice(None), torch.tensor([1, 1])),
    torch.tensor([True, False, True]),
    (),
]


@pytest.mark.parametrize("how", ["set", *UFUNCS])
def test_a_tensor_is_updated_as_numpy_does_it(how):
    x = torch.randn(3, 4, 2)
    before = x.clone()
    for index in INDICES:
        where = tuple(
            i.numpy() if isinstance(i, torch.Tensor) else i for i in (index if type(index) is tuple else [index])
        )
        for value in (0.25, torch.randn(x[index].shape), torch.randn(x[index].shape[-1:])):
            want = x.numpy().copy()
            if how == "set":
                want[where] = value
            else:
                UFUNCS[how].at(want, where, np.broadcast_to(value, want[where].shape))
            assert_close(getattr(at(x)[index], how)(value), torch.from_numpy(want))
    assert torch.equal(x, before)


@pytest.mark.parametrize("how", ["set", *UFUNCS])
def test_under_transforms(how):
    def f(x, i, v):
        return getattr(at(x)[i], how)(v) + getattr(at(x)[i[0], 1], how)(v[0, 0]) + getattr(at(x)[x > 0], how)(v[1, 1])

    x, i, v = torch.randn(2, 4, 3).double(), torch.tensor([[1, 1], [-1, 0]]), torch.randn(2, 2, 3).double()
    want = torch.stack([f(*row) for row in zip(x, i, v, strict=True)])
    assert_close(tdfunc.vmap(f)(x, i, v), want)
    assert_close(tdfunc.jit(tdfunc.vmap(f))(x, i, v), want)
    assert torch.autograd.gradcheck(lambda x, v: f(x, i[0], v), (x[0].requires_grad_(), v[0].requires_grad_()))


@pytest.mark.parametrize("bad", [4, -5])
def test_an_index_out_of_range_raises_under_every_transform(bad):
    for how in ("set", "max"):

        def f(i, how=how):
            return getattr(at(torch.zeros(4))[i], how)(1.0)

        for wrapped in (f, tdfunc.vmap(f), jitted := tdfunc.jit(f)):
            jitted(torch.tensor([0, 1]))
            with pytest.raises((IndexError, RuntimeError), match="out of (bounds|range)"):
                wrapped(torch.tensor([0, bad]))


def test_a_pytree():
    state = {
        "rows": freeze({"x": torch.zeros(2, 2), "word": ["a", "b"]}, [2]),
        "n": (torch.zeros(2), None),
        "mode": "on",
    }
    new = at(state)[1].set({"rows": {"x": [1, 2], "word": "c"}, "n": (5, None), "mode": "on"})
    assert new["rows"].to_dict(convert_tensors=True) == {"x": [[0, 0], [1, 2]], "word": ["a", "c"]}
    assert at(new)[:].min(1)["n"][0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="'mode'.*no rows"):
        at(state)[0].set({**new, "rows": 0, "n": (5, None), "mode": "off"})
    with pytest.raises(TypeError, match="cut to torch.int64"):
        at(torch.arange(2))[0].add(0.5)
    with pytest.raises(TypeError, match="at takes"):
        at([1, 2])


def test_a_window_of_a_tree_at_a_mapped_start():
    tree = freeze({"x": torch.arange(10).view(2, 5), "word": [list("abcde"), list("fghij")]}, [2, 5])
    window = tdfunc.vmap(lambda row, start: row.narrow(0, start, 2))
    assert window(tree, torch.tensor([3, -5])).to_dict(convert_tensors=True) == {
        "x": [[3, 4], [5, 6]],
        "word": [["d", "e"], ["f", "g"]],
    }
    check(window, tree.select("x"), torch.tensor([3, 0]))
    with pytest.raises(IndexError, match="no room"):
        window(tree, torch.tensor([4, 0]))


def test_a_bound_beyond_the_dtype_does_not_wrap_around():
    x = torch.tensor([100, 100], dtype=torch.int8)
    assert at(x)[0].min(300).tolist() == at(x)[[0, 0]].max(-200).tolist() == [100, 100]
