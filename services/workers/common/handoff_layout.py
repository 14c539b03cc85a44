"""Says which pages of a prompt are handed off, where they land, and what decode has left to run.

Both workers ask a layout and never the recipe, so their common path is the same for every recipe.
`layouts.py` chooses the layout, and has the ones that depart from this.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.bands import Band
from shoal.services.engine.cache import page_ids
from shoal.services.engine.model import Model
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.kv_cache.transfer.parts import BlockParts
from shoal.services.recipes.prompt import PrefillOutcome
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.wire import to_span


@dataclass(frozen=True)
class HandoffLayout:
    """The usual layout of one prompt: every layer has a page in every block of one block table."""

    # Blocks can be shared, and steps replayed from graphs, only where all layers use one table.
    has_one_table: ClassVar[bool] = True

    model: Model  # the part that this rank has
    head_shards: HeadShards
    recipe: Recipe
    tokens: Sequence[int]  # the prompt
    keep: Sequence[range]  # rows that the request needs in every layer
    decode_start: int  # the position from which the decode worker computes
    opening_rows: int  # the first rows of the prompt, where it computes those too
    private_blocks: int  # leading blocks that it may write to, and so cannot share
    answer_model: str  # the model that takes over at the last prompt token; empty if none does

    @cached_property
    def parts(self) -> BlockParts:
        spec, device = self.model.spec, self.model.device
        number_bytes, ranks = device.dtype.itemsize, device.group.size
        return BlockParts.of(
            self.recipe, spec, number_bytes, self.head_shards, ranks, device.cache_compression
        )

    # The prefill worker's side.

    def lacks_upper(self, first_layer: int) -> bool:
        """Whether blocks that are announced from this layer up come without their upper layers."""
        return False

    def blocks_to_resend(self, rewritten: set[int], unsent: Collection[int]) -> list[int]:
        """Returns the blocks whose upper layers must be announced by themselves after repair."""
        return sorted(rewritten.difference(unsent))

    def summary(self, outcome: PrefillOutcome) -> pb.Announcement:
        """Returns what the last announcement says of the rows that ran no upper layer."""
        report = Report(filled_tokens=outcome.shallow)
        return pb.Announcement(summary=report, filled=map(to_span, outcome.left))

    # The decode worker's side. `held` is the list of blocks that it has allocated.

    def blocks_needed(self, tokens: int) -> int:
        """Returns the blocks to allocate for a prompt and answer of so many tokens together."""
        return blocks_for(tokens, self.model.cache.block_size) - self._saved_blocks

    def capacity(self, blocks: int) -> int:
        """Returns the tokens that fit in so many allocated blocks."""
        return (blocks + self._saved_blocks) * self.model.cache.block_size

    def bands(self, held: Sequence[int], report: Report) -> list[Band]:
        """Returns a block table for each band of layers, or none if all layers use `held`."""
        return []

    def page_ids(self, held: Sequence[int], indexes: Sequence[int], pages: range) -> list[int]:
        """Returns where these blocks of the prompt land in the pool, layer by layer."""
        return page_ids([held[index] for index in indexes], pages, self.model.cache.blocks)

    def state_blocks(self, held: Sequence[int], count: int) -> Sequence[int]:
        """Returns the blocks in which recurrent state arrives. The answer uses them afterwards."""
        return held[blocks_for(len(self.tokens), self.model.cache.block_size) :][:count]

    @property
    def answer_model_start(self) -> int:
        """The first position that is run by the model which writes the answer."""
        return len(self.tokens) - 1 if self.answer_model else 0

    def shareable_tokens(self, computed: int) -> int:
        """Returns how many of the computed tokens another prompt could use as its prefix."""
        return min(computed, self.answer_model_start) if self.answer_model else computed

    @property
    def _saved_blocks(self) -> int:
        return 0
