"""Running a function under tdfunc's transforms, and comparing it with plain eager loops."""

import collections
import contextlib
import dataclasses
import random
import warnings
from collections.abc import Callable

import torch

import tdfunc

#: What is put around a function, from the outside in. "backward" is torch's autograd, on what `jit` returns.
MODES = ["", "vmap", "grad", "vmap grad", "grad vmap", "backward", "", "vmap"]


@dataclasses.dataclass
class Trial:
    """A function from a list of float tensors and a list of other tensors to a list of tensors.

    Attributes:
        fn: The function, with tdfunc's control flow.
        plain: The same, with Python's.
        arguments: Makes the two lists for the call with a given number, anew each time and in a given float dtype.
        in_dims: Those of `vmap`, with a dim or `None` for each tensor.
    """

    name: str
    mode: str
    fn: Callable
    plain: Callable
    arguments: Callable
    in_dims: tuple = (0, 0)
    calls: int = 2


def _loss(outputs):
    """A number that depends on every element, on each in another way."""
    total = torch.zeros(())
    for y in outputs:
        if y.is_floating_point():
            total = total + (y * torch.arange(1, y.numel() + 1, dtype=y.dtype).cos().view(y.shape)).sum()
    return total


def _gradients(outputs, floats):
    loss = _loss(outputs)
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in floats]
    return list(torch.autograd.grad(loss, floats, materialize_grads=True))


def _plain_grad(fn):
    def run(floats, others):
        floats = [x.detach().requires_grad_() for x in floats]
        outputs = fn(floats, others)
        return [x.detach() for x in _gradients(outputs, floats) + outputs]

    return run


def _plain_vmap(fn, in_dims):
    def run(*arguments):
        pairs = [list(zip(xs, dims, strict=True)) for xs, dims in zip(arguments, in_dims, strict=True)]
        size = next(x.shape[dim] for part in pairs for x, dim in part if dim is not None)
        rows = [fn(*[[x if d is None else x.select(d, i) for x, d in part] for part in pairs]) for i in range(size)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return run


def _grad(fn):
    def loss(floats, others):
        outputs = fn(floats, others)
        return _loss(outputs), outputs

    def run(floats, others):
        grads, outputs = tdfunc.grad(loss, has_aux=True)(floats, others)
        return grads + outputs

    return run


def expected(trial, call, dtype=None):
    """The results of plain torch, followed by the arguments as it leaves them."""
    fn = trial.plain
    for word in reversed(trial.mode.split()):
        fn = _plain_vmap(fn, trial.in_dims) if word == "vmap" else _plain_grad(fn)
    floats, others = trial.arguments(call, dtype)
    return fn(floats, others) + floats + others


def _transformed(trial):
    fn = trial.fn
    for word in reversed(trial.mode.split()):
        fn = tdfunc.vmap(fn, trial.in_dims) if word == "vmap" else _grad(fn) if word == "grad" else fn
    return fn


def results(trials, wrap):
    """For each trial and call, what `expected` should equal. All the trials are one function, which `wrap` is given.

    One of several that raises has no results, so that the others need not be traced again.
    """
    functions, found = [_transformed(trial) for trial in trials], [[] for _ in trials]

    def guarded(fn, own):
        with contextlib.suppress(*[Exception] * (len(functions) > 1)):
            return list(fn(*own))
        return []

    run = wrap(lambda arguments: [guarded(fn, own) for fn, own in zip(functions, arguments, strict=True)])
    for call in range(max(trial.calls for trial in trials)):
        arguments = [trial.arguments(call, None) for trial in trials]
        tracked = [i for i, trial in enumerate(trials) if trial.mode == "backward"]
        leaves = [x.requires_grad_() for i in tracked for x in arguments[i][0]]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "tdfunc.jit")  # plain Python is right, but is not what is hunted
            outputs = run(arguments)
        grads = iter(_gradients([y for i in tracked for y in outputs[i]], leaves))
        for i, (floats, others) in enumerate(arguments):
            own_grads = [next(grads) for _ in floats if i in tracked]
            found[i].append(outputs[i] and own_grads + outputs[i] + floats + others)
    return found


