import collections
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import Pair, any_trees, check_rows, leaves, row_ids, same, tensor_trees

import tdfunc
from tdfunc import TensorDict, freeze
from tdfunc.testing import assert_close, trees

DENSE = ("tensor", "tensor", "constant", "column")
BODIES = [
    lambda row: row,
    lambda row: row * row + 1,
    lambda row: row.unsqueeze(-1).expand(2, *row.shape, 3),
    lambda row: tdfunc.stack([row, -row], -1),
    lambda row: row.sum(),
    lambda row: freeze({"inner": row, "tag": "t", "shared": torch.ones(2)}),
    lambda row: torch.zeros_like(row).at[...].set(row),
    lambda row: tdfunc.map(torch.sign, row).flatten()[[0, 0]],
]


@given(
    any_trees(DENSE, min_batch_dims=1, min_side=1), st.sampled_from(BODIES), st.sampled_from([None, 1, 2]), st.data()
)
def test_vmap_is_stack_of_rows(tree, body, chunk_size, data):
    inner, before = data.draw(st.integers(-tree.ndim, tree.ndim - 1)), tree.clone()
    rows = [body(row) for row in tdfunc.unbind(tree, inner)]
    outer = data.draw(st.integers(-rows[0].ndim - 1, rows[0].ndim))
    out = tdfunc.vmap(body, inner, outer, chunk_size=chunk_size)(tree)
    same(out, tdfunc.stack(rows, outer))
    assert type(out) is type(rows[0])
    same(tree, before)


@given(any_trees(min_batch_dims=2))
def test_nested_vmap_carries_every_kind_of_leaf(tree):
    check_rows(tdfunc.vmap(tdfunc.vmap(lambda row: row), out_dims=1)(tree), [tree], row_ids(tree).transpose(0, 1))


def test_vmap_over_containers():
    Args, tree, x = (
        collections.namedtuple("Args", "tree x"),
        freeze({"a": torch.randn(3), "w": list("uvw")}, [3]),
        torch.randn(2, 3),
    )

    def body(args, extra, *, shift):
        return {"sum": args.tree["a"] + args.x + extra["k"] + shift, "rest": (None, extra["n"], args.tree["w"])}

    mapped = tdfunc.vmap(body, (Args(0, -1), {"n": None, "k": 0}), {"rest": [0, None, 0], "sum": 1}, chunk_size=2)
    out = mapped(Args(tree, x), {"k": x[0], "n": "name"}, shift=1)
    assert_close(out, {"sum": tree["a"] + x + x[0] + 1, "rest": (None, "name", tree["w"])})


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_vmap_randomness(chunk_size):
    def draws(randomness):
        return len(
            tdfunc.vmap(lambda _: torch.rand(()), randomness=randomness, chunk_size=chunk_size)(
                freeze({}, [5])
            ).unique()
        )

    assert (draws("same"), draws("different")) == (1, 5)
    with pytest.raises(RuntimeError, match="randomness"):
        draws("error")


def test_transforms_leave_a_mutable_argument_alone():
    td = TensorDict({"n": {"x": torch.ones(2)}}, [2])

    def spoil(a, b):
        a["n", "new"], b["n", "new"] = a["n", "x"], b["n", "x"]
        return a["n", "x"].sum()

    tdfunc.vmap(spoil, (0, None))(td, td), tdfunc.grad(spoil)(td, td)
    tdfunc.scan(lambda carry, x: (carry, spoil(carry, x)), td, td)
    assert list(td["n"].keys()) == ["x"]


@given(tensor_trees())
def test_map_pairs_by_key(tree):
    shuffled = (tree * 3).select(*sorted(tree.keys(), reverse=True))
    out = tdfunc.map_with_path(lambda path, a, b: (b - a)[..., None] * len(path), tree, shuffled)
    depth = {key: len(key) if isinstance(key, tuple) else 1 for key in leaves(tree)}
    same(leaves(out), {key: 2 * x[..., None] * depth[key] for key, x in leaves(tree).items()})
    assert out.shape == tree.shape and list(out.keys(True)) == list(tree.keys(True))


