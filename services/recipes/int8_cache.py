"""The 8-bit cache.

Keys and values are rounded as they are written, so storing or sending them in 8 bits loses
nothing more, and a cache hit changes nothing. Each head of each token has a scale. It is a power of
two, so that any of the cache's types holds the rounded numbers exactly.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.services.engine.cache import PagedCache

_LIMIT = 127
_LEAST_EXPONENT = -24  # float16 holds nothing smaller


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and their exponents, in float32."""
    x = x.float()
    # A fraction from 0.5 up to 1 makes the peak from 64 up to 128, and it stays so once rounded.
    exponents = (torch.frexp(x.abs().amax(-1, keepdim=True))[1] - 7).clamp_min_(_LEAST_EXPONENT)
    numbers = (x * (-exponents).float().exp2_()).round_().clamp_(-_LIMIT, _LIMIT)
    return numbers, exponents.float()


def round_slots(pages: Tensor, slots: Tensor) -> None:
    """In place, in one layer's pages or in several layers'."""
    rows = pages.flatten(-5, -4)
    numbers, exponents = _quantised(rows.index_select(-4, slots))
    rows.index_copy_(rows.dim() - 4, slots, numbers.mul_(exponents.exp2_()).to(pages.dtype))


def packed_pages(layers: int, head_dim: int, number_bytes: int) -> int:
    """That one block takes for so many layers."""
    return -(-layers * (head_dim + 1) // (head_dim * number_bytes))


class Int8Packing:
    """Between pages as the cache reads them, [blocks, layers, words], and as they are kept."""

    def __init__(self, cache: PagedCache, is_int8: bool) -> None:
        self.is_int8 = is_int8
        self._dtype, self._head_dim = cache.layers.dtype, cache.layers.shape[-1]

    def pages(self, layers: int) -> int:
        if not self.is_int8:
            return layers
        return packed_pages(layers, self._head_dim, self._dtype.itemsize)

    def pack(self, pages: Tensor) -> Tensor:
        if not self.is_int8:
            return pages
        heads = pages.view(self._dtype).view(len(pages), -1, self._head_dim)
        data = torch.cat(_quantised(heads), dim=2).to(torch.int8).flatten(1)
        data = pad(data, (0, -data.shape[1] % pages[0, 0].nbytes))
        return data.view(torch.int64).view(len(pages), -1, pages.shape[2])

    def unpack(self, packed: Tensor, layers: int) -> Tensor:
        if not self.is_int8:
            return packed
        heads = layers * packed[0, 0].nbytes // (self._head_dim * self._dtype.itemsize)
        data = packed.flatten(1).view(torch.int8)[:, : heads * (self._head_dim + 1)]
        data = torch.unflatten(data, 1, (heads, -1))
        numbers = (data[..., :-1] * data[..., -1:].float().exp2_()).to(self._dtype)
        return numbers.view(len(packed), layers, -1).view(torch.int64)
