"""Reads an MLP's or an expert's projections, from each of the ways in which they are stored.

Each function returns this rank's gate and up projections as one, and its down projection.
"""

import torch
from torch import Tensor

from shoal.kernels.packed import PackedWeight
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.formats import read_mxfp4
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.engine.weights.stored import StoredProjection
from shoal.services.infra.errors import ShoalError

UpAndDown = tuple[StoredProjection, StoredProjection]


def read_mlp(reader: ProjectionReader, name: str, inner: int) -> UpAndDown:
    hidden = reader.spec.hidden
    up = reader.fused(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
    return up, reader.row_parallel(f"{name}.down_proj", hidden, inner)


def read_expert(reader: ProjectionReader, name: str, spec: ExpertSpec, index: int) -> UpAndDown:
    if spec.interleaved:
        return _read_interleaved(reader, name, spec, index)
    if f"{name}.down_proj" in reader.weights:
        return _read_stacked(reader, name, spec, index)
    up, down = read_mlp(reader, f"{name}.{index}", spec.intermediate)
    if up.bias is not None or down.bias is not None:
        raise ShoalError(f"{name}.{index} has a bias, which is no part of the architecture")
    return up, down


def _read_stacked(reader: ProjectionReader, name: str, spec: ExpertSpec, index: int) -> UpAndDown:
    """Reads from tensors that hold every expert, with the gates before the up projections."""
    inner, hidden = spec.intermediate * reader.shard.count, reader.spec.hidden
    up = reader.weights.read(f"{name}.gate_up_proj", spec.count, 2 * inner, hidden)[index]
    down = reader.weights.read(f"{name}.down_proj", spec.count, hidden, inner)[index]
    span = reader.shard.span(spec.intermediate)
    up = torch.cat([half[span] for half in up.chunk(2)])
    return StoredProjection(reader.to_device(up)), StoredProjection(reader.to_device(down[:, span]))


def _read_interleaved(
    reader: ProjectionReader, name: str, spec: ExpertSpec, index: int
) -> UpAndDown:
    """Reads from gpt-oss's tensors, in which each gate is followed by its up projection."""
    inner, hidden = spec.intermediate * reader.shard.count, reader.spec.hidden

    def read(part: str, outputs: int, inputs: int) -> tuple[Tensor | PackedWeight, Tensor]:
        weights, stored = reader.weights, reader.spec.weight_format
        bias = weights.read(f"{name}.{part}_bias", spec.count, outputs)[index]
        if stored and stored.layout == "mxfp4" and f"{name}.{part}" not in weights:
            return read_mxfp4(weights, f"{name}.{part}", (spec.count, outputs, inputs), index), bias
        return weights.read(f"{name}.{part}", spec.count, inputs, outputs)[index].T, bias

    up, up_bias = read("gate_up_proj", 2 * inner, hidden)
    down, down_bias = read("down_proj", hidden, inner)
    rows = torch.arange(2 * inner).view(inner, 2)[reader.shard.span(spec.intermediate)].T.flatten()
    return (
        StoredProjection(reader.matrix_to_device(up[rows]), reader.to_device(up_bias[rows])),
        StoredProjection(
            reader.shard_inputs(name, down, spec.intermediate),
            reader.to_device(down_bias * (reader.shard.index == 0)),
        ),
    )
