"""Reads an MLP's or an expert's projections, from each of the ways in which they are stored.

Each function returns this rank's gate and up projections as one, and its down projection.
"""

import torch

from shoal.kernels.interface import Projection
from shoal.services.engine.spec import ExpertSpec
from shoal.services.engine.weights.projections import ProjectionReader
from shoal.services.infra.errors import ShoalError


def read_mlp(reader: ProjectionReader, name: str, inner: int) -> tuple[Projection, Projection]:
    hidden = reader.spec.hidden
    up = reader.fused(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner})
    return up, reader.row_parallel(f"{name}.down_proj", hidden, inner)


def read_expert(
    reader: ProjectionReader, name: str, spec: ExpertSpec, index: int
) -> tuple[Projection, Projection]:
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
