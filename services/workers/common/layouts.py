"""Chooses a prompt's `HandoffLayout`. The workers know of the research recipes only through this.

thin      Prefill runs no upper layer, so decode computes the first rows and the tail.
dropping  Upper layers have no cache for most of the prompt, so it folds into fewer blocks.
visual    It drops image tokens only, and keeps all text.
narrow    Under OverFill a narrower model writes the answer, whose cache is then not shared.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.bands import Band, Fold
from shoal.services.engine.model import Model
from shoal.services.recipes.prompt import PrefillOutcome
from shoal.services.recipes.recipe import FIRST_ROWS, Recipe
from shoal.services.recipes.repair import RUN
from shoal.services.workers.common.handoff_layout import HandoffLayout
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.wire import to_span


def layout_for(
    setup: WorkerSetup,
    model: Model,
    recipe: Recipe,
    tokens: Sequence[int],
    keep: Sequence[range] = (),
) -> HandoffLayout:
    """Returns the layout of this prompt under this recipe. Both workers arrive at the same one."""
    kind = DroppingLayout if recipe.drops else HandoffLayout
    return (ImagePruningLayout if recipe.prunes_images else kind)(
        model,
        setup.head_shards,
        recipe,
        tokens,
        keep,
        decode_start=recipe.decode_start(len(tokens)),
        opening_rows=recipe.opening_rows(len(tokens)),
        private_blocks=int(recipe.is_thin),
        answer_model=setup.decode_model.name if setup.decode_model else "",
    )


class DroppingLayout(HandoffLayout):
    """The upper layers hold only the kept rows, and lend their other pages to the lower layers."""

    has_one_table = False

    def lacks_upper(self, first_layer: int) -> bool:
        return first_layer == 0

    def blocks_to_resend(self, rewritten: set[int], unsent: Collection[int]) -> list[int]:
        return sorted(rewritten)

    def summary(self, outcome: PrefillOutcome) -> pb.Announcement:
        report = Report(dropped_tokens=outcome.shallow, dropped=map(to_span, outcome.left))
        return pb.Announcement(summary=report)

    def bands(self, held: Sequence[int], report: Report) -> list[Band]:
        pool_blocks = self.model.cache.blocks
        return self._fold.bands(held, pool_blocks, report.dropped_tokens, self.opening_rows)

    def page_ids(self, held: Sequence[int], indexes: Sequence[int], pages: range) -> list[int]:
        bands, pool_blocks = self.bands(held, Report()), self.model.cache.blocks
        tables = {layer: band.blocks for band in bands for layer in band.layers}
        return [page * pool_blocks + tables[page][index] for page in pages for index in indexes]

    @property
    def _saved_blocks(self) -> int:
        return self._fold.lower_blocks - self._fold.blocks

    @cached_property
    def _fold(self) -> Fold:
        recipe, length, model = self.recipe, len(self.tokens), self.model
        assert recipe.split is not None
        chosen = 0 if recipe.is_thin else recipe.repair_rows(length) + RUN + self._protected_rows()
        most_kept = FIRST_ROWS + chosen + recipe.tail
        return Fold.of(model.spec.layers, recipe.split, length, most_kept, model.cache.block_size)

    def _protected_rows(self) -> int:
        return sum(map(len, self.keep))


class ImagePruningLayout(DroppingLayout):
    """Only image tokens are dropped, so the upper layers need room for all the text."""

    def _protected_rows(self) -> int:
        vocabulary = self.model.spec.vocabulary  # ids from here on stand for image tokens
        return super()._protected_rows() + sum(token < vocabulary for token in self.tokens)
