"""Paged attention for many rows of a sequence, at any ascending positions.

A tile is some neighbouring rows. Its keys fall into three runs: those at the far edge of the
window, the inner ones that every row sees, and those among its own positions. Only the two edges
need a mask. For sparse attention the inner run has a block table of its own, which lists only the
stretches that are kept, so the others cost nothing.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import STRETCH, attend_keys, load_heads, new_softmax


@triton.jit
def _inner_keys(first, last, window, STEP: tl.constexpr):
    """The keys before position `first` that position `last` sees too, in whole steps."""
    stop = first // STEP * STEP
    start = 0
    if window is not None:
        start = tl.minimum((tl.maximum(last - window + 1, 0) + STEP - 1) // STEP * STEP, stop)
    return start, stop


@triton.jit(do_not_specialize=["window", "key_stretches"])
def list_kept(
    kept,  # [heads, tiles, key_stretches], contiguous
    lengths,  # these three are a Paging
    starts,
    tables,
    tiles,  # [tiles, 2]: first row and end row, within one stretch
    window,  # or None
    key_stretches,
    kept_tables,  # written: [heads, tiles, key_stretches * STRETCH / RUN], in blocks of RUN
    kept_counts,  # written: [heads, tiles], in keys
    BLOCK_SIZE: tl.constexpr,
    RUN: tl.constexpr,  # divides both BLOCK_SIZE and STRETCH
    STEP: tl.constexpr,
) -> None:
    """The grid is (heads, tiles)."""
    tile = tl.program_id(1)
    own = (tl.program_id(0) * tl.num_programs(1) + tile).to(tl.int64)
    first_row, end_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    first, last = tl.load(lengths + first_row) - 1, tl.load(lengths + end_row - 1) - 1
    table = tables + tl.load(starts + first_row)
    target = kept_tables + own * key_stretches * (STRETCH // RUN)
    start, stop = _inner_keys(first, last, window, STRETCH)
    count = 0
    for base in range(start, stop, STEP * RUN):
        at = base + tl.arange(0, STEP) * RUN
        wanted = tl.load(kept + own * key_stretches + at // STRETCH, mask=at < stop, other=0) != 0
        block = tl.load(table + at // BLOCK_SIZE, mask=wanted, other=0)
        runs = block * (BLOCK_SIZE // RUN) + at % BLOCK_SIZE // RUN
        tl.store(target + count + tl.cumsum(wanted.to(tl.int32), 0) - 1, runs, mask=wanted)
        count += tl.sum(wanted.to(tl.int32), 0)
    tl.store(kept_counts + own, count * RUN)


@triton.jit(do_not_specialize=["window", "key_stretches"])
def prefill_attention(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    out,  # like queries
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    scales,  # [blocks, BLOCK_SIZE, 2, KV_HEADS] if the pages are int8, or None
    lengths,  # these three are a Paging
    starts,
    tables,
    tiles,  # [tiles, 2]: first row and end row, up to TILE_ROWS of one sequence
    window,  # or None
    kept,  # these four as for list_kept, or None
    key_stretches,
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
    """The grid is (HEADS, tiles). The last tiles have the most keys, so they start first."""
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    first_row, end_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    first, last = tl.load(lengths + first_row) - 1, tl.load(lengths + end_row - 1) - 1
    table = tables + tl.load(starts + first_row)
    rows = tl.minimum(tl.arange(0, TILE_ROWS), end_row - first_row - 1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    origin = (first_row.to(tl.int64) * HEADS + head) * HEAD_DIM
    own = load_heads(queries + origin + rows[:, None] * (HEADS * HEAD_DIM) + dims, HEAD_DIM)
    pages += head // (HEADS // KV_HEADS) * HEAD_DIM
    if scales is not None:
        scales += head // (HEADS // KV_HEADS)

    softmax = new_softmax(TILE_ROWS, PADDED_DIM)
    start, stop = _inner_keys(first, last, window, TILE_KEYS if kept is None else STRETCH)
    if kept is None:
        softmax = attend_keys(
            softmax, own, pages, scales, table, start, stop, None, None, None,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, True,
        )  # fmt: skip
    else:
        listed = (head * tl.num_programs(1) + tile).to(tl.int64)
        kept += listed * key_stretches
        kept_table = kept_tables + listed * key_stretches * (STRETCH // RUN)
        count = tl.load(kept_counts + listed)
        softmax = attend_keys(
            softmax, own, pages, scales, kept_table, 0, count, None, None, None,
            KV_HEADS, HEAD_DIM, RUN, TILE_KEYS, True,
        )  # fmt: skip
    positions = tl.load(lengths + first_row + rows) - 1
    if window is not None:
        edge = tl.maximum(first - window + 1, 0)
        softmax = attend_keys(
            softmax, own, pages, scales, table, edge, start, positions, window, kept,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
        )  # fmt: skip
    result, _, total = attend_keys(
        softmax, own, pages, scales, table, stop, last + 1, positions, window, None,
        KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
    )  # fmt: skip

    places = tl.arange(0, TILE_ROWS)[:, None]
    real = (places < end_row - first_row) & (dims < HEAD_DIM)
    result = (result / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + origin + places * (HEADS * HEAD_DIM) + dims, result, mask=real)
