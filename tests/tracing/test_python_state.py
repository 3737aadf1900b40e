"""Law 3 for Python state: what changes between calls is followed, and a function that changes state is right."""

import argparse
import cProfile
import dataclasses
import gc
import itertools
import logging
import os
import sysconfig
import threading
import types
import typing

import numpy as np
import pytest
import torch
from jit_checks import counted, replayed

import tdfunc
from tdfunc import nn
from tdfunc.testing import assert_close

SCRIPT = """
import argparse, array, collections, configparser, contextvars, copy, dataclasses, enum, functools, importlib
import contextlib, itertools, math, operator, os, pathlib, queue, random, sys, threading, types, weakref
import numpy as np, torch, tdfunc
from tdfunc import nn
class Plain:
    def __init__(self, **values): self.__dict__.update(values)
@dataclasses.dataclass
class Config:
    lr: float = 2.0
@dataclasses.dataclass(slots=True)
class Slotted:
    lr: float = 2.0
class Net(torch.nn.Module):
    scale = 1.0
    def __init__(self):
        super().__init__()
        self.layer, self.extra = torch.nn.Linear(2, 2), [1.0]
        self.register_buffer("shift", torch.zeros(2))
    def forward(self, x): return self.layer(x) * self.scale * self.extra[-1] + self.shift
def closure(value):
    def get(): return value
    def put(new):
        nonlocal value
        value = new
    return get, put
def module(name, source):
    made = types.ModuleType(name)
    patch.setitem(sys.modules, name, made)
    exec(source, vars(made))
    return made
"""
_SCRIPT = compile(SCRIPT, "script.py", "exec")


@pytest.fixture
def script(monkeypatch):
    """Gives the globals of a new script, in which `f(x)` is an expression."""

    def make(setup, expression):
        scope = {"__name__": "__main__", "patch": monkeypatch}
        exec(_SCRIPT, scope)
        exec(f"{setup}\ndef f(x): return {expression}", scope)
        return scope

    return make


