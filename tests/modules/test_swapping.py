"""`from_module`, `from_modules`, `to_module` and `TensorDictParams`."""

import copy
import pickle

import pytest
import torch
from nn_zoo import LAYERS, build, flat, frozen, loop, mlp, score, tied
from torch import nn
from torch.testing import assert_close

import tdfunc
from tdfunc import TensorDict, from_module, from_modules
from tdfunc.nn import TensorDictParams


def test_from_module_lists_the_modules_own_tensors_under_every_key():
    net = nn.Sequential(tied(), frozen(), nn.BatchNorm1d(2))
    tree, state = from_module(net), net.state_dict(keep_vars=True)
    assert {key: id(x) for key, x in flat(tree).items()} == {key: id(x) for key, x in state.items()}
    assert tree.is_locked and not from_module(net, lock=False).is_locked
    assert not TensorDict.from_module(net).is_locked


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("kind", ["linear", "conv", "tied", "used twice", "frozen", "weight norm"])
def test_vmap_over_stacked_modules_matches_a_loop(kind, as_module):
    make, draw = LAYERS[kind]
    template, *members = build(make)
    params, x, before = from_modules(*members, as_module=as_module), draw(), template.state_dict(keep_vars=True)

    def run(p):
        with p.to_module(template):
            return template(x)

    output = torch.vmap(run)(params)
    score(output).backward()
    want, grads, state = loop(members, [x, x])
    assert_close(output, want)
    assert_close({key: flat(params)[key].grad for key in grads}, grads)
    assert_close({key: flat(params)[key] for key in state}, state)
    assert all(x is before[key] for key, x in template.state_dict(keep_vars=True).items())


@pytest.mark.parametrize("convert", [lambda t: t, lambda t: t.data, lambda t: t.detach().clone()])
def test_to_module_shares_memory_and_keeps_parameters_tied_and_frozen(convert):
    source, target = [nn.Sequential(tied(), frozen(), nn.BatchNorm1d(2)) for _ in range(2)]
    tree, before = convert(from_module(source)), from_module(target)
    old = tree.to_module(target)
    assert_close(target.state_dict(), source.state_dict())
    assert [x.requires_grad for x in target.parameters()] == [x.requires_grad for x in source.parameters()]
    assert all(isinstance(x, nn.Parameter) for x in target.parameters())
    assert target[1][2].bias.data_ptr() == tree["1", "2", "bias"].data_ptr()
    assert all(old[key] is x for key, x in before.items(True, True))


def test_one_key_of_a_tie_sets_both():
    net = tied()
    tdfunc.nn.parameters(tied()).thaw().to_module(net)
    assert net[0].weight is net[1].weight


@pytest.mark.parametrize("inplace", [False, True])
def test_blocks_nest_and_undo_themselves_after_an_error(inplace):
    net, first, second, x = mlp(), mlp(), mlp(), torch.randn(4)
    want, weight = net(x), net[0].weight
    with pytest.raises(ZeroDivisionError), from_module(first).to_module(net, inplace=inplace):
        with from_module(second).to_module(net, inplace=inplace):
            assert_close(net(x), second(x))
        assert_close(net(x), first(x))
        assert (net[0].weight is weight) == inplace
        raise ZeroDivisionError
    assert_close(net(x), want)


@pytest.mark.parametrize(("key", "inplace"), [("size", False), ("bias", True)])
def test_a_refused_write_changes_nothing(key, inplace):
    net = nn.Linear(2, 2)
    with pytest.raises((KeyError, ValueError), match=key):
        TensorDict({"weight": torch.zeros(2, 2), key: torch.zeros(5)}).to_module(net, inplace=inplace)
    assert net.weight.all()


def _owner():
    owner = nn.Module()
    owner.table = TensorDictParams(TensorDict(a={"w": torch.randn(2, 3)}, n=torch.arange(2), batch_size=2))
    return owner


def test_params_follow_their_owner():
    owner, other = _owner(), _owner()
    for twin in (copy.deepcopy(owner), pickle.loads(pickle.dumps(owner))):
        assert twin.table.batch_size == (2,) and twin.table["a", "w"] is next(twin.parameters())
        assert twin.table["a", "w"].data_ptr() != owner.table["a", "w"].data_ptr()
    owner.load_state_dict(other.state_dict(), assign=True)
    assert_close(owner.table.to_dict(), other.table.to_dict())
    assert owner.double().table["a", "w"].dtype == torch.float64 and owner.to("meta").table["n"].is_meta
    assert "table" in repr(owner.apply(lambda _: None).eval()) and not owner.table.training


def test_params_register_what_is_set():
    owner = _owner()
    owner.table["b", "c"] = torch.ones(2)
    owner.table["a"].update({"v": torch.ones(2)})
    owner.table.rename_key_("n", "m").exclude(("a", "w"), inplace=True)
    with pytest.raises(TypeError, match="'word'.*only tensors"):
        owner.table.update({"late": torch.ones(2), "word": "x"})
    assert [name for name, _ in owner.named_parameters()] == ["table.a.v", "table.b.c"]
    assert [name for name, _ in owner.named_buffers()] == ["table.m"]
    assert list(TensorDictParams({"x": torch.ones(1)}, no_convert=True).parameters()) == []


