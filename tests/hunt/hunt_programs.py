"""Random programs with views, writes, mapped indices, odd sizes and nested control flow. A seed gives one program."""

import contextlib
import dataclasses
import math
import random
import re
from itertools import chain

import torch
from hunt_trials import MODES, Trial, difference, expected, laid_out, results

import tdfunc

SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 9, 17, 33]
MOST_ELEMENTS = 3000

# In these, {a} is a float tensor, {b} one that broadcasts to it, {d} one of its dims and {n} that dim's size, {k} a
# number below {n}, and {i} an integer tensor with no dims. Thresholds are odd numbers, so that rounding decides none.
ELEMENTWISE = """
    {a} + {b} | {a} - 2 * {b} | {a} * {b} | {b} / ({a}.abs() + 1) | torch.maximum({a}, {b} + 0.0137) | {a}.tanh()
    {a}.sin() | {a}.sigmoid() | (-{a}.square()).exp() | ({a}.abs() + 0.5).log() | ({a} * {a} + 1).rsqrt() | {a}.erf()
    torch.where({a} > 0.137, {a}, {b}) | {a}.clamp(-0.531, 0.713) | F.gelu({a}) | F.softplus({a}) | ({a} - 0.137).relu()
    {a}.lerp({b}, 0.3) | torch.addcmul({a}, {b}, {a}, value=0.5) | ({a} + 0.137).floor() + {a} | {a} * ({i} % 3)
    ({a} * 3.1 + 0.137).long() % 3 * {a} | {a}.masked_fill({b} > 0.137, 0.5) | ({a} > 0.137) * {b} | {a}.detach() * {b}
    ({a}.abs() + 0.5) ** {b}.tanh() | torch.logaddexp({a}, {b}) | {a}.clone() | {a}.contiguous() | {a}.tanh() ** 3
"""
ALONG_DIMS = """
    {a}.sum({d}) | {a}.mean({d}, keepdim=True) | {a}.amax({d}) | {a}.sum() | {a}.logsumexp({d}) | {a}.softmax({d})
    {a}.log_softmax({d}) | {a}.cumsum({d}) | {a}.var({d}, correction=0) | {a}.tanh().prod({d}) | {a}.flip({d})
    {a}.roll({k}, {d}) | torch.cat([{a}, {a}.cos()], {d}) | torch.stack([{a}, {a} * {b}], {d}) | {a}.tril({k} - 1)
    {a} @ {a}.mT / 4 | {a}.mT.tanh() @ {a} | ({a} * {b}).sum({d}, keepdim=True) * {a} | F.pad({a}, (1, 2), value=0.3)
    F.layer_norm({a}, {a}.shape[-1:], eps=0.1) | {a}.reshape(-1) | {a}.flatten(-2) | {a}.repeat_interleave(2, {d})
    ({a} + ramp({a})).sort({d}).values | ({a} + ramp({a})).topk({k} + 1, {d}).values | {a}.diff(dim={d})
    {a}.gather({d}, ({a} + ramp({a})).argmax({d}, keepdim=True)) | ({a} + ramp({a})).cummax({d}).values
    {a}.unsqueeze(0).expand(3, *{a}.shape) | {a}.unfold({d}, {k} + 1, 2) | ({a} > 0.137).sum({d}) * {a}.mean()
"""
INDEXING = """
    {a}[{i} % len({a})] | {a}[..., {i} % {a}.shape[-1]] | {a}[-1 - {i} % len({a})] | {a}[index % len({a})]
    {a}.index_select({d}, index % {n}) | {a}[index % len({a}), ..., {i} % {a}.shape[-1]]
    {a}.index_add({d}, index % {n}, {a}.index_select({d}, (index + 1) % {n})) | {a}.index_fill({d}, index % {n}, 0.7)
    {a}.scatter_add({d}, ({a} > 0.137).long() * {k}, {a}) | F.embedding(index % len({a}), {a}.reshape(len({a}), -1))
    {a}.narrow({d}, {i} % ({n} - {k}), {k} + 1) | at({a})[{i} % len({a})].set({a}[0].cos())
    at({a})[index % len({a})].add({a}[-1]) | F.one_hot({i} % {a}.shape[-1], {a}.shape[-1]) * {a}
"""
#: Each is a view of {a} in which no two elements share memory.
VIEWS = """
    {a}.transpose({d}, -1) | {a}.movedim({d}, 0) | {a}.select({d}, {k}) | {a}.narrow({d}, {k}, {n} - {k}) | {a}[::2]
    {a}[..., 1::2] | {a}.unsqueeze({d}) | {a}.squeeze({d}) | {a}.diagonal(0, 0, -1) | {a}.chunk(2, {d})[-1] | {a}[1:]
    {a}.unbind({d})[{k}] | {a}.unflatten({d}, (1, {n})) | {a}[..., :-1]
"""
#: Each writes into {a}. Here {b} shares no memory with it.
WRITES = """
    {a}.add_({b}) | {a}.mul_(0.5) | {a}.copy_({b}) | {a}.zero_() | {a}.tanh_() | {a}.masked_fill_({b} > 0.137, 0.3)
    {a}[{i} % len({a})] = {b}.mean() | {a}[..., {i} % {a}.shape[-1]] += 1.5 | {a}[{a} > 0.137] = 0.25
    {a}.index_add_({d}, index % {n}, {a}.index_select({d}, index % {n}).sin()) | {a}[index % len({a})] = 0.5
    {a}.index_put_((index % len({a}),), {b}.mean(), accumulate=True) | {a}[1:] = {a}[:-1].clone() | {a}.sub_({a}.mean())
    {a}.copy_({a}.flip({d})) | {a}.add_({a}.roll(1, {d})) | {a}[0] = {a}[-1] * 2
"""


