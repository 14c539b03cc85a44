"""Quantises the KV cache to 8 bits, for storing and sending.

Keys and values are rounded as they are written, so storing or sending them in 8 bits loses nothing
more, and a cache hit changes nothing. Each head of each token has a scale. It is a power of two, so
that any of the cache's dtypes holds the rounded values exactly.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.services.engine.cache import PagedCache

_LIMIT = 127
_MIN_EXPONENT = -24  # float16 holds nothing smaller


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each head's integer values and the exponent of its scale, both in float32."""
    x = x.float()
    # A fraction from 0.5 up to 1 makes the peak from 64 up to 128, and it stays so once rounded.
    exponents = (torch.frexp(x.abs().amax(-1, keepdim=True))[1] - 7).clamp_min_(_MIN_EXPONENT)
    values = (x * (-exponents).float().exp2_()).round_().clamp_(-_LIMIT, _LIMIT)
    return values, exponents.float()


def round_slots(pages: Tensor, slots: Tensor) -> None:
    """Rounds these slots to 8 bits in place, in one layer's pages or in several layers'."""
    rows = pages.flatten(-5, -4)
    values, exponents = _quantise(rows.index_select(-4, slots))
    rows.index_copy_(rows.dim() - 4, slots, values.mul_(exponents.exp2_()).to(pages.dtype))


def packed_pages(layers: int, head_dim: int, number_bytes: int) -> int:
    """Returns how many pages one block's so many layers take once they are packed."""
    return -(-layers * (head_dim + 1) // (head_dim * number_bytes))


class Int8Packing:
    """Packs pages [blocks, layers, words] into 8 bits and back. Without `is_int8` it is a no-op."""

    def __init__(self, cache: PagedCache, is_int8: bool) -> None:
        self.is_int8 = is_int8
        self._dtype, self._head_dim = cache.layers.dtype, cache.layers.shape[-1]

    def pages(self, layers: int) -> int:
        """Returns how many pages one block's so many layers take once they are packed."""
        if not self.is_int8:
            return layers
        return packed_pages(layers, self._head_dim, self._dtype.itemsize)

    def pack(self, pages: Tensor) -> Tensor:
        if not self.is_int8:
            return pages
        heads = pages.view(self._dtype).view(len(pages), -1, self._head_dim)
        data = torch.cat(_quantise(heads), dim=2).to(torch.int8).flatten(1)
        data = pad(data, (0, -data.shape[1] % pages[0, 0].nbytes))
        return data.view(torch.int64).view(len(pages), -1, pages.shape[2])

    def unpack(self, packed: Tensor, layers: int) -> Tensor:
        if not self.is_int8:
            return packed
        heads = layers * packed[0, 0].nbytes // (self._head_dim * self._dtype.itemsize)
        data = packed.flatten(1).view(torch.int8)[:, : heads * (self._head_dim + 1)]
        data = torch.unflatten(data, 1, (heads, -1))
        values = (data[..., :-1] * data[..., -1:].float().exp2_()).to(self._dtype)
        return values.view(len(packed), layers, -1).view(torch.int64)
