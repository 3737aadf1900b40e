"""Trials from torch's own database of operators and sample inputs."""

import math
import random
import re

import torch
from hunt_trials import Trial, expected, laid_out
from torch.utils._pytree import tree_flatten, tree_leaves

MOST_ELEMENTS = 2000
#: The modes for each sample of an operator, in turn.
FLOAT_MODES = [["", "vmap", "grad"], ["", "vmap grad"], ["", "backward"], ["", "vmap"], ["", "grad"]]
#: Their results are memory that was never written, or depend on the storage around a tensor.
UNDEFINED = ("empty", "as_strided", "resize")
OTHER_DTYPES = (torch.float64, torch.int64, torch.uint8, torch.bool)
#: Otherwise their results are undefined, or whether one is infinite or NaN depends on the order of the arithmetic.
NEED_FINITE_VALUES = (
    "linalg|svd|cholesky|^lu|pinverse|matrix_exp|grid_sampl|_mean|group_norm|^(byte|char|short|int|long|to)$"
)
#: torch's own kernel reads its weight as if that were contiguous.
IGNORES_STRIDES = "native_group_norm"
#: Their own kernels do not check all of their arguments.
MAY_CRASH = "^_|lu_solve|lu_unpack|ldl_solve|native_batch_norm|batch_norm_with_update|ctc_loss"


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
            x = x.to(dtype) if dtype and i in floats else x
            return x if op.name == IGNORES_STRIDES else laid_out(x, seed + i)

        return list(map(value, floats)), list(map(value, others))

    has_gradients = "grad" in mode or mode == "backward"
    if has_gradients and not (floats and op.supports_autograd):
        return None
    if has_gradients and any(version[i].isnan().any() for version in versions for i in floats):
        return None  # torch has two formulas for some gradients, and only one of them spreads a NaN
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


def _title(op):
    return ".".join(filter(None, [op.name, op.variant_test_name]))


def _is_random(op):
    return "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())


def _with_special_values(draw, seed):
    """A sample in which a third of the floats are zeros, infinities or NaN."""
    generator, specials = torch.Generator().manual_seed(seed), torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])

    def sprinkle(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point() and _is_dense(x)):
            return x
        choice = torch.randint(3 * len(specials), x.shape, generator=generator)
        return torch.where(choice < len(specials), specials[choice % len(specials)].to(x.dtype), x)

    return list(map(sprinkle, draw[0])), draw[1]


def trials_of(op, samples, seed):
    """Trials, with their wanted results, for this many of an operator's samples in float32, and one in other dtypes."""
    if _is_random(op):
        return
    for dtype in [dtype for dtype in (torch.float32, *OTHER_DTYPES) if dtype in op.supported_dtypes("cpu")]:
        count, modes = (samples, FLOAT_MODES) if dtype == torch.float32 else (1, [[""]])
        draws = list(zip(*[_draw(op, dtype, seed * 3 + version) for version in range(3)], strict=False))
        chosen = random.Random(f"{_title(op)} {dtype} {seed}").sample(range(len(draws)), min(count, len(draws)))
        for turn, number in enumerate(chosen):
            name = f"{_title(op)}, {dtype} sample {number}"
            trials = [_trial(op, name, mode, draws[number], seed + number) for mode in modes[turn % len(modes)]]
            if dtype == torch.float32 and not turn and not re.search(NEED_FINITE_VALUES, op.name):
                special = [_with_special_values(draw, seed + i) for i, draw in enumerate(draws[number])]
                trials.append(_trial(op, f"{name} with special values", "", special, seed + number))
            yield from [(trial, wanted) for trial in trials if trial and (wanted := _wanted(trial))]


#: Ways to spoil one tensor of a sample.
SPOILERS = {
    "longer": lambda x: torch.cat([x, x[:1]]),
    "narrower": lambda x: x[..., 1:].clone(),
    "with another dim": lambda x: torch.stack([x, x]),
    "of another dtype": lambda x: x.long() if x.is_floating_point() else x.float(),
    "in double": lambda x: x.double(),
    "far out": lambda x: x + 1000,
    "far below": lambda x: x * 0 - 1000,
    "all zeros": torch.zeros_like,
}


def _raises(fn, *args):
    try:
        fn(*args)
    except Exception:
        return True
    return False


def _call(op, leaves, structure):
    """A function of a sample's tensors, and those tensors."""
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def fn(tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        return op.op(first, *args, **kwargs)

    return fn, [leaves[i].detach().clone() for i in places]


def refused_calls(op, seed):
    """Calls for which torch raises, each as a name, a function and its tensors: spoiled samples, and torch's own."""
    if _is_random(op) or re.search(MAY_CRASH, op.name):
        return
    found = {}
    for dtype in {torch.float32, torch.int64} & op.supported_dtypes("cpu"):
        draws = _draw(op, dtype, seed)
        for leaves, structure in random.Random(f"{_title(op)} {seed}").sample(draws, min(1, len(draws))):
            for i, x in enumerate(leaves):
                if isinstance(x, torch.Tensor) and _is_dense(x) and x.ndim and 0 < x.numel() <= MOST_ELEMENTS:
                    for how, spoil in SPOILERS.items():
                        found[f"{dtype}, tensor {i} {how}"] = [*leaves[:i], spoil(x), *leaves[i + 1 :]], structure
    for number, each in enumerate(op.error_inputs("cpu") if op.error_inputs_func else ()):
        sample = each.sample_input
        found[f"error input {number}"] = tree_flatten((sample.input, sample.args, sample.kwargs))
    for name, (leaves, structure) in found.items():
        if all(_is_dense(x) and x.is_cpu for x in leaves if isinstance(x, torch.Tensor)):
            if _raises(*_call(op, leaves, structure)):
                yield f"{_title(op)}, {name}", *_call(op, leaves, structure)