@given(tensor_trees(min_batch_dims=1, names=False))
def test_map_to_another_batch_size(tree):
    same(tdfunc.map(lambda x: x.sum(0), tree, batch_size=tree.shape[1:]), tree.sum(0))
    assert tdfunc.map(torch.sum, tree, batch_size=[]).shape == ()


@given(any_trees(DENSE, min_keys=1))
def test_grad_matches_the_formula_and_leaves_out_what_has_none(tree):
    tree = tree.update({"left": torch.randn(tree.shape)})
    floats = {key: x for key, x in leaves(tree).items() if isinstance(x, torch.Tensor) and x.is_floating_point()}

    def loss(t):
        return sum(t[key].double().square().sum() for key in floats), (t * 1, "note")

    (value, (aux, note)), grads = tdfunc.value_and_grad(loss, has_aux=True)(tree)
    same((value, aux, note), (loss(tree)[0], tree, "note"))
    same(leaves(grads), {key: 2 * x for key, x in floats.items()})
    assert type(grads) is type(tree) and grads.shape == tree.shape and not aux.requires_grad


@pytest.mark.parametrize("form", [freeze, tdfunc.pack])
def test_grad_composes(form):
    tree, x = form(freeze({"a": torch.randn(3, 2), "b": torch.randn(3)}, [3])), torch.tensor(2.0)

    def loss(t, scale):
        return (t["a"].sum() + t["b"]) ** 3 * scale

    total = tree["a"].sum(1) + tree["b"]
    by_tree, by_scale = tdfunc.vmap(tdfunc.grad(loss, (0, -1)), (0, None))(tree, x)
    assert_close((by_tree["b"], by_scale), (6 * total**2, total**3))
    assert (tdfunc.pack(by_tree) is by_tree) == (form is tdfunc.pack)
    assert_close(tdfunc.grad(lambda t: tdfunc.grad(loss)(t, x)["b"])(tree[0])["b"], 12 * total[0])


def test_strings_can_be_read_under_grad():
    tree = freeze({"x": [1.0, 2.0], "word": ["a", "bbb"]}, [2])
    grads = tdfunc.grad(lambda t: sum(row["x"] * len(row["word"]) for row in t))(tree)
    assert grads["x"].tolist() == [1, 3]


@given(tensor_trees(min_batch_dims=1, min_side=1, names=False), st.booleans(), st.data())
def test_scan_is_a_cumulative_sum(tree, reverse, data):
    dim = data.draw(st.integers(-tree.ndim, tree.ndim - 1))
    last, (sums, nothing) = tdfunc.scan(lambda c, x: (c + x, (c + x, None)), tree.sum(dim) * 0, tree, dim, reverse)
    at = [dim % tree.ndim]
    same(sums, tdfunc.map(lambda x: x.flip(at).cumsum(*at).flip(at) if reverse else x.cumsum(*at), tree))
    same((last, nothing), (tree.sum(dim), None))


@given(any_trees(), st.randoms())
def test_combine_undoes_partition(tree, random):
    chosen = {key if isinstance(key, tuple) else (key,) for key in leaves(tree) if random.random() < 0.5}
    yes, no = tdfunc.partition(tree, lambda path, leaf: path in chosen)
    assert set(leaves(yes)) == set(map(tdfunc.unravel_key, chosen)) == set(leaves(tree)) - set(leaves(no))
    same(tdfunc.combine(no, yes), tree)


@given(any_trees(DENSE))
def test_unravel_undoes_ravel(tree):
    flat, unravel = tdfunc.ravel(tree)
    tensors = [x for x in leaves(tree).values() if isinstance(x, torch.Tensor)]
    assert flat.shape[:-1] == tree.shape and sorted(flat.flatten().tolist()) == sorted(
        v for x in tensors for v in x.flatten().tolist()
    )
    same(unravel(flat), tree)
    same(tdfunc.ravel(tree.select(*sorted(tree.keys(), reverse=True)))[0], flat)


