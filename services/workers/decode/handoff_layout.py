"""Where one prompt's blocks go on a decode worker, and what its recipe leaves to be done there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from shoal.kernels.upload import upload
from shoal.services.engine.bands import Band, Fold
from shoal.services.engine.model import Model
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.kv_cache.transfer.parts import Parts
from shoal.services.recipes.mending import Mender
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
    def parts(self) -> Parts:
        return Parts.of(self.recipe, self.model.spec, self.model.device.dtype.itemsize, self.cells)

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

    def mender(self, held: Sequence[int], filled: Sequence[range]) -> Mender | None:
        if not self.recipe.decode_repair or not filled:
            return None
        return Mender(self.model, self.recipe, held, filled, partial(self._seams, held))

    def _seams(self, held: Sequence[int], rows: Sequence[int]) -> Tensor:
        model, size = self.model, self.model.cache.block_size
        first = rows[0] // size
        pages = model.cache.read(held[first : rows[-1] // size + 1], self.parts.seams.pages)
        seams = pages.flatten(1).view(model.device.dtype)[:, : size * model.spec.hidden]
        places = upload([row - first * size for row in rows], seams.device)
        return seams.reshape(-1, model.spec.hidden).index_select(0, places)

    @property
    def _fold(self) -> Fold | None:
        recipe, tokens, model = self.recipe, self.prompt_tokens, self.model
        if recipe.split is None or not recipe.drops:
            return None
        chosen = 0 if recipe.is_thin else recipe.repair_rows(tokens) + RUN + self.protected_tokens
        kept = FIRST_ROWS + chosen + recipe.tail
        return Fold.of(model.spec.layers, recipe.split, tokens, kept, model.cache.block_size)
