"""Matmuls through torch's own operators, on any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface import Linear, PackedProjection, Projection

MakeMatmul = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]
"""Prepares a weight [out, in] and its bias. The result maps [rows, in] to a new [rows, out]."""

_MIN_CUDA_ROWS = 32  # cuBLAS refuses int8 matmuls of 16 rows or fewer


class Stepwise:
    """Runs a projection unfused: the norm, any library's matmul, the gate and the residual."""

    def __init__(self, projection: Projection, product: MakeMatmul) -> None:
        self._norm = projection.norm
        self._gated = projection.gated
        self._matmul = product(projection.weight, projection.bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._norm is not None:
            x = functional.rms_norm(x, x.shape[1:], self._norm.weight, self._norm.eps)
        out = self._matmul(x)
        if self._gated:
            gate, up = out.chunk(2, dim=1)
            out = functional.silu(gate).mul_(up)
        return out if residual is None else out.add_(residual)


class UnpackingLinear:
    """Runs a quantised projection by unpacking its weight at every call."""

    def __init__(self, projection: PackedProjection) -> None:
        self._projection = projection

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        packed = self._projection
        plain = Projection(
            packed.weight.dequantise(x.dtype), packed.bias, packed.norm, packed.gated
        )
        return Stepwise(plain, TorchLinear)(x, residual)


class EachGroup:
    """Runs a grouped matmul as a loop, with one matmul for each group that has rows."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears

    def __call__(self, x: Tensor, offsets: Tensor) -> Tensor:
        groups = zip(self._linears, x.split(offsets.diff().tolist()), strict=True)
        return torch.cat([linear(rows) for linear, rows in groups if len(rows)])


class TorchLinear:
    """Multiplies with `torch.nn.functional.linear`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)


class TorchInt8Matmul:
    """Multiplies in int8 with `torch._int_mm`."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._weight = weight
        self._scales = scales

    def __call__(self, x: Tensor) -> Tensor:
        rows = len(x)
        quantised = x.round_().to(torch.int8)
        if x.is_cuda and rows < _MIN_CUDA_ROWS:
            quantised = functional.pad(quantised, (0, 0, 0, _MIN_CUDA_ROWS - rows))
        return torch._int_mm(quantised, self._weight.T)[:rows] * self._scales
