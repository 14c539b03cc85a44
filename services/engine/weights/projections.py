"""Reads one rank's shard of a checkpoint onto its device, as the projections that kernels take.

The query, key, value, gate and up projections are column-parallel: a rank has some of the outputs.
The output and down projections are row-parallel, so each rank gives one term of an all-reduce.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.interface import Norm
from shoal.kernels.packed import BITS, PackedWeight
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.formats import read_quantised
from shoal.services.engine.weights.stored import StoredProjection, fuse
from shoal.services.engine.weights.tensors import Weights
from shoal.services.infra.errors import ShoalError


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

    def projection(
        self, name: str, outputs: int, inputs: int, shard: Shard = WHOLE
    ) -> StoredProjection:
        """Reads a projection, or a shard of its outputs."""
        total, span = outputs * shard.count, shard.span(outputs)
        weight = self.matrix_to_device(self._matrix(name, total, inputs)[span])
        bias = self.read_optional(f"{name}.bias", total)
        return StoredProjection(weight, None if bias is None else bias[span])

    def row_parallel(self, name: str, outputs: int, inputs: int) -> StoredProjection:
        """Reads a projection for this rank's shard of its inputs. Only rank 0 adds the bias."""
        whole = self._matrix(name, outputs, inputs * self.shard.count)
        bias = self.read_optional(f"{name}.bias", outputs)
        weight = self.shard_inputs(name, whole, inputs)
        return StoredProjection(weight, None if self.shard.index else bias)

    def fused(
        self, inputs: int, outputs: Mapping[str, int], norm_name: str | None = None
    ) -> StoredProjection:
        """Reads column-parallel projections that share an input, as one."""
        parts = [self.projection(name, n, inputs, self.shard) for name, n in outputs.items()]
        norm = self.norm(norm_name) if norm_name else None
        return replace(fuse(parts, self.device.dtype), norm=norm)

    def shard_inputs(
        self, name: str, whole: Tensor | PackedWeight, inputs: int
    ) -> Tensor | PackedWeight:
        """Copies this rank's so many inputs of a matrix to the device."""
        span = self.shard.span(inputs)
        if not isinstance(whole, PackedWeight):
            return self.to_device(whole[:, span])
        if self.shard.count == 1:
            return self.matrix_to_device(whole)
        if whole.input_order is not None:
            raise ShoalError(f"{name} is quantised in activation order, so ranks cannot share it")
        if inputs * BITS[whole.element] % 8:
            raise ShoalError(f"{name} cannot be cut into shards of {inputs} quantised inputs")
        return self.matrix_to_device(whole.select_inputs(span))

    def matrix_to_device(self, matrix: Tensor | PackedWeight) -> Tensor | PackedWeight:
        if isinstance(matrix, PackedWeight):
            return matrix.copy_to(self.device.place)
        return self.to_device(matrix)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor | PackedWeight:
        stored = self.spec.weight_format
        packed = read_quantised(self.weights, name, stored, outputs, inputs) if stored else None
        return self.weights.read(f"{name}.weight", outputs, inputs) if packed is None else packed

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