#: A script's start, what its function returns, and a change between two calls.
WAYS = [
    # Variables
    ("k = 2", "x * k", "k = 3"),
    ("k = 2", "x.int() * k", "k = 2.0"),
    ("k = 0.0", "x / k", "k = -0.0"),
    ("k = None", "x if k is None else -x", "k = 1"),
    ("k = torch.ones(2)", "x * k", "k = k + 1"),
    ("k = torch.ones(2)", "x * k", "k.add_(1)"),
    ("k = torch.ones(2)", "x * k", "k.data = torch.full((1,), 3.0, dtype=torch.float64)"),
    ("k = torch.ones(2); k.gain = 2", "x * k.gain", "k.gain = 3"),
    ("k = torch.ones(2)", "x * k.shape[0]", "k.data = torch.ones(7)"),
    ("k = torch.ones(2)", "x * (2 if k.requires_grad else 1)", "k.requires_grad_()"),
    ("m = Net()", "x * torch.finfo(m.layer.weight.dtype).bits", "m.double()"),
    ("import multiprocessing; k = multiprocessing.Value('d', 2.0)", "x * k.value", "k.value = 3"),
    ("a = np.ones(1, [('lr', 'f')]); k = a[0]", "x * float(k['lr'])", "a['lr'] = 3"),
    ("module('settings', 'k = 2')\ndef g():\n import settings\n return settings.k",
     "x * g()", "module('settings', 'k = 3')"),
    ("class A: k = 2\nclass B: k = 3\nclass C(A): pass", "x * C.k", "C.__bases__ = (B,)"),
    # Patches of torch
    ("m = torch.nn.Tanh()", "m(x)", "patch.setattr(torch.nn.Tanh, 'forward', lambda self, x: x)"),
    ("m = torch.nn.Softplus()", "m(x)", "patch.setattr(torch.nn.functional, 'softplus', lambda x, *_: x)"),
    ("from torch.distributions import *\nclass N(Normal): pass\nkl_divergence(N(0, 1), N(0, 1))",
     "kl_divergence(N(x, 1), N(0, 1))", "register_kl(N, N)(lambda p, q: p.loc)"),
    # Names that are computed
    ("k = 2", "x * globals()['k']", "k = 3"),
    ("", "x * globals().get('k', 1)", "k = 3"),
    ("k = 2", "x * eval('k')", "k = 3"),
    ("k = 2", "sum([x * k for _ in range(2)])", "k = 3"),
    ("", "x * abs(-2)", "abs = lambda v: v"),
    ("import builtins; patch.setattr(builtins, 'RATE', 2, raising=False)", "x * RATE", "builtins.RATE = 3"),
    ("get, put = closure(2)", "x * get()", "put(3)"),
    ("get, put = closure({'a': [2]})", "x * get()['a'][0]", "get()['a'][0] = 3"),
    ("act = torch.sin", "act(x)", "act = torch.cos"),
    ("lib = math", "x * lib.pi", "lib = Plain(pi=3)"),
    # Functions
    ("def g(x): return x * 2", "g(x)", "def g(x): return x * 3"),
    ("def g(x): return x * 2", "g(x)", "g.__code__ = (lambda x: x * 3).__code__"),
    ("", "x * 2", "f.__code__ = (lambda x: x * 3).__code__"),
    ("def g(x, k=2): return x * k", "g(x)", "g.__defaults__ = (3,)"),
    ("def g(x, *, k=2): return x * k", "g(x)", "g.__kwdefaults__['k'] = 3"),
    ("ks = [2]\ndef g(x, ks=ks): return x * ks[0]", "g(x)", "ks[0] = 3"),
    ("def g(x): return x * g.k\ng.k = 2", "g(x)", "g.k = 3"),
    ("def g(x): return x", "x * getattr(g, 'k', 2)", "g.k = 3"),
    ("g = functools.partial(lambda x, k: x * k, k=2)", "g(x)", "g.keywords['k'] = 3"),
    ("c = Config(); g = functools.partial(lambda c, x: x * c.lr, c)", "g(x)", "c.lr = 3"),
    ("k = 2\n@torch.no_grad()\ndef g(x): return x * k", "g(x)", "k = 3"),
    ("k = 2\n@contextlib.contextmanager\ndef block(): yield\n@block()\ndef g(x): return x * k", "g(x)", "k = 3"),
    ("get, put = closure(2); g = tdfunc.vmap(tdfunc.grad(lambda x: x * get()))", "g(x)", "put(3)"),
    ("get, put = closure(2); g = tdfunc.jit(lambda x: x * get())", "g(x)", "put(3)"),
    ("k = 2", "tdfunc.scan(lambda c, _: (c * k, None), x, length=2)[0]", "k = 3"),
    ("k = 2", "tdfunc.cond(x.sum() > 0, lambda: x * k, lambda: x)", "k = 3"),
    ("g = functools.singledispatch(lambda v: 2)", "x * g(1)", "g.register(int, lambda v: 3)"),
    ("k = 2; g = functools.cache(lambda: k)", "x * g()", "k = 3; g.cache_clear()"),
    ("g = functools.lru_cache(4)(lambda: Config())", "x * g().lr", "g().lr = 3"),
    ("c = Config(); g = operator.attrgetter('lr')", "x * g(c)", "c.lr = 3"),
    ("d = {'k': 2}; g = d.get", "x * g('k')", "d['k'] = 3"),
    ("k = 2\ndef g(): yield k", "x * sum(g())", "k = 3"),
    # Containers
    ("d = {'k': 2}", "x * d['k']", "d['k'] = 3"),
    ("d = {}", "x * d.get('k', 2)", "d['k'] = 3"),
    ("d = {'a': 2}", "x * d.get('a', 5)", "d['b'] = d.pop('a')"),
    ("d = {'a': 2, 'b': 3}", "x * next(iter(d.values()))", "d['a'] = d.pop('a')"),
    ("d = collections.OrderedDict(a=2, b=3)", "x * list(d.values())[0]", "d.move_to_end('a')"),
    ("d = {'a': {'b': [{'c': 2}]}}", "x * d['a']['b'][0]['c']", "d['a']['b'][0]['c'] = 3"),
    ("d = {'a': {'k': 2}}; key = 'a'", "x * d[key]['k']", "d['a']['k'] = 3"),
    ("d = dict.fromkeys(range(5000), 2)", "x * d.get(4321)", "d[4321] = 3"),
    ("d = collections.defaultdict(lambda: 2)", "x * d['k']", "d['k'] = 3"),
    ("d = collections.Counter()", "x * d['k']", "d.update('k')"),
    ("d = collections.ChainMap({}, {'k': 2})", "x * d['k']", "d.maps[1]['k'] = 3"),
    ("d = collections.UserDict(k=2)", "x * d['k']", "d['k'] = 3"),
    ("d = {'k': 2}; view = types.MappingProxyType(d)", "x * view['k']", "d['k'] = 3"),
    ("d = {'k': 2}; view = d.values()", "x * sum(view)", "d['k'] = 3"),
    ("class D(dict): __getattr__ = dict.__getitem__\nd = D(k=2)", "x * d.k", "d['k'] = 3"),
    ("ks = [2]", "x * len(ks)", "ks.append(0)"),
    ("ks = [3, 2]", "x * ks[0]", "ks.sort()"),
    ("ks = list(range(5000))", "x * ks[4321]", "ks[4321] = 0"),
    ("a, b = [1, 2], [3]", "x * sum(a) - sum(b)", "b.insert(0, a.pop())"),
    ("ks = ([2],)", "x * ks[0][0]", "ks[0][0] = 3"),
    ("ks = collections.deque([1, 2], 2)", "x * sum(ks)", "ks.append(3)"),
    ("ks = set()", "x * ('a' in ks)", "ks.add('a')"),
    ("ks = collections.namedtuple('P', 'c')(Config())", "x * ks.c.lr", "ks.c.lr = 3"),
    ("ks = bytearray([2])", "x * ks[0]", "ks[0] = 3"),
    ("ks = array.array('d', [2])", "x * ks[0]", "ks[0] = 3"),
    ("ks = np.ones(5000)", "x * ks[4321]", "ks[4321] = 3"),
    ("ks = np.ones(2, 'f')", "x * torch.from_numpy(ks)", "ks *= 3"),
    ("ks = np.ones(2); view = np.broadcast_to(ks, (2, 2))", "x * view.sum()", "ks[0] = 3"),
    ("ks = np.array([Config()])", "x * ks[0].lr", "ks[0].lr = 3"),
    ("t = tdfunc.TensorDict(k=2.0)", "x * t['k']", "t['k'] = 3.0"),
    ("t = tdfunc.TensorDict(a={'k': 2.0})", "x * len(t['a'].keys())", "t['a', 'j'] = 3.0"),
    ("t = tdfunc.TensorDict(k=torch.ones(2))", "x * t.ndim", "t.batch_size = [2]"),
    ("t = tdfunc.freeze({'c': tdfunc.NonTensorData(Config())})", "x * t['c'].lr", "t['c'].lr = 3"),
    # Objects
    ("c = Config()", "x * c.lr", "c.lr = 3"),
    ("c = Config()", "x * c.lr", "vars(c)['lr'] = 3"),
    ("c = Config()", "x * c.lr", "c.__dict__ = {'lr': 3}"),
    ("c = Config(5)", "x * c.lr", "del c.lr"),
    ("c = Config()", "x * hasattr(c, 'new')", "c.new = 1"),
    ("c = Config()", "x * dataclasses.asdict(c)['lr']", "c.lr = 3"),
    ("c = Config()", "x * dataclasses.replace(c).lr", "c.lr = 3"),
    ("c = Config()", "x * sum(vars(copy.copy(c)).values())", "c.lr = 3"),
    ("c = Config()", "x * len('{0.lr}'.format(c))", "c.lr = 3"),
    ("c = Config()", "x * len(repr(c))", "c.lr = 3"),
    ("c = Config()", "x * object.__getattribute__(c, 'l' + chr(114))", "c.lr = 3"),
    ("c = Slotted()", "x * c.lr", "c.lr = 3"),
    ("c = Slotted()", "x * getattr(c, 'lr', 5)", "del c.lr"),
    ("c = Slotted(); del c.lr", "x * getattr(c, 'lr', 5)", "c.lr = 3"),
    ("c = argparse.Namespace(lr=2)", "x * vars(c)['lr']", "c.lr = 3"),
    ("c = argparse.Namespace(w_a=2); name = 'a'", "x * getattr(c, f'w_{name}')", "c.w_a = 3"),
    ("c = types.SimpleNamespace(lr=2)", "(lambda lr: x * lr)(**vars(c))", "c.lr = 3"),
    ("c = leaf = Plain(k=2)\nfor _ in range(1100): c = Plain(up=c)\n"
     "def g(c):\n while hasattr(c, 'up'): c = c.up\n return c.k",
     "x * g(c)", "leaf.k = 3"),
    ("c = Config()\nclass L:\n def __init__(self): self.k = c.lr", "x * L().k", "c.lr = 3"),
    ("class C:\n _k = 2\n k = property(lambda self: self._k)\nc = C()", "x * c.k", "c._k = 3"),
    ("class C:\n def __getattr__(self, n): return self.d[n]\nc = C(); c.d = {'k': 2}", "x * c.k", "c.d['k'] = 3"),
    ("class C:\n k = 2\n def __rmul__(self, x): return x * self.k\nc = C()", "x * c", "c.k = 3"),
    ("class C:\n k = functools.cached_property(lambda self: self.j)\nc = C(); c.j = 2", "x * c.k", "c.j = 3; del c.k"),
    ("c = Config(); ref = weakref.ref(c)", "x * ref().lr", "c.lr = 3"),
    ("c = Config(); proxy = weakref.proxy(c)", "x * proxy.lr", "c.lr = 3"),
    ("c = threading.local(); c.k = 2", "x * c.k", "c.k = 3"),
    ("c = contextvars.ContextVar('c', default=2)", "x * c.get()", "c.set(3)"),
    ("c = threading.Event()", "x * c.is_set()", "c.set()"),
    ("c = queue.Queue()", "x * c.qsize()", "c.put(1)"),
    ("c = configparser.ConfigParser(); c['a'] = {'k': 2}", "x * c.getint('a', 'k')", "c['a']['k'] = '3'"),
    ("c = pathlib.Path('ab')", "x * len(str(c))", "c /= 'c'"),
    ("E = enum.Enum('E', 'a b'); c = Plain(e=E.a)", "x * c.e.value", "c.e = E.b"),
    ("c = torch.optim.SGD([torch.ones(1)], 2)", "x * c.param_groups[0]['lr']", "c.param_groups[0]['lr'] = 3"),
    ("c = torch.distributions.Normal(0., 1.)", "c.log_prob(x)", "c.loc = c.loc + 1"),
    ("c = random.Random(0)", "x * copy.copy(c).random()", "c.random()"),
    # Classes
    ("class C: k = 2", "x * C.k", "C.k = 3"),
    ("class C: k = 2\nclass D(C): pass\nc = D()", "x * c.k", "D.k = 3"),
    ("class C: ks = [2]\nc = C()", "x * type(c).ks[0]", "C.ks[0] = 3"),
    ("class C:\n def g(self): return 2\nc = C()", "x * c.g()", "C.g = lambda self: 3"),
    ("class C:\n def g(self): return 2\nc = C()", "x * c.g()", "c.g = lambda: 3"),
    ("class C: k = 2\nclass D: k = 3\nc = C()", "x * c.k", "c.__class__ = D"),
    ("class C:\n k = 2\n g = classmethod(lambda cls: cls.k)", "x * C.g()", "C.k = 3"),
    ("class M(type): k = 2\nclass C(metaclass=M): pass", "x * C.k", "M.k = 3"),
    # Python's modules
    ("m = module('my_config', 'k = 2')", "x * m.k", "m.k = 3"),
    ("m = module('my_config', 'k = 2'); name = 'k'", "x * getattr(m, name)", "m.k = 3"),
    ("m = module('my_config', 'k = 2\\ng = lambda: k'); g = m.g", "x * g()", "m.k = 3"),
    ("m = module('my_config', 'k = 2')\ndef g():\n from my_config import k\n return k", "x * g()", "m.k = 3"),
    ("m = module('my_config', 'k = 2')", "x * sys.modules['my_config'].k", "m.k = 3"),
    ("m = module('my_config', 'k = 2')", "x * importlib.import_module('my_config').k", "m.k = 3"),
    ("patch.setenv('MY_K', '2')", "x * int(os.environ['MY_K'])", "os.environ['MY_K'] = '3'"),
    ("patch.setenv('MY_K', '2')", "x * int(os.getenv('MY_K'))", "os.environ['MY_K'] = '3'"),
    ("patch.setattr(sys, 'argv', ['a'])", "x * len(sys.argv)", "sys.argv.append('b')"),
    ("", "torch.nn.functional.mish(x)", "patch.setattr(torch.nn.functional, 'mish', torch.sin)"),
    ("", "x * torch.initial_seed()", "torch.manual_seed(torch.initial_seed() % 5 + 1)"),
    # torch's modules
    ("m = Net()", "m(x)", "m.scale = 3"),
    ("m = Net()", "m(x)", "m.extra.append(3)"),
    ("m = Net()", "m(x)", "m.shift = torch.ones(2)"),
    ("m = Net()", "m(x)", "m.layer = torch.nn.Tanh()"),
    ("m = Net()", "m(x)", "m.layer.bias = None"),
    ("m = Net()", "m(x)", "m.load_state_dict(Net().state_dict(), assign=True)"),
    ("m = Net()", "m(x)", "m.forward = torch.sin"),
    ("m = Net()", "m(x)", "m.layer.register_forward_hook(lambda m, a, y: -y)"),
    ("m = Net(); h = m.register_forward_pre_hook(lambda m, a: -a[0])", "m(x)", "h.remove()"),
    ("m = Net(); get, put = closure(2); m.register_forward_hook(lambda m, a, y: y * get())", "m(x)", "put(3)"),
    ("m = Net()", "m(x)", "patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda m, a, y: y + 1)"),
    ("m = Net()", "m(x)", "torch.nn.utils.parametrize.register_parametrization(m.layer, 'weight', torch.nn.Tanh())"),
    ("m = Net(); p = nn.parameters(m)", "nn.call(m, p, x)", "m.extra[0] = 3"),
    ("m = Net(); p = nn.parameters(m)", "nn.call(m, p, x)", "Net.scale = 3"),
    ("m = nn.Ensemble([Net(), Net()])", "m(x)", "m.stacked.scale = 3"),
    ("m = torch.nn.Sequential(torch.nn.LeakyReLU())", "m(-x)", "m[0].negative_slope = 0.5"),
    ("m = torch.nn.Sequential()", "m(x)", "m.append(torch.nn.Tanh())"),
    ("m = torch.nn.BatchNorm1d(1)", "m(x[:, None])", "m.eval()"),
    ("k = 2\nclass F(torch.autograd.Function):\n forward = staticmethod(lambda c, x: x + 0)\n"
     " backward = staticmethod(lambda c, g: g * k)",
     "torch.autograd.grad(F.apply(y := x.clone().requires_grad_()).sum(), y)[0]", "k = 3"),
]  # fmt: skip


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("setup, expression, change", WAYS, ids=[f"{i}: {way[1]}" for i, way in enumerate(WAYS)])
def test_a_change_between_calls_is_followed(script, setup, expression, change):
    scope, x = script(setup, expression), torch.tensor([1.0, 2.0])
    body = counted(scope["f"])
    jitted = replayed(body)
    before, _, traces = jitted(x), jitted(x), body.calls
    jitted(x)
    assert body.calls == traces, "it never settles"
    exec(change, scope)
    got, want = jitted(x), scope["f"](x)
    assert_close(got, want)
    assert want.dtype != before.dtype or not torch.equal(want, before), "the change has no effect"


