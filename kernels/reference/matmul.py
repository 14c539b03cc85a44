"""Matrix products through torch's own operators, on any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface import Linear, Projection

MakeProduct = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]
"""Prepares a weight [out, in] and its bias. The result takes [rows, in] to a new [rows, out]."""

_MIN_CUDA_ROWS = 32  # cuBLAS refuses int8 products of 16 rows or fewer


class Stepwise:
    """A projection as its separate steps, around any library's plain product."""

    def __init__(self, projection: Projection, product: MakeProduct) -> None:
        self._norm = projection.norm
        self._gated = projection.gated
        self._product = product(projection.weight, projection.bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._norm is not None:
            x = functional.rms_norm(x, x.shape[1:], self._norm.weight, self._norm.eps)
        out = self._product(x)
        if self._gated:
            gate, up = out.chunk(2, dim=1)
            out = functional.silu(gate).mul_(up)
        return out if residual is None else out.add_(residual)


class EachGroup:
    """A grouped product as one product for each group that has rows."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears

    def __call__(self, x: Tensor, edges: Tensor) -> Tensor:
        groups = zip(self._linears, x.split(edges.diff().tolist()), strict=True)
        return torch.cat([linear(rows) for linear, rows in groups if len(rows)])


class TorchLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)


class TorchInt8Matmul:
    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._weight = weight
        self._scales = scales

    def __call__(self, x: Tensor) -> Tensor:
        rows = len(x)
        whole = x.round_().to(torch.int8)
        if x.is_cuda and rows < _MIN_CUDA_ROWS:
            whole = functional.pad(whole, (0, 0, 0, _MIN_CUDA_ROWS - rows))
        return torch._int_mm(whole, self._weight.T)[:rows] * self._scales
