"""Random numbers that are pure functions of a key, and the same as JAX's.

A key is an integer tensor whose last dim is 2. Use each key once, and make more with `split` or `fold_in`.
"""

from tdfunc._public import publish as _publish
from tdfunc.random import keyed  # noqa: F401 (it adds rows to the table of stand-ins)
from tdfunc.random.keying import fold_in, key, split
from tdfunc.random.redirect import use
from tdfunc.random.rejection import beta, dirichlet, gamma, poisson
from tdfunc.random.samplers import (
    bernoulli,
    categorical,
    choice,
    exponential,
    gumbel,
    laplace,
    multivariate_normal,
    normal,
    normal_like,
    permutation,
    rademacher,
    randint,
    truncated_normal,
    uniform,
    uniform_like,
)

__all__ = [
    "bernoulli",
    "beta",
    "categorical",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "gumbel",
    "key",
    "laplace",
    "multivariate_normal",
    "normal",
    "normal_like",
    "permutation",
    "poisson",
    "rademacher",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
    "uniform_like",
    "use",
]

_publish(globals(), __all__)
