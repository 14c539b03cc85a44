"""A grouped matmul for mixtures of experts: each group of rows has weights of its own."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal.kernels.interface import Projection
from shoal.kernels.triton.matmul import quantise_weight
from shoal.kernels.triton.rows import gate, quantise

_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile; decode gives an expert only a row or two
_TILE_OUTPUTS, _TILE_INPUT_BYTES = 64, 128


class TritonGroupedLinear:
    """Launches a grid large enough for any group sizes, so the host never has to read them."""

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype | None = None) -> None:
        """With `dtype`, int8 or fp8, weights and inputs are quantised as in `EightBitLinear`."""
        if any(each.bias is not None or each.norm is not None for each in projections):
            raise ValueError("a grouped matmul has no bias and no norm")
        self._weights = torch.stack([each.weight for each in projections])
        self._gated = projections[0].gated
        self._scales = self._rotation = None
        if dtype is not None:
            stacked = self._weights
            numbers, self._scales, self._rotation = quantise_weight(stacked.flatten(0, 1), dtype)
            self._weights = numbers.view(stacked.shape)

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        rows, (groups, outputs, inputs) = len(x), self._weights.shape
        tile_rows = _FEW_ROWS if rows <= _FEW_ROWS * groups else _MANY_ROWS
        tiles = rows // tile_rows + min(groups, rows)
        out, x_scales = x.new_empty((rows, outputs)), None
        if self._scales is not None:
            x, x_scales = quantise(x, self._weights.dtype, rotation=self._rotation)
        grouped_matmul[cdiv(outputs, _TILE_OUTPUTS), tiles](
            x.contiguous(), x_scales, self._weights, self._scales, offsets, out,
            groups, next_power_of_2(groups), inputs, outputs,
            tile_rows, _TILE_OUTPUTS, _TILE_INPUT_BYTES // x.element_size(),
        )  # fmt: skip
        return gate(out) if self._gated else out


@triton.jit
def grouped_matmul(
    x,  # [rows, INPUTS], contiguous
    x_scales,  # float32 [rows] if x has 8 bits, or None
    weights,  # [GROUPS, OUTPUTS, INPUTS], contiguous, of x's dtype
    weight_scales,  # float32 [GROUPS, OUTPUTS], or None
    offsets,  # [GROUPS + 1]: each group's first row, and then the end
    out,  # [rows, OUTPUTS]
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of one group's output.

    The grid is (tiles of outputs, at least as many tiles of rows as the groups have).
    """
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    groups, tile = tl.arange(0, PADDED_GROUPS), tl.program_id(1)
    starts = tl.load(offsets + tl.minimum(groups, GROUPS)).to(tl.int32)
    stops = tl.load(offsets + tl.minimum(groups + 1, GROUPS)).to(tl.int32)
    counts = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    is_earlier = tl.cumsum(counts, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    if group < GROUPS:
        tile_in_group = tile - tl.sum(tl.where(is_earlier, counts, 0), 0)
        rows = tl.load(offsets + group) + tile_in_group * TILE_ROWS + tl.arange(0, TILE_ROWS)
        stop = tl.load(offsets + group + 1)
        outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
        inputs = tl.arange(0, TILE_INPUTS)
        # Tiles that overhang read the last row or output again, and store nothing for it.
        x_pointers = x + tl.minimum(rows, stop - 1)[:, None] * INPUTS + inputs[None, :]
        weight_rows = group.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
        weight_pointers = weights + weight_rows[None, :] * INPUTS + inputs[:, None]
        accumulator = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, SUM)
        for k in range(0, INPUTS, TILE_INPUTS):
            a = tl.load(x_pointers + k, mask=inputs[None, :] < INPUTS - k, other=0.0)
            b = tl.load(weight_pointers + k, mask=inputs[:, None] < INPUTS - k, other=0.0)
            accumulator = tl.dot(a, b, accumulator, input_precision="ieee", out_dtype=SUM)
        result = accumulator.to(tl.float32)
        if x_scales is not None:
            result *= tl.load(x_scales + tl.minimum(rows, stop - 1))[:, None]
            result *= tl.load(weight_scales + weight_rows)[None, :]
        mask = (rows < stop)[:, None] & (outputs < OUTPUTS)[None, :]
        pointers = out + rows[:, None] * OUTPUTS + outputs[None, :]
        tl.store(pointers, result.to(out.dtype.element_ty), mask=mask)
