"""Reads a checkpoint's tensors onto a device, as the projections that kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Norm, Projection
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.tensors import Weights


@dataclass(frozen=True)
class ProjectionReader:
    """Copies a checkpoint's tensors to the device, in its dtype unless a method says otherwise."""

    weights: Weights
    spec: ModelSpec
    device: Device

    def fused(
        self, inputs: int, outputs: Mapping[str, int], norm_name: str | None = None
    ) -> Projection:
        """Concatenates the named projections, which share an input, so that one matmul runs all."""
        weight = torch.cat([self.read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        bias = None
        if f"{next(iter(outputs))}.bias" in self.weights:
            bias = torch.cat([self.read(f"{name}.bias", n) for name, n in outputs.items()])
        return Projection(weight, bias, self.norm(norm_name) if norm_name else None)

    def norm(self, name: str) -> Norm:
        weight = self.norm_weight(name, self.spec.hidden)
        return Norm(weight.to(self.device.dtype), self.spec.norm_eps)

    def norm_weight(self, name: str, width: int) -> Tensor:
        """Returns the factors by which an RMSNorm multiplies, in float32."""
        return self.read(f"{name}.weight", width).float() + self.spec.zero_centred_norms

    def read(self, name: str, *shape: int) -> Tensor:
        return self.to_device(self.weights.read(name, *shape))

    def read_float32(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.device.place, torch.float32, copy=True)

    def to_device(self, stored: Tensor) -> Tensor:
        return stored.to(self.device.place, self.device.dtype, copy=True)


def select_outputs(projection: Projection, outputs: Tensor) -> Projection:
    """Returns a projection with only the outputs at these indexes, in their order."""
    outputs, bias = outputs.to(projection.weight.device), projection.bias
    bias = None if bias is None else bias[outputs]
    return Projection(projection.weight[outputs], bias, projection.norm, projection.gated)
