"""Moves a prompt's blocks between the prefill worker's working cache and its store.

What the store holds of one block, in pages:

    a recipe with no split   every layer
    shallow                  the lower layers, then the seams
    deepened                 the upper layers, beside the shallow entry

Fill, repair and tail are never stored. With an 8-bit cache the layers are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.upload import sent, upload
from shoal.services.engine.cache import PagedCache
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.int8_cache import Int8Packing
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.seams import seam_pages
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.snapshots import Snapshots


@dataclass(frozen=True)
class PromptCache:
    """Used from the step thread only."""

    prefiller: Prefiller
    cache: PagedCache
    store: PageStore
    snapshots: Snapshots | None = None  # on a model with recurrent layers

    def restore(self, job: PrefillJob, rows: range, deep_rows: range) -> None:
        """Advances the prompt over these whole blocks, which the store must have."""
        prompt, size = job.prompt, self.cache.block_size
        start, end = rows.start // size, rows.stop // size
        if self.snapshots is not None:
            self.snapshots.restore(job, end)
        lower, packing = self._lower(prompt), self.packing(prompt)
        stored_pages = packing.pages(len(lower))
        for places, pages in self.store.load(job.keys(start, end)):
            indexes = [start + place for place in places]
            unpacked = packing.unpack(pages[:, :stored_pages], len(lower))
            self.cache.write([prompt.blocks[index] for index in indexes], lower, unpacked)
            if prompt.recipe.split is not None:
                seams = self._seams(prompt)
                stored = pages[:, stored_pages:].flatten(1)[:, : seams.shape[1]]
                seams[upload(indexes, seams.device)] = sent(stored, seams.device)
        if prompt.recipe.split is not None:
            self._restore_upper(job, rows, deep_rows)
        prompt.done = rows.stop
        self.prefiller.models[prompt.recipe.precision].device.synchronize()

    def keep(self, job: PrefillJob, tokens: int) -> None:
        """Stores the blocks of the first `tokens`, or marks them as used."""
        prompt, size = job.prompt, self.cache.block_size
        lower, upper = self._lower(prompt), self._upper(prompt)
        packing, has_seams = self.packing(prompt), prompt.recipe.split is not None

        def fetch_upper(indexes: Sequence[int]) -> Tensor:
            return self.packed(prompt, indexes, upper)

        def fetch_lower(indexes: Sequence[int]) -> Tensor:
            pages = self.packed(prompt, indexes, lower)
            return torch.cat([pages, self.seam_pages(prompt, indexes)], 1) if has_seams else pages

        # Upper layers must not push out the lower ones that they need. They are marked as used
        # first, so that they are also evicted first.
        with self.store.using(job.keys(0, len(job.digests))):
            if self.snapshots is not None:
                self.snapshots.keep(job)
            deep = job.keys(0, prompt.deep // size, deep=True)
            self.store.keep(deep, packing.pages(len(upper)), job.owner, fetch_upper)
        shallow = job.keys(0, tokens // size)
        count = packing.pages(len(lower)) + has_seams * self._seam_count(prompt)
        self.store.keep(shallow, count, job.owner, fetch_lower)

    def packing(self, prompt: Prompt) -> Int8Packing:
        return Int8Packing(self.cache, prompt.recipe.cache == "int8")

    def packed(self, prompt: Prompt, indexes: Sequence[int], layers: range) -> Tensor:
        pages = self.cache.read([prompt.blocks[index] for index in indexes], layers)
        return self.packing(prompt).pack(pages)

    def seam_pages(self, prompt: Prompt, indexes: Sequence[int]) -> Tensor:
        """[blocks, pages, page_words]. The last block's may run past the prompt."""
        seams, size = self.prefiller.seams_of(prompt), self.cache.block_size
        rows = upload(indexes, seams.device)[:, None] * size + torch.arange(
            size, device=seams.device
        )
        words = seams[rows.clamp_max_(len(seams) - 1)].flatten(1).view(torch.int64)
        page_words = self.cache.page_bytes // torch.int64.itemsize
        return pad(words, (0, -words.shape[1] % page_words)).view(len(indexes), -1, page_words)

    def _restore_upper(self, job: PrefillJob, rows: range, deep_rows: range) -> None:
        """Fills the rows that are not deep, and are not about to be deepened."""
        prompt, size = job.prompt, self.cache.block_size
        start, upper = deep_rows.start // size, self._upper(prompt)
        for places, pages in self.store.load(job.keys(start, deep_rows.stop // size, deep=True)):
            blocks = [prompt.blocks[start + place] for place in places]
            self.cache.write(blocks, upper, self.packing(prompt).unpack(pages, len(upper)))
        prompt.deep += len(deep_rows)
        if filled := range(max(rows.start, prompt.deep, job.deep_tokens or 0), rows.stop):
            self.prefiller.fill(prompt, filled)

    def _seam_count(self, prompt: Prompt) -> int:
        return seam_pages(self.prefiller.models[prompt.recipe.precision].spec)

    def _lower(self, prompt: Prompt) -> range:
        spec = self.prefiller.models[prompt.recipe.precision].spec
        return range(spec.planes_below(prompt.recipe.split or spec.layers))

    def _upper(self, prompt: Prompt) -> range:
        return range(len(self._lower(prompt)), len(self.cache.layers))

    def _seams(self, prompt: Prompt) -> Tensor:
        """A view of the whole blocks' seams: [blocks, words]."""
        seams, size = self.prefiller.seams_of(prompt), self.cache.block_size
        whole = len(seams) // size
        return seams[: whole * size].view(whole, size * seams.shape[1]).view(torch.int64)
