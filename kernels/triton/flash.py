"""The inner loop that prefill and decode attention share: an online softmax over paged keys."""

import triton
import triton.language as tl

from shoal.kernels import interface

SPARSE_BLOCK = tl.constexpr(interface.SPARSE_BLOCK)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_MAX = tl.constexpr(-1e30)  # finite, so that a row that has seen no key yet makes no NaN


@triton.jit
def new_softmax(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr):
    """Returns an empty online softmax: weighted values, highest base-2 score and sum of weights."""
    out = tl.full([ROWS, PADDED_DIM], 0, tl.float32)
    return out, tl.full([ROWS], NO_MAX, tl.float32), tl.full([ROWS], 0, tl.float32)


@triton.jit
def attend_keys(
    softmax,  # the state so far, as from `new_softmax`
    queries,  # [rows, PADDED_DIM], in registers
    pages,  # offset to one KV head
    table,  # the sequence's block table
    start,
    stop,
    positions,  # [rows], in registers; None if every row sees all these keys
    window,  # or None
    kept,  # a flag for each sparse block of keys, or None
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    WHOLE_TILES: tl.constexpr,  # then nothing is masked
):
    """Adds the keys from `start` to `stop` to an online softmax, and returns its new state."""
    out, row_max, row_sum = softmax
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, stop, TILE_KEYS):
        key_pos = first + tl.arange(0, TILE_KEYS)
        # Slots past the end may hold NaN, which a zero weight would not cancel. So the last key
        # is read in their place.
        read = key_pos if WHOLE_TILES else tl.minimum(key_pos, stop - 1)
        slots = tl.load(table + read // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + read % BLOCK_SIZE
        ptrs = pages + slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims
        keys = load_heads(ptrs, HEAD_DIM).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if not WHOLE_TILES:
            visible = (key_pos < stop)[None, :]
            if positions is not None:
                visible = visible & (key_pos[None, :] <= positions[:, None])
            if window is not None:
                visible = visible & (key_pos[None, :] > positions[:, None] - window)
            if kept is not None:
                visible = visible & (tl.load(kept + read // SPARSE_BLOCK) != 0)[None, :]
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1) * (LOG2_E * HEAD_DIM**-0.5))
        weights = tl.exp2(scores * (LOG2_E * HEAD_DIM**-0.5) - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        row_max = new_max
        values = load_heads(ptrs + KV_HEADS * HEAD_DIM, HEAD_DIM).to(queries.dtype)
        out = tl.dot(weights.to(values.dtype), values, out * alpha[:, None], input_precision="ieee")
    return out, row_max, row_sum


@triton.jit
def load_heads(ptrs, HEAD_DIM: tl.constexpr):
    """Loads heads from pointers [heads, PADDED_DIM], with zeros in the padding."""
    if ptrs.shape[1] == HEAD_DIM:
        heads = tl.load(ptrs)
    else:
        heads = tl.load(ptrs, mask=tl.arange(0, ptrs.shape[1])[None, :] < HEAD_DIM, other=0.0)
    return heads


@triton.jit
def sum_with_sink(row_max, row_sum, sink):
    """Adds the logit at the pointer `sink` to a softmax's sum, short of overflowing."""
    return row_sum + tl.exp2(tl.minimum(tl.load(sink) * LOG2_E - row_max, 100.0))
