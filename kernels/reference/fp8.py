"""Simulates matmuls of fp8 weights and activations.

Values are rounded as on a GPU with fp8, then multiplied in the model's dtype. This gives fp8's
quality on any device, and neither its speed nor its saving in memory.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels.interface import Linear, Projection
from shoal.kernels.reference.matmul import Stepwise

FP8 = torch.float8_e4m3fn
FP8_LIMIT = 448.0


def round_to_fp8(x: Tensor) -> Tensor:
    """Quantises to fp8 and back. Each row has its own scale, so it does not depend on the batch."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_min_(1e-20) / FP8_LIMIT
    return ((x / scales).to(FP8).float() * scales).to(x.dtype)


class SimulatedFp8Matmul:
    """Multiplies in the model's dtype, after passing weights and inputs through `rounding`."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, rounding: Callable[[Tensor], Tensor]
    ) -> None:
        self._rounding = rounding
        self._weight = rounding(weight)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(self._rounding(x), self._weight, self._bias)


def simulated_fp8_linear(projection: Projection) -> Linear:
    return Stepwise(projection, partial(SimulatedFp8Matmul, rounding=round_to_fp8))
