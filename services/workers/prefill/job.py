"""A request as a prefill worker's steps see it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.prompt import Prompt


@dataclass(eq=False)
class PrefillJob:
    prompt: Prompt
    digests: Sequence[bytes]
    owner: Owner
    # Exactly so many rows are to be deep. None takes as many as the store has.
    deep_tokens: int | None
    arrived_s: float = 0.0
    only_deepens: bool = False
    started_s: float | None = None
    announced: int = 0  # blocks
    cached_tokens: int = 0
    hot_tokens: int = 0  # set at the end: a prefix that is worth deepening

    @property
    def owed_deep(self) -> int:
        """Rows that could be deepened now, and have to be."""
        return min(self.deep_tokens or 0, self.prompt.done) - self.prompt.deep

    def keys(self, start: int, end: int, deep: bool = False) -> list[Key]:
        form = self.prompt.recipe.deep_form if deep else self.prompt.recipe.form
        return [(form, digest) for digest in self.digests[start:end]]
