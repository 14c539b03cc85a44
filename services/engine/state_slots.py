"""Keeps the recurrent state of a batch in one tensor, where a CUDA graph can reach it."""

from collections.abc import Sequence
from math import prod
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.layers.recurrent import LayerState, RecurrentLayer, state_shapes
from shoal.services.engine.model import Model
from shoal.services.engine.state import RecurrentState, Scan, flat_state


class StateSlots:
    """Gives each sequence two rows, for its state before an even and before an odd position.

    A step reads one and writes the other, so its row can be run again. Padding uses the first row.
    A state moves here at its sequence's first recorded step, so all later ones must be recorded.
    """

    def __init__(self, model: Model, sequences: int) -> None:
        spec = model.spec
        assert spec.recurrence is not None
        layers, self._shapes = sorted(spec.recurrence.layers), state_shapes(spec.recurrence)
        widths = [prod(shape) for shape in self._shapes] * len(layers)
        self._rows = torch.zeros(1 + 2 * sequences, sum(widths), device=model.device.place)
        parts = iter(self._rows.split(widths, dim=1))
        self._parts = {index: [next(parts) for _ in self._shapes] for index in layers}
        self._first_rows: WeakKeyDictionary[RecurrentState, int] = WeakKeyDictionary()
        self._evicted: WeakKeyDictionary[RecurrentState, Tensor] = WeakKeyDictionary()

    def rows_of(self, chunks: Sequence[SequenceChunk]) -> list[tuple[int, int]]:
        """Returns the row to read and the row to write for each of these chunks of one token."""
        for chunk in chunks:
            if chunk.state not in self._first_rows:
                self._admit(chunk, self._free_row({other.state for other in chunks}))
        firsts = [(self._first_rows[chunk.state], chunk.start % 2) for chunk in chunks]
        return [(first + parity, first + 1 - parity) for first, parity in firsts]

    def scan(self, rows: Tensor) -> Scan:
        """Returns the scan for one token of each sequence, given `rows_of` on the device."""
        reads, writes = rows.T.contiguous()

        def scan(index: int, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
            parts = zip(self._parts[index], self._shapes, strict=True)
            before = (part.index_select(0, reads).view(-1, *shape[1:]) for part, shape in parts)
            outputs, after = layer.scan(layer.project(hidden)[:, None], LayerState(*before))
            for part, new in zip(self._parts[index], after, strict=True):
                part.index_copy_(0, writes, new.flatten(1))
            return outputs[:, 0]

        return scan

    def _free_row(self, needed: set[RecurrentState]) -> int:
        """Returns the first of two free rows. A sequence outside the step may lose its own."""
        held = dict(self._first_rows)
        if free := set(range(1, len(self._rows), 2)).difference(held.values()):
            return min(free)
        state = next(state for state in held if state not in needed)
        self._evicted[state] = self._rows[held[state] :][:2].clone()
        return self._first_rows.pop(state)

    def _admit(self, chunk: SequenceChunk, first: int) -> None:
        state = chunk.state
        self._first_rows[state] = first
        if state in self._evicted:
            self._rows[first : first + 2] = self._evicted.pop(state)
        elif chunk.start:
            self._rows[first + chunk.start % 2] = flat_state(state.memories)
        else:
            self._rows[first].zero_()
        state.memories = {}
