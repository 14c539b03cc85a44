"""Applies RoPE to queries, and to keys as they are written to the cache."""

import triton
import triton.language as tl

from shoal.kernels.reference import fp8

FP8_LIMIT = tl.constexpr(fp8.FP8_LIMIT)


@triton.jit
def load_rotated(
    heads,  # pointers [heads, 1], each to a head's first element
    mask,  # [heads, PADDED_DIM]
    cos_sin,  # float32 [2, HEAD_DIM / 2]: the row's cosines, then its sines
    HEAD_DIM: tl.constexpr,
):
    """Loads one row's heads and applies RoPE to them, in float32."""
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, mask.shape[1])[None, :]
    x = tl.load(heads + dims, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(heads + (dims + HALF) % HEAD_DIM, mask=mask, other=0.0).to(tl.float32)
    cos, sin = tl.load(cos_sin + dims % HALF), tl.load(cos_sin + HALF + dims % HALF)
    return x * cos + partner * tl.where(dims < HALF, -sin, sin)


@triton.jit
def rotate_queries(
    queries,  # [rows, HEADS, HEAD_DIM], rows `row_stride` apart
    row_stride,
    cos_sin,  # [rows, HEAD_DIM]
    out,  # like queries, contiguous
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Applies RoPE to queries. There is one program for each row."""
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    mask = (heads < HEADS) & (dims < HEAD_DIM)
    source = queries + row * row_stride + heads * HEAD_DIM
    rotated = load_rotated(source, mask, cos_sin + row * HEAD_DIM, HEAD_DIM)
    target = out + (row * HEADS + heads) * HEAD_DIM + dims
    tl.store(target, rotated.to(out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["layer_slots"])
def write_kv(
    kv,  # [rows, layers, 2, KV_HEADS, HEAD_DIM], rows `row_stride` apart
    row_stride,
    cos_sin,  # [rows, HEAD_DIM]
    lengths,  # these three are a Paging
    starts,
    tables,
    pages,  # [layers, layer_slots, 2, KV_HEADS, HEAD_DIM], contiguous
    layer_slots,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """Applies RoPE to a row's keys, and caches them with its values. The grid is (rows, layers)."""
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(lengths + row) - 1
    if position >= 0:
        block = tl.load(tables + tl.load(starts + row) + position // BLOCK_SIZE).to(tl.int64)
        slot = layer * layer_slots + block * BLOCK_SIZE + position % BLOCK_SIZE
        heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
        mask = (heads < KV_HEADS) & (dims < HEAD_DIM)
        source = kv + row * row_stride + (layer * 2 * KV_HEADS + heads) * HEAD_DIM
        keys = load_rotated(source, mask, cos_sin + row * HEAD_DIM, HEAD_DIM)
        values = tl.load(source + KV_HEADS * HEAD_DIM + dims, mask=mask, other=0.0)
        target = pages + (slot * 2 * KV_HEADS + heads) * HEAD_DIM + dims
        _store_heads(target, keys, mask)
        _store_heads(target + KV_HEADS * HEAD_DIM, values, mask)


@triton.jit
def _store_heads(pointers, numbers, mask) -> None:
    if pointers.dtype.element_ty == tl.float8e4nv:
        numbers = tl.minimum(tl.maximum(numbers.to(tl.float32), -FP8_LIMIT), FP8_LIMIT)
    tl.store(pointers, numbers.to(pointers.dtype.element_ty), mask=mask)
