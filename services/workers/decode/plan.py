"""Defines the frozen values that pass between a decode worker's core and its runner."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.recipes.checking import Attended, Repair


@dataclass(frozen=True)
class SequencePlan:
    """One sequence's rows in a step: a chunk of its prompt, a replay, or its last token."""

    id: int
    start: int
    tokens: Sequence[int]  # from the prompt or the answer so far
    blocks: Sequence[int]
    draft: Sequence[int] = ()  # speculative tokens that follow them
    drawn_rows: int = 0  # a token is sampled after each of this many last rows
    checked_rows: int = 0  # this many of the last rows report what they attend to
    opening: int = 0  # this many of the prompt's first rows are run as well
    is_narrow: bool = False  # whether OverFill's narrow model runs the rows, if there is one
    follows_row: int | None = None  # the running step's row whose token replaces `tokens`

    @property
    def end(self) -> int:
        return self.start + max(len(self.tokens), 1) + len(self.draft)

    @property
    def is_stream(self) -> bool:
        """Whether a token is sampled after every row, so that none of them is prefill."""
        return self.drawn_rows == self.end - self.start


@dataclass(frozen=True)
class DecodePlan:
    """The work of one step."""

    sequences: Sequence[SequencePlan] = ()
    repairs: Sequence[Repair] = ()  # run before the rows
    runs_ahead: bool = False  # whether the next plan is made before this one's result is in


@dataclass(frozen=True)
class SequenceResult:
    """The model's output for one sequence's rows."""

    drawn: Sequence[int] = ()  # for each drawn row; empty if a grammar's mask was not ready
    attended: Sequence[Attended] = ()  # for each checked row


@dataclass(frozen=True)
class DecodeResult:
    """The runner's output for one plan."""

    plan: DecodePlan
    sequences: Sequence[SequenceResult]  # in the plan's order
    duration_s: float


@dataclass(frozen=True)
class SequenceEvent:
    """The tokens that a step released for one sequence, and whether it can go on."""

    id: int
    tokens: Sequence[int] = ()  # released, from the first of its drawn rows on
    mended: int = 0  # rows repaired for those tokens
    finish_reason: str = ""
    must_wait: bool = False  # for more blocks, for copies of shared blocks, or for its grammar
