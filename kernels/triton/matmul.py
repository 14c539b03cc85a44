"""Projections on a GPU: in the model's dtype, in int8 and in fp8."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from shoal.kernels.interface import Linear, Projection
from shoal.kernels.reference.fp8 import FP8
from shoal.kernels.triton.rows import GROUP, gate, normalise, quantise
from shoal.kernels.triton.scaled_matmul import scaled_matmul
from shoal.kernels.triton.tiling import Tile
from shoal.kernels.triton.tuning import Tuner

_TILE_INPUTS = 128
_SCALED_MM_ALIGNMENT = 16
_TRIAL_ROWS = 4096


class CublasLinear:
    """Multiplies with cuBLAS in the model's dtype, between our norm and gate kernels."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        projection = self._projection
        if projection.norm is not None:
            x = normalise(x, projection.norm)
        if residual is not None and projection.bias is None and not projection.gated:
            return torch.addmm(residual, x, projection.weight.T)
        out = functional.linear(x, projection.weight, projection.bias)
        return _epilogue(out, projection.gated, residual)


class EightBitLinear:
    """Runs two kernels: the norm with quantisation, then the matmul with its epilogue."""

    def __init__(self, projection: Projection, *, dtype: torch.dtype, tuner: Tuner) -> None:
        weight, bias = projection.weight, projection.bias
        if projection.gated:
            weight, bias = _interleave(weight), None if bias is None else _interleave(bias)
        self._weight, self._scales, self._rotation = quantise_weight(weight, dtype)
        self._bias = bias
        self._norm = projection.norm
        self._gated = projection.gated
        self._tile = tuner.product(
            f"{dtype} {tuple(weight.shape)}",
            lambda: partial(
                self._run, weight.new_empty((_TRIAL_ROWS, weight.shape[1])).normal_(), None
            ),
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run(x, residual, self._tile)

    def _run(self, x: Tensor, residual: Tensor | None, tile: Tile) -> Tensor:
        quantised, scales = quantise(x, self._weight.dtype, self._norm, self._rotation)
        rows, (outputs, inputs) = len(x), self._weight.shape
        out = x.new_empty((rows, outputs // 2 if self._gated else outputs))
        scaled_matmul[(cdiv(rows, tile.rows) * cdiv(outputs, tile.columns),)](
            quantised, scales, self._weight, self._scales, self._bias,
            None if residual is None else residual.contiguous(), out, rows,
            inputs, outputs, self._gated, tile.rows, tile.columns, _TILE_INPUTS, **tile.launch,
        )  # fmt: skip
        return out


class TorchFp8Linear:
    """Multiplies with `torch._scaled_mm`, which applies a scale for each row and each output."""

    def __init__(self, projection: Projection) -> None:
        self._weight, self._scales = quantise(projection.weight, FP8)
        self._bias = projection.bias
        self._norm = projection.norm
        self._gated = projection.gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        quantised, scales = quantise(x, FP8, self._norm)
        out = torch._scaled_mm(
            quantised,
            self._weight.T,
            scales.view(-1, 1),
            self._scales.view(1, -1),
            self._bias,
            out_dtype=x.dtype,
            use_fast_accum=True,
        )
        return _epilogue(out, self._gated, residual)


def fp8_linear(projection: Projection, *, tuner: Tuner) -> Linear:
    """Uses torch's fp8 matmul on Hopper, for the dtype and shapes that it takes, or else ours."""
    weight = projection.weight
    aligned = not any(size % _SCALED_MM_ALIGNMENT for size in weight.shape)
    if tuner.capability == 90 and weight.dtype == torch.bfloat16 and aligned:
        return TorchFp8Linear(projection)
    return EightBitLinear(projection, dtype=FP8, tuner=tuner)


def quantise_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the weight in 8 bits, each output's scale, and the rotation that inputs then need.

    For int8, inputs and weights are rotated as in `kernels/int8.py`. Fp8 has enough range not to
    need that.
    """
    width = math.gcd(weight.shape[1], GROUP) if dtype == torch.int8 else 1
    rotation = _hadamard_signs(width).to(weight) if width > 1 else None
    numbers, scales = quantise(weight, dtype, rotation=rotation)
    return numbers, scales / width, rotation  # two unnormalised rotations multiply by `width`


def _epilogue(out: Tensor, gated: bool, residual: Tensor | None) -> Tensor:
    out = gate(out) if gated else out
    return out if residual is None else out.add_(residual)


def _interleave(halves: Tensor) -> Tensor:
    """Alternates the rows of the two halves, so that each gate's row is beside its up's."""
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def _hadamard_signs(width: int) -> Tensor:
    """Returns a [GROUP, GROUP] matrix with Hadamard matrices of this width on its diagonal.

    They are not normalised, since ±1 is exact in every type.
    """
    matrix = torch.eye(GROUP // width)
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix
