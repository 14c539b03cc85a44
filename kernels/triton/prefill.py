"""Paged prefill attention, for many rows of a sequence at any ascending positions.

A tile is some neighbouring rows. Its keys fall into three ranges: those at the far edge of the
sliding window, the inner ones that every row sees, and those among its own positions. Only the two
edges need a mask. For sparse attention the inner range has a block table of its own, which lists
only the sparse blocks that are kept, so the others cost nothing.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import (
    SPARSE_BLOCK,
    attend_keys,
    load_heads,
    new_softmax,
    sum_with_sink,
)


@triton.jit
def _inner_keys(first, last, window, STEP: tl.constexpr):
    """Returns the range of keys before position `first` that `last` sees too, in whole steps."""
    stop = first // STEP * STEP
    start = 0
    if window is not None:
        start = tl.minimum((tl.maximum(last - window + 1, 0) + STEP - 1) // STEP * STEP, stop)
    return start, stop


@triton.jit(do_not_specialize=["window", "key_blocks"])
def build_sparse_tables(
    kept,  # [heads, tiles, key_blocks], contiguous
    lengths,  # these three are a Paging
    starts,
    tables,
    tiles,  # [tiles, 2]: first row and end row, within one sparse block
    window,  # or None
    key_blocks,
    kept_tables,  # written: [heads, tiles, most keys / RUN], block tables for blocks of RUN keys
    kept_counts,  # written: [heads, tiles], in keys
    BLOCK_SIZE: tl.constexpr,
    RUN: tl.constexpr,  # divides both the cache's block size and the sparse one
    STEP: tl.constexpr,
) -> None:
    """Lists the inner keys that a tile keeps, as a block table. The grid is (heads, tiles)."""
    tile = tl.program_id(1)
    index = (tl.program_id(0) * tl.num_programs(1) + tile).to(tl.int64)
    first_row, end_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    first, last = tl.load(lengths + first_row) - 1, tl.load(lengths + end_row - 1) - 1
    table = tables + tl.load(starts + first_row)
    target = kept_tables + index * key_blocks * (SPARSE_BLOCK // RUN)
    start, stop = _inner_keys(first, last, window, SPARSE_BLOCK)
    count = 0
    for base in range(start, stop, STEP * RUN):
        pos = base + tl.arange(0, STEP) * RUN
        is_kept = (
            tl.load(kept + index * key_blocks + pos // SPARSE_BLOCK, mask=pos < stop, other=0) != 0
        )
        block = tl.load(table + pos // BLOCK_SIZE, mask=is_kept, other=0)
        runs = block * (BLOCK_SIZE // RUN) + pos % BLOCK_SIZE // RUN
        tl.store(target + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, runs, mask=is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
    tl.store(kept_counts + index, count * RUN)


@triton.jit(do_not_specialize=["window", "key_blocks"])
def prefill_attention(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    out,  # like queries
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # these three are a Paging
    starts,
    tables,
    tiles,  # [tiles, 2]: first row and end row, up to TILE_ROWS of one sequence; may be empty
    window,  # or None
    sinks,  # float32 [HEADS], or None
    kept,  # these four as for build_sparse_tables, or None
    key_blocks,
    kept_tables,
    kept_counts,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Attends with one head, for one tile of rows.

    The grid is (HEADS, tiles). The last tiles have the most keys, so they start first.
    """
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    first_row, end_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    if first_row == end_row:
        return
    first, last = tl.load(lengths + first_row) - 1, tl.load(lengths + end_row - 1) - 1
    table = tables + tl.load(starts + first_row)
    rows = tl.minimum(tl.arange(0, TILE_ROWS), end_row - first_row - 1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    origin = (first_row.to(tl.int64) * HEADS + head) * HEAD_DIM
    q = load_heads(queries + origin + rows[:, None] * (HEADS * HEAD_DIM) + dims, HEAD_DIM)
    pages += head // (HEADS // KV_HEADS) * HEAD_DIM

    softmax = new_softmax(TILE_ROWS, PADDED_DIM)
    start, stop = _inner_keys(first, last, window, TILE_KEYS if kept is None else SPARSE_BLOCK)
    if kept is None:
        softmax = attend_keys(
            softmax, q, pages, table, start, stop, None, None, None,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, True,
        )  # fmt: skip
    else:
        program = (head * tl.num_programs(1) + tile).to(tl.int64)
        kept += program * key_blocks
        kept_table = kept_tables + program * key_blocks * (SPARSE_BLOCK // RUN)
        count = tl.load(kept_counts + program)
        softmax = attend_keys(
            softmax, q, pages, kept_table, 0, count, None, None, None,
            KV_HEADS, HEAD_DIM, RUN, TILE_KEYS, True,
        )  # fmt: skip
    positions = tl.load(lengths + first_row + rows) - 1
    if window is not None:
        edge = tl.maximum(first - window + 1, 0)
        softmax = attend_keys(
            softmax, q, pages, table, edge, start, positions, window, kept,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
        )  # fmt: skip
    result, row_max, row_sum = attend_keys(
        softmax, q, pages, table, stop, last + 1, positions, window, None,
        KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
    )  # fmt: skip
    if sinks is not None:
        row_sum = sum_with_sink(row_max, row_sum, sinks + head)

    tile_rows = tl.arange(0, TILE_ROWS)[:, None]
    mask = (tile_rows < end_row - first_row) & (dims < HEAD_DIM)
    result = (result / row_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + origin + tile_rows * (HEADS * HEAD_DIM) + dims, result, mask=mask)
