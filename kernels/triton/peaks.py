"""Finds each key's highest attention weight over a few rows, without storing all the weights."""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_MAX, load_heads


@triton.jit(do_not_specialize=["row_count", "key_count", "window"])
def max_key_weights(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # [rows]
    table,
    row_count,
    key_count,
    window,  # or None
    lse,  # None in the first pass; in the second [HEADS, rows], each softmax's log-sum-exp
    out,  # in the first pass [HEADS, key tiles, rows], each tile's lse; then [HEADS, keys]
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Takes each key's highest softmax weight, in two passes. The grid is (HEADS, key tiles)."""
    head, tile = tl.program_id(0), tl.program_id(1)
    key_pos = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
    clamped = tl.minimum(key_pos, key_count - 1)
    slots = tl.load(table + clamped // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + clamped % BLOCK_SIZE
    dims = tl.arange(0, PADDED_DIM)[None, :]
    key_heads = slots[:, None] * (2 * KV_HEADS) + head // (HEADS // KV_HEADS)
    keys = load_heads(pages + key_heads * HEAD_DIM + dims, HEAD_DIM).to(queries.dtype.element_ty)
    best = tl.full([TILE_KEYS], float("-inf"), tl.float32)
    for first in range(0, row_count, TILE_ROWS):
        rows = tl.minimum(first + tl.arange(0, TILE_ROWS), row_count - 1)
        q = load_heads(queries + (rows[:, None] * HEADS + head) * HEAD_DIM + dims, HEAD_DIM)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        ends = tl.load(lengths + rows)[:, None]
        visible = key_pos[None, :] < ends
        if window is not None:
            visible = visible & (key_pos[None, :] >= ends - window)
        scores = tl.where(visible, scores, NO_MAX)
        if lse is None:
            top = tl.max(scores, 1)
            total = tl.sum(tl.exp(scores - top[:, None]), 1)
            target = out + (head * tl.num_programs(1) + tile) * row_count + rows
            tl.store(target, top + tl.log(total), mask=first + tl.arange(0, TILE_ROWS) < row_count)
        else:
            row_lse = tl.load(lse + head * row_count + rows)
            best = tl.maximum(best, tl.max(scores - row_lse[:, None], 0))
    if lse is not None:
        tl.store(out + head * key_count + key_pos, tl.exp(best), mask=key_pos < key_count)
