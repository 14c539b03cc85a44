"""Measures what recipes lose against `exact` on calibration's trials, and holds them to budgets.

A budget of one flipped answer in a hundred cannot be shown by the few dozen answers that a quick
calibration has time for. So close calls are counted too: answers in which a token that `exact` was
sure of loses over half of its lead on the runner-up. A flip is the loss of all of it, and is about
half as common.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from operator import add

import torch
from torch import Tensor

from shoal.services.calibration.notebook import TrialLog
from shoal.services.evaluation.evaluator import Evaluator, Reference
from shoal.services.evaluation.flips import sure_tokens
from shoal.services.evaluation.local_engine import LocalEngine
from shoal.services.evaluation.questions import Document
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.profile import TrialFidelity
from shoal.services.recipes.recipe import EXACT, Recipe

_CLOSE_CALL = 0.5  # of a sure token's lead
_HOPELESS = 2.5  # times the KL budget, over the documents so far
_FIRST_LOOK = 2  # documents, which show whether `exact` is sure of anything
_SAMPLE_EVERY = 4  # documents, for a recipe that is only described and has no budget


@dataclass(frozen=True)
class Budget:
    """What a recipe may lose. None sets no bound.

    The shares are of the trials' answers, rounded down, and come on top of what rounding does.
    """

    kl: float | None = None
    flipped_answers: float | None = None
    close_calls: float = 1.0


# On real traffic, balanced is meant to flip at most 1 answer in 100, and fast 1 in 10.
BUDGETS = {
    "balanced": Budget(flipped_answers=0.003, close_calls=0.01),
    "fast": Budget(flipped_answers=0.07, close_calls=0.15),
}


@dataclass(frozen=True)
class FlipCounts:
    """Counts over some answers."""

    answers: int = 0
    flipped_answers: int = 0
    close_calls: int = 0
    sure_tokens: int = 0
    flipped_tokens: int = 0

    def __add__(self, other: "FlipCounts") -> "FlipCounts":
        return FlipCounts(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class SureTokens:
    """What is needed of `exact`'s logits for one answer. All of them would take gigabytes."""

    places: Tensor
    tokens: Tensor
    leads: Tensor  # of each token's logit over the runner-up's

    @classmethod
    def of(cls, exact_logits: Tensor) -> "SureTokens":
        """Takes logits [places, vocabulary]."""
        places, tokens = sure_tokens(exact_logits)
        return cls(places, tokens, _leads(exact_logits[places], tokens))

    def tally(self, logits: Tensor) -> FlipCounts:
        """Counts what a recipe's logits for the same answer do to these tokens."""
        own = logits[self.places]
        flipped = int((own.argmax(-1) != self.tokens).sum())
        is_close = bool((_leads(own, self.tokens) < _CLOSE_CALL * self.leads).any())
        return FlipCounts(1, int(flipped > 0), int(is_close), len(self.places), flipped)


