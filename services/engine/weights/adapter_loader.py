"""Reads one rank's shard of the adapters, in the layout of the projections that they change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels.interface import MakeLinear, Norm
from shoal.services.engine.layers.lora import LowRank
from shoal.services.engine.weights.adapters import Adapter
from shoal.services.engine.weights.projections import ProjectionReader, Shard


class AdapterLoader:
    """Builds each projection's update. Its sizes are those of this rank's shards."""

    def __init__(self, reader: ProjectionReader, adapters: Sequence[Adapter]) -> None:
        self._reader = reader
        self._adapters = [(adapter, adapter.weights()) for adapter in adapters]

    def for_precision(self, make: MakeLinear) -> "AdapterLoader":
        """Returns a loader of none unless `make` is full precision, in which adapters run."""
        return (
            self if make is self._reader.device.kernels.linear else AdapterLoader(self._reader, ())
        )

    def column_parallel(
        self, parts: Mapping[str, tuple[int, Shard]], norm: Norm | None
    ) -> LowRank | None:
        """Reads the update of projections that run as one, given each one's outputs and shard."""
        total, start, pieces = sum(outputs for outputs, _ in parts.values()), 0, []
        for module, (outputs, shard) in parts.items():
            for number, a, b in self._read(module):
                in_place = b.new_zeros(total, len(a))
                in_place[start : start + outputs] = b[shard.span(outputs)]
                pieces.append((number, a, in_place))
            start += outputs
        update = self._joined(pieces)
        return update and replace(update, norm=norm)

    def row_parallel(self, module: str, inputs: int) -> LowRank | None:
        span = self._reader.shard.span(inputs)
        return self._joined([(number, a[:, span], b) for number, a, b in self._read(module)])

    def _read(self, module: str) -> list[tuple[int, Tensor, Tensor]]:
        """Returns the number and the two whole matrices of each adapter that changes the module."""
        found = []
        for number, (adapter, weights) in enumerate(self._adapters, 1):
            if module in adapter.scales:
                a, b = (weights.read_any(f"{module}.lora_{half}.weight").float() for half in "AB")
                found.append((number, a, b * adapter.scales[module]))
        return found

    def _joined(self, pieces: Sequence[tuple[int, Tensor, Tensor]]) -> LowRank | None:
        if not pieces:
            return None
        owners = torch.tensor([number for number, a, _ in pieces for _ in range(len(a))])
        return LowRank(
            self._reader.to_device(torch.cat([a for _, a, _ in pieces])),
            self._reader.to_device(torch.cat([b for _, _, b in pieces], dim=1)),
            owners.to(self._reader.device.place),
            norm=None,
        )
