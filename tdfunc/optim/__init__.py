"""Pure optimizers: `state = opt.init(params)`, then `params, state = opt.step(params, grads, state)`."""

# ruff: noqa: F401  (the private names are the paths under which pickles find these objects)

from tdfunc._public import publish as _publish
from tdfunc.optim.composition import Accumulate as _Accumulate
from tdfunc.optim.composition import Chain as _Chain
from tdfunc.optim.composition import Ema as _Ema
from tdfunc.optim.composition import Groups as _Groups
from tdfunc.optim.composition import SkipNonfinite as _SkipNonfinite
from tdfunc.optim.composition import accumulate, chain, clip_by_global_norm, ema, global_norm, groups, skip_nonfinite
from tdfunc.optim.custom_rule import Custom as _Custom
from tdfunc.optim.custom_rule import custom
from tdfunc.optim.hyper import Schedule as _Schedule
from tdfunc.optim.hyper import _cosine, _warmup, cosine_decay, linear_warmup
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.rules import SGD as _SGD
from tdfunc.optim.rules import Adafactor as _Adafactor
from tdfunc.optim.rules import Adagrad as _Adagrad
from tdfunc.optim.rules import Adam as _Adam
from tdfunc.optim.rules import AdamW as _AdamW
from tdfunc.optim.rules import Lion as _Lion
from tdfunc.optim.rules import Muon as _Muon
from tdfunc.optim.rules import RAdam as _RAdam
from tdfunc.optim.rules import RMSprop as _RMSprop
from tdfunc.optim.rules import adafactor, adagrad, adam, adamw, lion, muon, radam, rmsprop, sgd

__all__ = [
    "Optimizer",
    "accumulate",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "chain",
    "clip_by_global_norm",
    "cosine_decay",
    "custom",
    "ema",
    "global_norm",
    "groups",
    "linear_warmup",
    "lion",
    "muon",
    "radam",
    "rmsprop",
    "sgd",
    "skip_nonfinite",
]

_publish(globals(), __all__)
_publish(globals(), ["_SGD", "_Lion", "_Adam", "_AdamW", "_RAdam", "_Adagrad", "_RMSprop", "_Adafactor", "_Muon"])
_publish(globals(), ["_Accumulate", "_Chain", "_Custom", "_Ema", "_Groups", "_SkipNonfinite"])
_publish(globals(), ["_Schedule", "_cosine", "_warmup"])
