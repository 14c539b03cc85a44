"""Says what a handoff moves of each block under a recipe, and where that lies on both workers.

A cache has a page for each layer of a block, and after those it may have spare ones. Seams travel
in them, and a prefill worker packs an 8-bit cache into them, or sorts heads into shards. Recurrent
state travels in further blocks, after the prompt's.
"""

from dataclasses import dataclass

from shoal.services.engine.spec import ModelSpec
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.recipes.int8_cache import packed_pages
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.seams import seam_pages


@dataclass(frozen=True)
class BlockPart:
    """Pages of a block that are always sent together."""

    pages: range  # as attention and repair read them, on either worker
    sent: range  # on the prefill worker; other than `pages` where they are packed
    is_int8: bool

    @property
    def is_packed(self) -> bool:
        return self.sent != self.pages


@dataclass(frozen=True)
class BlockParts:
    """A block's parts. Repair changes the upper layers while the lower ones are being read."""

    lower: BlockPart
    upper: BlockPart
    seams: BlockPart

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        spec: ModelSpec,
        number_bytes: int,
        head_shards: HeadShards,
        ranks: int = 1,
        compression: int = 1,
    ) -> "BlockParts":
        """Lays out a recipe's blocks. `spec` is one rank's part of the model, among `ranks`."""
        is_int8 = recipe.cache == "int8"
        split, top = spec.planes_below(recipe.split or spec.layers), spec.planes
        seams = range(
            top, top + (seam_pages(spec, ranks, compression) if recipe.decode_repair else 0)
        )
        parts, free = [], seams.stop
        # Seams stay in full precision, since a repair is to be better than the fill.
        for pages, in_8_bits in (
            (range(split), is_int8),
            (range(split, top), is_int8),
            (seams, False),
        ):
            count = packed_pages(len(pages), spec.head_dim, number_bytes)
            spare = range(free, free + (count if in_8_bits else len(pages)))
            sent = spare if in_8_bits or head_shards.in_prefill_page > 1 else pages
            parts.append(BlockPart(pages, sent, in_8_bits))
            free = spare.stop
        return cls(*parts)

    def between(self, first_layer: int, has_upper: bool) -> list[BlockPart]:
        """Returns the parts to send of a block that is announced from this layer up."""
        lower = [] if first_layer else [self.lower, self.seams]
        return [part for part in (*lower, *[self.upper] * has_upper) if part.pages]
