"""Runs tdfunc beside the real tensordict. That patches torch, so test_beside_tensordict.py starts this as a program.

`python tests/mutable/beside_tensordict.py` prints a JSON report. With `--write`, it renews the list of missing names in
docs/migration.md.
"""

import collections
import importlib
import inspect
import json
import random
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from torch.distributions import Categorical, Normal

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
START, END = "<!-- missing names -->\n", "<!-- end of missing names -->\n"


def random_tree(rng):
    """A function that builds one tree, the same with either library."""
    batch = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]

    def leaf(lead):
        return torch.rand(*lead, *[rng.randint(1, 3) for _ in range(rng.randint(0, 2))], dtype=torch.float64) + 0.1

    finer = batch + [2] * rng.randint(0, 1)
    top, inner = {key: leaf(batch) for key in "ab"}, {key: leaf(finer) for key in "cd"}

    def build(lib):
        child = lib.TensorDict({key: x.clone() for key, x in inner.items()}, finer)
        return lib.TensorDict({key: x.clone() for key, x in top.items()} | {"n": child}, batch)

    return build


class Choices:
    """Arguments that fit a batch size. Two with one seed make the same choices."""

    def __init__(self, seed, tree):
        self.rng, self.shape = random.Random(seed), list(tree.shape)
        self.keys = sorted(tree.keys(True, True), key=str)
        self.dim = self.rng.randrange(len(self.shape))
        self.size, self.other_dim = self.shape[self.dim], self.rng.randrange(len(self.shape))
        self.key, self.flag = self.rng.choice(self.keys), self.rng.random() < 0.5
        self.order = self.rng.sample(range(len(self.shape)), len(self.shape))
        lead = self.shape[: self.dim + 1]
        self.mask = torch.tensor([True] + [self.rng.random() < 0.5 for _ in range(torch.Size(lead).numel() - 1)]).view(
            lead
        )
        rows = self.rng.sample(range(self.shape[0]), self.rng.randint(1, self.shape[0]))
        forms = [0, -1, slice(None, None, 2), rows, torch.tensor(rows), self.mask, None, (..., 0), (rows, None)]
        self.index = self.rng.choice(forms)


def leaves(*trees):
    """For the calls in which tensordict drops a child's further batch dims, and tdfunc keeps them."""
    return [tree.to_dict() for tree in trees]


def assigned(tree, index, value):
    tree[index] = value
    return tree


def in_block(tree, view):
    with view as inside:
        inside["made"] = torch.arange(float(inside.numel())).view(inside.shape).double()
    return tree


