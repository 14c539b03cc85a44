"""A prefill worker's use of the prefix cache. It copies blocks between its pool and the tiers.

A tier holds these pages of one block:

    a recipe with no split   every layer
    shallow                  the lower layers, then the seams
    deepened                 the upper layers, beside the shallow entry

Fill, repair and tail are never stored. With an 8-bit cache the layers are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.upload import sent, upload
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.model import Model
from shoal.services.kv_cache.prefix_cache import PrefixCache, load_all
from shoal.services.recipes.int8_cache import Int8Packing
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.seams import seam_pages
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.snapshots import Snapshots


@dataclass(frozen=True)
class PromptCache:
    """Stores and restores prompts on the step thread, which waits for each copy."""

    prefiller: Prefiller
    cache: PagedCache
    prefix_cache: PrefixCache
    snapshots: Snapshots | None = None  # for a model with recurrent layers

    def restore(self, job: PrefillJob, rows: range, deep_rows: range) -> None:
        """Advances the prompt over these whole blocks, which the prefix cache must have."""
        prompt, size = job.prompt, self.cache.block_size
        start, end = rows.start // size, rows.stop // size
        if self.snapshots is not None:
            self.snapshots.restore(job, end)
        lower, has_split = self._lower(prompt), prompt.recipe.split is not None
        layer_pages = self._packing(prompt).pages(len(lower))
        seams = self._seams_by_block(prompt)[start:] if has_split else None

        def write(indexes: Sequence[int], pages: Tensor) -> None:
            self._write(prompt, start, lower, indexes, pages[:, :layer_pages])
            if seams is not None:
                stored = pages[:, layer_pages:].flatten(1)[:, : seams.shape[1]]
                seams[upload(indexes, seams.device)] = sent(stored, seams.device)

        load_all(self.prefix_cache, job.keys(start, end), write)
        if has_split:
            self._restore_upper(job, rows, deep_rows)
        prompt.done = rows.stop
        self._model(prompt).device.synchronize()

    def keep(self, job: PrefillJob, tokens: int) -> None:
        """Stores the whole blocks among the first `tokens`, or marks them as used."""
        prompt, size, store = job.prompt, self.cache.block_size, self.prefix_cache.store
        lower, upper = self._lower(prompt), self._upper(prompt)
        packing, has_seams = self._packing(prompt), prompt.recipe.split is not None

        def read_lower(indexes: Sequence[int]) -> Tensor:
            pages = self._read(prompt, lower, indexes)
            return torch.cat([pages, self._read_seams(prompt, indexes)], 1) if has_seams else pages

        # Snapshots and upper layers are useless without the lower layers. So they must not push
        # those out, and are stored first, to be evicted first.
        needed = job.keys(0, len(job.digests))
        if self.snapshots is not None:
            self.snapshots.keep(job, needed)
        deep_keys = job.keys(0, prompt.deep // size, deep=True)
        read_upper = partial(self._read, prompt, upper)
        store(deep_keys, packing.pages(len(upper)), job.owner, read_upper, needed).result()
        pages = self.stored_pages(prompt.recipe)
        store(needed[: tokens // size], pages, job.owner, read_lower).result()

    def stored_pages(self, recipe: Recipe) -> int:
        """Counts the pages that a tier holds of one block of the recipe's form."""
        model = self.prefiller.models[recipe.precision]
        layers = model.spec.planes_below(recipe.split or model.spec.layers)
        seams = seam_pages(model.spec, compression=model.device.cache_compression)
        packed = Int8Packing(self.cache, recipe.cache == "int8").pages(layers)
        return packed + (0 if recipe.split is None else seams)

    def _restore_upper(self, job: PrefillJob, rows: range, deep_rows: range) -> None:
        """Loads the deep rows, and fills those that are neither deep nor about to be deepened."""
        prompt, size = job.prompt, self.cache.block_size
        start = deep_rows.start // size
        keys = job.keys(start, deep_rows.stop // size, deep=True)
        load_all(self.prefix_cache, keys, partial(self._write, prompt, start, self._upper(prompt)))
        prompt.deep += len(deep_rows)
        if filled := range(max(rows.start, prompt.deep, job.deep_tokens or 0), rows.stop):
            self.prefiller.fill(prompt, filled)

    def _read(self, prompt: Prompt, layers: range, indexes: Sequence[int]) -> Tensor:
        pages = self.cache.read([prompt.blocks[index] for index in indexes], layers)
        return self._packing(prompt).pack(pages)

    def _write(
        self, prompt: Prompt, start: int, layers: range, indexes: Sequence[int], pages: Tensor
    ) -> None:
        blocks = [prompt.blocks[start + index] for index in indexes]
        self.cache.write(blocks, layers, self._packing(prompt).unpack(pages, len(layers)))

    def _read_seams(self, prompt: Prompt, indexes: Sequence[int]) -> Tensor:
        """Returns the seams of these whole blocks, padded to [blocks, pages, page_words]."""
        seams = self._seams_by_block(prompt)
        words = seams.index_select(0, upload(indexes, seams.device))
        page_words = self.cache.page_bytes // torch.int64.itemsize
        return pad(words, (0, -words.shape[1] % page_words)).view(len(indexes), -1, page_words)

    def _seams_by_block(self, prompt: Prompt) -> Tensor:
        """Returns a view of the whole blocks' seams, as [blocks, words]."""
        seams, size = self.prefiller.seams_of(prompt), self.cache.block_size
        whole = len(seams) // size
        return seams[: whole * size].view(whole, size * seams.shape[1]).view(torch.int64)

    def _model(self, prompt: Prompt) -> Model:
        return self.prefiller.models[prompt.recipe.precision]

    def _packing(self, prompt: Prompt) -> Int8Packing:
        return Int8Packing(self.cache, prompt.recipe.cache == "int8")

    def _lower(self, prompt: Prompt) -> range:
        spec = self._model(prompt).spec
        return range(spec.planes_below(prompt.recipe.split or spec.layers))

    def _upper(self, prompt: Prompt) -> range:
        return range(len(self._lower(prompt)), len(self.cache.layers))
