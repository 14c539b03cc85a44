"""A linear layer with 8-bit weights and activations.

Activations have a few very large channels, which would leave the others almost no levels.
Turning inputs and weights by the same Hadamard matrix spreads those channels out and leaves
the product unchanged. Each token then has its own scale, so batch company changes nothing.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Int8Product = Callable[[Tensor], Tensor]
"""Rounds float32 rows within ±127, which it may overwrite, and returns float32 products."""

MakeInt8Product = Callable[[Tensor, Tensor], Int8Product]
"""Prepares an int8 weight [out, in] and its float32 scales [out]."""

_ROTATION_WIDTH = 64
_SMALLEST_PEAK = 1e-20  # an all-zero row must not divide by zero


def _hadamard(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(width)).to(device)


def _peaks(x: Tensor) -> Tensor:
    largest = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return largest.clamp_min_(_SMALLEST_PEAK)


def _turn(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.float().reshape(-1, len(rotation)) @ rotation).view(x.shape)


def rotation_width(inputs: int) -> int:
    return math.gcd(inputs, _ROTATION_WIDTH)


def quantise_weight(weight: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The turned weight in int8, and each output's scale."""
    turned = _turn(weight, _hadamard(rotation_width(weight.shape[1]), weight.device))
    scales = _peaks(turned) / limit
    return turned.div_(scales).round_().to(torch.int8), scales.flatten()


class Int8Linear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, *, product: MakeInt8Product, weight_limit: int
    ) -> None:
        self._rotation = _hadamard(rotation_width(weight.shape[1]), weight.device)
        self._bias = bias
        self._product = product(*quantise_weight(weight, weight_limit))

    def __call__(self, x: Tensor) -> Tensor:
        turned = _turn(x, self._rotation)
        scales = _peaks(turned).div_(127)
        out = self._product(turned.mul_(scales.reciprocal())).mul_(scales)
        if self._bias is not None:
            out += self._bias
        return out.to(x.dtype)
