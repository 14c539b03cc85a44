"""Copies of whole pages, and pages kept in 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor


def gather_pages(pool: Tensor, ids: Tensor) -> Tensor:
    """Returns a copy of these rows of a pool [pages, page_words]."""
    return pool.index_select(0, ids)


def scatter_pages(pool: Tensor, ids: Tensor, pages: Tensor) -> None:
    """Writes pages to these rows of a pool."""
    pool.index_copy_(0, ids, pages)


@dataclass(frozen=True)
class Int8Pages:
    """Pages with a scale for each head's key, and for its value, in each slot."""

    numbers: Tensor  # int8 [blocks, block_size, 2, kv_heads, head_dim]
    scales: Tensor  # float32 [blocks, block_size, 2, kv_heads]

    @staticmethod
    def of(pages: Tensor) -> "Int8Pages":
        scales = pages.float().abs().amax(-1).clamp_min(1e-20) / 127
        return Int8Pages((pages / scales[..., None]).round().to(torch.int8), scales)

    def widened(self) -> Tensor:
        return self.numbers * self.scales[..., None]
