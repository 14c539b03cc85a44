"""The decode worker's account of one handoff: which blocks to read, and which to share."""

from collections.abc import Sequence

from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.holds import Hold, Need
from shoal.services.scheduler.keys import Key
from shoal.services.scheduler.shelf import Owner

PRIVATE = ""
"""The form of a block that depends on what follows it."""


def need_for(blocks: int, recipe: Recipe, digests: Sequence[bytes], skipped: int = 0) -> Need:
    """For a table of so many blocks. `digests` are of those that may be reused."""
    if recipe.split is None:
        return Need(blocks - skipped, [(recipe.form, digest) for digest in digests], {}, skipped)
    return Need(blocks - skipped, (), hopes_for(recipe, digests, skipped), skipped)


def hopes_for(recipe: Recipe, digests: Sequence[bytes], skipped: int = 0) -> dict[Key, int]:
    forms, places = (recipe.deep_form, recipe.form), range(skipped, len(digests))
    return {(form, digests[index]): index for form in forms for index in places}


class Intake:
    def __init__(self, hold: Hold, digests: Sequence[bytes]) -> None:
        self.hold = hold
        self._digests = digests
        self._unmodified: dict[int, Key] = {}

    def announced(self, index: int, form: str, first_layer: int) -> int | None:
        """The layer from which to read the block, or None if we have it or can do without."""
        if index < self.hold.skipped:
            return None
        self._unmodified.pop(index, None)
        if form != PRIVATE and index < len(self._digests):
            key = form, self._digests[index]
            if self.hold.borrow(index, key):
                return None
            self._unmodified[index] = key
        return 0 if self.hold.make_private(index) else first_layer

    def confirmed(self, owner: Owner) -> None:
        """Only now is what was read known to be good, so only now may others have it."""
        for index, key in self._unmodified.items():
            self.hold.prefer_cached(index, key)  # another request's handoff may have brought it
        self.hold.settle()
        for index, key in self._unmodified.items():
            self.hold.publish(index, key, owner)
