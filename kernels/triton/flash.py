"""The inner loop that prefill and decode attention share: a running softmax over paged keys."""

import triton
import triton.language as tl

from shoal.kernels import interface

STRETCH = tl.constexpr(interface.STRETCH)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def new_softmax(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr):
    """The weighted sum of values, the highest score in base 2, and the sum of weights."""
    out = tl.full([ROWS, PADDED_DIM], 0, tl.float32)
    return out, tl.full([ROWS], NO_PEAK, tl.float32), tl.full([ROWS], 0, tl.float32)


@triton.jit
def attend_keys(
    softmax,  # so far; the result is the same, after these keys
    queries,  # [rows, PADDED_DIM], in registers
    pages,  # offset to one key head
    scales,  # likewise, if the pages are int8; or None
    table,  # the sequence's block table
    start,
    stop,
    positions,  # [rows], in registers; None if every row sees all these keys
    window,  # or None
    kept,  # a flag for each stretch of keys, or None
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    WHOLE_TILES: tl.constexpr,  # then nothing is masked
):
    out, peak, total = softmax
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, stop, TILE_KEYS):
        at = first + tl.arange(0, TILE_KEYS)
        # Slots past the end may hold NaN, which a zero weight would not cancel. So the last key
        # is read in their place.
        read = at if WHOLE_TILES else tl.minimum(at, stop - 1)
        slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        where = pages + slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims
        keys = load_heads(where, HEAD_DIM).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if scales is not None:
            scores *= tl.load(scales + slots * (2 * KV_HEADS))[None, :]
        if not WHOLE_TILES:
            seen = (at < stop)[None, :]
            if positions is not None:
                seen = seen & (at[None, :] <= positions[:, None])
            if window is not None:
                seen = seen & (at[None, :] > positions[:, None] - window)
            if kept is not None:
                seen = seen & (tl.load(kept + read // STRETCH) != 0)[None, :]
            scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * (LOG2_E * HEAD_DIM**-0.5))
        weights = tl.exp2(scores * (LOG2_E * HEAD_DIM**-0.5) - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
        values = load_heads(where + KV_HEADS * HEAD_DIM, HEAD_DIM).to(queries.dtype)
        if scales is not None:
            weights *= tl.load(scales + slots * (2 * KV_HEADS) + KV_HEADS)[None, :]
        out = tl.dot(weights.to(values.dtype), values, out * fade[:, None], input_precision="ieee")
    return out, peak, total


@triton.jit
def load_heads(where, HEAD_DIM: tl.constexpr):
    """From pointers [heads, PADDED_DIM]."""
    if where.shape[1] == HEAD_DIM:
        heads = tl.load(where)
    else:
        heads = tl.load(where, mask=tl.arange(0, where.shape[1])[None, :] < HEAD_DIM, other=0.0)
    return heads
