"""Wraps paged attention with what a recipe asks for: block sparsity, or an 8-bit KV cache."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, slots_of
from shoal.kernels.upload import upload
from shoal.services.engine.model import Model
from shoal.services.recipes.int8_cache import round_slots
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.sparsity import QUERY_STEPS, SparseBlockSelector, kept_blocks


class DenseAttention:
    """Paged attention that rounds the keys and values it writes, if the cache is 8-bit."""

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

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        return self.batch.attend(queries, pages, window, sinks=sinks)


class SparseAttention(DenseAttention):
    """Block-sparse attention for one pass over a batch of chunks, from the first layer up."""

    def __init__(self, model: Model, recipe: Recipe, spans: Mapping[Prompt, range]) -> None:
        super().__init__(
            model, recipe, [SequenceSlice(span, p.blocks) for p, span in spans.items()]
        )
        self._recipe = recipe
        self._rank = model.device.group.rank
        self._layer = 0
        self._selectors = []  # each with its first row and first query block in the batch
        row = block = 0
        step = QUERY_STEPS[recipe.sparsity]
        for prompt, span in spans.items():
            if sparse_span := range(span.start, min(span.stop, prompt.sparse_tokens)):
                selector = SparseBlockSelector(
                    model, sparse_span, prompt.blocks, prompt.key_means, step
                )
                self._selectors.append((selector, row, block))
            row += len(span)
            block += span[-1] // SPARSE_BLOCK - span.start // SPARSE_BLOCK + 1
        self._mask_shape = block, max(span[-1] for span in spans.values()) // SPARSE_BLOCK + 1

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        layer, self._layer = self._layer, self._layer + 1
        if layer < self._recipe.dense_layers or not self._selectors:
            return self.batch.attend(queries, pages, window, sinks=sinks)
        kept = queries.new_ones(queries.shape[1], *self._mask_shape, dtype=torch.bool)
        for selector, row, block in self._selectors:
            sight = selector.sight(layer, queries[row : row + len(selector.span)], pages)
            mask = kept_blocks(self._recipe, layer, sight, self._rank)
            kept[:, block : block + mask.shape[1], : mask.shape[2]] = mask
        return self.batch.attend(queries, pages, window, kept, sinks=sinks)
