"""Carries sequences' recurrent state from one run of rows to the next."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.services.engine.layers.recurrent import LayerState, RecurrentLayer, memory_shapes
from shoal.services.engine.spec import ModelSpec

Memories = dict[int, LayerState]
"""By layer."""

Scan = Callable[[int, RecurrentLayer, Tensor], Tensor]
"""Given a layer's index, the layer and its input, returns what each row reads from its memory."""


@dataclass(eq=False)
class RecurrentState:
    """One sequence's. It stays empty on a model with no recurrent layers."""

    memories: Memories = field(default_factory=dict)
    # A scan that reaches one of these positions leaves here the memories from before it.
    marks: dict[int, Memories] = field(default_factory=dict)

    def scan(self, index: int, layer: RecurrentLayer, projected: Tensor, span: range) -> Tensor:
        """Of the rows that come next."""
        memory, reads = self.before(index, layer, span.start), []
        cuts = sorted({span.start, span.stop, *(at for at in self.marks if at in span)})
        for start, stop in pairwise(cuts):
            self._mark(index, start, memory)
            own = projected[None, start - span.start : stop - span.start]
            read, memory = layer.scan(own, memory)
            reads.append(read[0])
        self._mark(index, span.stop, memory)
        self.memories[index] = memory
        return torch.cat(reads)

    def before(self, index: int, layer: RecurrentLayer, position: int) -> LayerState:
        return self.memories[index] if position else layer.blank()

    def _mark(self, index: int, position: int, memory: LayerState) -> None:
        if position in self.marks:
            self.marks[position][index] = memory


@dataclass(frozen=True)
class StatefulScan:
    """The scan for consecutive rows of each of several sequences."""

    spans: Sequence[tuple[RecurrentState, range]]

    def __call__(self, index: int, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        projected = layer.project(hidden).split([len(span) for _, span in self.spans])
        singles = [at for at, (s, span) in enumerate(self.spans) if len(span) == 1 and not s.marks]
        reads = {}
        if len(singles) > 1:
            together = torch.stack([projected[at] for at in singles])
            reads = dict(zip(singles, self._step(index, layer, singles, together), strict=True))
        for at, (state, span) in enumerate(self.spans):
            if at not in reads:
                reads[at] = state.scan(index, layer, projected[at], span)
        return torch.cat([reads[at] for at in range(len(self.spans))])

    def _step(
        self, index: int, layer: RecurrentLayer, places: Sequence[int], projected: Tensor
    ) -> Tensor:
        spans = [self.spans[at] for at in places]
        each = [state.before(index, layer, span.start) for state, span in spans]
        read, after = layer.scan(projected, LayerState(*map(torch.cat, zip(*each, strict=True))))
        for row, (state, _) in enumerate(spans):
            # A view would keep the whole batch's memory for a sequence that has left the batch.
            state.memories[index] = LayerState(*(part[row : row + 1].clone() for part in after))
        return read


def packed_state(memories: Mapping[int, LayerState], pages: int, page_bytes: int) -> Tensor:
    """In 64-bit words: [pages, page_words]."""
    numbers = torch.cat([part.flatten() for index in sorted(memories) for part in memories[index]])
    padding = pages * page_bytes // numbers.itemsize - len(numbers)
    return pad(numbers, (0, padding)).view(pages, -1).view(torch.int64)


def unpacked_state(spec: ModelSpec, layers: Iterable[int], pages: Tensor) -> Memories:
    """The reverse, for those of the layers that are recurrent. It keeps views of `pages`."""
    assert spec.recurrence is not None
    shapes, indexes = memory_shapes(spec.recurrence), [*filter(spec.is_recurrent, layers)]
    sizes = [prod(shape) for shape in shapes] * len(indexes)
    parts = iter(pages.flatten().view(torch.float32)[: sum(sizes)].split(sizes))
    return {index: LayerState(*(next(parts).view(shape) for shape in shapes)) for index in indexes}
