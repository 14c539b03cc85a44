"""Copies whole pages between a pool and a dense tensor."""

import triton
import triton.language as tl
from torch import Tensor

_TILE_WORDS = 1024


@triton.jit
def copy_pages(
    pool,  # [pool pages, WORDS], contiguous
    ids,  # int64 [pages]
    dense,  # [pages, WORDS], contiguous
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
    INTO_POOL: tl.constexpr,
) -> None:
    """Gathers pages from the pool, or scatters them to it. The grid is (pages, tiles of a page)."""
    page = tl.program_id(0).to(tl.int64)
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source, target = pool + tl.load(ids + page) * WORDS, dense + page * WORDS
    if INTO_POOL:
        source, target = target, source
    tl.store(target + words, tl.load(source + words, mask=words < WORDS), mask=words < WORDS)


def gather_pages(pool: Tensor, ids: Tensor) -> Tensor:
    pages = pool.new_empty((len(ids), pool.shape[1]))
    _copy(pool, ids, pages, into_pool=False)
    return pages


def scatter_pages(pool: Tensor, ids: Tensor, pages: Tensor) -> None:
    _copy(pool, ids, pages.contiguous(), into_pool=True)


def _copy(pool: Tensor, ids: Tensor, dense: Tensor, into_pool: bool) -> None:
    words = pool.shape[1]
    grid = len(ids), triton.cdiv(words, _TILE_WORDS)
    copy_pages[grid](pool, ids, dense, words, _TILE_WORDS, into_pool)
