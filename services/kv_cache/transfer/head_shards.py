"""Handoffs between workers that split the attention heads over different numbers of ranks.

What moves is then a shard: the part of a page for the heads that stay together on both workers.
Within a page the heads are interleaved, so a sender with several shards in a page lays them end to
end first, and a receiver with several interleaves them again. Where a worker has more ranks than
the model has key-value heads, neighbouring ranks have the same pages.
"""

import sys
from dataclasses import dataclass
from math import lcm

from torch import Tensor

from shoal.services.engine.cache import PagedCache
from shoal.services.recipes.int8_cache import Int8Packing


@dataclass(frozen=True)
class HeadShards:
    """The tensor-parallel sizes of the two kinds of worker, and the shards in a page of each."""

    prefill_ranks: int = 1
    decode_ranks: int = 1
    kv_heads: int = sys.maxsize

    @property
    def in_prefill_page(self) -> int:
        return self._shards // self.parts(self.prefill_ranks)

    @property
    def in_decode_page(self) -> int:
        return self._shards // self.parts(self.decode_ranks)

    def parts(self, ranks: int) -> int:
        """Returns how many different parts of the cache so many ranks hold."""
        return min(ranks, self.kv_heads)

    def sources(self, decode_rank: int) -> list[tuple[int, int]]:
        """Returns the prefill rank and the shard there, for each shard of this rank's pages."""
        first = (
            decode_rank * self.parts(self.decode_ranks) // self.decode_ranks * self.in_decode_page
        )
        replicas = self.prefill_ranks // self.parts(self.prefill_ranks)
        places = [
            divmod(first + shard, self.in_prefill_page) for shard in range(self.in_decode_page)
        ]
        return [(part * replicas + decode_rank % replicas, shard) for part, shard in places]

    @property
    def _shards(self) -> int:
        return lcm(self.parts(self.prefill_ranks), self.parts(self.decode_ranks))


def as_shards(cache: PagedCache, in_page: int) -> Tensor:
    """Returns a view of the cache as a pool for the transports, with a row for each shard."""
    return cache.as_bytes().view(-1, cache.page_bytes // in_page)


@dataclass(frozen=True)
class PagePacker:
    """Converts pages [blocks, layers, words] to how they are sent: by shard, perhaps in 8 bits."""

    cache: PagedCache
    is_int8: bool
    in_page: int

    def pack(self, pages: Tensor) -> Tensor:
        blocks, layers, words = pages.shape
        by_shard = pages.view(blocks, layers, 2 * self.cache.block_size, self.in_page, -1)
        apart = by_shard.permute(0, 3, 1, 2, 4).reshape(blocks * self.in_page, layers, -1)
        packed = Int8Packing(self.cache, self.is_int8).pack(apart)
        by_page = packed.view(blocks, self.in_page, -1, packed.shape[2]).transpose(1, 2)
        return by_page.reshape(blocks, -1, words)

    def unpack(self, sent: Tensor, layers: int) -> Tensor:
        blocks, count, words = sent.shape
        by_page = sent.view(blocks, count, self.in_page, -1).transpose(1, 2)
        packed = by_page.reshape(blocks * self.in_page, count, -1).contiguous()
        apart = Int8Packing(self.cache, self.is_int8).unpack(packed, layers)
        by_shard = apart.view(blocks, self.in_page, layers, 2 * self.cache.block_size, -1)
        return by_shard.permute(0, 2, 3, 1, 4).reshape(blocks, layers, words)
