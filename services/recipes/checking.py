"""Decides which filled rows checked decoding repairs before it releases a token.

A row of the answer is run against the cache as it is. If it attends sharply to a filled row, its
token is held back, the rows around that one are repaired from their seams, and it is run again.
The rule reads only tokens and attention, so load, batching and drafts do not change what it does,
and replaying an answer makes the same repairs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.services.recipes.recipe import Recipe

CHECKED_ROWS = 8  # the most rows of a replay in one step; those after a repair run again

_ROWS_BEHIND, _ROWS_AHEAD = 2, 14  # repaired around a target; an answer copies onward
_INITIAL_BUDGET = 64  # the rows that may be repaired beyond the budget for each token
# A repair seldom changes a token this likely, so its threshold is multiplied by the factor.
_CONFIDENT, _CONFIDENT_FACTOR = 0.9, 10
# A repair costs a pass over the weights, and its rows cost little. So once one is due it also takes
# the targets that reach only this share of the threshold, which would stop later tokens.
FAINT_SHARE = 1 / 4
_MAX_TARGETS = 16  # the most attended positions that one repair covers


@dataclass(frozen=True)
class Attended:
    """The keys that one row attends to, down to `FAINT_SHARE` of the threshold."""

    weights: Sequence[tuple[int, float]]  # (position, weight), the heaviest first
    top_probability: float  # of the likeliest next token


@dataclass(frozen=True)
class Repair:
    """The filled rows of one sequence that are to run through the layers from `split` up."""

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
    """Decides the decode repairs for one answer."""

    def __init__(self, recipe: Recipe, filled: bytearray) -> None:
        """`filled` has a flag for each row of the prompt. Repairs clear them in place."""
        assert recipe.split is not None
        self.split = recipe.split
        self.threshold = recipe.check_threshold
        self.first_checked = len(filled) - 1  # the row that makes the answer's first token
        self._filled = filled
        self._rows_per_token = recipe.decode_repair
        self._filled_count = filled.count(1)
        self._repaired = 0

    @property
    def has_filled_rows(self) -> bool:
        return self._filled_count > 0

    def take_repair(self, position: int, attended: Attended) -> list[int]:
        """Returns the rows to repair before releasing this row's token, and marks them repaired."""
        filled, earned = self._filled, self._rows_per_token * (position + 1 - self.first_checked)
        budget = _INITIAL_BUDGET + earned - self._repaired
        threshold = self.threshold * (
            _CONFIDENT_FACTOR if attended.top_probability > _CONFIDENT else 1
        )
        rows: list[int] = []
        targets = 0
        for target, weight in attended.weights:
            # Attending to the last true row before filled ones shows that they are next.
            if 1 not in filled[target : target + 2]:
                continue
            near = range(max(target - _ROWS_BEHIND, 0), min(target + _ROWS_AHEAD, len(filled)))
            wanted = [row for row in near if filled[row]]
            is_due = bool(rows) or weight > threshold
            if not is_due or targets == _MAX_TARGETS or len(rows) + len(wanted) > budget:
                break
            filled[near.start : near.stop] = bytes(len(near))
            rows += wanted
            targets += 1
        self._filled_count -= len(rows)
        self._repaired += len(rows)
        return sorted(rows)
