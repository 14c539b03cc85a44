"""The rule of checked decoding: which filled rows to repair before a token is released.

A row of the answer is run against the cache as it is. If it attends sharply to a filled row, its
token is held back, the rows around that one are repaired from their seams, and it is run again.
The rule reads only tokens and attention, so load, batching and drafts do not change what it does,
and replaying an answer makes the same repairs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.services.recipes.recipe import Recipe

CHECKED_ROWS = 8  # of a known answer, in one step; those after a repair have to be run again

_BEHIND, _AHEAD = 2, 14  # rows repaired around one that is attended to; an answer copies onward
_FIRST_ALLOWANCE = 64  # rows, beyond what the answer's tokens have earned
# A token this likely is seldom changed by a repair, so it takes so many times the threshold.
_CONFIDENT, _CONFIDENT_FACTOR = 0.9, 10
# A repair costs a pass over the weights, and its rows cost little. So once one is due it also takes
# the places that have only this share of the threshold, which later tokens would stop for.
FAINT_SHARE = 1 / 4
_PLACES = 16  # at most


@dataclass(frozen=True)
class Attended:
    """What one row attends to, down to `FAINT_SHARE` of the threshold."""

    weights: Sequence[tuple[int, float]]  # with their positions, the heaviest first
    top_probability: float  # of the likeliest next token


@dataclass(frozen=True)
class Repair:
    """Filled rows of one sequence, to be run through the layers from `split` up."""

    split: int
    positions: Sequence[int]
    blocks: Sequence[int]
    copies: Sequence[tuple[int, int]] = ()  # shared blocks to copy first, from and to


def filled_flags(tokens: int, spans: Iterable[range]) -> bytearray:
    """Returns a byte for each row, which is 1 if the row lies in one of the spans."""
    flags = bytearray(tokens)
    for span in spans:
        flags[span.start : span.stop] = b"\1" * len(span)
    return flags


class Checker:
    """Decides one answer's repairs."""

    def __init__(self, recipe: Recipe, filled: bytearray) -> None:
        """`filled` has a flag for each row of the prompt. Repairs clear them in place."""
        assert recipe.split is not None
        self.split = recipe.split
        self.threshold = recipe.check_threshold
        self.first_checked = len(filled) - 1  # the row that makes the answer's first token
        self._filled = filled
        self._rows_per_token = recipe.decode_repair
        self._left = filled.count(1)
        self._repaired = 0

    @property
    def has_filled_rows(self) -> bool:
        return self._left > 0

    def take_repair(self, position: int, attended: Attended) -> list[int]:
        """Returns the rows to repair before this row's token stands, and counts them as done."""
        filled, earned = self._filled, self._rows_per_token * (position + 1 - self.first_checked)
        allowance = _FIRST_ALLOWANCE + earned - self._repaired
        needed = self.threshold * (
            _CONFIDENT_FACTOR if attended.top_probability > _CONFIDENT else 1
        )
        rows: list[int] = []
        places = 0
        for place, weight in attended.weights:
            # Attending to the last true row before filled ones shows that they are next.
            if 1 not in filled[place : place + 2]:
                continue
            near = range(max(place - _BEHIND, 0), min(place + _AHEAD, len(filled)))
            wanted = [row for row in near if filled[row]]
            is_due = bool(rows) or weight > needed
            if not is_due or places == _PLACES or len(rows) + len(wanted) > allowance:
                break
            filled[near.start : near.stop] = bytes(len(near))
            rows += wanted
            places += 1
        self._left -= len(rows)
        self._repaired += len(rows)
        return sorted(rows)