#: A script's start, what its function returns, an expression for the state that it changes, and the name to give.
CHANGES = [
    ("n = 0\ndef g():\n global n\n n += 1\n return n", "x * g()", "n", "n"),
    ("get, put = closure(0)", "x * (put(get() + 1) or get())", "get()", "value"),
    ("c = Config()", "x * (setattr(c, 'lr', c.lr + 1) or c.lr)", "c.lr", r"c\.lr"),
    ("c = Slotted(torch.ones(2))", "setattr(c, 'lr', c.lr + x) or c.lr", "c.lr", r"c\.lr"),
    ("c = Config(1)",
     "x * (object.__setattr__(c, 'other', len(vars(c).get('other', '')) * 'a' + 'a') or 1)", "c.other", "other"),
    ("class C: n = 0", "x * (setattr(C, 'n', C.n + 1) or C.n)", "C.n", r"C\.n"),
    ("log = []", "log.append(x * 2) or x", "log", "log"),
    ("log = collections.deque([0], 1)", "log.append(log[0] + 1) or x", "list(log)", "log"),
    ("d = {'n': 0}", "d.update(n=d['n'] + 1) or x * d['n']", "d", r"d\['n'\]"),
    ("ks = [1, 2, 3, 4, 5]", "x * ks.pop()", "ks", "ks"),
    ("ks = np.zeros(1)", "x * np.add(ks, 1, out=ks)[0]", "ks.tolist()", "ks"),
    ("ks = itertools.count()", "x * next(ks)", "next(ks)", "ks"),
    ("ks = (i * i for i in range(9))", "x * next(ks)", "next(ks)", "ks"),
    ("ks = iter(torch.utils.data.DataLoader(torch.arange(9.0)))", "x * next(ks)", "next(ks)", "ks"),
    ("q = queue.Queue(); [q.put(i) for i in range(9)]", "x * q.get()", "q.qsize()", "queue"),
    ("random.seed(0)", "x * random.random()", "random.random()", "generator"),
    ("np.random.seed(0)", "x * np.random.rand()", "np.random.rand()", "generator"),
    ("np.random.seed(0); lib = Plain(xp=np)",
     "x * (lambda xp: xp.random.rand())(lib.xp)", "np.random.rand()", "generator"),
    ("rng = np.random.default_rng(0)", "x * rng.random()", "rng.random()", "rng"),
    ("seeds = np.random.SeedSequence(0)",
     "x * np.random.default_rng(seeds.spawn(1)[0]).random()", "seeds.n_children_spawned", "seeds"),
    ("import ctypes; n = ctypes.c_int(0)", "x * (setattr(n, 'value', n.value + 1) or n.value)", "n.value", "n"),
    ("ks = np.zeros(2, 'f')", "torch.from_numpy(ks).add_(x) * 1", "ks.tolist()", "NumPy"),
    ("k = contextvars.ContextVar('k', default=0)",
     "tdfunc.scan(lambda c, _: (k.set(k.get() + 1) and c * k.get(), None), x, length=2)[0]", "k.get()", "k"),
    ("torch.manual_seed(5)", "torch.manual_seed(1) and torch.rand(2)", "torch.rand(1)", "seeds"),
    ("g = torch.Generator().manual_seed(0)", "torch.rand(2, generator=g)", "torch.rand(1, generator=g)", "Generator"),
    ("t = tdfunc.TensorDict(k=torch.ones(2))", "t.set('k', t['k'] + x)['k']", "t", "k"),
    ("m = Net()", "setattr(m, 'shift', m.shift + x) or m.shift", "m.shift", "shift"),
    ("log = []; c = Config(1)", "log.append(c.lr) or setattr(c, 'lr', x * 2) or x", "log", "log|lr"),
    ("log = []", "log.append(1) or torch.eye(2).to_sparse().to_dense() @ x", "log", "sparse"),
    ("from concurrent.futures import ThreadPoolExecutor; ks = [1]",
     "x * ThreadPoolExecutor(1).submit(lambda: ks.append(1) or len(ks)).result()", "ks", "thread"),
    ("log = []", "tdfunc.scan(lambda c, _: (log.append(1) or c * len(log), None), x, length=3)[0]", "log", "log"),
    ("c = Config(0)", "tdfunc.cond(x[0] < 0, lambda: setattr(c, 'lr', c.lr + 1) or x, lambda: -x)", "c.lr", r"c\.lr"),
]  # fmt: skip


