"""A request on a simulated decode worker, and the stand-in for what the model would make of it.

The simulator has no text. Two rates in the costs say how often checked decoding repairs, and how
often a drafted token is right.
"""

from dataclasses import dataclass
from random import Random

from shoal.loadtest.perf_sim.context import TimedRequest
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.recipes.checking import Attended, Checker, filled_flags
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.decode.plan import SequencePlan, SequenceResult
from shoal.services.workers.decode.sequence import DecodeSequence

ROWS_PER_REPAIR = 64
"""The assumed size of a decode repair. A request's report counts rows, and not repairs."""

_ROWS_PER_PLACE = 16  # that the checker repairs around one attended row
_NOTHING_FILLED = Attended((), 0.0)
_DRAFTED_TOKEN, _OTHER_TOKEN = 0, 1


class FixedRateDrafter(Drafter):
    """Drafts tokens that are each right with one probability, as far as they are worth a row."""

    def __init__(self, acceptance: float) -> None:
        self.acceptance = acceptance

    def append(self, token: int) -> None:
        pass

    def draft(self, most: int, least_chance: float) -> list[int]:
        return [_DRAFTED_TOKEN for n in range(most) if self.acceptance ** (n + 1) >= least_chance]


@dataclass(eq=False, slots=True)
class TimedAttempt:
    """One attempt at a request, from the allocation of its blocks to its end or preemption."""

    request: TimedRequest
    allocation: Allocation
    sequence: DecodeSequence
    unpublished: range = range(0)  # the prompt's blocks that this worker has yet to compute
    started_s: float | None = None
    has_token: bool = False
    _repairs_per_token: float = 0.0
    _repairs_due: float = 0.0
    _repairs_left: int = 0  # until no row is filled
    _next_filled: int = 0

    def start_checking(self, recipe: Recipe, filled_rows: int, rows_per_token: float) -> None:
        """Turns on checked decoding, with repairs spread evenly over the answer's tokens."""
        flags = filled_flags(self.request.outcome.prompt_tokens, [range(filled_rows)])
        self.sequence.checker = Checker(recipe, flags)
        self._repairs_per_token = rows_per_token / ROWS_PER_REPAIR
        self._repairs_left = filled_rows // ROWS_PER_REPAIR

    def take_repairs(self, tokens: int) -> int:
        """Returns how many repairs fall due over so many more tokens, and counts them as done."""
        self._repairs_due += tokens * self._repairs_per_token
        repairs = min(int(self._repairs_due), self._repairs_left)
        self._repairs_due -= repairs
        self._repairs_left -= repairs
        return repairs

    def run_rows(self, rows: SequencePlan, rng: Random) -> SequenceResult:
        """Returns what the model would: the drawn tokens, and what each checked row attends to."""
        drawn = [_DRAFTED_TOKEN] * rows.drawn_rows
        if isinstance(drafter := self.sequence.drafter, FixedRateDrafter):
            drawn = [
                _DRAFTED_TOKEN if rng.random() < drafter.acceptance else _OTHER_TOKEN for _ in drawn
            ]
        attended = [_NOTHING_FILLED] * rows.checked_rows
        # A row that is run again after its repair has been counted already.
        for row in range(bool(self.sequence.repair), rows.checked_rows):
            is_discarded = row and rows.draft and drawn[row - 1] == _OTHER_TOKEN
            if is_discarded:
                break
            if self.take_repairs(1):
                attended[row] = self._attend_to_filled_rows()
                break
        return SequenceResult(drawn, attended)

    def _attend_to_filled_rows(self) -> Attended:
        start, self._next_filled = self._next_filled, self._next_filled + ROWS_PER_REPAIR
        return Attended([(row, 1.0) for row in range(start, self._next_filled, _ROWS_PER_PLACE)], 0)
