"""Multiplies by the weights of a quantised checkpoint, unpacking each tile as it is read."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal.kernels.interface import PackedProjection
from shoal.kernels.packed import BITS, MIDPOINTS, concatenate
from shoal.kernels.triton.rows import gate, normalise

_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile
_TILE_OUTPUTS, _TILE_INPUT_BYTES = 32, 128


class PackedGroupedLinear:
    """A grouped matmul whose grid is large enough for any group sizes, so the host reads none."""

    def __init__(self, projections: Sequence[PackedProjection]) -> None:
        weights = [projection.weight for projection in projections]
        self._weight = concatenate(weights) if len(weights) > 1 else weights[0]
        self._experts, self._outputs = len(weights), len(weights[0])
        self._gated = projections[0].gated

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        out = self.multiply(x, offsets)
        return gate(out) if self._gated else out

    def multiply(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        """Returns the ungated product. Without `offsets`, every row is of the first expert."""
        weight, rows, experts = self._weight, len(x), self._experts
        tile_rows = _FEW_ROWS if rows <= _FEW_ROWS * experts else _MANY_ROWS
        tiles = cdiv(rows, tile_rows) + min(experts, rows) - 1
        out = x.new_empty((rows, self._outputs))
        scales = weight.scales.view(torch.uint8) if weight.scales.itemsize == 1 else weight.scales
        packed_matmul[cdiv(self._outputs, _TILE_OUTPUTS), max(tiles, 1)](
            x.contiguous(), weight.codes, scales, weight.zeros, weight.output_scales, offsets, out,
            rows, experts, next_power_of_2(experts), weight.inputs, self._outputs,
            weight.group_size, BITS[weight.element], MIDPOINTS[weight.element],
            tile_rows, _TILE_OUTPUTS, _TILE_INPUT_BYTES // x.element_size(),
        )  # fmt: skip
        return out


class PackedLinear:
    """Runs one quantised projection, between our norm and gate kernels."""

    def __init__(self, projection: PackedProjection) -> None:
        self._projection = projection
        self._matmul = PackedGroupedLinear([projection])

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        projection = self._projection
        if projection.norm is not None:
            x = normalise(x, projection.norm)
        out = self._matmul.multiply(x, None)
        if projection.bias is not None:
            out += projection.bias
        out = gate(out) if projection.gated else out
        return out if residual is None else out.add_(residual)


@triton.jit
def _from_fp8(codes):
    """Reads E4M3 by way of float16's bits, which works on every card."""
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _from_fp4(codes):
    """Reads E2M1 likewise."""
    bits = (codes & 8) << 12 | (codes & 7) << 9
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit(do_not_specialize=["row_count"])
def packed_matmul(
    x,  # [rows, INPUTS], contiguous
    codes,  # this and the next three as in `PackedWeight`, with EXPERTS * OUTPUTS outputs
    scales,  # fp8 ones as bytes
    zeros,
    output_scales,
    offsets,  # [EXPERTS + 1]: each expert's first row, and then the end; or None
    out,  # [rows, OUTPUTS]
    row_count,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BITS: tl.constexpr,
    MIDPOINT: tl.constexpr,  # 0 for floating-point codes
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of one expert's output. The grid is (tiles of outputs, tiles of rows)."""
    tile = tl.program_id(1)
    if offsets is None:
        expert, first, stop = tile * 0, tile * TILE_ROWS, row_count
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        starts = tl.load(offsets + tl.minimum(experts, EXPERTS)).to(tl.int32)
        stops = tl.load(offsets + tl.minimum(experts + 1, EXPERTS)).to(tl.int32)
        counts = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
        is_earlier = tl.cumsum(counts, 0) <= tile
        expert = tl.minimum(tl.sum(is_earlier.to(tl.int32), 0), EXPERTS)
        tile_in_expert = tile - tl.sum(tl.where(is_earlier, counts, 0), 0)
        first = tl.load(offsets + expert).to(tl.int32) + tile_in_expert * TILE_ROWS
        stop = tl.load(offsets + tl.minimum(expert + 1, EXPERTS)).to(tl.int32)
    if first < stop:
        rows = first.to(tl.int64) + tl.arange(0, TILE_ROWS)
        outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
        # Tiles that overhang read the last row, output or input again, and that counts for nothing.
        x_rows = x + tl.minimum(rows, stop - 1)[:, None] * INPUTS
        weight_rows = (expert.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1))[None, :]
        by_output = tl.load(output_scales + weight_rows)
        accumulator = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            wanted = start + tl.arange(0, TILE_INPUTS)
            a = tl.load(x_rows + wanted[None, :], mask=wanted[None, :] < INPUTS, other=0.0)
            inputs = tl.minimum(wanted, INPUTS - 1)[:, None]
            in_bytes = weight_rows * (INPUTS * BITS // 8) + inputs * BITS // 8
            code = tl.load(codes + in_bytes).to(tl.int32) >> (inputs * BITS % 8) & (1 << BITS) - 1
            groups = weight_rows * (INPUTS // GROUP_SIZE) + inputs // GROUP_SIZE
            if zeros is not None:
                values = (code - tl.load(zeros + groups).to(tl.int32)).to(tl.float32)
            elif MIDPOINT:
                values = (code - MIDPOINT).to(tl.float32)
            elif BITS == 4:
                values = _from_fp4(code)
            else:
                values = _from_fp8(code)
            if scales.dtype.element_ty == tl.uint8:
                scale = _from_fp8(tl.load(scales + groups).to(tl.int32))
            else:
                scale = tl.load(scales + groups).to(tl.float32)
            b = (values * (scale * by_output)).to(a.dtype)
            accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
        mask = (rows < stop)[:, None] & (outputs < OUTPUTS)[None, :]
        pointers = out + rows[:, None] * OUTPUTS + outputs[None, :]
        tl.store(pointers, accumulator.to(out.dtype.element_ty), mask=mask)
