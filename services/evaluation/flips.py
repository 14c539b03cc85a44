"""The measure of fidelity: places where `exact` is sure of its token and a recipe prefers another.

The recipe is led through `exact`'s greedy answer, so both always continue the same text.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line reads this module before it knows that it needs torch
    from torch import Tensor

SURE = 0.8  # `exact` is sure of a token to which it gives more than this probability


@dataclass(frozen=True)
class Flips:
    """The count for one answer."""

    sure_tokens: int = 0
    flipped_tokens: int = 0


def sure_tokens(exact_logits: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Returns the places at which `exact` is sure, and its tokens there."""
    probabilities, tokens = exact_logits.float().softmax(-1).max(-1)
    places = (probabilities > SURE).nonzero().flatten()
    return places, tokens[places]


def count_flips(exact_logits: "Tensor", logits: "Tensor") -> Flips:
    """Compares two sets of logits [places, vocabulary] for the same places of one answer."""
    places, tokens = sure_tokens(exact_logits)
    return Flips(len(places), int((logits.argmax(-1)[places] != tokens).sum()))
