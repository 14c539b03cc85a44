"""Paged attention for one row of each sequence.

A single row cannot occupy a GPU, so its keys are cut into parts that run side by side. The cuts
are made on the device, so that one recorded launch serves sequences of any length.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_PEAK, attend_keys, new_softmax
from shoal.kernels.triton.rope import load_turned

FEWEST_KEYS = tl.constexpr(256)  # in a part; a multiple of any TILE_KEYS


@triton.jit
def _cut(length, window, parts):
    """The first key that the row sees, and the number of keys in each part."""
    start = 0
    if window is not None:
        start = tl.maximum(length - window, 0)
    return start, tl.maximum(tl.cdiv(length - start, parts * FEWEST_KEYS), 1) * FEWEST_KEYS


@triton.jit(do_not_specialize=["window"])
def decode_attention(
    queries,  # [rows, HEADS, HEAD_DIM], rows `row_stride` apart, before RoPE
    row_stride,
    turns,  # [rows, HEAD_DIM]
    partial_out,  # written: float32 [singles, HEADS, parts, HEAD_DIM], for parts that have keys
    partial_lse,  # likewise [singles, HEADS, parts]: the base-2 log of the softmax's sum
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    scales,  # [blocks, BLOCK_SIZE, 2, KV_HEADS] if the pages are int8, or None
    lengths,  # these three are a Paging
    starts,
    tables,
    singles,  # the rows to run
    window,  # or None
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """The grid is (KV_HEADS, singles, parts). The heads that share a key head act as rows."""
    kv_head, single, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(2)
    row = tl.load(singles + single).to(tl.int64)
    length = tl.load(lengths + row)
    first, share = _cut(length, window, parts)
    start = first + part * share
    if start < length:
        members = tl.arange(0, PADDED_GROUP)
        heads, real_heads = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
        dims = tl.arange(0, PADDED_DIM)[None, :]
        real = real_heads[:, None] & (dims < HEAD_DIM)
        source = queries + row * row_stride + heads[:, None] * HEAD_DIM
        own = load_turned(source, real, turns + row * HEAD_DIM, HEAD_DIM)
        result, peak, total = attend_keys(
            new_softmax(PADDED_GROUP, PADDED_DIM),
            own.to(queries.dtype.element_ty),
            pages + kv_head * HEAD_DIM,
            None if scales is None else scales + kv_head,
            tables + tl.load(starts + row),
            start, tl.minimum(start + share, length), None, None, None,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
        )  # fmt: skip
        place = (single * HEADS + heads) * parts + part
        tl.store(partial_out + place[:, None] * HEAD_DIM + dims, result / total[:, None], mask=real)
        tl.store(partial_lse + place, peak + tl.log2(total), mask=real_heads)


@triton.jit(do_not_specialize=["window", "parts"])
def join_parts(
    partial_out,  # as written by decode_attention
    partial_lse,
    out,  # [rows, HEADS, HEAD_DIM], contiguous
    lengths,
    singles,
    window,
    parts,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    """The grid is (HEADS, singles). A padding row gets zeros."""
    head, single = tl.program_id(0), tl.program_id(1)
    row = tl.load(singles + single).to(tl.int64)
    length = tl.load(lengths + row)
    first, share = _cut(length, window, parts)
    used = tl.arange(0, MOST_PARTS) < tl.cdiv(length - first, share)
    place = (single * HEADS + head) * parts + tl.arange(0, MOST_PARTS)
    dims = tl.arange(0, PADDED_DIM)
    lse = tl.load(partial_lse + place, mask=used, other=NO_PEAK)
    weights = tl.exp2(lse - tl.max(lse, 0))
    real = used[:, None] & (dims < HEAD_DIM)[None, :]
    own = tl.load(partial_out + place[:, None] * HEAD_DIM + dims[None, :], mask=real, other=0.0)
    result = (tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0)).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + dims, result, mask=dims < HEAD_DIM)
