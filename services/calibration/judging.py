"""Measures what recipes lose against `exact` on calibration's trials, and holds them to budgets.

A budget of one flipped answer in a hundred cannot be shown by the few dozen answers that a quick
calibration has time for. So close calls are counted too: answers in which a token that `exact` was
sure of loses over half of its logit margin over the runner-up. A flip is the loss of the whole
margin, and is about half as common.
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

_CLOSE_CALL = 0.5  # the share of a sure token's margin below which it is a close call
_EARLY_STOP_FACTOR = 2.5  # a recipe fails once its mean KL so far is this times the budget
_FIRST_DOCUMENTS = 2  # these show whether `exact` is sure of anything
_SAMPLE_EVERY = 4  # a recipe with no budget is measured on one document in this many


@dataclass(frozen=True)
class Budget:
    """The quality that a recipe may lose. None sets no bound.

    The shares are of the trials' answers, rounded down. They come on top of the noise floor, which
    is what floating-point rounding alone does.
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
    """The flips and close calls in a set of answers."""

    answers: int = 0
    flipped_answers: int = 0
    close_calls: int = 0
    sure_tokens: int = 0
    flipped_tokens: int = 0

    def __add__(self, other: "FlipCounts") -> "FlipCounts":
        return FlipCounts(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class SureTokens:
    """The tokens that `exact` is sure of in one answer. Its whole logits would take gigabytes."""

    positions: Tensor
    tokens: Tensor
    margins: Tensor  # of each token's logit over the runner-up's

    @classmethod
    def of(cls, exact_logits: Tensor) -> "SureTokens":
        """Finds the sure tokens in logits [positions, vocabulary]."""
        positions, tokens = sure_tokens(exact_logits)
        return cls(positions, tokens, _margins(exact_logits[positions], tokens))

    def count_flips(self, logits: Tensor) -> FlipCounts:
        """Counts what a recipe's logits for the same answer do to these tokens."""
        at_sure = logits[self.positions]
        flipped = int((at_sure.argmax(-1) != self.tokens).sum())
        is_close = bool((_margins(at_sure, self.tokens) < _CLOSE_CALL * self.margins).any())
        return FlipCounts(1, int(flipped > 0), int(is_close), len(self.positions), flipped)


def _margins(logits: Tensor, tokens: Tensor) -> Tensor:
    logits, column = logits.float(), tokens[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


class Trials:
    """Runs documents' questions under recipes, and calls `advance` after each document."""

    def __init__(
        self,
        engine: LocalEngine,
        evaluator: Evaluator,
        documents: Sequence[Document],
        advance: Callable[[int], None],
    ) -> None:
        self.documents = documents
        self._engine = engine
        self._evaluator = evaluator
        self._advance = advance

    def references(self, index: int) -> Iterator[Reference]:
        """Yields `exact`'s answers to one document."""
        shared = self._engine.read(self.documents[index].prompts, EXACT)
        for question in self.documents[index].questions:
            yield self._evaluator.reference(shared.continue_with(question.prompt), question)
        self._advance(1)

    def teacher_forced(
        self, index: int, recipe: Recipe, answers: Sequence[Sequence[int]]
    ) -> Iterator[Tensor]:
        """Yields the recipe's logits for each of the given answers."""
        shared = self._engine.read(self.documents[index].prompts, recipe)
        for question, answer in zip(self.documents[index].questions, answers, strict=True):
            yield shared.continue_with(question.prompt, question.keep).logits(answer[:-1])
        self._advance(1)


class FlipJudge:
    """Counts flips and close calls. A document is run only when a verdict depends on it."""

    def __init__(self, trials: Trials, log: TrialLog) -> None:
        self._trials = trials
        self._log = log
        self._exact: dict[int, list[tuple[Sequence[int], SureTokens]]] = {}
        self._last_close_calls = [0] * len(trials.documents)  # by document

    def passes(self, recipe: Recipe, budget: Budget) -> bool:
        """Returns whether the recipe stays within the budget.

        It starts with the documents on which the last recipe did worst, to fail early.
        """
        if budget.flipped_answers is None or recipe == EXACT:
            return True
        if self._is_exact_unsure:
            return False
        answers = sum(len(document.questions) for document in self._trials.documents)
        flips, close_calls = budget.flipped_answers * answers, budget.close_calls * answers
        last = self._last_close_calls
        for index in sorted(range(len(last)), key=lambda index: -last[index]):
            counts = self._counts(recipe, index)
            last[index] = counts.close_calls
            if counts.close_calls:  # every flip is also a close call
                floor = self._counts(EXACT, index)
                flips -= max(counts.flipped_answers - floor.flipped_answers, 0)
                close_calls -= max(counts.close_calls - floor.close_calls, 0)
            if min(flips, close_calls) < 0:
                return False
        return True

    def fidelity(self, recipe: Recipe, is_sample_enough: bool) -> TrialFidelity:
        """Returns the recipe's counts on all documents, or on a sample that has the longest."""
        count = len(self._trials.documents)
        indices = range(count - 1, -1, -_SAMPLE_EVERY if is_sample_enough else -1)
        if self._is_exact_unsure:
            indices = range(min(count, _FIRST_DOCUMENTS))
        total = sum((self._counts(recipe, index) for index in indices), FlipCounts())
        longest = max(self._trials.documents[index].tokens for index in indices)
        return TrialFidelity(longest, *astuple(total))

    @cached_property
    def _is_exact_unsure(self) -> bool:
        """Whether `exact` is sure of so few tokens that a lack of flips would show nothing."""
        first = range(min(len(self._trials.documents), _FIRST_DOCUMENTS))
        total = sum((self._counts(EXACT, index) for index in first), FlipCounts())
        return total.sure_tokens < total.answers

    def _counts(self, recipe: Recipe, index: int) -> FlipCounts:
        """Returns the recipe's counts on one document.

        For `exact` they are the noise floor: teacher forcing rounds differently from decoding.
        """
        if (logged := self._log.find(recipe, index)) is not None:
            return FlipCounts(*map(int, logged))
        if index not in self._exact:
            references = self._trials.references(index)
            self._exact[index] = [(answer, SureTokens.of(logits)) for answer, logits in references]
        answers, sure = zip(*self._exact[index], strict=True)
        pairs = zip(self._trials.teacher_forced(index, recipe, answers), sure, strict=True)
        counts = sum((tokens.count_flips(logits) for logits, tokens in pairs), FlipCounts())
        self._log.add(recipe, index, astuple(counts))
        return counts


class KlJudge:
    """Measures KL divergence from `exact`, in nats for each token."""

    def __init__(self, trials: Trials, log: TrialLog) -> None:
        self._trials = trials
        self._log = log
        self._exact: dict[int, list[Reference]] = {}

    def passes(self, recipe: Recipe, budget: Budget) -> bool:
        """Returns whether the mean KL is within the budget, stopping early if it is far over."""
        if budget.kl is None or recipe == EXACT:
            return True
        count, spent = len(self._trials.documents), 0.0
        for index in range(count):
            spent += self._kl(recipe, index)
            if spent > budget.kl * min(_EARLY_STOP_FACTOR * (index + 1), count):
                return False
        return True

    def kl(self, recipe: Recipe) -> float:
        """Returns the mean over all of the documents."""
        if recipe == EXACT:
            return 0.0
        count = len(self._trials.documents)
        return round(max(sum(self._kl(recipe, index) for index in range(count)), 0) / count, 4)

    def _kl(self, recipe: Recipe, index: int) -> float:
        if (logged := self._log.find(recipe, index)) is not None:
            return logged[0]
        if index not in self._exact:
            self._exact[index] = list(self._trials.references(index))
        answers, exact = zip(*self._exact[index], strict=True)
        pairs = zip(self._trials.teacher_forced(index, recipe, answers), exact, strict=True)
        kl = sum(mean_kl(true, logits) for logits, true in pairs) / len(answers)
        self._log.add(recipe, index, [kl])
        return kl