def _choices(text):
    return [choice.strip() for choice in re.split(r" \| |\n", text.strip())]


# What the programs call. The oracle has these in plain Python.


def ramp(x):
    """Small numbers that differ, to break ties."""
    return torch.arange(x.numel(), dtype=x.dtype).sin().view(x.shape) * 0.1


def fit(x, like):
    """A bounded tensor with the shape of `like`, which depends on all of `x`."""
    fits = x.ndim <= like.ndim and all(a in (1, b) for a, b in zip(x.shape[::-1], like.shape[::-1], strict=False))
    return like * 0.5 + (x if fits else x.sum() / max(x.numel(), 1)).tanh()


def _scan(fn, carry, xs, reverse=False):
    ys = {}
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = fn(carry, xs[i])
    return carry, torch.stack([ys[i] for i in range(len(xs))])


def _while_loop(goes_on, step, carry, max_steps=None):
    carry = tuple([x.clone() for x in carry])  # so that, as the manual says, a loop of no steps gives a copy
    while goes_on(carry):
        carry = step(carry)
    return carry


class _At:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, index):
        self.index = (index,)
        return self

    def set(self, value):
        return self.x.clone().index_put(self.index, value)

    def add(self, value):
        return self.x.clone().index_put(self.index, value, accumulate=True)


COMMON = {"torch": torch, "F": torch.nn.functional, "ramp": ramp, "fit": fit}
PLAIN = COMMON | {"scan": _scan, "while_loop": _while_loop, "at": _At}
PLAIN |= {"cond": lambda p, yes, no, x: yes(x) if p else no(x), "switch": lambda i, branches, x: branches[i](x)}
OURS = COMMON | {name: getattr(tdfunc, name) for name in ("scan", "while_loop", "at", "cond", "switch")}