def _leads(logits: Tensor, tokens: Tensor) -> Tensor:
    logits, column = logits.float(), tokens[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


class Trials:
    """Puts documents' questions to recipes. `advance` is told of each document that is read."""

    def __init__(
        self,
        lab: LocalEngine,
        examiner: Evaluator,
        documents: Sequence[Document],
        advance: Callable[[int], None],
    ) -> None:
        self.documents = documents
        self._lab = lab
        self._examiner = examiner
        self._advance = advance

    def references(self, index: int) -> Iterator[Reference]:
        """Yields `exact`'s answers to one document."""
        reading = self._lab.read(self.documents[index].prompts, EXACT)
        for question in self.documents[index].questions:
            yield self._examiner.reference(reading.sequel(question.prompt), question)
        self._advance(1)

    def led(self, index: int, recipe: Recipe, answers: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """Yields the recipe's logits as it is led through each answer."""
        reading = self._lab.read(self.documents[index].prompts, recipe)
        for question, answer in zip(self.documents[index].questions, answers, strict=True):
            yield reading.sequel(question.prompt, question.keep).logits(answer[:-1])
        self._advance(1)


class FlipJudge:
    """Counts flips and close calls. A document is read only when a verdict depends on it."""

    def __init__(self, trials: Trials, notebook: TrialLog) -> None:
        self._trials = trials
        self._notebook = notebook
        self._exact: dict[int, list[tuple[Sequence[int], SureTokens]]] = {}
        self._harm = [0] * len(trials.documents)  # close calls of the last recipe to read each

    def passes(self, recipe: Recipe, budget: Budget) -> bool:
        """Stops once the budget is spent, and starts where the last recipe did worst."""
        if budget.flipped_answers is None or recipe == EXACT:
            return True
        if self._is_blind:
            return False
        answers = sum(len(document.questions) for document in self._trials.documents)
        flips, close_calls = budget.flipped_answers * answers, budget.close_calls * answers
        for index in sorted(range(len(self._harm)), key=lambda index: -self._harm[index]):
            own = self._tally(recipe, index)
            self._harm[index] = own.close_calls
            if own.close_calls:  # every flip is one
                floor = self._tally(EXACT, index)
                flips -= max(own.flipped_answers - floor.flipped_answers, 0)
                close_calls -= max(own.close_calls - floor.close_calls, 0)
            if min(flips, close_calls) < 0:
                return False
        return True

    def fidelity(self, recipe: Recipe, is_sample_enough: bool) -> TrialFidelity:
        """A sample has a few of the documents, the longest among them."""
        count = len(self._harm)
        indices = range(count - 1, -1, -_SAMPLE_EVERY if is_sample_enough else -1)
        if self._is_blind:
            indices = range(min(count, _FIRST_LOOK))
        total = sum((self._tally(recipe, index) for index in indices), FlipCounts())
        longest = max(self._trials.documents[index].tokens for index in indices)
        return TrialFidelity(longest, *astuple(total))

    @cached_property
    def _is_blind(self) -> bool:
        """Where `exact` is sure of next to nothing, the lack of flips shows nothing."""
        first = range(min(len(self._harm), _FIRST_LOOK))
        total = sum((self._tally(EXACT, index) for index in first), FlipCounts())
        return total.sure_tokens < total.answers

    def _tally(self, recipe: Recipe, index: int) -> FlipCounts:
        """For `exact` this is the floor: it reads an answer at once, and so rounds differently."""
        if (noted := self._notebook.find(recipe, index)) is not None:
            return FlipCounts(*map(int, noted))
        if index not in self._exact:
            found = self._trials.references(index)
            self._exact[index] = [(answer, SureTokens.of(logits)) for answer, logits in found]
        answers, sure = zip(*self._exact[index], strict=True)
        led = zip(self._trials.led(index, recipe, answers), sure, strict=True)
        tally = sum((tokens.tally(logits) for logits, tokens in led), FlipCounts())
        self._notebook.add(recipe, index, astuple(tally))
        return tally


class KlJudge:
    """Measures KL divergence from `exact`, in nats for each token."""

    def __init__(self, trials: Trials, notebook: TrialLog) -> None:
        self._trials = trials
        self._notebook = notebook
        self._exact: dict[int, list[Reference]] = {}

    def passes(self, recipe: Recipe, budget: Budget) -> bool:
        """Stops once the budget is spent, or is sure to be."""
        if budget.kl is None or recipe == EXACT:
            return True
        count, spent = len(self._trials.documents), 0.0
        for index in range(count):
            spent += self._kl(recipe, index)
            if spent > budget.kl * min(_HOPELESS * (index + 1), count):
                return False
        return True

    def kl(self, recipe: Recipe) -> float:
        """Returns the mean over all of the documents."""
        if recipe == EXACT:
            return 0.0
        count = len(self._trials.documents)
        return round(max(sum(self._kl(recipe, index) for index in range(count)), 0) / count, 4)

    def _kl(self, recipe: Recipe, index: int) -> float:
        if (noted := self._notebook.find(recipe, index)) is not None:
            return noted[0]
        if index not in self._exact:
            self._exact[index] = list(self._trials.references(index))
        answers, exact = zip(*self._exact[index], strict=True)
        led = zip(self._trials.led(index, recipe, answers), exact, strict=True)
        kl = sum(mean_kl(true, logits) for logits, true in led) / len(answers)
        self._notebook.add(recipe, index, [kl])
        return kl
