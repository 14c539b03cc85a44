"""A request as a prefill worker's runner sees it, with its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.prefill.core import PrefillRequest


@dataclass(eq=False)
class PrefillJob:
    """A prompt in the step loop. The core sees only its `request`."""

    prompt: Prompt
    digests: Sequence[bytes]
    owner: Owner
    # Exactly so many rows are to be deep. None takes as many as are cached.
    deep_tokens: int | None
    arrived_s: float = 0.0
    only_deepens: bool = False
    announced: int = 0  # blocks
    hot_tokens: int = 0  # set at the end: a prefix that is worth deepening

    def request(self) -> PrefillRequest:
        """Describes the job to the core."""
        prompt = self.prompt
        return PrefillRequest(
            prompt.recipe,
            len(prompt.tokens),
            prompt.done + prompt.remaining,
            len(prompt.blocks),
            self.digests,
            self.deep_tokens,
            self.only_deepens,
        )

    def keys(self, start: int, end: int, deep: bool = False) -> list[Key]:
        """Returns the keys of these blocks, or with `deep` those of their upper layers."""
        form = self.prompt.recipe.deep_form if deep else self.prompt.recipe.form
        return [(form, digest) for digest in self.digests[start:end]]
