"""Paged decode attention, for one row of each sequence.

A single row cannot occupy a GPU, so its keys are cut into parts that run in parallel, as in
Flash-Decoding. The parts are sized on the device, so that one captured launch serves sequences of
any length.
"""

import triton
import triton.language as tl

from shoal.kernels.triton.flash import NO_MAX, attend_keys, new_softmax, sum_with_sink
from shoal.kernels.triton.rope import load_rotated

MIN_PART_KEYS = tl.constexpr(256)  # a multiple of any TILE_KEYS


@triton.jit
def _partition(length, window, parts):
    """Returns the first key that the row sees, and the number of keys in each part."""
    start = 0
    if window is not None:
        start = tl.maximum(length - window, 0)
    return start, tl.maximum(tl.cdiv(length - start, parts * MIN_PART_KEYS), 1) * MIN_PART_KEYS


@triton.jit(do_not_specialize=["window"])
def decode_attention(
    queries,  # [rows, HEADS, HEAD_DIM], rows `row_stride` apart, before RoPE
    row_stride,
    cos_sin,  # [rows, HEAD_DIM]
    partial_out,  # written: float32 [seqs, HEADS, parts, HEAD_DIM], for parts that have keys
    partial_lse,  # written: [seqs, HEADS, parts]: the base-2 log of the softmax's sum
    pages,  # [blocks, BLOCK_SIZE, 2, KV_HEADS, HEAD_DIM], contiguous
    lengths,  # these three are a Paging
    starts,
    tables,
    decode_rows,  # [seqs]: the rows to run
    window,  # or None
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    """Attends to one part of a row's keys. The query heads of a KV head act as a tile's rows.

    The grid is (KV_HEADS, seqs, parts).
    """
    kv_head, sequence, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(2)
    row = tl.load(decode_rows + sequence).to(tl.int64)
    length = tl.load(lengths + row)
    first, part_keys = _partition(length, window, parts)
    start = first + part * part_keys
    if start < length:
        in_group = tl.arange(0, PADDED_GROUP)
        heads, head_mask = kv_head * (HEADS // KV_HEADS) + in_group, in_group < HEADS // KV_HEADS
        dims = tl.arange(0, PADDED_DIM)[None, :]
        mask = head_mask[:, None] & (dims < HEAD_DIM)
        source = queries + row * row_stride + heads[:, None] * HEAD_DIM
        q = load_rotated(source, mask, cos_sin + row * HEAD_DIM, HEAD_DIM)
        result, row_max, row_sum = attend_keys(
            new_softmax(PADDED_GROUP, PADDED_DIM),
            q.to(queries.dtype.element_ty),
            pages + kv_head * HEAD_DIM,
            tables + tl.load(starts + row),
            start, tl.minimum(start + part_keys, length), None, None, None,
            KV_HEADS, HEAD_DIM, BLOCK_SIZE, TILE_KEYS, False,
        )  # fmt: skip
        at = (sequence * HEADS + heads) * parts + part
        tl.store(partial_out + at[:, None] * HEAD_DIM + dims, result / row_sum[:, None], mask=mask)
        tl.store(partial_lse + at, row_max + tl.log2(row_sum), mask=head_mask)


@triton.jit(do_not_specialize=["window", "parts"])
def merge_parts(
    partial_out,  # as written by decode_attention
    partial_lse,
    out,  # [rows, HEADS, HEAD_DIM], contiguous
    merged_lse,  # written: [seqs, HEADS], in base 2 and without the sinks
    lengths,
    decode_rows,
    window,
    sinks,  # float32 [HEADS], or None
    parts,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> None:
    """Merges the parts' outputs by their log-sum-exps. A padding row gets zeros.

    The grid is (HEADS, seqs).
    """
    head, sequence = tl.program_id(0), tl.program_id(1)
    row = tl.load(decode_rows + sequence).to(tl.int64)
    length = tl.load(lengths + row)
    first, part_keys = _partition(length, window, parts)
    used = tl.arange(0, MAX_PARTS) < tl.cdiv(length - first, part_keys)
    at = (sequence * HEADS + head) * parts + tl.arange(0, MAX_PARTS)
    dims = tl.arange(0, PADDED_DIM)
    lse = tl.load(partial_lse + at, mask=used, other=NO_MAX)
    top = tl.max(lse, 0)
    weights = tl.exp2(lse - top)
    total = tl.sum(weights, 0)
    tl.store(merged_lse + sequence * HEADS + head, top + tl.log2(total))
    if sinks is not None:
        total = sum_with_sink(top, total, sinks + head)
    mask = used[:, None] & (dims < HEAD_DIM)[None, :]
    outs = tl.load(partial_out + at[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
    result = (tl.sum(outs * weights[:, None], 0) / total).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * HEAD_DIM + dims, result, mask=dims < HEAD_DIM)
