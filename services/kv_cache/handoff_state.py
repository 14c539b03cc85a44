"""Decides which of a handoff's blocks a decode worker reads, and which it shares afterwards."""

from collections.abc import Sequence

from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.recipe import Recipe

PRIVATE = ""
"""The form of a block that must not be shared, because it depends on what follows it."""


def need_for(
    blocks: int, recipe: Recipe, digests: Sequence[bytes], skipped: int = 0
) -> AllocationRequest:
    """Plans a table of so many blocks for a handoff. `digests` name those that may be reused.

    Without a split, cached blocks are hits at once. With one, the prefill worker may yet repair
    them, so they are only candidates.
    """
    if recipe.split is None:
        return AllocationRequest(
            blocks - skipped, [(recipe.form, digest) for digest in digests], {}, skipped
        )
    return AllocationRequest(blocks - skipped, (), hopes_for(recipe, digests, skipped), skipped)


def hopes_for(recipe: Recipe, digests: Sequence[bytes], skipped: int = 0) -> dict[Key, int]:
    """Returns the keys under which the prompt's blocks may be announced, with their indexes."""
    forms, indexes = (recipe.deep_form, recipe.form), range(skipped, len(digests))
    return {(form, digests[index]): index for form in forms for index in indexes}


class HandoffState:
    """Updates one request's block table as the prefill worker announces blocks."""

    def __init__(self, allocation: Allocation, digests: Sequence[bytes]) -> None:
        self.allocation = allocation
        self._digests = digests
        self._unmodified: dict[int, Key] = {}

    def announced(self, index: int, form: str, first_layer: int) -> int | None:
        """Returns the layer from which to read the block, or None if it need not be read."""
        if index < self.allocation.hits:
            return None
        self._unmodified.pop(index, None)
        if form != PRIVATE and index < len(self._digests):
            key = form, self._digests[index]
            if self.allocation.borrow(index, key):
                return None
            self._unmodified[index] = key
        return 0 if self.allocation.make_private(index) else first_layer

    def confirmed(self, owner: Owner) -> None:
        """Shares the unmodified blocks. Only now that the lease has held are they known good."""
        for index, key in self._unmodified.items():  # another handoff may have brought the same
            self.allocation.prefer_cached(index, key)
        self.allocation.settle()
        for index, key in self._unmodified.items():
            self.allocation.publish(index, key, owner)
