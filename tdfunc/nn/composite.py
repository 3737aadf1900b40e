"""Until compat imports from `distributions`."""

from tdfunc.nn.distributions import draw, statistic  # noqa: F401
