"""Moves a prompt's blocks between the prefill worker's working cache and its store.

What the store holds of one block, in pages:

    a recipe with no split   every layer
    shallow                  the lower layers, then the seams
    deepened                 the upper layers, beside the shallow entry

Fill, repair and tail are never stored. With an 8-bit cache the layers are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.upload import sent, upload
from shoal.services.engine.cache import PagedCache
from shoal.services.kv_cache.keys import Key, reusable_blocks, stretch_blocks
from shoal.services.kv_cache.store import Store
from shoal.services.kv_cache.transfer.parts import seam_pages
from shoal.services.recipes.int8_cache import Packing
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.snapshots import Snapshots


@dataclass(frozen=True)
class PromptCache:
    """Used from the step thread only."""

    prefiller: Prefiller
    cache: PagedCache
    store: Store
    snapshots: Snapshots | None = None  # on a model with recurrent layers

    def wanted(self, job: PrefillJob, most_blocks: int) -> list[Key]:
        """The keys of the next blocks that a hit could supply."""
        prompt, size = job.prompt, self.cache.block_size
        start = prompt.done // size
        body = (prompt.done + prompt.remaining) // size
        reusable = reusable_blocks(len(prompt.tokens), size)
        return job.keys(start, min(body, reusable, len(prompt.blocks), start + most_blocks))

    def restore(self, job: PrefillJob, most_blocks: int) -> bool:
        """Advances the prompt over its next blocks, if the store has them."""
        prompt, size = job.prompt, self.cache.block_size
        if not (keys := self._hits(job, most_blocks)):
            return False
        start = prompt.done // size
        end = start + len(keys)
        lower, packing = self._lower(prompt), self.packing(prompt)
        stored_pages = packing.pages(len(lower))
        for places, pages in self.store.load(keys):
            indexes = [start + place for place in places]
            unpacked = packing.unpack(pages[:, :stored_pages], len(lower))
            self.cache.write([prompt.blocks[index] for index in indexes], lower, unpacked)
            if prompt.recipe.split is not None:
                seams = self._seams(prompt)
                stored = pages[:, stored_pages:].flatten(1)[:, : seams.shape[1]]
                seams[upload(indexes, seams.device)] = sent(stored, seams.device)
        for key in () if job.only_deepens else keys:
            if entry := self.store.entry(key):
                entry.hits += 1
        if prompt.recipe.split is not None:
            self._restore_upper(job, start, end)
        job.cached_tokens += end * size - prompt.done
        prompt.done = end * size
        self.prefiller.models[prompt.recipe.precision].device.synchronize()
        return True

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

    def packing(self, prompt: Prompt) -> Packing:
        return Packing(self.cache, prompt.recipe.cache == "int8")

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

    def hot_tokens(self, job: PrefillJob, least_hits: int) -> int:
        entries = map(self.store.entry, job.keys(0, job.prompt.done // self.cache.block_size))
        hot = takewhile(lambda entry: entry is not None and entry.hits >= least_hits, entries)
        return sum(self.cache.block_size for _ in hot)

    def holds_deep(self, job: PrefillJob) -> bool:
        keys = job.keys(0, job.prompt.deep // self.cache.block_size, deep=True)
        return self.store.leading(keys) == len(keys)

    def _hits(self, job: PrefillJob, most_blocks: int) -> list[Key]:
        """With recurrent layers they end at a snapshot, which the prompt is given here."""
        if not self.store.leading(self.wanted(job, 1)):
            return []
        group = stretch_blocks(job.prompt.recipe, self.cache.block_size)
        keys = self.wanted(job, len(job.digests) if self.snapshots else max(most_blocks, group))
        keys = keys[: self.store.leading(keys) // group * group]
        if self.snapshots is None:
            return keys
        start = job.prompt.done // self.cache.block_size
        return keys[: self.snapshots.restore(job, start, len(keys), most_blocks)]

    def _restore_upper(self, job: PrefillJob, start: int, end: int) -> None:
        prompt, size = job.prompt, self.cache.block_size
        if prompt.deep == start * size:  # deep rows must have no filled ones before them
            most = end if job.deep_tokens is None else min(end, job.deep_tokens // size)
            keys = job.keys(start, most, deep=True)
            for places, pages in self.store.load(keys[: self.store.leading(keys)]):
                blocks = [prompt.blocks[start + place] for place in places]
                upper = self._upper(prompt)
                self.cache.write(blocks, upper, self.packing(prompt).unpack(pages, len(upper)))
                prompt.deep += len(places) * size
        if rows := range(max(start * size, prompt.deep, job.deep_tokens or 0), end * size):
            self.prefiller.fill(prompt, rows)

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