#: Each takes the library, a tree and `Choices`. A tree that it returns goes into the next call.
CALLS = {
    "index": lambda lib, t, c: t[c.index],
    "write rows": lambda lib, t, c: assigned(t, c.index, t[c.index] * 2),
    "write a number": lambda lib, t, c: assigned(t, c.index, 3.0),
    "write a new key's rows": lambda lib, t, c: assigned(t, 0, t[0].set("row", torch.ones(c.shape[1:]).double())),
    "set": lambda lib, t, c: t.set(("m", "e"), torch.ones(c.shape).double()),
    "set_": lambda lib, t, c: t.set_(c.key, t[c.key] + 1),
    "set_at_": lambda lib, t, c: t.set_at_(c.key, t[c.key][0] + 1, 0),
    "update": lambda lib, t, c: t.update(t.select(c.key) * 2, inplace=c.flag),
    "update_batch_size": lambda lib, t, c: t.update(torch.cat([t, t]), update_batch_size=True),
    "update_at_": lambda lib, t, c: t.update_at_(t[-1] + 1, 0),
    "select": lambda lib, t, c: t.select(c.key, inplace=c.flag),
    "exclude": lambda lib, t, c: t.exclude(c.key, inplace=c.flag),
    "rename_key_": lambda lib, t, c: t.rename_key_(c.key, "renamed"),
    "separates": lambda lib, t, c: (t.separates(c.key), t),
    "split_keys": lambda lib, t, c: leaves(*t.split_keys([c.key], inplace=c.flag)),
    "filter_empty_": lambda lib, t, c: t.exclude("n").set("m", {}).filter_empty_(),
    "flatten_keys": lambda lib, t, c: t.flatten_keys("/").unflatten_keys("/"),
    "merge": lambda lib, t, c: leaves(lib.merge_tensordicts(t.select(c.key), t * 2, callback_exist=torch.add)),
    "reshape": lambda lib, t, c: t.reshape(-1),
    "permute": lambda lib, t, c: t.permute(c.order),
    "swapaxes": lambda lib, t, c: t.swapaxes(c.dim, c.other_dim),
    "moveaxis": lambda lib, t, c: t.moveaxis(c.dim, c.other_dim),
    "unsqueeze": lambda lib, t, c: t.unsqueeze(c.dim),
    "squeeze": lambda lib, t, c: t.squeeze(c.dim),
    "unflatten": lambda lib, t, c: t.unflatten(c.dim, (1, c.size), inplace=c.flag),
    "expand": lambda lib, t, c: t.expand(2, *c.shape).clone(),
    "broadcast_to": lambda lib, t, c: t.broadcast_to((2, *c.shape)).clone(),
    "tile": lambda lib, t, c: t.tile((2,)),
    "repeat_interleave": lambda lib, t, c: t.repeat_interleave(2, c.dim, inplace=c.flag),
    "flip": lambda lib, t, c: t.flip(c.dim),
    "roll": lambda lib, t, c: t.roll(1, c.dim, inplace=c.flag),
    "pad": lambda lib, t, c: t.pad([1, 0], 2.0),
    "split": lambda lib, t, c: t.split(2, c.dim),
    "tensor_split": lambda lib, t, c: t.tensor_split(2, c.dim),
    "unbind": lambda lib, t, c: t.unbind(c.dim),
    "stack": lambda lib, t, c: torch.stack([t, t + 1], c.dim),
    "cat into out": lambda lib, t, c: lib.cat([t, t + 1], c.dim, out=torch.cat([t, t], c.dim)),
    "flatten block": lambda lib, t, c: in_block(t, t.flatten()),
    "permute block": lambda lib, t, c: in_block(t, t.permute(c.order)),
    "masked_fill": lambda lib, t, c: t.masked_fill(c.mask, 5.0),
    "masked_fill_": lambda lib, t, c: t.masked_fill_(c.mask, 5.0),
    "where": lambda lib, t, c: t.where(c.mask, t * 2),
    "where with pad": lambda lib, t, c: t.where(c.mask, t.exclude(c.key), pad=7.0),
    "arithmetic": lambda lib, t, c: (t + 1) * t / 2,
    "default": lambda lib, t, c: t.add(t.select(c.key), default=torch.tensor(1.0)),
    "in place": lambda lib, t, c: t.mul_(t.clone()).add_(1).log2_().maximum_(t / 2),
    "apply": lambda lib, t, c: t.apply(torch.add, t.select(c.key), default=1, inplace=c.flag),
    "named_apply": lambda lib, t, c: t.named_apply(lambda key, x: x * len(key), nested_keys=c.flag),
    "call_on_nested": lambda lib, t, c: t.apply(lambda x: x + x.ndim, call_on_nested=True),
    **{
        name: lambda lib, t, c, name=name: [getattr(t, name)(c.dim, keepdim=c.flag)]
        for name in ("sum", "mean", "prod", "nansum", "nanmean", "logsumexp")
    },
    "over features": lambda lib, t, c: [t.sum("feature", reduce=True), t.mean(reduce=True)],
    "max": lambda lib, t, c: leaves(t.max(c.dim).values, t.min(c.dim, return_indices=False), t.max(), t.amax(c.dim)),
    "cummax": lambda lib, t, c: leaves(t.cummax(c.dim).values, t.cummin(c.dim, return_indices=False)),
    "quantile": lambda lib, t, c: [t.quantile(0.3, c.dim)],
    "softmax": lambda lib, t, c: t.softmax(c.dim),
    "new": lambda lib, t, c: [t.new_ones(2), t.new_full((1, 2), 3), t.new_zeros(3)],
    "casts": lambda lib, t, c: [t.float16(), t.int16(), t.to(torch.float32)],
    "sizes": lambda lib, t, c: [t.param_count(), t.bytes(), t.is_floating_point(), t.numel()],
    "names": lambda lib, t, c: [t.copy().refine_names(..., "last").rename_(last="end").names],
    "tolist": lambda lib, t, c: [t.tolist()],
    "state_dict": lambda lib, t, c: [dict(t.state_dict())],
    "from_dict": lambda lib, t, c: lib.from_dict(t.to_dict(), auto_batch_size=True, batch_dims=2),
}


def run_modules(lib, nn, seed):
    """A policy over two keys, cut down, sampled and scored."""
    torch.manual_seed(seed)
    parts = {
        "distribution_map": {"move": Normal, "pick": Categorical},
        "name_map": {"move": ("act", "move"), "pick": "pick"},
    }
    trunk = nn.TensorDictSequential(
        nn.TensorDictModule(torch.nn.Linear(3, 4), ["x"], ["h"]),
        nn.TensorDictModule(nn.NormalParamExtractor(), ["h"], [("p", "move", "loc"), ("p", "move", "scale")]),
        nn.TensorDictModule(torch.neg, ["x"], [("p", "pick", "logits")], inplace=True),
    )
    sampler = nn.ProbabilisticTensorDictModule(
        {"params": "p"}, distribution_class=nn.CompositeDistribution, distribution_kwargs=parts, return_log_prob=True
    )
    policy, tree = (
        nn.ProbabilisticTensorDictSequential(trunk, sampler),
        lib.TensorDict(x=torch.randn(5, 3), batch_size=5),
    )
    with nn.set_interaction_type(["random", "mode", "deterministic"][seed % 3]):
        out = policy(tree.copy())
    part = nn.TensorDictSequential(trunk).select_subsequence(out_keys=["h"])
    truncated = nn.TruncatedNormal(torch.randn(4), torch.rand(4) + 1, -1.0, 2.0)
    return [
        *(trunk.in_keys, policy.out_keys, out, policy.log_prob(out.copy()), policy.get_dist(tree.copy()).entropy()),
        *(part(tree.copy()), nn.OneHotCategorical(torch.randn(4, 3)).sample()),
        *(truncated.mean, truncated.variance, truncated.entropy(), truncated.log_prob(torch.zeros(4))),
    ]