@pytest.mark.parametrize("setup, expression, state, name", CHANGES, ids=[change[1] for change in CHANGES])
def test_a_function_that_changes_state_is_right_and_says_why(script, setup, expression, state, name):
    def outcome(wrap):
        scope = script(setup, expression)
        f = wrap(scope["f"])
        return [f(torch.tensor([1.0, 2.0])) for _ in range(4)], eval(state, scope)

    with pytest.warns(UserWarning, match=f"plain Python.*({name})") as caught:
        got = outcome(replayed)
    assert_close(got, outcome(lambda f: f))
    assert len(caught) == 1


def test_draws_from_an_unseeded_generator_differ():
    f = replayed(lambda x: x * np.random.default_rng().random())
    with pytest.warns(UserWarning, match="entropy"):
        assert len({f(torch.ones(())).item() for _ in range(3)}) == 3


def test_a_write_of_the_value_that_is_there_is_not_lost(script):
    scope = script("c = Config(1)", "setattr(c, 'lr', 1) or x")
    f = replayed(scope["f"])
    f(torch.ones(1))
    scope["c"].lr = 5
    f(torch.ones(1))
    assert scope["c"].lr == 1


CACHES = [
    ("mask = functools.cache(lambda n: torch.ones(n))", "x * mask(2)", "mask(2)"),
    ("mask = functools.lru_cache(8)(lambda n: torch.ones(n)); old = mask(3)",
     "x * mask(2)", "mask(2) * (mask(3) is old)"),
    ("d = {}", "x * (d['k'] if d else d.setdefault('k', torch.ones(2)))", "d['k']"),
    ("d = {}", "x * d.setdefault('k', 2)", "torch.ones(2) * d['k'] / 2"),
    ("class C: k = functools.cached_property(lambda self: torch.ones(2))\nc = C()", "x * c.k", "c.k"),
    ("m = torch.nn.Dropout()", "m.eval()(x)", "m(torch.ones(2))"),
    ("mask = functools.cache(lambda n: torch.ones(n))",
     "tdfunc.scan(lambda c, _: (c + mask(2), c), x, length=3)[1]", "mask(2)"),
    ("d = torch.distributions.Categorical(logits=torch.zeros(2))",
     "tdfunc.scan(lambda c, _: (c * d.probs, c), x, length=3)[1] * d.probs", "d.probs * 2"),
]  # fmt: skip


