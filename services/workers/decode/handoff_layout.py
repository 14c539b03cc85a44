"""Where one prompt's blocks go on a decode worker, and what its recipe leaves to be done there."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.engine.bands import Band, Fold
from shoal.services.engine.model import Model
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.kv_cache.transfer.parts import BlockParts
from shoal.services.recipes.recipe import FIRST_ROWS, Recipe
from shoal.services.recipes.repair import RUN


@dataclass(frozen=True)
class HandoffLayout:
    model: Model
    cells: HeadShards
    recipe: Recipe
    prompt_tokens: int
    protected_tokens: int = 0

    @property
    def parts(self) -> BlockParts:
        spec, size = self.model.spec, self.model.device.dtype.itemsize
        return BlockParts.of(self.recipe, spec, size, self.cells, self.cells.decode_ranks)

    def blocks(self, tokens: int) -> int:
        """To hold, for the prompt and an answer that make so many tokens together."""
        fold, plain = self._fold, blocks_for(tokens, self.model.cache.block_size)
        return plain if fold is None else plain - fold.lower_blocks + fold.blocks

    def bands(self, held: Sequence[int], dropped: int = 0) -> list[Band]:
        """None, unless the recipe drops tokens."""
        if (fold := self._fold) is None:
            return []
        first = self.recipe.opening_rows(self.prompt_tokens)
        return fold.bands(held, self.model.cache.blocks, dropped, first)

    def page_ids(self, held: Sequence[int], indexes: Sequence[int], pages: range) -> list[int]:
        """Of these blocks of the table, layer by layer."""
        tables = {layer: band.blocks for band in self.bands(held) for layer in band.layers}
        pool = self.model.cache.blocks
        return [page * pool + tables.get(page, held)[index] for page in pages for index in indexes]

    def state_blocks(self, held: Sequence[int], count: int) -> Sequence[int]:
        """Where the recurrent state arrives. The answer may use them afterwards."""
        return held[blocks_for(self.prompt_tokens, self.model.cache.block_size) :][:count]

    @property
    def _fold(self) -> Fold | None:
        recipe, tokens, model = self.recipe, self.prompt_tokens, self.model
        if recipe.split is None or not recipe.drops:
            return None
        chosen = 0 if recipe.is_thin else recipe.repair_rows(tokens) + RUN + self.protected_tokens
        kept = FIRST_ROWS + chosen + recipe.tail
        return Fold.of(model.spec.layers, recipe.split, tokens, kept, model.cache.block_size)
