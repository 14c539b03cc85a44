"""An 8-bit matmul with the scales, bias, gate and residual fused into its epilogue.

torch's int8 matmul would write every sum to memory in 32 bits, for another kernel to scale.
"""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in L2


@triton.jit(do_not_specialize=["row_count"])
def scaled_matmul(
    x,  # int8 or fp8 [rows, INPUTS], contiguous
    x_scales,  # float32 [rows]
    weight,  # [OUTPUTS, INPUTS], of x's dtype; with GATED, gate and up rows alternate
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
    """Computes one tile of the result in each program."""
    band_tiles = BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band, tile = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(row_count, TILE_ROWS) - band, BAND)
    first_row, first_output = (band + tile % height) * TILE_ROWS, tile // height * TILE_OUTPUTS
    # Tiles that overhang read the last row or output again, and store nothing for it.
    rows = tl.minimum(first_row + tl.arange(0, TILE_ROWS), row_count - 1)
    outputs = tl.minimum(first_output + tl.arange(0, TILE_OUTPUTS), OUTPUTS - 1)
    inputs = tl.arange(0, TILE_INPUTS)
    x_pointers = x + rows.to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    weight_pointers = weight + outputs.to(tl.int64)[None, :] * INPUTS + inputs[:, None]
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    accumulator = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, SUM)
    for k in range(0, INPUTS, TILE_INPUTS):
        if INPUTS % TILE_INPUTS == 0:
            a, b = tl.load(x_pointers + k), tl.load(weight_pointers + k)
        else:
            a = tl.load(x_pointers + k, mask=inputs[None, :] < INPUTS - k, other=0.0)
            b = tl.load(weight_pointers + k, mask=inputs[:, None] < INPUTS - k, other=0.0)
        accumulator = tl.dot(a, b, accumulator, out_dtype=SUM)

    result = accumulator.to(tl.float32) * tl.load(x_scales + rows)[:, None]
    result *= tl.load(weight_scales + outputs)[None, :]
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)[None, :]
    SHRINK: tl.constexpr = 2 if GATED else 1
    if GATED:
        gates, ups = tl.split(tl.reshape(result, [TILE_ROWS, TILE_OUTPUTS // 2, 2]))
        result = gates * tl.sigmoid(gates) * ups
    out_rows = first_row + tl.arange(0, TILE_ROWS)[:, None]
    columns = first_output // SHRINK + tl.arange(0, TILE_OUTPUTS // SHRINK)[None, :]
    offsets = out_rows.to(tl.int64) * (OUTPUTS // SHRINK) + columns
    mask = (out_rows < row_count) & (columns < OUTPUTS // SHRINK)
    rounded = result.to(out.dtype.element_ty)
    if residual is not None:
        added = tl.load(residual + offsets, mask=mask, other=0.0).to(tl.float32)
        rounded = (rounded.to(tl.float32) + added).to(out.dtype.element_ty)
    tl.store(out + offsets, rounded, mask=mask)