@pytest.mark.filterwarnings("error:tdfunc.jit")
@pytest.mark.parametrize("setup, expression, ones", CACHES, ids=[cache[0] for cache in CACHES])
def test_a_cache_settles_and_holds_real_tensors(script, setup, expression, ones):
    scope, x = script(setup, expression), torch.tensor([1.0, 2.0])
    body = counted(scope["f"])
    f = replayed(body)
    results, runs = [f(x), f(x)], body.calls
    assert_close([*results, f(x)], [scope["f"](x)] * 3)
    assert body.calls == runs and eval(ones, scope).tolist() == [1, 1]


@pytest.mark.filterwarnings("error:tdfunc.jit")
def test_state_that_the_function_does_not_read_causes_no_trace(monkeypatch):
    class Trainer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.steps, self.history = torch.nn.Linear(2, 2), 0, []
            self.data, self.batches = list(range(300_000)), itertools.count()
            self.args, self.logs = argparse.Namespace(rate=0.5, epoch=0), {"scale": 2, "step": 0}
            self.update = replayed(counted(self.descend))

        def forward(self, x):
            return self.layer(x) * self.logs["scale"]

        def descend(self, params):
            logging.getLogger(__name__).info("tracing")
            return nn.call(self, params, torch.ones(2)).mul(getattr(self.args, "rate", 1))

    trainer = Trainer()
    params, before = nn.parameters(trainer), dict(vars(Trainer))
    for i in range(3):
        monkeypatch.setitem(globals(), "mul", i)  # a global that only shares its name with a method
        trainer.history.append(trainer.update(params))
        trainer.steps = trainer.args.epoch = trainer.logs["step"] = next(trainer.batches) + 1
        trainer.args.rate = float("0.5")
    assert trainer.update.__wrapped__.calls == 1 and dict(vars(Trainer)) == before


