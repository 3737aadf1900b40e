"""Pure optimizers: `state = opt.init(params)`, then `params, state = opt.step(params, grads, state)`."""

from tdfunc._public import publish as _publish
from tdfunc.optim.clipping import clip_by_global_norm
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.rules import adam, adamw, rmsprop, sgd
from tdfunc.optim.schedules import cosine_decay, linear_warmup

__all__ = ["Optimizer", "adam", "adamw", "clip_by_global_norm", "cosine_decay", "linear_warmup", "rmsprop", "sgd"]

_publish(globals(), __all__)
