"""Measures how sharply each row attends to each key, for checked decoding."""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_MAX, load_heads


@triton.jit(do_not_specialize=["key_count"])
def sum_key_weights(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # [rows]
    starts,  # [rows]
    tables,
    key_count,
    lse,  # None in the first pass; in the second [rows, HEADS], each softmax's log-sum-exp
    out,  # in the first pass [rows, key tiles, HEADS], each tile's lse; then [rows, keys], added to
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Adds up each key's squared softmax weights over the heads, in two passes.

    The grid is (rows, key tiles).
    """
    row, tile = tl.program_id(0), tl.program_id(1)
    group: tl.constexpr = HEADS // KV_HEADS
    length, table = tl.load(lengths + row), tables + tl.load(starts + row)
    key_pos = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
    clamped = tl.minimum(key_pos, length - 1)
    slots = tl.load(table + clamped // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + clamped % BLOCK_SIZE
    dims, in_group = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_GROUP)
    sums = tl.zeros([TILE_KEYS], tl.float32)
    for kv_head in range(KV_HEADS):
        heads = kv_head * group + tl.minimum(in_group, group - 1)
        q = load_heads(queries + (row * HEADS + heads[:, None]) * HEAD_DIM + dims, HEAD_DIM)
        key_heads = slots[:, None] * (2 * KV_HEADS) + kv_head
        keys = load_heads(pages + key_heads * HEAD_DIM + dims, HEAD_DIM)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(key_pos[None, :] < length, scores, NO_MAX)
        if lse is None:
            row_max = tl.max(scores, 1)
            row_sum = tl.sum(tl.exp(scores - row_max[:, None]), 1)
            target = out + (row * tl.num_programs(1) + tile) * HEADS + heads
            tl.store(target, row_max + tl.log(row_sum), mask=in_group < group)
        else:
            squares = tl.exp(2 * (scores - tl.load(lse + row * HEADS + heads)[:, None]))
            sums += tl.sum(tl.where(in_group[:, None] < group, squares, 0.0), 0)
    if lse is not None:
        pointers = out + row.to(tl.int64) * key_count + key_pos
        tl.store(pointers, tl.load(pointers, mask=key_pos < length) + sums, mask=key_pos < length)
