"""The update rules. Pickles from the first release look up these names here."""

from tdfunc.optim.rules.adagrad_family import RMSprop, rmsprop
from tdfunc.optim.rules.adam_family import Adam, AdamW, adam, adamw
from tdfunc.optim.rules.momentum import SGD, sgd

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "adam", "adamw", "rmsprop", "sgd"]
