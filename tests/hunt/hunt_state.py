"""Random programs that read Python state, which they or their callers change. `jit` must follow it, or raise."""

import random
import warnings

import torch

import tdfunc

HEADER = """
import argparse, collections, dataclasses, functools, itertools, operator, random, types
import numpy as np
@dataclasses.dataclass(slots=True)
class Slotted:
    value: object
class Settings:
    shared = None
    def __init__(self, value):
        self._value = value
    value = property(lambda self: self._value, lambda self, value: setattr(self, "_value", value))
def cell(value):
    def read():
        return value
    return read
def default(value):
    return lambda value=value: value
"""
#: Ways to hold a value {v}: an expression for the holder, and those that read and write the value in a holder {h}.
HOLDERS = [
    ("[0, {v}]", "{h}[-1]", "{h}[1] = {v}"),
    ("[0] * 300 + [{v}]", "{h}[300]", "{h}[300] = {v}"),
    ("{{'rate': {v}}}", "{h}.get('ra' + 'te')", "{h}.update(rate={v})"),
    ("{{'rate': {v}}}", "next(iter({h}.values()))", "{h}['rate'] = {v}"),
    ("argparse.Namespace(rate={v})", "vars({h})['rate']", "{h}.rate = {v}"),
    ("types.SimpleNamespace(rate={v})", "operator.attrgetter('rate')({h})", "{h}.rate = {v}"),
    ("Slotted({v})", "{h}.value", "{h}.value = {v}"),
    ("Settings({v})", "getattr({h}, 'VALUE'.lower())", "{h}.value = {v}"),
    ("type('Local', (Settings,), {{'shared': {v}}})(0)", "type({h}).shared", "type({h}).shared = {v}"),
    ("collections.deque([{v}], 1)", "{h}[0]", "{h}.append({v})"),
    ("collections.ChainMap({{}}, {{'k': {v}}})", "{h}['k']", "{h}['k'] = {v}"),
    ("cell({v})", "{h}()", "{h}.__closure__[0].cell_contents = {v}"),
    ("default({v})", "{h}()", "{h}.__defaults__ = ({v},)"),
    ("functools.partial(dict, k={v})", "{h}()['k']", "{h}.keywords['k'] = {v}"),
]
#: Ways to hold the number itself.
NUMBERS = [
    ("np.array([{v}])", "float({h}[0])", "{h}[0] = {v}"),
    ("torch.tensor({v})", "{h}.clone()", "{h}.fill_({v})"),
    ("{{{v}}}", "max({h})", "{h}.symmetric_difference_update({h} ^ {{{v}}})"),
    ("torch.nn.LeakyReLU({v})", "-{h}(torch.tensor(-1.0))", "{h}.negative_slope = {v}"),
    ("random.Random({v})", "{h}.random()", "{h}.seed({v})"),
    ("[itertools.count({v})]", "next({h}[0])", "{h}[0] = itertools.count({v})"),
]
#: Places in which the function uses the value {r}, and runs a statement {s}.
USES = [
    "y = x * {r}\n    {s}",
    "y = x + 1 if {r} > 1 else x - 1\n    {s}",
    "def step(c, row):\n        c = c / 2 + row * {r}\n        {s}\n        return c, c\n"
    "    y = scan(step, x[0], x)[1]",
    "def yes(x):\n        {s}\n        return x * {r}\n    y = cond(x.sum() > 0, yes, torch.neg, x)",
    "y = vmap(lambda row: row * {r})(x)\n    {s}",
    "y = grad(lambda x: (x * x * {r}).sum())(x)\n    {s}",
]
PLAIN = {
    "scan": lambda step, c, xs: (None, torch.stack([c := step(c, row)[0] for row in xs])),
    "cond": lambda p, yes, no, x: yes(x) if p else no(x),
    "vmap": lambda fn: lambda xs: torch.stack([fn(row) for row in xs]),
    "grad": torch.func.grad,
}


def generate_stateful(seed):
    """The source that defines `state` and `fn`, and the statement to run before each call."""
    choose = random.Random(seed)
    levels = choose.choices(HOLDERS, k=choose.randint(0, 2)) + [choose.choice(HOLDERS + NUMBERS)]
    places = ["state"]
    for _, read, _ in levels:
        places.append(f"({read.format(h=places[-1])})")

    def built(start, value):
        for make, _, _ in reversed(levels[start:]):
            value = make.format(v=value)
        return value

    def change(value):
        """A statement that replaces the number, or one of the holders around it."""
        level = choose.randrange(len(levels))
        return levels[level][2].format(h=places[level], v=built(level + 1, value))

    use = choose.choice(USES)
    is_stream = "next({h}[0])" in levels[-1] or "{h}.random()" in levels[-1]
    use = USES[0] if is_stream and "vmap" in use else use  # vmap runs its function once, and a loop for each row
    own = change(f"float({places[-1]}) + 0.5") if choose.random() < 0.25 and "torch" not in levels[-1][0] else "pass"
    source = f"state = {built(0, 0.5)}\ndef fn(x):\n    {use.format(r=places[-1], s=own)}\n    return y\n"
    return source, [change(choose.choice([0.5, 1.5, 2.0])) if choose.random() < 0.6 else "pass" for _ in range(5)]


def try_stateful(hunt, seed):
    """Call a jitted program beside its plain twin. What is traced is in question, so nothing is compiled."""
    source, changes = generate_stateful(seed)
    ours, theirs = {"torch": torch} | {name: getattr(tdfunc, name) for name in PLAIN}, {"torch": torch} | PLAIN
    for names in (ours, theirs):
        names["__name__"] = __name__
        exec(HEADER + source, names)
    jitted, generator = tdfunc.jit(ours["fn"], compile=False), torch.Generator().manual_seed(seed)
    for call, change in enumerate(["pass", *changes]):
        x = torch.randn(3, 2, generator=generator)
        for names in (ours, theirs):
            exec(change, names)
        want = theirs["fn"](x)
        try:
            with warnings.catch_warnings(action="ignore"):  # it may run as plain Python
                got = jitted(x)
        except Exception as error:
            return hunt.note("with state", "refused", f"state {seed}", f"{type(error).__name__}: {error}"[:200])
        if not torch.allclose(got, want, atol=1e-5):
            return hunt.note(
                "with state", "wrong", f"state {seed}", f"call {call}, after {changes[:call]}, of\n{source}"
            )
    return hunt.note("with state", "right", f"state {seed}")