@given(trees(min_batch_dims=1, min_side=1, kinds=DENSE, names=True))
def test_packed_trees_stay_packed(tree):
    packed = tdfunc.pack(tree)
    operations = [lambda t: t * t - 1, lambda t: t / 2, lambda t: t[[0, 0]], lambda t: t[0], lambda t: t.clone()]
    operations += [
        lambda t: t.double(),
        lambda t: t.flatten(),
        lambda t: torch.stack([t, t.clone()]),
        tdfunc.vmap(torch.neg),
    ]
    for operation in [*operations, lambda t: torch.cat(t.split(1)), lambda t: t * torch.arange(t.shape[-1])]:
        out = operation(packed)
        same(out, operation(tree))
        assert tdfunc.pack(out) is out
    assert all(x.is_contiguous() for x in leaves(packed.contiguous()).values() if isinstance(x, torch.Tensor))


def test_a_packed_operation_is_one_kernel_for_each_dtype():
    class Count(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func.__name__ in ("add", "__add__", "to")
            return func(*args, **(kwargs or {}))

    source = freeze({str(i): torch.ones(2, i, dtype=[torch.int64, torch.float32][i % 2]) for i in range(50)}, [2])
    a, b = tdfunc.pack(source), tdfunc.pack(source)
    with Count() as count:
        out = (a + b).to("meta")
    assert count.calls == 4 and out["7"].is_meta and out.device.type == "meta"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_packed_leaves_track_gradients_wherever_they_were_first_read(mode):
    x = torch.ones(2, requires_grad=True)
    packed = tdfunc.pack(freeze({"x": x, "y": torch.ones(3)}))
    with mode():
        packed["x"]
    (packed["x"] * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


TREE = freeze({"n": {"x": torch.ones(2, 3)}, "word": ["a", "b"]}, [2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tdfunc.map(torch.sum, TREE), RuntimeError, r"\('n', 'x'\).*batch size"),
        (lambda: tdfunc.map(lambda x: x.T, TREE, batch_size=[3]), RuntimeError, "'word'"),
        (lambda: tdfunc.map(torch.add, TREE, TREE.exclude("word")), KeyError, "lacks.*word"),
        (lambda: tdfunc.map(torch.neg, {"x": 1}), TypeError, "freeze"),
        (lambda: tdfunc.vmap(lambda t: t, 1)(TREE), IndexError, "batch dims only"),
        (lambda: tdfunc.vmap(lambda t: t, 0, 1)(TREE), IndexError, "batch dims only"),
        (lambda: tdfunc.vmap(lambda t: t, 0, None)(TREE), ValueError, r"\('n', 'x'\).*out_dims"),
        (lambda: tdfunc.vmap(lambda a, b: a)(TREE, torch.ones(3)), ValueError, r"\[2, 3\]"),
        (lambda: tdfunc.vmap(lambda a, b: a, (0,))(TREE, TREE), ValueError, "structure"),
        (lambda: tdfunc.vmap(lambda a, b: a)(TREE, 3), ValueError, "None"),
        (lambda: tdfunc.vmap(lambda t: t["word"] == "a")(TREE), RuntimeError, "inside vmap"),
        (lambda: tdfunc.vmap(lambda t: f"{t['word']}.png", out_dims=None)(TREE), RuntimeError, "inside vmap"),
        (lambda: tdfunc.grad(lambda t: t["i"].sum())(freeze({"i": 1})), ValueError, "floating-point"),
        (lambda: tdfunc.grad(lambda t: t["n", "x"].sum(), has_aux=True)(TREE), TypeError, "aux"),
        (lambda: tdfunc.grad(lambda t: t["n", "x"])(TREE), ValueError, "scalar"),
        (lambda: tdfunc.scan(lambda c, x: c, 0, TREE), TypeError, r"\(carry, y\)"),
        (lambda: tdfunc.scan(lambda c, x: (c, x), 0, TREE[:0]), ValueError, "one row"),
        (lambda: tdfunc.combine(TREE, TREE.select("n")), KeyError, r"\('n', 'x'\)"),
        (lambda: tdfunc.combine(Pair(1.0, 2.0), TREE[0]), TypeError, "classes"),
        (lambda: tdfunc.ravel(freeze({"x": 1.0, "id": 2**40 + 1})), ValueError, "'id'"),
        (lambda: tdfunc.ravel(TREE)[1](torch.ones(2, 4)), ValueError, "last dim is 3"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_gradient_can_be_differentiated_by_whatever_watches_it():
    tree, scale = freeze({"x": torch.randn(3)}, [3]), torch.tensor(2.0, requires_grad=True)

    def slope(t, scale):
        return tdfunc.vmap(tdfunc.grad(lambda row: row["x"] ** 3 * scale))(t)["x"]

    total = 3 * tree["x"].square().sum()
    assert_close(torch.autograd.grad(slope(tree, scale).sum(), scale)[0], total)
    assert_close(torch.func.jacfwd(slope, 1)(tree, scale.detach()).sum(), total)
    assert_close(torch.func.jacrev(slope)(tree, 2.0)["x"], torch.diag(12 * tree["x"]))
    with torch.no_grad():
        assert_close(slope(tree, scale), 6 * tree["x"].square())
        assert not slope(tree, scale).requires_grad
    unused = tdfunc.grad(lambda t: torch.ones(()))(tree)["x"]
    assert (
        not slope(tree, 2.0).requires_grad
        and not unused.requires_grad
        and pickle.loads(pickle.dumps(unused)).sum() == 0
    )


@pytest.mark.parametrize("op", [torch.sqrt, torch.log, lambda t: 1 / t, lambda t: t**0.5])
def test_an_unused_packed_leaf_gets_no_gradient_from_a_singularity(op):
    tree = freeze({"x": torch.ones(3), "y": torch.zeros(3)}, [3])
    for loss in (lambda t: op(t)["x"].sum(), lambda t: tdfunc.vmap(op)(t)["x"].sum()):
        same(tdfunc.grad(loss)(tdfunc.pack(tree)), tdfunc.grad(loss)(tree))


def test_packing_hides_nothing_about_single_leaves():
    tree = freeze({"x": torch.ones(1, 2, 2, 2, requires_grad=True), "y": torch.ones(1, 2, 2, 2)})
    packed, other = tdfunc.pack(tree), tdfunc.pack(tree.select("y", "x").double())
    total = packed + other
    assert not packed["y"].requires_grad and tdfunc.pack(total) is total
    same(packed.to(memory_format=torch.channels_last), tree)
    same(tdfunc.lazy_stack([packed, other]).unbind(), (tree, tree.double()))
    for bad in (lambda t: t & t, torch.bitwise_not):
        with pytest.raises(RuntimeError, match="at 'x'"):
            bad(tdfunc.pack(tree.detach()))


def test_scan_with_a_carry_that_is_written_in_place():
    start = TensorDict(x=torch.zeros(()))
    _, steps = tdfunc.scan(lambda carry, x: (carry.add_(x), carry), start, torch.ones(3))
    assert steps["x"].tolist() == [1, 2, 3] and start["x"] == 0


@given(any_trees(DENSE, min_batch_dims=1, min_side=1), st.booleans(), st.sampled_from([None, 1]))
def test_vmap_of_grad_is_the_stack_of_each_rows_gradient(tree, named, chunk_size):
    tree = tree.update({"left": torch.randn(tree.shape)})
    tree, scales = tree if named else tree.rename(None), torch.randn(len(tree))

    def loss(row, scale, shared):
        return (row["left"].sin() * scale * shared).sum(), row

    for argnums in (0, (1, 0), (0, 2)):
        gradient = tdfunc.value_and_grad(loss, argnums, has_aux=True)
        rows = [gradient(row, scale, scales[0]) for row, scale in zip(tree, scales, strict=True)]
        out = tdfunc.vmap(gradient, (0, 0, None), chunk_size=chunk_size)(tree, scales, scales[0])
        assert_close(out, tdfunc.pytree.map(lambda *xs: torch.stack(xs), *rows, is_leaf=tdfunc.is_tensor_collection))


def reversed_by_a_hook(w):
    hidden = w * 2
    hidden.register_hook(torch.neg)
    return hidden.square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        reversed_by_a_hook,
        lambda w: (w - w.detach()).max(),
        lambda w: torch.nn.functional.embedding(w[:, 0].detach().argsort(), w, padding_idx=0).sin().sum(),
    ],
)
def test_vmap_of_grad_is_not_merely_grad_of_the_mapped_sum(loss):
    weights = torch.randn(3, 5, 2)
    assert_close(tdfunc.vmap(tdfunc.grad(loss))(weights), torch.stack([tdfunc.grad(loss)(w) for w in weights]))
