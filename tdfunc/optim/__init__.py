"""Pure optimizers: `state = opt.init(params)`, then `params, state = opt.step(params, grads, state)`."""

from tdfunc._public import publish as _publish
from tdfunc.optim.clipping import clip_by_global_norm
from tdfunc.optim.optimizer import Optimizer
from tdfunc.optim.rules import SGD as _SGD  # noqa: F401
from tdfunc.optim.rules import Adam as _Adam  # noqa: F401
from tdfunc.optim.rules import AdamW as _AdamW  # noqa: F401
from tdfunc.optim.rules import RMSprop as _RMSprop  # noqa: F401
from tdfunc.optim.rules import adam, adamw, rmsprop, sgd
from tdfunc.optim.schedules import _cosine, _warmup, cosine_decay, linear_warmup  # noqa: F401

__all__ = ["Optimizer", "adam", "adamw", "clip_by_global_norm", "cosine_decay", "linear_warmup", "rmsprop", "sgd"]

_publish(globals(), __all__)
_publish(globals(), ["_SGD", "_Adam", "_AdamW", "_RMSprop", "_cosine", "_warmup"])  # pickles name these
