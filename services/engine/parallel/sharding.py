"""Shards a model for tensor parallelism. The loader treats one rank's shard as a narrower model.

The query, key, value, gate and up projections are column-parallel. The output and down projections
are row-parallel, so each rank gives one term of an all-reduce.
"""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.tensors import Weights

_COLUMN_PARALLEL = re.compile(r"\.(q|k|v|gate|up)_proj\.(weight|bias)$")
_ROW_PARALLEL = re.compile(r"\.(o|down)_proj(\.weight)?$")
_ROW_PARALLEL_BIAS = re.compile(r"\.(o|down)_proj\.bias$")


def part_of(spec: ModelSpec, ranks: int) -> ModelSpec:
    """Returns one rank's shape. Raises ValueError if the model does not divide among the ranks."""
    if ranks == 1:
        return spec
    if spec.recurrence:
        raise ValueError("a model with recurrent layers cannot be split")

    def divide(count: int, what: str) -> int:
        if count % ranks:
            raise ValueError(f"the model's {count} {what} cannot be shared out among {ranks}")
        return count // ranks

    experts = spec.experts and replace(
        spec.experts,
        intermediate=divide(spec.experts.intermediate, "channels in an expert"),
        shared_intermediate=divide(spec.experts.shared_intermediate, "channels in an expert"),
    )
    return replace(
        spec,
        kv_heads=divide(spec.kv_heads, "key-value heads"),
        heads=spec.heads // ranks,
        intermediate=divide(spec.intermediate, "MLP channels"),
        experts=experts,
    )


class ShardedWeights(Weights):
    """Reads one rank's shard of each tensor. `read` takes the shard's shape."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        super().__init__(folder)
        self._group = group

    def read(self, name: str, *shape: int) -> Tensor:
        if _COLUMN_PARALLEL.search(name):
            return self._shard(name, shape, 0)
        if _ROW_PARALLEL.search(name):
            return self._shard(name, shape, len(shape) - 1)
        if name.endswith(".gate_up_proj"):
            return self._shard(name, shape, 1, halves=2)
        whole = super().read(name, *shape)
        is_added_elsewhere = self._group.rank and _ROW_PARALLEL_BIAS.search(name)
        return torch.zeros_like(whole) if is_added_elsewhere else whole

    def _shard(self, name: str, shape: tuple[int, ...], axis: int, halves: int = 1) -> Tensor:
        ranks = self._group.size
        whole = super().read(name, *shape[:axis], shape[axis] * ranks, *shape[axis + 1 :])
        shards = torch.unflatten(whole, axis, (halves, ranks, -1))
        return shards.select(axis + 1, self._group.rank).flatten(axis, axis + 1)
