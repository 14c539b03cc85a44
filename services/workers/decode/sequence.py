"""Holds the decode core's state for one request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count

from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.recipes.checking import Checker


@dataclass(eq=False)
class DecodeSequence:
    """A request's tokens and progress. While its job is submitted, only the core changes it."""

    tokens: list[int]  # the prompt, then the answer so far
    blocks: Sequence[int]
    computed: int  # tokens whose keys and values are in the cache, and final
    max_length: int
    room: int  # tokens that the blocks can hold
    end_tokens: Collection[int] = ()
    tbt_target_s: float | None = None
    opening: int = 0  # first rows that a thin prefill has left to this worker
    narrow_from: int = 0  # under OverFill, the tokens before this are the full model's
    scores_prompt: bool = False
    can_run_ahead: bool = True  # False where no graph can run it, so the host must see each token
    drafter: Drafter | None = None  # None where no drafts are to be made
    checker: Checker | None = None  # None where no row can be repaired
    shared: Collection[int] = ()  # indexes into `blocks` of those that must not be written to
    repair: Sequence[int] = ()  # rows to repair before the next row is run again
    copies: Sequence[tuple[int, int]] = ()  # blocks to copy before that, from and to
    mended: int = 0  # rows repaired since the last token
    id: int = field(default_factory=count().__next__)

    @property
    def remaining(self) -> int:
        """The number of known tokens that have yet to be run. It is 1 while decoding."""
        return len(self.tokens) - self.computed

    @property
    def spare_tokens(self) -> int:
        """How many tokens may follow the next one before the answer or its blocks run out."""
        return min(self.max_length - 1, self.room) - len(self.tokens)

    def blocks_to_unshare(self, block_size: int) -> list[int]:
        """Returns the indexes of the shared blocks that must be copied before the repair."""
        return sorted({row // block_size for row in self.repair}.intersection(self.shared))
