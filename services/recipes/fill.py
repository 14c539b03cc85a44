"""Predicts every upper layer's keys and values from the seam, in one product."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Norm, Projection
from shoal.services.engine.model import Model

Fill = Callable[[Tensor], Tensor]
"""Seams [rows, hidden] -> [rows, upper layers, 2, kv_heads, head_dim], keys before RoPE."""


@dataclass(frozen=True)
class FillMap:
    weight: Tensor  # [upper layers * kv_width, hidden]
    bias: Tensor


def normalise(seams: Tensor, eps: float) -> Tensor:
    """The maps' input. Every layer normalises too, so a seam's length says nothing."""
    return rms_norm(seams, (seams.shape[1],), None, eps)


class RidgeFill:
    def __init__(self, fill_map: FillMap, model: Model) -> None:
        self._spec = model.spec
        to = model.device.place, model.device.dtype
        weight, bias = fill_map.weight.to(*to), fill_map.bias.to(*to)
        self._product = model.linear(Projection(weight, bias, Norm(None, model.spec.norm_eps)))

    def __call__(self, seams: Tensor) -> Tensor:
        spec = self._spec
        return torch.unflatten(self._product(seams), 1, (-1, 2, spec.kv_heads, spec.head_dim))
