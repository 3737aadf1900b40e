"""Pure optimizers: `state = opt.init(params)`, then `params, state = opt.step(params, grads, state)`."""

# ruff: noqa: F401  (the private names are the paths under which pickles find these objects)

from tdfunc._public import publish as _publish
from tdfunc.optim.accumulation import Accumulate as _Accumulate
from tdfunc.optim.accumulation import accumulate
from tdfunc.optim.averaging import Ema as _Ema
from tdfunc.optim.averaging import ema
from tdfunc.optim.chaining import Chain as _Chain
from tdfunc.optim.chaining import chain
from tdfunc.optim.clipping import clip_by_global_norm, global_norm
from tdfunc.optim.custom_rule import Custom as _Custom
from tdfunc.optim.custom_rule import custom
from tdfunc.optim.grouping import Groups as _Groups
from tdfunc.optim.grouping import groups
from tdfunc.optim.hyper import Schedule as _Schedule
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.rules.adagrad_family import Adagrad as _Adagrad
from tdfunc.optim.rules.adagrad_family import RMSprop as _RMSprop
from tdfunc.optim.rules.adagrad_family import adagrad, rmsprop
from tdfunc.optim.rules.adam_family import Adam as _Adam
from tdfunc.optim.rules.adam_family import AdamW as _AdamW
from tdfunc.optim.rules.adam_family import RAdam as _RAdam
from tdfunc.optim.rules.adam_family import adam, adamw, radam
from tdfunc.optim.rules.matrices import Adafactor as _Adafactor
from tdfunc.optim.rules.matrices import Muon as _Muon
from tdfunc.optim.rules.matrices import adafactor, muon
from tdfunc.optim.rules.momentum import SGD as _SGD
from tdfunc.optim.rules.momentum import Lion as _Lion
from tdfunc.optim.rules.momentum import lion, sgd
from tdfunc.optim.schedules import _cosine, _warmup, cosine_decay, linear_warmup
from tdfunc.optim.skipping import SkipNonfinite as _SkipNonfinite
from tdfunc.optim.skipping import skip_nonfinite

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
