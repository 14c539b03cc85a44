"""Holds a prompt's progress through prefill, and the outcome."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shoal.services.engine.layers.lora import NO_ADAPTER
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.state import Memories, RecurrentState
from shoal.services.recipes.recipe import SPARSE_GRID, Recipe

# By `Recipe.choose`, the last rows that are held back to choose the repairs.
PROBE_ROWS = {"probe": 32, "lower": 64, "debiased": 32, "random": 1, "sharp": 1, "spread": 1}


@dataclass(eq=False)
class Prompt:
    """A prompt that is being prefilled, with its block table, recipe and progress."""

    tokens: Sequence[int]
    blocks: Sequence[int]
    recipe: Recipe
    keep: Sequence[range] = ()  # rows that pruning must not drop
    done: int = 0  # the tokens whose KV cache is written, whether computed or filled
    deep: int = 0  # of those, the leading ones whose upper layers were computed
    seams: Tensor | None = None  # [tokens, hidden], as far as `done`
    key_means: dict[int, Tensor] = field(default_factory=dict)  # by layer, for sparse attention
    state: RecurrentState = field(default_factory=RecurrentState)  # the lower layers', at `done`
    images: PromptImages = field(default_factory=PromptImages)
    adapter: int = NO_ADAPTER  # only under `exact`

    def __post_init__(self) -> None:
        self.state.marks[len(self.tokens) - 1] = {}

    @property
    def final_memories(self) -> Memories:
        """Each recurrent layer's state before the last token, once the prompt is finished."""
        return self.state.marks[len(self.tokens) - 1]

    @property
    def remaining(self) -> int:
        """The number of tokens to advance before the prompt can be finished."""
        recipe, length = self.recipe, len(self.tokens)
        if recipe.is_thin:
            return self.computed_at_end - self.done
        held_back = 0 if recipe.split is None else min(PROBE_ROWS[recipe.choose], recipe.tail)
        return max(length - held_back, 0) - self.done

    @property
    def computed_at_end(self) -> int:
        """The number of tokens that prefill computes. The decode worker computes the rest."""
        length = len(self.tokens)
        return self.recipe.decode_start(length) if self.recipe.is_thin else length

    def deep_tokens(self, block_size: int, requested: int | None) -> int | None:
        """Returns how many leading rows must be deepened, or None to take those that are cached.

        A prompt that is too short to be filled has its whole blocks deepened chunk by chunk, so
        that its last step is no longer than any other.
        """
        if not self.recipe.deepens:
            return 0
        if self.recipe.skips_layers(len(self.tokens)):
            return requested
        return (self.done + self.remaining) // block_size * block_size

    @property
    def sparse_tokens(self) -> int:
        return self.recipe.sparse_tokens(len(self.tokens))

    def chunk(self, tokens: int) -> int:
        """Returns a chunk size near `tokens` that does not end inside a sparse block."""
        tokens = min(tokens, self.remaining)
        if tokens and self.done + tokens < self.sparse_tokens:
            return max(tokens - tokens % SPARSE_GRID, SPARSE_GRID)
        return tokens


@dataclass(frozen=True)
class PrefillOutcome:
    """Which rows of a finished prompt ran the upper layers, and which did not."""

    left: Sequence[range] = ()  # rows that ran no upper layer: filled, or else dropped
    repaired: int = 0  # the number of rows before the tail that did run them
    rewritten: Sequence[int] = ()  # upper slots that have changed since they were advanced

    @property
    def shallow(self) -> int:
        """The number of rows that ran no upper layer."""
        return sum(map(len, self.left))


def gaps(span: range, rows: Iterable[int]) -> list[range]:
    """Returns the parts of `span` that remain without `rows`, which lie in it and ascend."""
    remaining, start = [], span.start
    for row in (*rows, span.stop):
        if row > start:
            remaining.append(range(start, row))
        start = row + 1
    return remaining
