"""Measures what recipes lose against `exact`, on calibration's trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.services.calibration.notebook import Notebook, Tally
from shoal.services.evaluation.examiner import Examiner, Reference
from shoal.services.evaluation.lab import Lab
from shoal.services.evaluation.trials import Trial, mean_kl
from shoal.services.recipes.profile import Quality
from shoal.services.recipes.recipe import EXACT, Recipe

_FEWEST_FACTS = 4  # that `exact` must recall, for the trials to say anything about facts
_HOPELESS = 2.5  # times the KL budget, over the texts so far


@dataclass(frozen=True)
class Budget:
    """What a recipe may lose.

    The shares are of the facts that `exact` recalls. They are rounded to the nearest fact, or one
    close call among a few would decide the split.
    """

    kl: float
    asked: float = 0.15
    unasked: float = 1.0


BUDGETS = {"balanced": Budget(kl=0.03, unasked=0.15), "fast": Budget(kl=0.15)}


class Judge:
    def __init__(
        self,
        lab: Lab,
        examiner: Examiner,
        texts: Sequence[Sequence[Trial]],
        notebook: Notebook,
        advance: Callable[[int], None],
    ) -> None:
        """The trials on one text open alike. `advance` is told of each text that is prefilled."""
        self._lab = lab
        self._examiner = examiner
        self._texts = texts
        self._notebook = notebook
        self._advance = advance
        self._references: dict[int, list[Reference]] = {}
        self._continuations = sum(not trial.values for text in texts for trial in text)

    def quality(self, recipe: Recipe) -> Quality:
        known, kept = self._total(EXACT, len(self._texts)), self._total(recipe, len(self._texts))
        kl = round(max(kept.kl, 0) / self._continuations, 4)
        return Quality(kl, known.asked, kept.asked, known.unasked, kept.unasked)

    def passes(self, recipe: Recipe, budget: Budget) -> bool:
        """It stops as soon as the budget is spent."""
        known = self._total(EXACT, len(self._texts))
        has_facts = any(trial.values for trial in self._texts[0])
        if has_facts and recipe.split and min(known.asked, known.unasked) < _FEWEST_FACTS:
            return False
        for count in range(1, len(self._texts) + 1):
            exact, own = self._total(EXACT, count), self._total(recipe, count)
            share = min(_HOPELESS * count / len(self._texts), 1)
            if (
                own.kl > share * budget.kl * self._continuations
                or exact.asked - own.asked > round(budget.asked * known.asked)
                or exact.unasked - own.unasked > round(budget.unasked * known.unasked)
            ):
                return False
        return True

    def _total(self, recipe: Recipe, texts: int) -> Tally:
        for index in range(len(self._notebook.tallies(recipe)), texts):
            self._notebook.add(recipe, self._tally(recipe, index))
        return sum(self._notebook.tallies(recipe)[:texts], Tally())

    def _tally(self, recipe: Recipe, index: int) -> Tally:
        if index not in self._references:
            self._references[index] = self._exact(self._texts[index])
        references = self._references[index]
        found = [logits for _, logits in references]
        if recipe != EXACT:
            found = self._logits(recipe, self._texts[index], references)
        tally = Tally()
        for trial, (_, exact), logits in zip(self._texts[index], references, found, strict=True):
            kept = list(map(min, trial.recalled(exact), trial.recalled(logits)))
            tally += Tally(0, kept[0], sum(kept[1:])) if kept else Tally(mean_kl(exact, logits))
        return tally

    def _exact(self, trials: Sequence[Trial]) -> list[Reference]:
        questions = [trial.question for trial in trials]
        reading = self._lab.read([question.prompt for question in questions], EXACT)
        references = [self._examiner.reference(reading.sequel(q.prompt), q) for q in questions]
        self._advance(1)
        return references

    def _logits(
        self, recipe: Recipe, trials: Sequence[Trial], references: Sequence[Reference]
    ) -> list[Tensor]:
        questions = [trial.question for trial in trials]
        reading = self._lab.read([question.prompt for question in questions], recipe)
        found = [
            reading.sequel(question.prompt, question.keep).logits(answer[:-1])
            for question, (answer, _) in zip(questions, references, strict=True)
        ]
        self._advance(1)
        return found
