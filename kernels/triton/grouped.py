"""One product for rows that are sorted into groups, each group with weights of its own."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal.kernels.interface import Projection
from shoal.kernels.triton.rows import gate

_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile; decode gives an expert only a row or two
_TILE_OUTPUTS, _TILE_INPUT_BYTES = 64, 128


class TritonGrouped:
    """The grid has room for any sizes of the groups, so the host never has to learn them."""

    def __init__(self, projections: Sequence[Projection]) -> None:
        if any(one.bias is not None or one.norm is not None for one in projections):
            raise ValueError("a grouped product has no bias and no norm")
        self._weights = torch.stack([one.weight for one in projections])
        self._gated = projections[0].gated

    def __call__(self, x: Tensor, edges: Tensor) -> Tensor:
        rows, (groups, outputs, inputs) = len(x), self._weights.shape
        tile_rows = _FEW_ROWS if rows <= _FEW_ROWS * groups else _MANY_ROWS
        tiles = rows // tile_rows + min(groups, rows)
        out = x.new_empty((rows, outputs))
        grouped_product[cdiv(outputs, _TILE_OUTPUTS), tiles](
            x.contiguous(), self._weights, edges, out, groups, next_power_of_2(groups),
            inputs, outputs, tile_rows, _TILE_OUTPUTS, _TILE_INPUT_BYTES // x.element_size(),
        )  # fmt: skip
        return gate(out) if self._gated else out


@triton.jit
def grouped_product(
    x,  # [rows, INPUTS], contiguous
    weights,  # [GROUPS, OUTPUTS, INPUTS], contiguous
    edges,  # [GROUPS + 1]: each group's first row, and then the end
    out,  # [rows, OUTPUTS]
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """The grid is (tiles of outputs, at least as many tiles of rows as the groups have)."""
    groups, tile = tl.arange(0, PADDED_GROUPS), tl.program_id(1)
    starts = tl.load(edges + tl.minimum(groups, GROUPS)).to(tl.int32)
    stops = tl.load(edges + tl.minimum(groups + 1, GROUPS)).to(tl.int32)
    counts = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    is_earlier = tl.cumsum(counts, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    if group < GROUPS:
        place = tile - tl.sum(tl.where(is_earlier, counts, 0), 0)
        rows = tl.load(edges + group) + place * TILE_ROWS + tl.arange(0, TILE_ROWS)
        stop = tl.load(edges + group + 1)
        outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
        inputs = tl.arange(0, TILE_INPUTS)
        # Tiles that overhang read the last row or output again, and store nothing for it.
        left = x + tl.minimum(rows, stop - 1)[:, None] * INPUTS + inputs[None, :]
        own = group.to(tl.int64) * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
        right = weights + own[None, :] * INPUTS + inputs[:, None]
        sums = tl.full([TILE_ROWS, TILE_OUTPUTS], 0, tl.float32)
        for done in range(0, INPUTS, TILE_INPUTS):
            a = tl.load(left + done, mask=inputs[None, :] < INPUTS - done, other=0.0)
            b = tl.load(right + done, mask=inputs[:, None] < INPUTS - done, other=0.0)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        real = (rows < stop)[:, None] & (outputs < OUTPUTS)[None, :]
        where = out + rows[:, None] * OUTPUTS + outputs[None, :]
        tl.store(where, sums.to(out.dtype.element_ty), mask=real)
