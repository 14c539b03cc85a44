"""Tells the decode worker which blocks are ready, and lays out what is sent with them."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.kernels.interface import SequenceSlice
from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report, TokenSpan
from shoal.services.engine.state import packed_state
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import PRIVATE
from shoal.services.kv_cache.store import batches
from shoal.services.kv_cache.transfer.head_shards import HeadShards, Wrapping
from shoal.services.kv_cache.transfer.parts import BlockParts
from shoal.services.recipes.prompt import PrefillOutcome, Prompt
from shoal.services.recipes.seams import write_seams
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.job import PrefillJob


@dataclass(frozen=True)
class Announcer:
    """Used from the step thread only."""

    cached: PromptCache
    cells: HeadShards

    def so_far(self, job: PrefillJob) -> pb.Announcement | None:
        prompt, recipe, size = job.prompt, job.prompt.recipe, self.cached.cache.block_size
        deep = prompt.deep // size
        waits = prompt.deep < (job.deep_tokens or 0)
        start, whole = job.announced, deep if waits else prompt.done // size
        if whole <= start:
            return None
        job.announced = whole
        # The decode worker writes the first rows of a thin prompt.
        shared = max(start, deep, int(recipe.is_thin))
        extents = [
            self._extent(prompt, range(start, deep), recipe.deep_form),
            self._extent(prompt, range(max(start, deep), shared), PRIVATE),
            self._extent(prompt, range(shared, whole), recipe.form),
        ]
        return self._announcement(prompt, extents)

    def last(self, job: PrefillJob, outcome: PrefillOutcome) -> pb.Announcement:
        prompt, recipe, size = job.prompt, job.prompt.recipe, self.cached.cache.block_size
        rest = range(job.announced, blocks_for(prompt.computed_at_end, size))
        # A repaired block was announced with its fill, perhaps even read while being repaired.
        # Announcing its upper layers again replaces whatever the reader got.
        changed = {slot // size for slot in outcome.rewritten}
        again = sorted(changed if recipe.drops else changed.difference(rest))
        extents = [
            self._extent(prompt, rest, PRIVATE),
            self._extent(prompt, again, PRIVATE, recipe.split or 0),
        ]
        announcement = self._announcement(prompt, extents)
        if prompt.final_memories:
            announcement.state_blocks.extend(self._state_blocks(prompt))
        left = [TokenSpan(start=span.start, end=span.stop) for span in outcome.left]
        summary = Report(deepened_tokens=prompt.deep, repaired_tokens=outcome.repaired)
        if recipe.drops:
            summary.MergeFrom(Report(dropped_tokens=outcome.shallow, dropped=left))
        else:
            summary.filled_tokens = outcome.shallow
            announcement.filled.extend(left)
        announcement.summary.CopyFrom(summary)
        return announcement

    def _state_blocks(self, prompt: Prompt) -> Sequence[int]:
        """Those beyond the prompt's, into which this puts its recurrent state."""
        cache = self.cached.cache
        blocks = prompt.blocks[blocks_for(len(prompt.tokens), cache.block_size) :]
        planes = range(len(cache.layers))
        pages = packed_state(prompt.final_memories, len(blocks) * len(planes), cache.page_bytes)
        cache.write(blocks, planes, pages.view(len(blocks), len(planes), -1))
        self.cached.prefiller.models[prompt.recipe.precision].device.synchronize()
        return blocks

    def _announcement(self, prompt: Prompt, extents: Sequence[pb.Extent]) -> pb.Announcement:
        cached, model = self.cached, self.cached.prefiller.models[prompt.recipe.precision]
        size, ranks = model.device.dtype.itemsize, self.cells.prefill_ranks
        parts = BlockParts.of(prompt.recipe, model.spec, size, self.cells, ranks)
        for extent in extents:
            for part in parts.between(extent.first_layer, not extent.lacks_upper):
                if part is not parts.seams and not part.is_packed:
                    continue
                wrapping = Wrapping(cached.cache, part.is_int8, self.cells.in_prefill_page)
                for indexes in batches(extent.indexes, cached.cache.block_bytes):
                    if part is parts.seams:
                        self._lay_out_seams(prompt, indexes)
                    if part.is_packed:
                        blocks = [prompt.blocks[at] for at in indexes]
                        pages = wrapping.wrap(cached.cache.read(blocks, part.pages))
                        cached.cache.write(blocks, part.sent, pages)
                model.device.synchronize()
        return pb.Announcement(extents=extents, pool_blocks=cached.cache.blocks)

    def _lay_out_seams(self, prompt: Prompt, indexes: Sequence[int]) -> None:
        """The blocks must be consecutive in the table."""
        prefiller, size = self.cached.prefiller, self.cached.cache.block_size
        rows = range(indexes[0] * size, min((indexes[-1] + 1) * size, len(prompt.tokens)))
        seams = prefiller.seams_of(prompt)[rows.start : rows.stop]
        model = prefiller.models[prompt.recipe.precision]
        write_seams(model, SequenceSlice(rows, prompt.blocks), seams)

    def _extent(
        self, prompt: Prompt, indexes: Sequence[int], form: str, first_layer: int = 0
    ) -> pb.Extent:
        return pb.Extent(
            indexes=indexes,
            blocks=[prompt.blocks[index] for index in indexes],
            first_layer=first_layer,
            form=form,
            lacks_upper=prompt.recipe.drops and not first_layer,
        )
