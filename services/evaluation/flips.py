"""Counts flips: positions where `exact` is sure of its token and a recipe prefers another.

The recipe is teacher-forced on `exact`'s greedy answer, so both always continue the same text.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line reads this module before it knows that it needs torch
    from torch import Tensor

SURE = 0.8  # `exact` is sure of a token to which it gives more than this probability


@dataclass(frozen=True)
class Flips:
    """The counts of sure and of flipped tokens in one answer."""

    sure_tokens: int = 0
    flipped_tokens: int = 0


def sure_tokens(exact_logits: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Returns the positions at which `exact` is sure, and its tokens there."""
    probabilities, tokens = exact_logits.float().softmax(-1).max(-1)
    positions = (probabilities > SURE).nonzero().flatten()
    return positions, tokens[positions]


def count_flips(exact_logits: "Tensor", logits: "Tensor") -> Flips:
    """Compares two sets of logits [positions, vocabulary] for one answer."""
    positions, tokens = sure_tokens(exact_logits)
    return Flips(len(positions), int((logits.argmax(-1)[positions] != tokens).sum()))
