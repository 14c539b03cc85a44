"""Reads an MLP's or an expert's projections, from each of the ways in which they are stored.

Each function returns this rank's gate and up projections as one, and its down projection.
"""

import torch

from shoal.kernels.interface import Projection
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.projections import ProjectionReader, select_outputs
from shoal.services.infra.errors import ShoalError


def read_mlp(reader: ProjectionReader, name: str, inner: int) -> tuple[Projection, Projection]:
    hidden = reader.spec.hidden
    up = reader.fused(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
    return up, reader.row_parallel(f"{name}.down_proj", hidden, inner)


def read_expert(
    reader: ProjectionReader, name: str, spec: ExpertSpec, index: int
) -> tuple[Projection, Projection]:
    if spec.interleaved:
        return _read_interleaved(reader, name, spec, index)
    if f"{name}.down_proj" in reader.weights:
        return _read_stacked(reader, name, spec, index)
    up, down = read_mlp(reader, f"{name}.{index}", spec.intermediate)
    if up.bias is not None or down.bias is not None:
        raise ShoalError(f"{name}.{index} has a bias, which is no part of the architecture")
    return up, down


def _read_stacked(
    reader: ProjectionReader, name: str, spec: ExpertSpec, index: int
) -> tuple[Projection, Projection]:
    """Reads from tensors that hold every expert, with the gates before the up projections."""
    inner, hidden = spec.intermediate * reader.shard.count, reader.spec.hidden
    up = reader.weights.read(f"{name}.gate_up_proj", spec.count, 2 * inner, hidden)[index]
    down = reader.weights.read(f"{name}.down_proj", spec.count, hidden, inner)[index]
    span = reader.shard.span(spec.intermediate)
    up = torch.cat([half[span] for half in up.chunk(2)])
    return Projection(reader.to_device(up)), Projection(reader.to_device(down[:, span]))


def _read_interleaved(
    reader: ProjectionReader, name: str, spec: ExpertSpec, index: int
) -> tuple[Projection, Projection]:
    """Reads from gpt-oss's tensors, in which each gate is followed by its up projection."""
    inner, hidden = spec.intermediate * reader.shard.count, reader.spec.hidden

    def read(part: str, outputs: int, inputs: int) -> Projection:
        weight = reader.weights.read(f"{name}.{part}", spec.count, inputs, outputs)[index].T
        bias = reader.weights.read(f"{name}.{part}_bias", spec.count, outputs)[index]
        return Projection(reader.to_device(weight), reader.to_device(bias))

    up, down = read("gate_up_proj", 2 * inner, hidden), read("down_proj", hidden, inner)
    span = reader.shard.span(spec.intermediate)
    up = select_outputs(up, torch.arange(2 * inner).view(inner, 2)[span].T.flatten())
    assert down.bias is not None
    return up, Projection(down.weight[:, span].contiguous(), down.bias * (reader.shard.index == 0))
