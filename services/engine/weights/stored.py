"""A projection as it is read from a checkpoint, quantised or not, and its way to a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.interface import (
    GroupedLinear,
    Linear,
    MakeLinear,
    Norm,
    PackedProjection,
    Projection,
)
from shoal.kernels.packed import PackedWeight, concatenate
from shoal.kernels.reference.matmul import EachGroup, UnpackingLinear
from shoal.services.engine.hardware.device import Device


@dataclass(frozen=True)
class StoredProjection:
    """A `Projection` whose weight may be quantised."""

    weight: Tensor | PackedWeight
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False

    def select_outputs(self, outputs: Tensor) -> "StoredProjection":
        """Returns only the outputs at these indexes, in their order."""
        bias = None if self.bias is None else self.bias[outputs]
        return replace(self, weight=self.weight[outputs], bias=bias)

    def scale_outputs(self, scales: Tensor) -> None:
        """Multiplies the first outputs by these float32 factors, in place."""
        if isinstance(self.weight, PackedWeight):
            self.weight.output_scales[: len(scales)] *= scales
        else:
            self.weight[: len(scales)] *= scales[:, None]
        if self.bias is not None:
            self.bias[: len(scales)] *= scales

    def unpacked(self, dtype: torch.dtype) -> Projection:
        weight = self.weight
        plain = weight.dequantise(dtype) if isinstance(weight, PackedWeight) else weight
        return Projection(plain, self.bias, self.norm, self.gated)

    def prepare(self, make: MakeLinear, device: Device) -> Linear:
        """Prepares it in `make`'s precision. In full precision a quantised weight stays packed."""
        weight, norm = self.weight, self.norm
        if not isinstance(weight, PackedWeight) or make is not device.kernels.linear:
            return make(self.unpacked(device.dtype))
        order, weight = weight.input_order, replace(weight, input_order=None)
        if order is not None and norm is not None and norm.weight is not None:
            norm = replace(norm, weight=norm.weight[order])
        packed = PackedProjection(weight, device.dtype, self.bias, norm, self.gated)
        linear = (device.kernels.packed_linear or UnpackingLinear)(packed)
        return linear if order is None else _Reordering(linear, order)


@dataclass(frozen=True)
class _Reordering:
    """Puts a projection's inputs in the order of its weight's columns."""

    linear: Linear
    order: Tensor

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.linear(x.index_select(1, self.order), residual)


def fuse(parts: Sequence[StoredProjection], dtype: torch.dtype) -> StoredProjection:
    """Concatenates projections that share an input, so that one matmul runs them all.

    Parts that are not quantised alike are unpacked, to `dtype`.
    """
    packed = _packed_alike(parts)
    weight = concatenate(packed) if packed else torch.cat([p.unpacked(dtype).weight for p in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    if biases and len(biases) < len(parts):
        zeros = biases[0].new_zeros
        biases = [zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return StoredProjection(weight, torch.cat(biases) if biases else None)


def prepare_experts(
    experts: Sequence[StoredProjection], make: MakeLinear, device: Device
) -> GroupedLinear:
    """Prepares one projection of every expert. They must have no bias and no norm."""
    kernels = device.kernels
    if (grouped := kernels.grouped(make)) is None:
        return EachGroup([expert.prepare(make, device) for expert in experts])
    packed, gated = _packed_alike(experts), experts[0].gated
    if packed and packed[0].input_order is None and kernels.packed_grouped_linear:
        projections = [PackedProjection(weight, device.dtype, gated=gated) for weight in packed]
        return kernels.packed_grouped_linear(projections)
    return grouped([expert.unpacked(device.dtype) for expert in experts])


def _packed_alike(parts: Sequence[StoredProjection]) -> list[PackedWeight]:
    """Returns the weights if all are quantised alike, and otherwise none."""
    packed = [part.weight for part in parts if isinstance(part.weight, PackedWeight)]
    return packed if len(packed) == len(parts) and all(map(packed[0].is_like, packed)) else []
