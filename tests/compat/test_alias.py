"""`tdfunc.compat.install()`. It holds for a whole process, so each test starts one."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

ALIAS = """
import sys, types, tdfunc, tdfunc.compat
assert not {"tdfunc.compat.hooks", "torch._dynamo", "hypothesis", "functorch", "sympy"} & set(sys.modules)
import pytest
sys.modules["tensordict"] = types.ModuleType("tensordict")
with pytest.raises(RuntimeError, match="already imported"):
    tdfunc.compat.install()
del sys.modules["tensordict"]
tdfunc.compat.install(), tdfunc.compat.install()
import tensordict, tensordict.tensorclass, tensordict.memmap
from tensordict import tensorclass
from tensordict.base import TensorDictBase
from tensordict.nn import TensorDictModule
from tensordict.tensorclass import NonTensorData
from tensordict.utils import NestedKey
assert tensordict.TensorDict is tdfunc.TensorDict and tensorclass is tdfunc.tensorclass
assert tensordict.__version__.startswith("0.15") and not hasattr(tensordict, "Absent")
for line in ("from tensordict import X", "from tensordict.nn import X", "import tensordict._td", "tensordict.X"):
    with pytest.raises((ImportError, AttributeError), match="migration"):
        exec(line)
with pytest.raises(NotImplementedError, match="migration"):
    tensordict.set_lazy_legacy(True)
"""
NAMES = """
import torch
from torch.distributions import Normal
from tensordict import PersistentTensorDict, TensorDict, TensorDictParams, assert_allclose_td, memmap, nn, utils
from tensordict.base import NO_DEFAULT
from tensordict.nn.distributions import CompositeDistribution

td = TensorDict._new_unsafe({"x": torch.ones(2), "word": ["a", "b"], "r": [torch.ones(1), torch.ones(2)]}, [2])
assert not isinstance(td, PersistentTensorDict) and TensorDictParams is tdfunc.nn.TensorDictParams
for use in (PersistentTensorDict, lambda: PersistentTensorDict.from_h5, nn.set_composite_lp_aggregate(True).set):
    with pytest.raises((NotImplementedError, AttributeError), match="migration"):
        use()
assert utils.expand_as_right(td["x"], torch.ones(2, 3)).shape == (2, 3) == utils.expand_right(td, (2, 3)).shape
assert utils._unravel_key_to_tuple(("a", ("b",))) == ("a", "b") and memmap(td.select("x")).is_memmap()
assert assert_allclose_td(td, td.clone())
for other in (td + 1, td.flip(0), td.replace(word="a"), td.exclude("x")):
    with pytest.raises((AssertionError, KeyError)):
        assert_allclose_td(td, other)
assert td.get("r", as_padded_tensor=True, padding_side="left").tolist() == [[0, 1], [1, 1]]
with pytest.raises(KeyError):
    td.get("typo", NO_DEFAULT)
with pytest.raises(RuntimeError, match="locked"):
    td.tensordicts[0]["lost"] = 1
assert td.select("x")._fast_apply(lambda key, x: None, named=True, filter_empty=True) is None
with pytest.warns(UserWarning, match="no CUDA graph"):
    assert nn.CudaGraphModule(torch.neg)(td["x"]).tolist() == [-1, -1]

assert nn.TensorDictModule(lambda x: x is None, ["absent"], ["y"])(TensorDict())["y"]
steps = nn.TensorDictModule(nn.NormalParamExtractor(), "h", ["loc", "scale"])
policy = nn.ProbabilisticTensorDictSequential(
    steps, nn.ProbabilisticTensorDictModule(["loc", "scale"], "a", distribution_class=Normal)
)
tree = TensorDict(h=torch.zeros(3, 4), batch_size=3)
dist = CompositeDistribution.from_distributions(tree, {"a": policy.get_dist(tree)})
value = dist.sample()
with nn.set_composite_lp_aggregate(True):
    total = dist.log_prob(value)
assert "loc" in tree and torch.equal(total, dist.log_prob(value)["a_log_prob"].sum(-1))
"""


def test_importing_is_light_and_the_alias_stands_in_for_tensordict():
    done = subprocess.run([sys.executable, "-c", ALIAS + NAMES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torchrl", "tensordict"])), reason="needs torchrl")
def test_torchrl_gives_the_same_numbers_on_both_libraries():
    program = Path(__file__).parents[2] / "benchmarks" / "torchrl_steps.py"
    ours, theirs = [
        subprocess.check_output([sys.executable, program, "--results", side], text=True).splitlines()[-1]
        for side in ("tdfunc", "tensordict")
    ]
    assert json.loads(ours) == pytest.approx(json.loads(theirs), rel=1e-4)
