"""Projections on a GPU: in the model's own type, in int8 and in fp8."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from shoal.kernels.interface import Linear, Projection
from shoal.kernels.triton.rows import GROUP, gate, normalise, quantise
from shoal.kernels.triton.scaled_matmul import scaled_matmul
from shoal.kernels.triton.tiling import Tile

FP8 = torch.float8_e4m3fn
_TILE_INPUTS = 128
_LIBRARY_MULTIPLE = 16


class FullLinear:
    """cuBLAS, between our norm and our gate."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own = self._projection
        if own.norm is not None:
            x = normalise(x, own.norm)
        if residual is not None and own.bias is None and not own.gated:
            return torch.addmm(residual, x, own.weight.T)
        return _finished(functional.linear(x, own.weight, own.bias), own.gated, residual)


class EightBitLinear:
    """Two kernels: norm with quantisation, then the product with all that follows it.

    For int8, inputs and weights are rotated as in `kernels/int8.py`. Fp8 has the range not to
    need that.
    """

    def __init__(self, projection: Projection, *, dtype: torch.dtype, tile: Tile) -> None:
        weight, bias = projection.weight, projection.bias
        if projection.gated:
            weight, bias = _paired(weight), None if bias is None else _paired(bias)
        width = math.gcd(weight.shape[1], GROUP) if dtype == torch.int8 else 1
        self._rotation = _hadamard_signs(width).to(weight) if width > 1 else None
        self._weight, scales = quantise(weight, dtype, rotation=self._rotation)
        self._scales = scales / width  # by which the signs lengthen the two sides together
        self._bias = bias
        self._norm = projection.norm
        self._gated = projection.gated
        self._tile = tile

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        numbers, scales = quantise(x, self._weight.dtype, self._norm, self._rotation)
        rows, (outputs, inputs), tile = len(x), self._weight.shape, self._tile
        out = x.new_empty((rows, outputs // 2 if self._gated else outputs))
        scaled_matmul[(cdiv(rows, tile.rows) * cdiv(outputs, tile.columns),)](
            numbers, scales, self._weight, self._scales, self._bias,
            None if residual is None else residual.contiguous(), out, rows,
            inputs, outputs, self._gated, tile.rows, tile.columns, _TILE_INPUTS, **tile.launch,
        )  # fmt: skip
        return out


class LibraryFp8Linear:
    """torch's fp8 product, which applies a scale for each row and each output as it stores."""

    def __init__(self, projection: Projection) -> None:
        self._weight, self._scales = quantise(projection.weight, FP8)
        self._bias = projection.bias
        self._norm = projection.norm
        self._gated = projection.gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        numbers, scales = quantise(x, FP8, self._norm)
        out = torch._scaled_mm(
            numbers,
            self._weight.T,
            scales.view(-1, 1),
            self._scales.view(1, -1),
            self._bias,
            out_dtype=x.dtype,
            use_fast_accum=True,
        )
        return _finished(out, self._gated, residual)


def fp8_linear(projection: Projection, *, capability: int, tile: Tile) -> Linear:
    """Through the library on Hopper, for the type and the shapes that it takes."""
    weight = projection.weight
    aligned = not any(size % _LIBRARY_MULTIPLE for size in weight.shape)
    if capability == 90 and weight.dtype == torch.bfloat16 and aligned:
        return LibraryFp8Linear(projection)
    return EightBitLinear(projection, dtype=FP8, tile=tile)


def _finished(out: Tensor, gated: bool, residual: Tensor | None) -> Tensor:
    out = gate(out) if gated else out
    return out if residual is None else out.add_(residual)


def _paired(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def _hadamard_signs(width: int) -> Tensor:
    """[GROUP, GROUP], with Hadamard matrices of this width along the diagonal.

    They are not normalised, since ±1 is exact in every type.
    """
    matrix = torch.eye(GROUP // width)
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix
