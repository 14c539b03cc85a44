"""Fills a block's upper layers on the decode worker, where that is quicker than reading them.

A checked recipe's seams cross the link in any case, and its upper pages follow from them by one
matmul. It is the prefill worker's matmul, in the same precision, so the pages come out the same.
"""

import asyncio
from collections.abc import Sequence
from copy import copy
from functools import partial

from shoal.kernels.interface import SequenceSlice
from shoal.services.engine.model import Model
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.kv_cache.store import batches
from shoal.services.kv_cache.threads import CopyThread
from shoal.services.recipes.attention import DenseAttention
from shoal.services.recipes.fill import Fill
from shoal.services.recipes.loading import linear_for
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.seams import read_seams
from shoal.services.scheduler.core.costs import PrefillSpeed, filling_beats_reading


class SeamFiller:
    """Holds the fill of each checked recipe. A worker of several ranks has none.

    That is because each rank receives only part of a seam.
    """

    def __init__(
        self, loader: ModelLoader, model: Model, profile: Profile, speed: PrefillSpeed
    ) -> None:
        self._model = model
        self._speed = speed
        self._thread = CopyThread("filling", model.device.place)
        self._fills: dict[str, Fill] = {}  # by form
        for recipe in profile.recipes.values():
            if recipe.split and recipe.decode_repair and model.device.group.size == 1:
                in_precision = copy(model)  # a fill uses a model's matmul, and none of its layers
                in_precision.linear = linear_for(recipe.precision, model.device.kernels)
                key = recipe.fill, recipe.split
                fill_map = None if recipe.fill == "identity" else profile.maps[key]
                self._fills[recipe.form] = Fill(key, fill_map, in_precision, loader)

    def beats_reading(self, recipe: Recipe, link_bytes_per_s: float) -> bool:
        cache = self._model.cache
        reading_s = cache.page_bytes / cache.block_size / link_bytes_per_s
        return recipe.form in self._fills and filling_beats_reading(self._speed, reading_s)

    async def fill(self, recipe: Recipe, blocks: Sequence[int], indexes: Sequence[int]) -> None:
        """Fills the blocks at these indexes of a block table, whose seams have arrived."""
        for batch in batches(indexes, self._model.cache.block_bytes):
            fill_batch = partial(self._fill, recipe, blocks, batch)
            await asyncio.wrap_future(self._thread.submit(fill_batch))

    def _fill(self, recipe: Recipe, blocks: Sequence[int], indexes: Sequence[int]) -> None:
        model, size = self._model, self._model.cache.block_size
        positions = [index * size + row for index in indexes for row in range(size)]
        rows = [SequenceSlice(positions, blocks)]
        kv = self._fills[recipe.form](read_seams(model, rows))
        DenseAttention(model, recipe, rows).fill(kv, model.cache.layers[recipe.split :])