class _Block:
    """Writes the lines of one function, and runs each as it goes, to know the shapes and to drop what torch refuses."""

    def __init__(self, choose, values, floats, integers, writable, depth, has_gradients):
        self.choose, self.values, self.depth, self.has_gradients = choose, dict(values), depth, has_gradients
        self.floats, self.integers, self.writable, self.lines = list(floats), list(integers), list(writable), []

    def name(self):
        return f"v{self.choose.randrange(10**6)}"

    def pick(self):
        """A variable, more often a recent one."""
        return self.floats[-1 - min(int(self.choose.expovariate(0.4)), len(self.floats) - 1)]

    def filled(self, templates, a, copies=False):
        x = self.values[a]
        alike = [name for name in self.floats if _broadcasts(self.values[name].shape, x.shape)]
        b, dim = self.choose.choice(alike or [f"{self.pick()}.sum().tanh()"]), self.choose.randrange(max(x.ndim, 1))
        size = x.shape[dim] if x.ndim else 1
        fields = {"a": a, "b": f"({b} * 1)" if copies else b, "d": self.choose.choice([dim, dim - max(x.ndim, 1)])}
        fields |= {"n": size, "k": self.choose.randrange(max(size, 1)), "i": self.choose.choice(self.integers)}
        return self.choose.choice(_choices(templates)).format(**fields)

    def run(self, lines, *new, is_writable=False):
        """Add `lines`, which define the float tensors `new`, unless they fail or give values that are too large."""
        try:
            exec("\n".join(lines), self.values)
            sizes = [self.values[name].abs() for name in new]  # autograd refuses to read some views after a write
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return False
        for x in sizes:
            is_empty = not x.numel() and self.choose.random() < 0.9
            if is_empty or x.numel() > MOST_ELEMENTS or x.ndim > 4 or not (x < 100).all():
                return False
        self.lines += lines
        self.floats += new
        self.writable += new if is_writable else []
        return True

    def compute(self):
        templates = self.choose.choice([ELEMENTWISE, ELEMENTWISE, ALONG_DIMS, INDEXING, VIEWS])
        a, name = self.pick(), self.name()
        self.run([f"{name} = {self.filled(templates, a)}"], name, is_writable=templates is VIEWS and a in self.writable)

    def write(self):
        """Write through a view, and keep another view that was taken before. Autograd needs its inputs unchanged."""
        if self.has_gradients or not self.writable or self.choose.random() < 0.4:
            base = self.name()
            self.run([f"{base} = {self.pick()} + x0.sum() * 0.01"], base, is_writable=True)
        else:
            base = self.choose.choice(self.writable)
        views = [base] if base in self.floats else []
        for _ in range(self.choose.randrange(3) if views else 0):
            if self.run([f"{(name := self.name())} = {self.filled(VIEWS, self.choose.choice(views))}"], name):
                views.append(name)
        for _ in range(self.choose.randint(1, 2) if views else 0):
            self.run([self.filled(WRITES, self.choose.choice(views), copies=True)])

    def function(self, header, setup, floats, integers, ending):
        """The lines of an inner function. `setup` gives sample arguments, and `ending` its last line."""
        known = (self.floats + floats, self.integers + integers)
        inner = _Block(self.choose, self.values, *known, [], self.depth + 1, self.has_gradients)
        exec(setup, inner.values)
        inner.fill(self.choose.randint(1, 2))
        return [header, *[f"    {line}" for line in [*inner.lines, ending(inner)]]]

    def scan(self):
        f, carry, x, count, last, ys = [self.name() for _ in range(6)]
        start, xs = self.pick(), self.pick()
        if self.values[xs].ndim and 0 < len(self.values[xs]) <= 9:
            setup = f"{carry}, {x}, {count} = {start}, {xs}[0], i"
            lines = self.function(
                f"def {f}(both, {x}):",
                *(setup, [x, carry], [count]),
                lambda inner: f"return (fit({inner.floats[-1]}, {carry}), {count} + 1), {inner.pick()} * 1",
            )
            lines.insert(1, f"    {carry}, {count} = both")
            call = f"({last}, _), {ys} = scan({f}, ({start}, i), {xs}, reverse={self.choose.random() < 0.3})"
            self.run([*lines, call], ys, last)

    def while_loop(self):
        f, carry, count, last = [self.name() for _ in range(4)]
        start, limit = self.pick(), f"{self.choose.choice(self.integers)} % 4"
        lines = self.function(
            f"def {f}(both):",
            *(f"{carry}, {count} = {start}, i * 0", [carry], [count]),
            lambda inner: f"return fit({inner.floats[-1]}, {carry}), {count} + 1",
        )
        lines.insert(1, f"    {carry}, {count} = both")
        bound = ", max_steps=3" if self.has_gradients or self.choose.random() < 0.2 else ""
        self.run(
            [*lines, f"{last}, _ = while_loop(lambda both: both[1] < {limit}, {f}, ({start}, i * 0){bound})"], last
        )

    def branches(self):
        """A `cond` or a `switch`. The first branch of a `cond` gives NaN for a member that does not take it."""
        names, x, test, result = (
            [self.name() for _ in range(self.choose.choice([2, 2, 3]))],
            *[self.name() for _ in "xtr"],
        )
        operand, lines = self.pick(), [f"{test} = {self.pick()}.sum().sin() - 0.137"]
        for name in names:
            risk = f" + ({test} + 0.1 * {test}.sign()).log().tanh()" if len(names) == 2 and name == names[0] else ""
            lines += self.function(
                f"def {name}({x}):",
                *(f"{x} = {operand}", [x], []),
                lambda inner, risk=risk: f"return fit({inner.floats[-1]}, {x}){risk}",
            )
        if len(names) == 2:
            lines.append(f"{result} = cond({test} > 0, {', '.join(names)}, {operand})")
        else:
            lines.append(f"{result} = switch({self.choose.choice(self.integers)} % 3, [{', '.join(names)}], {operand})")
        self.run(lines, result)

    def fill(self, count):
        control = [0.35, 0.4, 0][self.depth]
        kinds = [self.compute, self.write, self.scan, self.while_loop, self.branches]
        for kind in self.choose.choices(kinds, [7, 1.5, control, control, control], k=count):
            kind()


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