def _differs(got, want, precise):
    """Rounding is whatever is small beside the values, or beside torch's own distance from double precision."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if not (want.is_floating_point() or want.is_complex()):
        return None if torch.equal(got, want) else f"{got.flatten()[:8]}, not {want.flatten()[:8]}"
    got, want = [x.detach().to(torch.promote_types(x.dtype, torch.float64)) for x in (got, want)], want.detach()
    tolerance, (got, want) = torch.finfo(want.dtype).eps ** 0.55, got
    scale = 1 + want.abs().nan_to_num(0, 0).max().item() if want.numel() else 1
    wrong = ~torch.isclose(got, want, 0, tolerance * scale, equal_nan=True)
    if wrong.any() and (exact := precise()) is not None and exact.shape == want.shape:
        noise = (want - exact).abs().nan_to_num(0, 0).max().item()
        wrong &= ~torch.isclose(got, exact.to(got.dtype), 0, tolerance * scale + 8 * noise, equal_nan=True)
    return f"{got[wrong][:4].tolist()}, not {want[wrong][:4].tolist()}" if wrong.any() else None


def difference(trial, calls, wanted):
    """How the results of a trial's calls differ from those that are `wanted`, or `None` if they do not."""
    for call, (got, want) in enumerate(zip(calls, wanted, strict=False)):
        if len(got) != len(want):
            return f"call {call} has {len(got)} results, not {len(want)}"
        for i, pair in enumerate(zip(got, want, strict=True)):

            def precise(call=call, i=i):
                try:
                    return expected(trial, call, torch.float64)[i]
                except RuntimeError:  # some other argument has a fixed dtype
                    return None

            if text := _differs(*pair, precise):
                return f"call {call}, result {i}: {text}"
    return None


def eager(fn):
    return fn


def replayed(fn):
    return tdfunc.jit(fn, compile=False)


class Hunt:
    """Tries trials eagerly and compiled, and counts what is right, refused and wrong.

    Compiling is what costs, so many trials are packed into one jitted function. If that raises, it is halved.
    """

    def __init__(self, backend=None, pack=40, tell=print):
        self.backend, self.pack, self.tell = backend, pack, tell
        self.counts, self.wrong, self._waiting = collections.Counter(), [], []

    def compiled(self, fn):
        return tdfunc.jit(fn, backend=self.backend)

    def note(self, way, verdict, name, text=""):
        self.counts[way, verdict] += 1
        if verdict == "wrong":
            self.wrong.append(f"{name}, {way}: {text}")
        if verdict != "right":
            self.tell(f"{verdict}: {name}, {way}: {text}")

    def _refused(self, way, trial, error):
        text = " ".join(str(error).split())[:200]
        self.note(way, "refused", f"{trial.name} [{trial.mode}]", f"{type(error).__name__}: {text}")

    def _judge(self, way, trial, calls, wanted):
        text = difference(trial, calls, wanted)
        self.note(way, "wrong" if text else "right", f"{trial.name} [{trial.mode}]", text)

    def add(self, trial, wanted):
        """Try a trial, whose `expected` results for each call are `wanted`."""
        if "vmap" in trial.mode or "grad" in trial.mode:
            try:
                calls = results([dataclasses.replace(trial, calls=1)], eager)[0]
            except Exception as error:
                return self._refused("eager", trial, error)
            self._judge("eager", trial, calls, wanted)
        self._waiting.append((trial, wanted))
        if len(self._waiting) >= self.pack:
            self.finish()

    def finish(self):
        """Compile the trials that are waiting for their pack to fill."""
        waiting, self._waiting = self._waiting, []
        for is_tracked in (False, True):  # one input that requires a gradient changes how the whole pack is traced
            self._compile([pair for pair in waiting if (pair[0].mode == "backward") == is_tracked], False)

    def _can_be_traced(self, trial):
        try:
            results([dataclasses.replace(trial, calls=1)], replayed)
        except Exception as error:
            self._refused("compiled", trial, error)
            return False
        return True

    def _compile(self, pairs, is_screened):
        if not pairs:
            return
        try:
            found = results([trial for trial, _ in pairs], self.compiled)
        except Exception as error:
            if len(pairs) == 1:
                self._refused("compiled", pairs[0][0], error)
            elif not is_screened:  # tracing alone is cheap, and finds most of what raises
                self._compile([pair for pair in pairs if self._can_be_traced(pair[0])], True)
            else:
                self._compile(pairs[: len(pairs) // 2], True)
                self._compile(pairs[len(pairs) // 2 :], True)
            return
        for (trial, wanted), calls in zip(pairs, found, strict=True):
            if all(calls) or len(pairs) == 1:
                self._judge("compiled", trial, calls, wanted)
            else:
                self._compile([(trial, wanted)], True)

    def summary(self):
        ways = dict.fromkeys(way for way, _ in self.counts)
        verdicts = ("right", "refused", "wrong")
        return "\n".join(f"{way}: " + ", ".join(f"{self.counts[way, v]} {v}" for v in verdicts) for way in ways)


def laid_out(x, seed):
    """The values of `x` with other strides: permuted, with gaps, or at an offset in a larger buffer."""
    choose = random.Random(seed)
    if not x.ndim or choose.random() < 0.4:
        return x
    order = choose.sample(range(x.ndim), x.ndim)
    step, start = choose.choice([1, 1, 2]), choose.choice([0, 1])
    *lead, last = [x.shape[dim] for dim in order]
    room = x.new_full((*lead, start + last * step), 77)[..., start::step]
    return room.permute([order.index(dim) for dim in range(x.ndim)]).copy_(x)
