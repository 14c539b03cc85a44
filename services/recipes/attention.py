"""Attention as a recipe wants it: sparse, or writing an 8-bit cache."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shoal.kernels.interface import STRETCH, SequenceSlice, slots_of
from shoal.kernels.upload import upload
from shoal.services.engine.model import Model
from shoal.services.recipes.int8_cache import round_slots
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.sparsity import QUERY_STEPS, SparseBlockSelector, kept_stretches


class DenseAttention:
    def __init__(self, model: Model, recipe: Recipe, rows: Sequence[SequenceSlice]) -> None:
        self.batch = model.plan(rows)
        self._int8_slots = None
        if recipe.cache == "int8":
            self._int8_slots = upload(slots_of(rows, model.cache.block_size), model.device.place)

    def write(self, kv: Tensor, pages: Tensor) -> None:
        self.batch.write(kv, pages)
        if self._int8_slots is not None:
            round_slots(pages, self._int8_slots)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        self.batch.fill(kv, layers)
        if self._int8_slots is not None:
            round_slots(layers, self._int8_slots)

    def attend(self, queries: Tensor, pages: Tensor, window: int | None) -> Tensor:
        return self.batch.attend(queries, pages, window)


class SparseAttention(DenseAttention):
    """For one pass over a chunk of several prompts, from the first layer up."""

    def __init__(self, model: Model, recipe: Recipe, spans: Mapping[Prompt, range]) -> None:
        super().__init__(
            model, recipe, [SequenceSlice(span, p.blocks) for p, span in spans.items()]
        )
        self._recipe = recipe
        self._rank = model.device.group.rank
        self._layer = 0
        self._parts = []  # each with its first row and its first stretch in the batch
        row = stretch = 0
        step = QUERY_STEPS[recipe.sparsity]
        for prompt, span in spans.items():
            if sparse := range(span.start, min(span.stop, prompt.sparse_tokens)):
                part = SparseBlockSelector(model, sparse, prompt.blocks, prompt.key_means, step)
                self._parts.append((part, row, stretch))
            row += len(span)
            stretch += span[-1] // STRETCH - span.start // STRETCH + 1
        self._mask_shape = stretch, max(span[-1] for span in spans.values()) // STRETCH + 1

    def attend(self, queries: Tensor, pages: Tensor, window: int | None) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        if layer < self._recipe.dense_layers or not self._parts:
            return self.batch.attend(queries, pages, window)
        kept = queries.new_ones(queries.shape[1], *self._mask_shape, dtype=torch.bool)
        for part, row, stretch in self._parts:
            sight = part.sight(layer, queries[row : row + len(part.span)], pages)
            own = kept_stretches(self._recipe, layer, sight, self._rank)
            kept[:, stretch : stretch + own.shape[1], : own.shape[2]] = own
        return self.batch.attend(queries, pages, window, kept)