def test_code_is_followed_wherever_it_is_installed():
    package = {"__name__": "my_project"}
    source, path = "RATE = 1.0\nscaled = lambda x: x * RATE", os.path.join(sysconfig.get_path("purelib"), "project.py")
    exec(compile(source, path, "exec"), package)
    f = replayed(package["scaled"])
    f(torch.ones(()))
    package["RATE"] = 3.0
    assert f(torch.ones(())) == 3


def test_objects_among_the_arguments_are_followed():
    class Named:
        def __init__(self, rate):
            self.rate = rate

        __eq__, __hash__ = lambda self, other: True, lambda self: 0

    class Point(typing.NamedTuple):
        x: torch.Tensor
        gain = 1

    f, named, point = replayed(lambda p, c: p.x * p.gain * c.rate), Named(2), Point(torch.ones(()))
    assert [f(point, named), f(point, Named(3))] == [2, 3]
    named.rate, Point.gain = 4, 10
    assert f(point, named) == 40


def test_a_change_to_an_argument_lands():
    @dataclasses.dataclass
    class Env:
        position: torch.Tensor

    def step(env, counts):
        env.position, counts[0] = env.position + 1, counts[0] + 1

    env, counts = Env(torch.zeros(())), np.zeros(1)
    with pytest.warns(UserWarning, match="field of the Env"):
        for f in [replayed(step)] * 3:
            f(env, counts)
    assert (env.position, counts[0]) == (3, 3)


