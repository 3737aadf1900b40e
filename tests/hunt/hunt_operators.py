"""Trials from torch's own database of operators and sample inputs."""

import random

import torch
from hunt_trials import Trial, expected, laid_out
from torch.utils._pytree import tree_flatten, tree_leaves

MOST_ELEMENTS = 2000
#: The modes for each sample of an operator, in turn.
FLOAT_MODES = [["", "vmap", "grad"], ["", "vmap grad"], ["", "backward"], ["", "vmap"], ["", "grad"]]
#: Their results are memory that was never written, or depend on the storage around a tensor.
UNDEFINED = ("empty", "as_strided", "resize")


def operators():
    """Importing the database takes seconds and changes torch's global flags, so only the hunt's own process does."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not op.has_nondeterministic_output and not any(x in op.name for x in UNDEFINED)]


def _is_dense(x):
    return x.layout == torch.strided and not x.is_nested and not x.is_quantized


def _draw(op, dtype, seed):
    """The samples, each as its leaves and its structure. Other seeds give other values in the same shapes."""
    torch.manual_seed(seed)
    samples = op.sample_inputs_func(op, "cpu", dtype, False)  # `sample_inputs` would set a seed of its own
    return [tree_flatten((sample.input, sample.args, sample.kwargs)) for sample in samples]


def _trial(op, name, mode, draws, seed):
    """`draws` are three versions of one sample. They give the floats of other calls, and of the members."""
    leaves, structure = draws[0]
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    floats = [i for i in places if leaves[i].is_floating_point()]
    others = [i for i in places if i not in floats]

    def form(draw):
        return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x) for x in draw[0]]

    if not places or not all(_is_dense(leaves[i]) and leaves[i].numel() <= MOST_ELEMENTS for i in places):
        return None
    versions = [draw[0] if form(draw) == form(draws[0]) else leaves for draw in draws]

    def fn(own_floats, own_others):
        given = dict(zip(floats + others, own_floats + own_others, strict=True))
        first, args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        return [y for y in tree_leaves(op.op(first, *args, **kwargs)) if isinstance(y, torch.Tensor)]

    def arguments(call, dtype):
        def value(i):
            rows = [versions[(call + member) % 3][i].detach() for member in range(3)]
            x = torch.stack(rows) if "vmap" in mode else rows[0].clone(memory_format=torch.contiguous_format)
            return laid_out(x.to(dtype) if dtype and i in floats else x, seed + i)

        return list(map(value, floats)), list(map(value, others))

    has_gradients = "grad" in mode or mode == "backward"
    if has_gradients and not (floats and op.supports_autograd):
        return None
    return Trial(name, mode, fn, fn, arguments, ([0] * len(floats), [0] * len(others)))


def _wanted(trial):
    """The results of plain torch, or `None` if it raises, draws random numbers, or gives nothing to compare."""
    before = torch.get_rng_state()
    try:
        found = [expected(trial, call) for call in range(trial.calls)]
    except Exception:
        return None
    has_results = len(found[0]) > sum(map(len, trial.arguments(0, None)))
    is_usable = has_results and all(map(_is_dense, found[0])) and torch.equal(before, torch.get_rng_state())
    return found if is_usable else None


def trials_of(op, samples, seed):
    """Trials, with their wanted results, for this many of an operator's samples in float32, and one in int64."""
    title = ".".join(filter(None, [op.name, op.variant_test_name]))
    if "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ()):  # it is random
        return
    for dtype, count, modes in ((torch.float32, samples, FLOAT_MODES), (torch.int64, 1, [[""]])):
        if dtype not in op.supported_dtypes("cpu"):
            continue
        draws = list(zip(*[_draw(op, dtype, seed * 3 + version) for version in range(3)], strict=False))
        chosen = random.Random(f"{title} {seed}").sample(range(len(draws)), min(count, len(draws)))
        for turn, number in enumerate(chosen):
            for mode in modes[turn % len(modes)]:
                trial = _trial(op, f"{title}, {dtype} sample {number}", mode, draws[number], seed + number)
                if trial and (wanted := _wanted(trial)):
                    yield trial, wanted
