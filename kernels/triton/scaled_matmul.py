"""A product of 8-bit rows and weights, with the scales, bias, gate and residual in its last step.

torch's int8 product would write every sum to memory in 32 bits, for another kernel to scale.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in L2


@triton.jit(do_not_specialize=["row_count"])
def scaled_matmul(
    x,  # int8 or fp8 [rows, INPUTS], contiguous
    x_scales,  # float32 [rows]
    weight,  # likewise [OUTPUTS, INPUTS]; with GATED, each gate's row is followed by its up's
    weight_scales,  # float32 [OUTPUTS]
    bias,  # [OUTPUTS], or None
    residual,  # like out, or None
    out,  # [rows, OUTPUTS], or half as wide with GATED
    row_count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One program for each tile of the result."""
    in_band = BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(row_count, TILE_ROWS) - band, BAND)
    first_row, first_output = (band + place % height) * TILE_ROWS, place // height * TILE_OUTPUTS
    # Tiles that overhang read the last row or output again, and store nothing for it.
    rows = tl.minimum(first_row + tl.arange(0, TILE_ROWS), row_count - 1)
    outputs = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
    inputs = tl.arange(0, TILE_INPUTS)
    left = x + rows.to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    right = weight + outputs.to(tl.int64)[None, :] * INPUTS + inputs[:, None]
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, SUM)
    for done in range(0, INPUTS, TILE_INPUTS):
        if INPUTS % TILE_INPUTS == 0:
            a, b = tl.load(left + done), tl.load(right + done)
        else:
            a = tl.load(left + done, mask=inputs[None, :] < INPUTS - done, other=0.0)
            b = tl.load(right + done, mask=inputs[:, None] < INPUTS - done, other=0.0)
        sums = tl.dot(a, b, sums, out_dtype=SUM)

    result = sums.to(tl.float32) * tl.load(x_scales + rows)[:, None]
    result *= tl.load(weight_scales + outputs)[None, :]
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)[None, :]
    SHRINK: tl.constexpr = 2 if GATED else 1
    if GATED:
        gates, ups = tl.split(tl.reshape(result, [TILE_ROWS, TILE_OUTPUTS // 2, 2]))
        result = gates * tl.sigmoid(gates) * ups
    places = first_row + tl.arange(0, TILE_ROWS)[:, None]
    columns = first_output // SHRINK + tl.arange(0, TILE_OUTPUTS // SHRINK)[None, :]
    where = places.to(tl.int64) * (OUTPUTS // SHRINK) + columns
    real = (places < row_count) & (columns < OUTPUTS // SHRINK)
    rounded = result.to(out.dtype.element_ty)
    if residual is not None:
        added = tl.load(residual + where, mask=real, other=0.0).to(tl.float32)
        rounded = (rounded.to(tl.float32) + added).to(out.dtype.element_ty)
    tl.store(out + where, rounded, mask=real)