def test_pure_operations_on_params_give_plain_trees():
    table = _owner().table
    for result in (table[0], table + 1, table.data, table.clone(), table.select("a"), torch.stack([table, table])):
        assert type(result) is TensorDict
    (table["a"] * 2).sum(reduce=True).backward()
    assert table.grad["a", "w"].eq(2).all()
    table.data["a"].zero_()
    assert not table["a", "w"].any()


def test_call_rebinds_params():
    class Reader(nn.Module):
        def forward(self):
            return self.table["a", "w"]

    reader, other = Reader(), _owner()
    reader.table = _owner().table
    assert_close(tdfunc.nn.call(reader, tdfunc.nn.parameters(other)), other.table["a", "w"])


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda p, new: p.update_(new), [5, 5]),
        (lambda p, new: p.copy_(new), [5, 5]),
        (lambda p, new: p.set_(("layer", "w"), new["layer", "w"]), [5, 5]),
        (lambda p, new: p["layer"].update_(new["layer"]), [5, 5]),
        (lambda p, new: p.set_at_(("layer", "w"), 5.0, 0), [5, 1]),
        (lambda p, new: p.update_at_(new[0], 1), [1, 5]),
        (lambda p, new: p.fill_(("layer", "w"), 5), [5, 5]),
        (lambda p, new: p.zero_(), [0, 0]),
        (lambda p, new: p.apply_(lambda x: x * 3), [3, 3]),
    ],
)
def test_params_are_overwritten_outside_autograd(write, expected):
    params = TensorDictParams(TensorDict({"layer": {"w": torch.ones(2)}}, [2]))
    weight = params["layer", "w"]
    write(params, TensorDict({"layer": {"w": torch.full([2], 5.0, requires_grad=True)}}, [2]))
    assert params["layer", "w"] is weight and weight.tolist() == expected
    assert weight.is_leaf and weight.requires_grad and torch.is_grad_enabled()


def test_params_keep_their_device_until_their_owner_moves():
    owner = nn.Module()
    owner.table = TensorDictParams(TensorDict(a={"w": torch.ones(2)}, device="cpu"))
    assert owner.table.device == owner.table["a"].device == owner.table.clone().device == torch.device("cpu")
    assert owner.to("meta").table.set(("a", "v"), torch.ones(2))["a", "v"].is_meta and owner.table.device.type == "meta"
    assert _owner().to("meta").table.device is None


@pytest.mark.parametrize("convert", [lambda p: p.clone(), lambda p: p.to("meta"), lambda p: p.double(), copy.deepcopy])
def test_copies_of_params_keep_ties(convert):
    params = from_module(tied(), as_module=True)
    twin = convert(params)
    assert twin["0", "weight"] is twin["1", "weight"] is not params["0", "weight"]


def test_options_of_from_module():
    net = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    net.register_state_dict_post_hook(lambda module, state, *_: state.update({"0.bias": torch.ones(1)}))
    assert list(from_module(net, filter_empty=False).keys()) == ["0", "1"]
    assert from_modules(net, net, use_state_dict=True)["0", "bias"].tolist() == [[1], [1]]
    shared = from_modules(net, net, expand_identical=True)["0", "weight"]
    assert shared.shape == (2, 1, 1) and shared.data_ptr() == net[0].weight.data_ptr()
    with pytest.raises(NotImplementedError, match="every step"):
        from_modules(net, net, lazy_stack=True)


def test_from_module_lists_a_lazy_layers_parameters():
    layer = nn.LazyLinear(2)
    tree = from_module(layer)
    with tree.to_module(layer):
        layer(torch.ones(3))
    assert tree["weight"].shape == (2, 3)


@pytest.mark.parametrize("inplace", [False, True])
def test_to_module_through_the_state_dict(inplace):
    net, dest = nn.Linear(1, 1), TensorDict()
    weight, before = net.weight, net.weight.item()
    net.register_load_state_dict_pre_hook(lambda module, state, *_: state.update(weight=state["weight"] * 2))
    with TensorDict(weight=[[3.0]]).to_module(net, use_state_dict=True, inplace=inplace, swap_dest=dest) as old:
        assert net.weight.item() == 6 and old is dest and old["weight"].item() == before
    with pytest.raises(KeyError, match="typo"):
        TensorDict(weight=[[3.0]], typo=1).to_module(net, use_state_dict=True, inplace=inplace)
    assert net.weight is weight and weight.item() == before


def test_plain_tensors_can_take_the_place_of_parameters():
    layer = nn.Linear(1, 1)
    net, before = nn.Sequential(layer, layer), list(layer.named_parameters())
    own = from_module(net)
    with own.select(("0", "weight"), ("1", "weight")).detach().to_module(net, preserve_module_state=False):
        assert list(layer.state_dict()) == ["bias"] and not layer.weight.requires_grad
    assert list(layer.named_parameters()) == before
    assert own.detach().to_module(net, preserve_module_state=False, return_swap=False) is None
    with (own * 0).to_module(net):
        assert not list(net.parameters()) and net(torch.ones(1)) == 0
    own.to_module(net, preserve_module_state=False)
    assert list(layer.named_parameters()) == before and "weight" not in vars(layer)


@pytest.mark.parametrize("change", [lambda p: p.to(torch.float64, inplace=True), lambda p: p.roll(1, inplace=True)])
def test_params_are_not_replaced_behind_an_optimizers_back(change):
    table = _owner().table
    weight = table["a", "w"]
    with pytest.raises(RuntimeError, match="optimizer"):
        change(table)
    assert next(table.parameters()) is weight