def plain(lib, value):
    """A result in a form that does not depend on the library."""
    if lib.is_tensor_collection(value):
        return {"": str(list(value.shape))} | {key: plain(lib, entry) for key, entry in value.items()}
    if isinstance(value, (tuple, list)):
        return {f"item {i}": plain(lib, item) for i, item in enumerate(value)}
    if isinstance(value, dict):
        return {key: plain(lib, item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else repr(value)


def difference(ours, theirs):
    """Why two plain results disagree, or `None`."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return next((f"{key}: {why}" for key in ours if (why := difference(ours[key], theirs[key]))), None)
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if alike and torch.allclose(ours, theirs, atol=1e-5, rtol=1e-4, equal_nan=True):
            return None
    elif isinstance(ours, str) and ours == theirs:
        return None
    return f"{ours} is not {theirs}"[:300]


def outcome(lib, name, tree, seed):
    """A call's result, and its plain form along with that of the tree afterwards."""
    result = CALLS[name](lib, tree, Choices(seed, tree))
    return result, plain(lib, [result, tree])


def compare(tdfunc, tensordict, programs):
    """Run random sequences of calls. Where tensordict raises, tdfunc is free to do more."""
    agreed, differences = collections.Counter(dict.fromkeys(CALLS, 0)), []
    for seed in range(programs):
        rng, history = random.Random(seed), []
        torch.manual_seed(seed)
        build = random_tree(rng)
        ours, theirs = build(tdfunc), build(tensordict)
        for step, name in enumerate(rng.choices(list(CALLS), k=5)):
            history.append(name)
            try:
                their_result, want = outcome(tensordict, name, theirs, seed + step)
            except Exception:
                break
            try:
                our_result, got = outcome(tdfunc, name, ours, seed + step)
                why = difference(got, want)
            except Exception as error:
                why = repr(error)
            if why:
                differences.append(f"program {seed}, {history}: {why}")
                break
            agreed[name] += 1
            if tdfunc.is_tensor_collection(our_result) and our_result.ndim and not our_result.is_empty():
                ours, theirs = our_result, their_result
            if ours.is_empty():
                break
    for seed in range(6):
        got, want = [
            plain(lib, run_modules(lib, importlib.import_module(f"{lib.__name__}.nn"), seed))
            for lib in (tdfunc, tensordict)
        ]
        if why := difference(got, want):
            differences.append(f"modules {seed}: {why}")
    return {"agreed": agreed, "differences": differences}


def missing_options(ours, theirs):
    """The keywords that only `theirs` takes. A function with `**options` cannot be judged from outside."""
    try:
        mine, others = inspect.signature(ours).parameters, inspect.signature(theirs).parameters
    except (TypeError, ValueError):
        return []
    if any(p.kind is p.VAR_KEYWORD for p in mine.values()):
        return []
    optional = [name for name, p in others.items() if p.default is not p.empty]
    return [name for name in optional if name not in mine and name[0] != "_"]


def missing_names(tdfunc, tensordict):
    """The section of the manual that lists what the alias lacks."""
    from tdfunc.compat import hooks, names
    from tdfunc.compat.names import Placeholder

    hooks.attach()
    extras = {name: value for name, value in names.EXTRAS.items() if not isinstance(value, Placeholder)}
    methods = [name for name in dir(tensordict.TensorDict) if name[0] != "_"]
    groups, options = {}, collections.defaultdict(set)
    for title, theirs, listed, ours in [
        ("In `tensordict`", tensordict, tensordict.__all__, {n: getattr(tdfunc, n) for n in tdfunc.__all__} | extras),
        (
            "In `tensordict.nn`",
            tensordict.nn,
            tensordict.nn.__all__,
            {n: getattr(tdfunc.nn, n) for n in tdfunc.nn.__all__} | extras,
        ),
        ("Methods", tensordict.TensorDict, methods, {n: getattr(tdfunc.TensorDict, n) for n in dir(tdfunc.TensorDict)}),
    ]:
        groups[title] = ", ".join(f"`{name}`" for name in sorted(set(listed) - ours.keys() - {"__version__"}))
        for name in set(listed) & ours.keys():
            for option in missing_options(ours[name], getattr(theirs, name)):
                options[option].add(name)
    groups["Options"] = "; ".join(f"`{option}` of {', '.join(sorted(options[option]))}" for option in sorted(options))
    return "".join(
        textwrap.fill(f"- **{title}:** {text}.", 120, subsequent_indent="  ") + "\n" for title, text in groups.items()
    )


def main():
    import tensordict
    import tensordict.nn

    import tdfunc

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    report = {"version": tensordict.__version__} | compare(tdfunc, tensordict, programs=600)
    report["missing"] = missing_names(tdfunc, tensordict)
    if "--write" in sys.argv:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(before + START + report["missing"] + END + rest.partition(END)[2])
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
