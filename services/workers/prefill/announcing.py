"""Tells the decode worker which blocks are ready, and prepares the pages that it will read."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.kernels.interface import SequenceSlice
from shoal.proto import worker_pb2 as pb
from shoal.services.engine.state import packed_state
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import PRIVATE
from shoal.services.kv_cache.store import batches
from shoal.services.kv_cache.transfer.head_shards import PagePacker
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import PrefillOutcome, Prompt
from shoal.services.recipes.seams import write_seams
from shoal.services.workers.common.handoff_layout import HandoffLayout
from shoal.services.workers.common.layouts import layout_for
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.prefill.job import PrefillJob

_Extent = tuple[Sequence[int], str, int]
"""Indexes into a block table, with the form of those blocks and the first layer to announce."""


@dataclass(frozen=True)
class Announcer:
    """Makes a job's announcements, on the step thread. They hold once the device has caught up."""

    setup: WorkerSetup
    prefiller: Prefiller

    def progress(self, job: PrefillJob) -> pb.Announcement | None:
        """Announces the whole blocks that have become ready since the last call, if any have."""
        prompt, recipe, size = job.prompt, job.prompt.recipe, self.setup.block_size
        deep, is_deepening = prompt.deep // size, prompt.deep < (job.deep_tokens or 0)
        start, end = job.announced, deep if is_deepening else prompt.done // size
        if end <= start:
            return None
        job.announced, layout = end, self._layout(prompt)
        first_shared = max(start, deep, layout.private_blocks)
        extents = [
            (range(start, deep), recipe.deep_form, 0),
            (range(max(start, deep), first_shared), PRIVATE, 0),
            (range(first_shared, end), recipe.form, 0),
        ]
        return self._announce(prompt, layout, extents)

    def final(self, job: PrefillJob, outcome: PrefillOutcome) -> pb.Announcement:
        """Announces the rest of a finished prompt, its repairs, any state, and the summary."""
        prompt, layout, size = job.prompt, self._layout(job.prompt), self.setup.block_size
        unsent = range(job.announced, blocks_for(prompt.computed_at_end, size))
        # A repaired block was announced with its fill, perhaps even read while being repaired.
        # Announcing its upper layers again replaces whatever the reader got.
        resent = layout.blocks_to_resend({slot // size for slot in outcome.rewritten}, unsent)
        extents = [(unsent, PRIVATE, 0), (resent, PRIVATE, prompt.recipe.split or 0)]
        announcement = self._announce(prompt, layout, extents)
        if prompt.final_memories:
            announcement.state_blocks.extend(_write_state(prompt, layout))
        announcement.MergeFrom(layout.summary(outcome))
        summary = announcement.summary
        summary.deepened_tokens, summary.repaired_tokens = prompt.deep, outcome.repaired
        return announcement

    def _layout(self, prompt: Prompt) -> HandoffLayout:
        model = self.prefiller.models[prompt.recipe.precision]
        return layout_for(self.setup, model, prompt.recipe, prompt.tokens, prompt.keep)

    def _announce(
        self, prompt: Prompt, layout: HandoffLayout, extents: Sequence[_Extent]
    ) -> pb.Announcement:
        announcement = pb.Announcement(pool_blocks=layout.model.cache.blocks)
        for indexes, form, first_layer in extents:
            extent = announcement.extents.add(
                indexes=indexes,
                blocks=[prompt.blocks[index] for index in indexes],
                first_layer=first_layer,
                form=form,
                lacks_upper=layout.lacks_upper(first_layer),
            )
            self._prepare_pages(prompt, layout, extent)
        return announcement

    def _prepare_pages(self, prompt: Prompt, layout: HandoffLayout, extent: pb.Extent) -> None:
        """Writes the extent's seams and packed parts into its blocks' spare pages."""
        cache, parts = layout.model.cache, layout.parts
        for part in parts.between(extent.first_layer, not extent.lacks_upper):
            if part is not parts.seams and not part.is_packed:
                continue
            packer = PagePacker(cache, part.is_int8, layout.head_shards.in_prefill_page)
            for indexes in batches(extent.indexes, cache.block_bytes):
                if part is parts.seams:
                    self._write_seams(prompt, layout, indexes)
                if part.is_packed:
                    blocks = [prompt.blocks[index] for index in indexes]
                    cache.write(blocks, part.sent, packer.pack(cache.read(blocks, part.pages)))

    def _write_seams(self, prompt: Prompt, layout: HandoffLayout, indexes: Sequence[int]) -> None:
        """Writes the seams of these blocks, which must be consecutive in the table."""
        size = self.setup.block_size
        rows = range(indexes[0] * size, min((indexes[-1] + 1) * size, len(prompt.tokens)))
        seams = self.prefiller.seams_of(prompt)[rows.start : rows.stop]
        write_seams(layout.model, SequenceSlice(rows, prompt.blocks), seams)


def _write_state(prompt: Prompt, layout: HandoffLayout) -> Sequence[int]:
    """Writes the recurrent state into the blocks that follow the prompt's, and returns those."""
    cache = layout.model.cache
    blocks = layout.state_blocks(prompt.blocks, len(prompt.blocks))
    layers = range(len(cache.layers))
    pages = packed_state(prompt.final_memories, len(blocks) * len(layers), cache.page_bytes)
    cache.write(blocks, layers, pages.view(len(blocks), len(layers), -1))
    return blocks
