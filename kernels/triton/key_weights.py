"""How sharply each row attends to each key: its softmax weights, squared and summed over heads."""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_PEAK, load_heads


@triton.jit(do_not_specialize=["key_count"])
def weigh_keys(
    queries,  # [rows, HEADS, HEAD_DIM], contiguous, after RoPE
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # [rows]
    starts,  # [rows]
    tables,
    key_count,
    lse,  # None in the first pass; in the second [rows, HEADS], each softmax's log-sum-exp
    out,  # in the first pass [rows, key tiles, HEADS], each tile's own; then [rows, keys], added to
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """The grid is (rows, key tiles)."""
    row, tile = tl.program_id(0), tl.program_id(1)
    group: tl.constexpr = HEADS // KV_HEADS
    length, table = tl.load(lengths + row), tables + tl.load(starts + row)
    at = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
    read = tl.minimum(at, length - 1)
    slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
    dims, members = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_GROUP)
    sums = tl.zeros([TILE_KEYS], tl.float32)
    for kv_head in range(KV_HEADS):
        heads = kv_head * group + tl.minimum(members, group - 1)
        own = load_heads(queries + (row * HEADS + heads[:, None]) * HEAD_DIM + dims, HEAD_DIM)
        key_heads = slots[:, None] * (2 * KV_HEADS) + kv_head
        keys = load_heads(pages + key_heads * HEAD_DIM + dims, HEAD_DIM)
        scores = tl.dot(own, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where(at[None, :] < length, scores, NO_PEAK)
        if lse is None:
            peak = tl.max(scores, 1)
            total = tl.sum(tl.exp(scores - peak[:, None]), 1)
            target = out + (row * tl.num_programs(1) + tile) * HEADS + heads
            tl.store(target, peak + tl.log(total), mask=members < group)
        else:
            squares = tl.exp(2 * (scores - tl.load(lse + row * HEADS + heads)[:, None]))
            sums += tl.sum(tl.where(members[:, None] < group, squares, 0.0), 0)
    if lse is not None:
        place = out + row.to(tl.int64) * key_count + at
        tl.store(place, tl.load(place, mask=at < length) + sums, mask=at < length)
