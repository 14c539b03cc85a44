"""The decode worker's account of one handoff: which blocks to read, and which to share."""

from collections.abc import Sequence

from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.recipe import Recipe

PRIVATE = ""
"""The form of a block that depends on what follows it."""


def need_for(
    blocks: int, recipe: Recipe, digests: Sequence[bytes], skipped: int = 0
) -> AllocationRequest:
    """For a table of so many blocks. `digests` are of those that may be reused."""
    if recipe.split is None:
        return AllocationRequest(
            blocks - skipped, [(recipe.form, digest) for digest in digests], {}, skipped
        )
    return AllocationRequest(blocks - skipped, (), hopes_for(recipe, digests, skipped), skipped)


def hopes_for(recipe: Recipe, digests: Sequence[bytes], skipped: int = 0) -> dict[Key, int]:
    forms, places = (recipe.deep_form, recipe.form), range(skipped, len(digests))
    return {(form, digests[index]): index for form in forms for index in places}


class HandoffState:
    def __init__(self, allocation: Allocation, digests: Sequence[bytes]) -> None:
        self.allocation = allocation
        self._digests = digests
        self._unmodified: dict[int, Key] = {}

    def announced(self, index: int, form: str, first_layer: int) -> int | None:
        """The layer from which to read the block, or None if we have it or can do without."""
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
        """Only now is what was read known to be good, so only now may others have it."""
        for index, key in self._unmodified.items():
            self.allocation.prefer_cached(
                index, key
            )  # another request's handoff may have brought it
        self.allocation.settle()
        for index, key in self._unmodified.items():
            self.allocation.publish(index, key, owner)
