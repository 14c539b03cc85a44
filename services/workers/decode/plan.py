"""The frozen data that passes between a decode worker's core and its runner."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.recipes.checking import Attended, Repair


@dataclass(frozen=True)
class SequencePlan:
    """One sequence's rows in a step: a chunk of its prompt, a replay, or its last token."""

    id: int
    start: int
    tokens: Sequence[int]  # known to be right
    blocks: Sequence[int]
    draft: Sequence[int] = ()  # guessed to follow them
    drawn_rows: int = 0  # a token is drawn after so many of the last rows
    checked_rows: int = 0  # so many of the last rows report what they attend to
    opening: int = 0  # the prompt's first rows, to be run as well
    is_narrow: bool = False  # whether the narrow model runs the rows, if there is one
    follows_row: int | None = None  # in place of `tokens`, that row's draw in the running step

    @property
    def end(self) -> int:
        return self.start + max(len(self.tokens), 1) + len(self.draft)

    @property
    def is_stream(self) -> bool:
        """Whether every row draws a token."""
        return self.drawn_rows == self.end - self.start


@dataclass(frozen=True)
class DecodePlan:
    sequences: Sequence[SequencePlan] = ()
    repairs: Sequence[Repair] = ()  # run before the rows
    runs_ahead: bool = False  # whether the next plan is made before this one's result is in


@dataclass(frozen=True)
class SequenceResult:
    drawn: Sequence[int] = ()  # for each drawn row; empty if a grammar's mask was not ready
    attended: Sequence[Attended] = ()  # for each checked row


@dataclass(frozen=True)
class DecodeResult:
    plan: DecodePlan
    sequences: Sequence[SequenceResult]  # in the plan's order
    duration_s: float


@dataclass(frozen=True)
class SequenceEvent:
    """What a step did for one sequence."""

    id: int
    tokens: Sequence[int] = ()  # released, from the first of its drawn rows on
    mended: int = 0  # rows repaired for those tokens
    finish_reason: str = ""
    must_wait: bool = False  # for more blocks, for blocks of its own, or for its grammar
