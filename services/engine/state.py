"""Carries sequences' recurrent state from one forward pass to the next."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.services.engine.layers.recurrent import LayerState, RecurrentLayer, state_shapes
from shoal.services.engine.spec import ModelSpec

Memories = dict[int, LayerState]
"""A sequence's state in each recurrent layer, by the layer's index."""

Scan = Callable[[int, RecurrentLayer, Tensor], Tensor]
"""Takes a recurrent layer's index, the layer and its input, and returns each row's scan output."""


@dataclass(eq=False)
class RecurrentState:
    """One sequence's recurrent state. It stays empty on a model with no recurrent layers."""

    memories: Memories = field(default_factory=dict)
    # A scan that reaches one of these positions stores a snapshot of the state from before it.
    marks: dict[int, Memories] = field(default_factory=dict)

    def scan(self, index: int, layer: RecurrentLayer, projected: Tensor, span: range) -> Tensor:
        """Scans the sequence's next rows, at the positions `span`, and returns their outputs."""
        state, outputs = self.state_before(index, layer, span.start), []
        cuts = sorted({span.start, span.stop, *(mark for mark in self.marks if mark in span)})
        for start, stop in pairwise(cuts):
            self._mark(index, start, state)
            segment = projected[None, start - span.start : stop - span.start]
            output, state = layer.scan(segment, state)
            outputs.append(output[0])
        self._mark(index, span.stop, state)
        self.memories[index] = state
        return torch.cat(outputs)

    def state_before(self, index: int, layer: RecurrentLayer, position: int) -> LayerState:
        """Returns a layer's state for a scan that starts at this position."""
        return self.memories[index] if position else layer.zero_state()

    def _mark(self, index: int, position: int, state: LayerState) -> None:
        if position in self.marks:
            self.marks[position][index] = state


@dataclass(frozen=True)
class StatefulScan:
    """Implements `Scan` for consecutive rows of several sequences, batching the single rows."""

    spans: Sequence[tuple[RecurrentState, range]]

    def __call__(self, index: int, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        projected = layer.project(hidden).split([len(span) for _, span in self.spans])
        decodes = [
            i for i, (state, span) in enumerate(self.spans) if len(span) == 1 and not state.marks
        ]
        outputs = {}
        if len(decodes) > 1:
            together = torch.stack([projected[i] for i in decodes])
            stepped = self._decode_together(index, layer, decodes, together)
            outputs = dict(zip(decodes, stepped, strict=True))
        for i, (state, span) in enumerate(self.spans):
            if i not in outputs:
                outputs[i] = state.scan(index, layer, projected[i], span)
        return torch.cat([outputs[i] for i in range(len(self.spans))])

    def _decode_together(
        self, index: int, layer: RecurrentLayer, members: Sequence[int], projected: Tensor
    ) -> Tensor:
        spans = [self.spans[i] for i in members]
        states = [state.state_before(index, layer, span.start) for state, span in spans]
        before = LayerState(*map(torch.cat, zip(*states, strict=True)))
        outputs, after = layer.scan(projected, before)
        for row, (state, _) in enumerate(spans):
            # A view would keep the whole batch's state alive after a sequence has left it.
            state.memories[index] = LayerState(*(part[row : row + 1].clone() for part in after))
        return outputs


def flat_state(memories: Mapping[int, LayerState]) -> Tensor:
    """Returns all of a sequence's state end to end, from the lowest layer up."""
    return torch.cat([part.flatten() for index in sorted(memories) for part in memories[index]])


def packed_state(memories: Mapping[int, LayerState], pages: int, page_bytes: int) -> Tensor:
    """Packs a sequence's state into cache pages, in 64-bit words: [pages, page_words]."""
    flat = flat_state(memories)
    padding = pages * page_bytes // flat.itemsize - len(flat)
    return pad(flat, (0, padding)).view(pages, -1).view(torch.int64)


def unpacked_state(spec: ModelSpec, layers: Iterable[int], pages: Tensor) -> Memories:
    """Unpacks the state of those of the layers that are recurrent, as views of `pages`."""
    assert spec.recurrence is not None
    shapes, indexes = state_shapes(spec.recurrence), [*filter(spec.is_recurrent, layers)]
    sizes = [prod(shape) for shape in shapes] * len(indexes)
    parts = iter(pages.flatten().view(torch.float32)[: sum(sizes)].split(sizes))
    return {index: LayerState(*(next(parts).view(shape) for shape in shapes)) for index in indexes}
