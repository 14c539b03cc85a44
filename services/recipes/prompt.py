"""A prompt on its way through prefill, and what became of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.state import Memories, RecurrentState
from shoal.services.recipes.recipe import SPARSE_GRID, Recipe

PROBE_ROWS = {"probe": 32, "lower": 64, "debiased": 32, "random": 1, "sharp": 1, "spread": 1}


@dataclass(eq=False)
class Prompt:
    tokens: Sequence[int]
    blocks: Sequence[int]
    recipe: Recipe
    keep: Sequence[range] = ()  # rows that pruning must not drop
    done: int = 0  # tokens with a cache in every layer that is to have one, be it filled
    deep: int = 0  # of those, the leading ones whose upper layers were computed
    seams: Tensor | None = None  # [tokens, hidden], as far as `done`
    key_means: dict[int, Tensor] = field(default_factory=dict)  # by layer, for sparse attention
    state: RecurrentState = field(
        default_factory=RecurrentState
    )  # of the layers below the split, as of `done`
    pictures: PromptImages = field(default_factory=PromptImages)

    def __post_init__(self) -> None:
        self.state.marks[len(self.tokens) - 1] = {}

    @property
    def final_memories(self) -> Memories:
        """Once it is finished, every recurrent layer's from before the last token."""
        return self.state.marks[len(self.tokens) - 1]

    @property
    def remaining(self) -> int:
        """Tokens to advance before the prompt can be finished."""
        recipe, length = self.recipe, len(self.tokens)
        if recipe.is_thin:
            return self.computed_at_end - self.done
        held_back = 0 if recipe.split is None else min(PROBE_ROWS[recipe.choose], recipe.tail)
        return max(length - held_back, 0) - self.done

    @property
    def computed_at_end(self) -> int:
        """The tokens that are not left to the decode worker."""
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
        """About so many tokens to advance, but none that would split a sparse stretch."""
        tokens = min(tokens, self.remaining)
        if tokens and self.done + tokens < self.sparse_tokens:
            return max(tokens - tokens % SPARSE_GRID, SPARSE_GRID)
        return tokens


@dataclass(frozen=True)
class PrefillOutcome:
    left: Sequence[range] = ()  # rows that ran no upper layer: filled, or else dropped
    repaired: int = 0  # tokens before the tail that did
    rewritten: Sequence[int] = ()  # upper slots that have changed since they were advanced

    @property
    def shallow(self) -> int:
        return sum(map(len, self.left))


def gaps(among: range, rows: Iterable[int]) -> list[range]:
    """What is left of a range without these rows, which are in it and in order."""
    found, start = [], among.start
    for row in (*rows, among.stop):
        if row > start:
            found.append(range(start, row))
        start = row + 1
    return found