def test_each_call_gets_its_own_copy_of_an_object_that_the_function_makes():
    shared = types.SimpleNamespace()
    f = replayed(lambda: types.SimpleNamespace(items=[], shared=shared))
    f().items.append(1)
    assert f().items == [] and f().shared is shared


def test_a_backward_pass_follows_the_state_that_it_reads():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, owner: setattr(ctx, "owner", owner) or x.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.owner.weight, None))

    owner, x = argparse.Namespace(), torch.ones((), requires_grad=True)
    f = replayed(lambda x: Reversed.apply(x, owner))
    for owner.weight in (-1.0, -2.0):
        assert torch.autograd.grad(f(x), x)[0] == owner.weight


def test_a_backward_pass_that_stores_a_gradient_is_refused():
    kept = []

    def f(x):
        y = x * 2
        y.register_hook(kept.append)
        return y

    with pytest.raises(RuntimeError, match="changes kept"):
        replayed(f)(torch.ones((), requires_grad=True)).backward()
    assert kept == []


@pytest.mark.parametrize("make", [lambda: {"words": list(range(300_000))}, lambda: {"words": np.zeros(5_000_000)}])
def test_too_much_state_is_refused_by_name(make):
    corpus = make()
    with pytest.raises(RuntimeError, match="250,000.*corpus.*argument"):
        replayed(lambda x: x * corpus["words"][1])(torch.ones(1))