@dataclasses.dataclass
class Program:
    """The `lines` of a function of the floats `x0`, `x1` and `x2`, the integer `i` and three integers `index`."""

    seed: int
    mode: str
    dtype: torch.dtype
    shapes: list
    in_dims: tuple
    members: int
    lines: list

    def arguments(self, call, dtype, is_one_member=False):
        generator, found = torch.Generator().manual_seed(self.seed * 8 + call), []
        for place, (shape, dim) in enumerate(zip([*self.shapes, (), (3,)], chain(*self.in_dims), strict=True)):
            if dim is not None and "vmap" in self.mode and not is_one_member:
                shape = (*shape[:dim], self.members, *shape[dim:])
            x = torch.randn(shape, generator=generator) if place < 3 else torch.randint(99, shape, generator=generator)
            found.append(laid_out(x.to(dtype or self.dtype) if place < 3 else x, self.seed * 8 + place))
        return found[:3], found[3:]

    def source(self):
        lines = ["(x0, x1, x2), (i, index), results = floats, others, []", *self.lines, "return results"]
        return "def program(floats, others):\n" + "".join(f"    {line}\n" for line in lines)

    def trial(self):
        functions = []
        for names in (dict(OURS), dict(PLAIN)):
            exec(compile(self.source(), f"<program {self.seed}>", "exec"), names)
            functions.append(names["program"])
        return Trial(f"program {self.seed}", self.mode, *functions, self.arguments, self.in_dims)

    def wanted(self):
        """The results of plain torch for each call, or `None` if it raises or they are not finite."""
        trial = self.trial()
        try:
            found = [expected(trial, call) for call in range(trial.calls)]
        except Exception:
            return None
        return found if all((x.abs() < 1e6).all() for call in found for x in call) else None

    def __str__(self):
        layouts = [(list(x.shape), x.stride()) for x in chain(*self.arguments(0, None))]
        return (
            f"# [{self.mode}], {self.dtype}, in_dims={self.in_dims}\n# shapes and strides: {layouts}\n{self.source()}"
        )


def _attempt(seed, choose):
    mode = MODES[seed % len(MODES)]
    shape = tuple(choose.choices(SIZES, k=choose.choice([1, 2, 2, 3])))
    shape = shape if math.prod(shape) < MOST_ELEMENTS // 3 else shape[:1]
    shapes = [shape, choose.choice([shape, shape[-1:], (*shape[:-1], 1)]), choose.choice([(), (3,), shape[::-1]])]
    dims = [choose.choice([0, 0, len(each), None]) for each in [*shapes, (), (3,)]]
    dims[0] = dims[0] or 0  # whatever is written into depends on x0, so it is mapped
    dtype = choose.choice([torch.float32, torch.float64])
    program = Program(seed, mode, dtype, shapes, (dims[:3], dims[3:]), choose.choice([1, 2, 3, 3, 5, 9, 19]), [])
    names, has_gradients = ["x0", "x1", "x2", "i", "index"], mode not in ("", "vmap")
    values = PLAIN | dict(zip(names, chain(*program.arguments(0, None, True)), strict=True))
    for name in names[:3]:  # so that lines which autograd refuses are dropped, in branches that are not taken too
        values[name].requires_grad_(has_gradients)
    block = _Block(choose, values, names[2::-1], ["i"], [] if has_gradients else ["x0"], 0, has_gradients)
    block.fill(choose.randint(2, 5))
    made = block.floats[3:]
    program.lines = block.lines + [
        f"results.append({name})" for name in made if name in made[-2:] or choose.random() < 0.3
    ]
    return program if made else None


def generate(seed):
    """The program for a seed, and its `wanted` results."""
    choose = random.Random(seed)
    while True:
        with contextlib.suppress(RuntimeError):  # a write may have spoiled an earlier view for autograd
            if (program := _attempt(seed, choose)) and (wanted := program.wanted()):
                return program, wanted


def fault(program, wrap):
    """What is wrong with a program under `wrap`, which is an error or a difference, or `None`."""
    if (wanted := program.wanted()) is None:
        return None
    trial = program.trial()
    try:
        return difference(trial, results([trial], wrap)[0], wanted)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _smaller(lines):
    """The lines without one of them and what is indented under it, or with an input in the place of one's value."""
    for i in reversed(range(len(lines))):
        indent, end = len(lines[i]) - len(lines[i].lstrip()), i + 1
        while end < len(lines) and lines[end][: indent + 1].isspace():
            end += 1
        yield lines[:i] + lines[end:]
        if match := re.fullmatch(r" *(v\d+) = (.*)", lines[i]):
            for other in dict.fromkeys(re.findall(r"\b[vx]\d+", match[2])):
                yield [re.sub(rf"\b{match[1]}\b", other, line) for line in lines[:i] + lines[end:]]


def reduced(program, wrap):
    """A short program that has the same kind of fault."""

    def kind(lines):
        if not any(line.startswith("results") for line in lines):
            return ""
        try:
            text = fault(dataclasses.replace(program, lines=lines), wrap) or ""
        except SyntaxError:
            return ""
        return "a difference" if text.startswith("call") else re.sub(r"[^A-Za-z]", "", text)[:30]

    lines, first = program.lines, kind(program.lines)
    while first and (smaller := next((each for each in _smaller(lines) if kind(each) == first), None)) is not None:
        lines = smaller
    return dataclasses.replace(program, lines=lines)
