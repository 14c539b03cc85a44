"""One rank's part of a model, which the loader can take for a narrower model.

Queries, keys, values and an MLP's inner channels are shared out. The products that come after
them then each give a term of a sum over the ranks.
"""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.tensors import Weights

_BY_OUTPUT = re.compile(r"\.(q|k|v|gate|up)_proj\.(weight|bias)$")
_BY_INPUT = re.compile(r"\.(o|down)_proj(\.weight)?$")
_SUMMED_BIAS = re.compile(r"\.(o|down)_proj\.bias$")


def part_of(spec: ModelSpec, ranks: int) -> ModelSpec:
    """Raises ValueError if the model cannot be shared out among so many."""
    if ranks == 1:
        return spec
    if spec.recurrence:
        raise ValueError("a model with recurrent layers cannot be split")

    def share(count: int, what: str) -> int:
        if count % ranks:
            raise ValueError(f"the model's {count} {what} cannot be shared out among {ranks}")
        return count // ranks

    experts = spec.experts and replace(
        spec.experts,
        intermediate=share(spec.experts.intermediate, "channels in an expert"),
        shared_intermediate=share(spec.experts.shared_intermediate, "channels in an expert"),
    )
    return replace(
        spec,
        kv_heads=share(spec.kv_heads, "key-value heads"),
        heads=spec.heads // ranks,
        intermediate=share(spec.intermediate, "MLP channels"),
        experts=experts,
    )


class ShardedWeights(Weights):
    """Is asked for the shapes of the part."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        super().__init__(folder)
        self._group = group

    def read(self, name: str, *shape: int) -> Tensor:
        if _BY_OUTPUT.search(name):
            return self._part(name, shape, 0)
        if _BY_INPUT.search(name):
            return self._part(name, shape, len(shape) - 1)
        if name.endswith(".gate_up_proj"):
            return self._part(name, shape, 1, halves=2)
        whole = super().read(name, *shape)
        return torch.zeros_like(whole) if self._group.rank and _SUMMED_BIAS.search(name) else whole

    def _part(self, name: str, shape: tuple[int, ...], axis: int, halves: int = 1) -> Tensor:
        ranks = self._group.size
        whole = super().read(name, *shape[:axis], shape[axis] * ranks, *shape[axis + 1 :])
        parts = torch.unflatten(whole, axis, (halves, ranks, -1))
        return parts.select(axis + 1, self._group.rank).flatten(axis, axis + 1)