def test_what_cannot_change_costs_nothing():
    words, table = tuple(range(300_000)), np.ones(5_000_000)
    table.flags.writeable = False
    assert replayed(lambda x: x * words[2] * table[0])(torch.ones(())) == 2


@pytest.mark.filterwarnings("error:tdfunc.jit")
def test_the_draws_of_another_thread_are_not_rewound():
    drawn, asked, answered = [], threading.Lock(), threading.Lock()
    asked.acquire(), answered.acquire()
    threading.Thread(
        target=lambda: asked.acquire() and (drawn.extend(torch.rand(8).tolist()) or answered.release())
    ).start()
    later = replayed(lambda x: asked.release() or (answered.acquire() and torch.rand_like(x)))(torch.ones(8))
    assert len(drawn) == 8 and not set(drawn) & set(later.tolist())


def test_a_profiler_keeps_running():
    def marker():
        pass

    with cProfile.Profile() as profile:
        assert replayed(lambda x: x + 1)(torch.zeros(())) == 1
        marker()
    assert any(entry.code is marker.__code__ for entry in profile.getstats())


@pytest.mark.parametrize(
    "callback",
    ["log.append", "lambda x: log.append(x)", "logs[key].append", "lambda x: c['log'].append(x)", "keeper.keep"],
)
def test_logging_causes_no_trace(script, callback):
    setup = "log = []; key = 'a'; logs = {'a': log}; c = {'k': 2, 'log': log}; keeper = Plain(log=log)\n"
    setup += "Plain.keep = lambda self, x: self.log.append(x)"
    step = f"lambda x, _: (tdfunc.debug.callback({callback}, x) or x * c['k'], None)"
    scope = script(setup, f"tdfunc.scan({step}, x, length=2)[0]")
    f = replayed(scope["f"])
    assert [f(torch.ones(())) for _ in range(2)] == [4, 4] and scope["log"] == [1, 2, 1, 2]
    assert len(tdfunc.debug.traces(f)) == 1


def test_state_that_a_callback_changes_is_right_or_refused():
    log = []

    def reads_first(x):
        y = x * len(log)
        tdfunc.debug.callback(log.append, y)
        return y + 1

    f = replayed(reads_first)
    assert [f(torch.ones(())) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuntimeError, match="callback changed log"):
        replayed(lambda x: tdfunc.debug.callback(log.append, x) or x * torch.tensor(len(log)))(torch.ones(()))


@pytest.mark.filterwarnings("error:tdfunc.jit")
def test_what_the_garbage_collector_runs_is_no_part_of_the_function():
    phases, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    gc.set_threshold(50, 10**6, 10**6)
    try:
        replayed(torch.sin)(torch.ones((), requires_grad=True)).backward()
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert phases and gc.isenabled()
