"""RoPE: on queries, and on keys on their way into the pages."""

import triton
import triton.language as tl


@triton.jit
def load_turned(
    heads,  # pointers [heads, 1], each to a head's first number
    real,  # [heads, PADDED_DIM]
    turns,  # float32 [2, HEAD_DIM / 2]: the row's cosines, then its sines
    HEAD_DIM: tl.constexpr,
):
    """In float32."""
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, real.shape[1])[None, :]
    own = tl.load(heads + dims, mask=real, other=0.0).to(tl.float32)
    partner = tl.load(heads + (dims + HALF) % HEAD_DIM, mask=real, other=0.0).to(tl.float32)
    cos, sin = tl.load(turns + dims % HALF), tl.load(turns + HALF + dims % HALF)
    return own * cos + partner * tl.where(dims < HALF, -sin, sin)


@triton.jit
def turn_queries(
    queries,  # [rows, HEADS, HEAD_DIM], rows `row_stride` apart
    row_stride,
    turns,  # [rows, HEAD_DIM]
    out,  # like queries, contiguous
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < HEADS) & (dims < HEAD_DIM)
    source = queries + row * row_stride + heads * HEAD_DIM
    turned = load_turned(source, real, turns + row * HEAD_DIM, HEAD_DIM)
    target = out + (row * HEADS + heads) * HEAD_DIM + dims
    tl.store(target, turned.to(out.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["layer_slots"])
def write_rows(
    kv,  # [rows, layers, 2, KV_HEADS, HEAD_DIM], rows `row_stride` apart
    row_stride,
    turns,  # [rows, HEAD_DIM]
    lengths,  # these three are a Paging
    starts,
    tables,
    pages,  # [layers, layer_slots, 2, KV_HEADS, HEAD_DIM], contiguous
    scales,  # [layers, layer_slots, 2, KV_HEADS] if the pages are int8, or None
    layer_slots,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """The grid is (rows, layers)."""
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(lengths + row) - 1
    if position >= 0:
        block = tl.load(tables + tl.load(starts + row) + position // BLOCK_SIZE).to(tl.int64)
        slot = layer * layer_slots + block * BLOCK_SIZE + position % BLOCK_SIZE
        heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
        real = (heads < KV_HEADS) & (dims < HEAD_DIM)
        source = kv + row * row_stride + (layer * 2 * KV_HEADS + heads) * HEAD_DIM
        keys = load_turned(source, real, turns + row * HEAD_DIM, HEAD_DIM)
        values = tl.load(source + KV_HEADS * HEAD_DIM + dims, mask=real, other=0.0)
        own = slot * 2 * KV_HEADS + heads
        _store_heads(keys, pages, scales, own, heads < KV_HEADS, HEAD_DIM)
        _store_heads(values, pages, scales, own + KV_HEADS, heads < KV_HEADS, HEAD_DIM)


@triton.jit
def _store_heads(numbers, pages, scales, heads, real_heads, HEAD_DIM: tl.constexpr) -> None:
    if scales is not None:
        numbers = numbers.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(numbers), 1, keep_dims=True), 1e-20) / 127
        tl.store(scales + heads, scale, mask=real_heads)
        numbers = tl.floor(numbers / scale + 0.5)
    dims = tl.arange(0, numbers.shape[1])[None, :]
    real = real_heads & (dims < HEAD_DIM)
    tl.store(pages + heads * HEAD_DIM + dims, numbers.to(pages.dtype.element_ty), mask=real)
