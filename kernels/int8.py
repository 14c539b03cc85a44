"""A linear layer with 8-bit weights and activations (W8A8).

Activations have a few outlier channels, which would leave the others almost no levels. Rotating
inputs and weights by the same Hadamard matrix spreads the outliers over all channels and leaves the
matmul's result unchanged. Each token has its own scale, so its result does not depend on the rest
of the batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Int8Product = Callable[[Tensor], Tensor]
"""Rounds float32 rows within ±127, which it may overwrite, and multiplies them by the weight."""

MakeInt8Product = Callable[[Tensor, Tensor], Int8Product]
"""Prepares an int8 weight [out, in] and its float32 scales [out]."""

_ROTATION_WIDTH = 64
_MIN_ABSMAX = 1e-20  # an all-zero row must not divide by zero


def _hadamard(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(width)).to(device)


def _row_absmax(x: Tensor) -> Tensor:
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return largest.clamp_min_(_MIN_ABSMAX)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.float().reshape(-1, len(rotation)) @ rotation).view(x.shape)


def rotation_width(inputs: int) -> int:
    """Returns how many neighbouring input channels are rotated together."""
    return math.gcd(inputs, _ROTATION_WIDTH)


def quantise_weight(weight: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Returns the rotated weight in int8, within ±`limit`, and each output's scale."""
    rotated = _rotate(weight, _hadamard(rotation_width(weight.shape[1]), weight.device))
    scales = _row_absmax(rotated) / limit
    return rotated.div_(scales).round_().to(torch.int8), scales.flatten()


class Int8Linear:
    """Rotates and quantises its input, and hands the integer matmul to a library."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, *, product: MakeInt8Product, weight_limit: int
    ) -> None:
        self._rotation = _hadamard(rotation_width(weight.shape[1]), weight.device)
        self._bias = bias
        self._matmul = product(*quantise_weight(weight, weight_limit))

    def __call__(self, x: Tensor) -> Tensor:
        rotated = _rotate(x, self._rotation)
        scales = _row_absmax(rotated).div_(127)
        out = self._matmul(rotated.mul_(scales.reciprocal())).mul_(scales)
        if self._bias is not None:
            out += self._bias
        return out.to(x.dtype)
