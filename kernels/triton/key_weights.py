"""Measures how sharply each row attends to each key, for checked decoding."""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import LOG2_E, load_heads
from shoal.kernels.triton.rope import load_rotated


@triton.jit(do_not_specialize=["out_stride"])
def sum_key_weights(
    queries,  # [rows, HEADS, HEAD_DIM], rows `row_stride` apart, before RoPE
    row_stride,
    cos_sin,  # [rows, HEAD_DIM]
    lse,  # [rows, HEADS]: the base-2 log of each softmax's sum, as attention has just found it
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # these three are a Paging
    starts,
    tables,
    targets,  # [rows]: each one's row of `out`, or a negative number to skip it
    out,  # float32, added to, with rows `out_stride` apart
    out_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Adds up each key's squared softmax weights over the heads.

    The grid is (rows, parts), and a row's tiles of keys are dealt out among its parts.
    """
    row, GROUP = tl.program_id(0).to(tl.int64), HEADS // KV_HEADS
    target = tl.load(targets + row).to(tl.int64)
    length, table = tl.where(target < 0, 0, tl.load(lengths + row)), tables + tl.load(starts + row)
    dims, in_group = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
    for first in range(tl.program_id(1) * TILE_KEYS, length, tl.num_programs(1) * TILE_KEYS):
        key_pos = first + tl.arange(0, TILE_KEYS)
        read = tl.minimum(key_pos, length - 1)
        slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        sums = tl.full([PADDED_GROUP, TILE_KEYS], 0, tl.float32)
        for kv_head in range(KV_HEADS):
            heads = kv_head * GROUP + in_group
            source, mask = queries + row * row_stride + heads * HEAD_DIM, in_group < GROUP
            q = load_rotated(source, mask & (dims < HEAD_DIM), cos_sin + row * HEAD_DIM, HEAD_DIM)
            q = q.to(queries.dtype.element_ty)
            key_heads = slots[:, None] * (2 * KV_HEADS) + kv_head
            keys = load_heads(pages + key_heads * HEAD_DIM + dims, HEAD_DIM).to(q.dtype)
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * (LOG2_E * HEAD_DIM**-0.5)
            sums += tl.exp2(2 * (scores - tl.load(lse + row * HEADS + heads, mask, float("inf"))))
        pointers, in_row = out + target * out_stride + key_pos, key_pos < length
        tl.store(pointers, tl.load(pointers, mask=in_row) + tl.sum(sums, 0), mask=in_row)
