"""Modules of every kind that `tdfunc.nn` promises to run, and the loop that they are checked against."""

import collections
import functools
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

needs_traced_calls = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch.compile cannot trace nn.call")


class Net(nn.Module):
    """A module made of `layers`, whose forward is `run(self, x)`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)

    def apply_layer(self, x):
        return self.layer(x)


class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table)

    def forward(self, x):
        return nn.functional.embedding(x, self.table, -2)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


def tied():
    net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    net[1].weight = net[0].weight
    return net


def used_twice():
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(layer, nn.Tanh(), layer)


def frozen():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def hooked():
    net = mlp()
    net[0].register_forward_pre_hook(lambda layer, args: (args[0] * layer.weight.sum(),))
    net[0].register_forward_hook(lambda _, args, out: out * net[2].bias.sum())
    return net


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(4, 3))


def trained(norm):
    """A norm layer in eval mode, with statistics of its own."""
    norm(torch.randn(5, 4))
    return norm.eval()


def counting():
    def run(self, x):
        self.total = self.total + self.layer(x).detach().sum()
        self.calls += 1
        self.last = x
        return self.layer(x) * self.total * self.calls

    return Net(run, layer=nn.Linear(4, 2), total=nn.Buffer(torch.randn(())), calls=nn.Buffer(torch.tensor(0)))


def packed_rnn():
    def run(self, x):
        self.rnn.flatten_parameters()
        out, hidden = self.rnn(PackedSequence(x, torch.tensor([2, 2, 1])))
        return out.data, hidden

    return Net(run, rnn=nn.LSTM(4, 3, 2, bidirectional=True))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 2)


def attention():
    return Net(lambda self, x: self.layer(x, x, x), layer=nn.MultiheadAttention(4, 2, batch_first=True))


def cell(kind):
    return Net(lambda self, x: self.layer(x, self.layer(x)), layer=kind(4, 3))


def floats(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64)


def tokens():
    return torch.randint(7, (5,))


ROWS, STEPS = floats(5, 4), floats(3, 3, 4)
LAYERS = {
    "linear": (mlp, ROWS),
    "linear on a vector": (mlp, floats(4)),
    "linear on no rows": (mlp, floats(0, 4)),
    "linear on steps": (mlp, STEPS),
    "no parameters": (nn.Tanh, ROWS),
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4)), floats(2, 2, 4, 4)),
    "tied": (tied, tokens),
    "padding": (lambda: nn.Embedding(2, 3, padding_idx=-1), lambda: torch.randperm(4) % 2),
    "padding, functional": (
        lambda: Lookup(torch.randn(2, 3)),
        lambda: torch.randperm(4) % 2,
    ),
    "used twice": (used_twice, ROWS),
    "frozen": (frozen, ROWS),
    "hooks": (hooked, ROWS),
    "batch norm": (lambda: nn.BatchNorm1d(4), ROWS),
    "batch norm, cumulative": (lambda: trained(nn.BatchNorm1d(4, momentum=None)).train(), ROWS),
    "batch norm, eval": (lambda: trained(nn.BatchNorm1d(4)), ROWS),
    "batch norm, bare": (lambda: nn.BatchNorm1d(4, affine=False), ROWS),
    "batch norm, untracked": (lambda: nn.BatchNorm1d(4, track_running_stats=False), ROWS),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), STEPS),
    "assigned buffers": (counting, ROWS),
    "attention": (attention, STEPS),
    "attention, eval": (lambda: attention().eval(), STEPS),
    "encoder": (encoder, STEPS),
    "encoder, eval": (lambda: encoder().eval(), STEPS),
    "decoder": (lambda: Net(lambda s, x: s.layer(x, x), layer=nn.TransformerDecoderLayer(4, 2, 6, 0.0)), STEPS),
    "rnn": (lambda: nn.RNN(4, 3, 2, bias=False), floats(2, 3, 4)),
    "rnn, relu": (lambda: nn.RNN(4, 3, nonlinearity="relu"), ROWS),
    "gru": (lambda: nn.GRU(4, 3, 2, batch_first=True, bidirectional=True), floats(2, 3, 4)),
    "lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2), floats(2, 3, 4)),
    "lstm, packed": (packed_rnn, ROWS),
    "gru, parametrized": (lambda: parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0"), STEPS),
    "rnn cell": (lambda: cell(nn.RNNCell), ROWS),
    "gru cell": (lambda: cell(nn.GRUCell), floats(4)),
    "lstm cell": (lambda: cell(nn.LSTMCell), ROWS),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 3)), ROWS),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), ROWS),
    "spectral norm, eval": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)).eval(), ROWS),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4), orthogonal_map="cayley"), ROWS),
    "old weight norm": (old_weight_norm, ROWS),
    "pruned": (lambda: prune.random_unstructured(nn.Linear(4, 3), "weight", 0.5), ROWS),
}


class Helper:
    def __init__(self, owner):
        self.owner, self.itself = owner, self

    def __call__(self, x):
        return self.owner.layer(x)


Pair = collections.namedtuple("Pair", ["layer", "scale"])


def _compiled_in_place(net):
    net.layer.compile(backend="eager")
    return net.layer


def _compiled_wrapper(net):
    net.layer = torch.compile(net.layer, backend="eager")
    return net.apply_layer


def _recursive(net):
    def run(x, again=True):
        return run(x, False) if again else net.layer(x)

    return run


#: Ways in which a module may hold on to its own `layer`: what it stores, and how forward then calls that.
REFERENCES = {
    "method": (lambda net: net.layer.forward, lambda held, x: held(x)),
    "partial": (lambda net: functools.partial(nn.functional.linear, weight=net.layer.weight), lambda held, x: held(x)),
    "closure": (lambda net: lambda x: net.layer(x), lambda held, x: held(x)),
    "recursive closure": (_recursive, lambda held, x: held(x)),
    "default argument": (lambda net: lambda x, layer=net.layer: layer(x), lambda held, x: held(x)),
    "list": (lambda net: [net.layer], lambda held, x: held[0](x)),
    "dict of parameters": (lambda net: {"w": (net.layer.weight,)}, lambda held, x: x @ held["w"][0].T),
    "dict keyed by layer": (lambda net: {net.layer: 2}, lambda held, x: next(iter(held))(x)),
    "named tuple": (lambda net: Pair(net.layer, 2), lambda held, x: held.layer(x)),
    "unregistered container": (lambda net: [nn.Sequential(net.layer)], lambda held, x: held[0](x)),
    "object": (Helper, lambda held, x: held.itself(x)),
    "weak reference": (weakref.ref, lambda held, x: held().layer(x)),
    "compiled in place": (_compiled_in_place, lambda held, x: held(x)),
    "compiled wrapper": (_compiled_wrapper, lambda held, x: held(x)),
    "compiled method": (lambda net: torch.compile(net.layer.forward, backend="eager"), lambda held, x: held(x)),
}


def referring(store, use):
    net = Net(lambda self, x: use(self.held, x), layer=nn.Linear(4, 3))
    net.held = store(net)
    return net


def build(make, count=3):
    """Members in double precision, all of whose parameters differ."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    members = [make() for _ in range(count)]
    torch.set_default_dtype(default)
    for member in members:
        for x in member.parameters():
            x.data += 0.1 * torch.randn_like(x)
    return members


def score(output):
    return sum(x.sin().sum() for x in pytree.tree_leaves(output))


def stacked(values):
    return pytree.tree_map(lambda *xs: torch.stack(xs), *values)


def loop(members, inputs):
    """The stacked outputs, gradients and buffers of separate modules, run in the ordinary way."""
    outputs = [member(x) for member, x in zip(members, inputs, strict=True)]
    if (total := score(outputs)).requires_grad:
        total.backward()
    grads = [{name: x.grad for name, x in m.named_parameters() if x.grad is not None} for m in members]
    return stacked(outputs), stacked(grads), stacked([dict(member.named_buffers()) for member in members])


def flat(tree):
    return tree.flatten_keys().to_dict()
