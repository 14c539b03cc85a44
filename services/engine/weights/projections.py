"""Reads one rank's shard of a checkpoint onto its device, as the projections that kernels take.

The query, key, value, gate and up projections are column-parallel: a rank has some of the outputs.
The output and down projections are row-parallel, so each rank gives one term of an all-reduce.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Norm, Projection
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.tensors import Weights


@dataclass(frozen=True)
class Shard:
    """One of the equal parts into which an axis is cut."""

    index: int = 0
    count: int = 1

    def span(self, size: int) -> slice:
        """Returns where the part lies on the axis, given the part's size."""
        return slice(self.index * size, (self.index + 1) * size)


WHOLE = Shard()


@dataclass(frozen=True)
class ProjectionReader:
    """Copies a checkpoint's tensors to the device, in its dtype unless a method says otherwise.

    `spec` is one rank's shape, and the sizes that the methods take are those of its shards.
    """

    weights: Weights
    spec: ModelSpec
    device: Device

    @property
    def shard(self) -> Shard:
        """This rank's part of the heads and of the MLPs' channels."""
        return Shard(self.device.group.rank, self.device.group.size)

    @property
    def kv_shard(self) -> Shard:
        replicas = self.spec.kv_replicas
        return Shard(self.shard.index // replicas, self.shard.count // replicas)

    def projection(self, name: str, outputs: int, inputs: int, shard: Shard = WHOLE) -> Projection:
        """Reads a projection, or a shard of its outputs."""
        total, span = outputs * shard.count, shard.span(outputs)
        weight = self.to_device(self.weights.read(f"{name}.weight", total, inputs)[span])
        bias = self.read_optional(f"{name}.bias", total)
        return Projection(weight, None if bias is None else bias[span])

    def row_parallel(self, name: str, outputs: int, inputs: int) -> Projection:
        """Reads a projection for this rank's shard of its inputs. Only rank 0 adds the bias."""
        whole = self.weights.read(f"{name}.weight", outputs, inputs * self.shard.count)
        bias = self.read_optional(f"{name}.bias", outputs)
        weight = self.to_device(whole[:, self.shard.span(inputs)])
        return Projection(weight, None if self.shard.index else bias)

    def fused(
        self, inputs: int, outputs: Mapping[str, int], norm_name: str | None = None
    ) -> Projection:
        """Reads column-parallel projections that share an input, as one."""
        parts = [self.projection(name, n, inputs, self.shard) for name, n in outputs.items()]
        return fuse(parts, self.norm(norm_name) if norm_name else None)

    def norm(self, name: str, scale: float = 1.0) -> Norm:
        weight = scale * self.norm_weight(name, self.spec.hidden)
        return Norm(weight.to(self.device.dtype), self.spec.norm_eps)

    def norm_weight(self, name: str, width: int) -> Tensor:
        """Returns the factors by which an RMSNorm multiplies, in float32."""
        return self.read(f"{name}.weight", width).float() + self.spec.zero_centred_norms

    def read(self, name: str, *shape: int) -> Tensor:
        return self.to_device(self.weights.read(name, *shape))

    def read_optional(self, name: str, *shape: int) -> Tensor | None:
        return self.read(name, *shape) if name in self.weights else None

    def read_float32(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.device.place, torch.float32, copy=True)

    def to_device(self, stored: Tensor) -> Tensor:
        return stored.to(self.device.place, self.device.dtype, copy=True).contiguous()


def fuse(parts: Sequence[Projection], norm: Norm | None) -> Projection:
    """Concatenates projections that share an input, so that one matmul runs them all."""
    weight = torch.cat([part.weight for part in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    if biases and len(biases) < len(parts):
        zeros = biases[0].new_zeros
        biases = [zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return Projection(weight, torch.cat(biases) if biases else None, norm)


def select_outputs(projection: Projection, outputs: Tensor) -> Projection:
    """Returns a projection with only the outputs at these indexes, in their order."""
    outputs, bias = outputs.to(projection.weight.device), projection.bias
    bias = None if bias is None else bias[outputs]
    return Projection(projection.weight[outputs], bias, projection.norm, projection.gated)
