"""Making keys from seeds and from other keys."""

import numpy as np
import torch
from torch import Tensor

from tdfunc.random.arguments import ShapeLike, as_int64, as_key, as_shape, require
from tdfunc.random.threefry import WORD, few_bits, random_bits, threefry
from tdfunc.typing import Device

_WORD_SHIFTS = np.array([32, 0])


def _as_keys(bits: Tensor) -> Tensor:
    return torch.stack([bits >> 32, bits], -1) & WORD


def key(seed: int | Tensor, *, device: Device | None = None) -> Tensor:
    """The key for a seed.

    >>> tdfunc.random.key(42)
    tensor([ 0, 42])

    Args:
        seed: An integer of up to 64 bits. A tensor of seeds gives a key for each.
        device: Where to put the key. Numbers are drawn on their key's device, and are the same on all devices.

    Returns:
        An int64 tensor whose last dim is 2.
    """
    seeds = as_int64(seed, "a seed", device)
    # JAX reads a small negative seed as 32 bits, so its high word is zero.
    high = torch.where((seeds < 0) & (seeds >= -(2**31)), 0, (seeds >> 32) & WORD)
    return torch.stack([high, seeds & WORD], -1)


def split(key: Tensor, num: ShapeLike = 2) -> Tensor:
    """New keys, whose draws are independent of each other. Do not use `key` itself again.

    >>> key, subkey = tdfunc.random.split(tdfunc.random.key(0))
    >>> subkey
    tensor([ 928981903, 3453687069])

    Args:
        key: A key, or a batch of keys, each of which is split.
        num: How many keys to make, or their batch shape. The first keys are the same for any number.

    Returns:
        Keys, in a tensor with the batch dims of `key`, then `num`, and a last dim of 2.
    """
    key, shape = as_key(key), as_shape(num, "num")
    if (bits := few_bits(key, shape, wide=True)) is not None:
        return torch.from_numpy((bits[:, None] >> _WORD_SHIFTS & WORD).reshape(*shape, 2))
    return _as_keys(random_bits(key, shape, wide=True))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """A new key made from a key and a number, such as a step or a member's index. It is `split(key, n)[data]`.

    >>> tdfunc.random.fold_in(tdfunc.random.key(0), 1)
    tensor([ 928981903, 3453687069])

    Args:
        key: A key, or a batch of keys.
        data: An integer of up to 32 bits, or a tensor of them that broadcasts against the batch of keys.

    Returns:
        A key for each pair of a key and a number.
    """
    key = as_key(key)
    counters = as_int64(data, "data", key.device)
    checked = counters if isinstance(data, Tensor) else int(data)
    require((checked >= -(2**31)) & (checked < 2**32), "data must fit in 32 bits. Fold in its halves one by one.")
    if any([n != m and 1 not in (n, m) for n, m in zip(key.shape[-2::-1], counters.shape[::-1], strict=False)]):
        raise ValueError(
            f"data of shape {list(counters.shape)} does not broadcast against {list(key.shape[:-1])} keys."
        )
    return _as_keys(threefry(key, counters.to(torch.int32), wide=True))
