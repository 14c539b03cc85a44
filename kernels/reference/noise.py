"""Random numbers that depend only on a key and an index, from the Philox 4x32 generator."""

import torch
from torch import Tensor

_LOW = 2**32 - 1


def exponential_noise(keys: Tensor, width: int) -> Tensor:
    """Draws float32 noise [rows, width] from int64 keys [rows]."""
    low, high = keys[:, None] & _LOW, keys[:, None] >> 32 & _LOW
    a = torch.arange(width, device=keys.device).expand(len(keys), -1)
    b = c = d = torch.zeros_like(a)
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32 & _LOW) ^ b ^ low, (first >> 32 & _LOW) ^ d ^ high
        b, d = second & _LOW, first & _LOW
        low, high = (low + 0x9E3779B9) & _LOW, (high + 0xBB67AE85) & _LOW
    return -(((a >> 9) + 0.5) * 2.0**-23).log()
