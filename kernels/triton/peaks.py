"""The most that any of a few rows attends to each key, without storing all their weights."""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_PEAK, load_heads


@triton.jit(do_not_specialize=["row_count", "key_count", "window"])
def score_keys(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # [rows]
    table,
    row_count,
    key_count,
    window,  # or None
    lse,  # None in the first pass; in the second [HEADS, rows], each softmax's log-sum-exp
    out,  # in the first pass [HEADS, key tiles, rows], each tile's own; then [HEADS, keys]
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """The grid is (HEADS, key tiles)."""
    head, tile = tl.program_id(0), tl.program_id(1)
    at = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
    read = tl.minimum(at, key_count - 1)
    slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
    dims = tl.arange(0, PADDED_DIM)[None, :]
    key_heads = slots[:, None] * (2 * KV_HEADS) + head // (HEADS // KV_HEADS)
    keys = load_heads(pages + key_heads * HEAD_DIM + dims, HEAD_DIM)
    best = tl.full([TILE_KEYS], float("-inf"), tl.float32)
    for first in range(0, row_count, TILE_ROWS):
        rows = tl.minimum(first + tl.arange(0, TILE_ROWS), row_count - 1)
        own = load_heads(queries + (rows[:, None] * HEADS + head) * HEAD_DIM + dims, HEAD_DIM)
        scores = tl.dot(own, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        ends = tl.load(lengths + rows)[:, None]
        seen = at[None, :] < ends
        if window is not None:
            seen = seen & (at[None, :] >= ends - window)
        scores = tl.where(seen, scores, NO_PEAK)
        if lse is None:
            peak = tl.max(scores, 1)
            total = tl.sum(tl.exp(scores - peak[:, None]), 1)
            target = out + (head * tl.num_programs(1) + tile) * row_count + rows
            tl.store(target, peak + tl.log(total), mask=first + tl.arange(0, TILE_ROWS) < row_count)
        else:
            whole = tl.load(lse + head * row_count + rows)
            best = tl.maximum(best, tl.max(scores - whole[:, None], 0))
    if lse is not None:
        tl.store(out + head * key_count + at, tl.exp(best), mask=at < key_count)
