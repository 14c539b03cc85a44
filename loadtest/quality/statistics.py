"""Summarises an evaluation's answers, with paired bootstrap intervals.

A document's questions share its prefill, and tend to be lost together. So it is whole documents
that are drawn again, each with every recipe's answers, from among those of their own kind.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shoal.loadtest.quality.results import (
    AnswerRecord,
    DocumentRecord,
    Estimate,
    EvaluationSummary,
    Fidelity,
    Scores,
    TaskResult,
)
from shoal.loadtest.quality.shares import FEWEST_DOCUMENTS, Cluster, percentage
from shoal.services.evaluation.questions import NEEDLE_TASKS, RULER_TASKS, TASKS, AnswerScore

PASSING_POINTS = 50  # points that `exact` must score, for a task to count in the average
_DRAWS = 2000

AnswerFilter = Callable[[AnswerRecord], bool]
ScoreOf = Callable[[AnswerRecord], AnswerScore | None]


def summarise(records: Sequence[DocumentRecord]) -> list[EvaluationSummary]:
    """Returns a summary for each recipe at each length, with the user's own prompts last."""
    summaries = []
    for tokens in sorted({record.tokens for record in records}, key=lambda n: (not n, n)):
        sample = _Sample([record for record in records if record.tokens == tokens])
        summaries += [sample.summary(name) for name in records[0].first_token_s if name != "exact"]
    return summaries


def is_in_tail(answer: AnswerRecord, recipe: str) -> bool:
    """Says whether the needle lay in the tail, which the recipe ran at full depth."""
    return answer.place is not None and answer.place >= answer.marks[recipe].shallow_tokens > 0


def is_in_filled(answer: AnswerRecord, recipe: str) -> bool:
    """Says whether the needle lay in the rows whose upper layers the recipe filled."""
    return answer.place is not None and answer.place < answer.marks[recipe].shallow_tokens


class _Sample:
    """Holds the documents of one length, and the bootstrap's draws from them."""

    def __init__(self, records: Sequence[DocumentRecord]) -> None:
        self._records = records
        # How often each draw has each document. The first is the sample itself.
        self._counts = torch.zeros(1 + _DRAWS, len(records), dtype=torch.float64)
        self._counts[0] = 1
        generator = torch.Generator().manual_seed(0)
        kinds = [record.answers[0].task for record in records]
        for kind in dict.fromkeys(kinds):
            members = torch.tensor([index for index, other in enumerate(kinds) if other == kind])
            drawn = members[
                torch.randint(len(members), (_DRAWS, len(members)), generator=generator)
            ]
            self._counts[1:].scatter_add_(1, drawn, torch.ones_like(drawn, dtype=torch.float64))

    def summary(self, recipe: str) -> EvaluationSummary:
        given = {answer.task for record in self._records for answer in record.answers}
        tasks = {task: self._task(recipe, task) for task in TASKS if task in given}
        scored = {task: result.scores for task, result in tasks.items() if task in RULER_TASKS}
        averaged = [
            task for task, scores in scored.items() if scores and scores.exact >= PASSING_POINTS
        ]
        regions = {
            name: self._scores(recipe, [_needles(recipe, lies)])
            for name, lies in {"filled": is_in_filled, "tail": is_in_tail}.items()
        }
        kinds = dict.fromkeys(
            answer.kind for record in self._records for answer in record.answers if answer.kind
        )
        everyday = {kind: self._fidelity(_of_kind(kind), _of_recipe(recipe)) for kind in kinds}
        exact_s, recipe_s = (
            self._summed([record.first_token_s[name] for record in self._records])
            for name in ("exact", recipe)
        )
        return EvaluationSummary(
            recipe,
            self._records[0].tokens,
            _estimate(exact_s / recipe_s, len(self._records)),
            tasks,
            averaged,
            self._scores(recipe, list(map(_of_task, averaged))),
            {name: scores for name, scores in regions.items() if scores},
            sum(self._questions(lambda answer: answer.marks[recipe].is_replaced)),
            self._fidelity(lambda answer: True, _of_recipe(recipe)),
            self._fidelity(lambda answer: True, _of_floor),
            {kind: fidelity for kind, fidelity in everyday.items() if fidelity},
        )

    def _task(self, recipe: str, task: str) -> TaskResult:
        chosen = _of_task(task)
        counts = self._questions(chosen)
        documents = len(counts) - counts.count(0)
        kl = self._mean(chosen, lambda answer: max(answer.marks[recipe].kl, 0))
        agreement = self._mean(chosen, lambda answer: 100 * answer.marks[recipe].agreement)
        scores = self._scores(recipe, [lambda a: chosen(a) and a.marks[recipe].score is not None])
        return TaskResult(
            sum(counts),
            scores,
            _estimate(kl, documents),
            _estimate(agreement, documents),
            self._fidelity(chosen, _of_recipe(recipe)),
            self._fidelity(chosen, _of_floor),
        )

    def _fidelity(self, chosen: AnswerFilter, score_of: ScoreOf) -> Fidelity | None:
        answers, tokens = [], []
        for record in self._records:
            marks = map(score_of, filter(chosen, record.answers))
            counts = [mark.flips for mark in marks if mark and mark.flips]
            flipped = [flips.flipped_tokens for flips in counts]
            answers.append(Cluster(len(counts), len(counts), len(counts) - flipped.count(0)))
            tokens.append(
                Cluster(len(counts), sum(flips.sure_tokens for flips in counts), sum(flipped))
            )
        if (answers_percent := percentage(answers)) is None:
            return None
        return Fidelity(
            sum(cluster.trials for cluster in answers),
            sum(cluster.events for cluster in answers),
            sum(cluster.trials for cluster in tokens),
            sum(cluster.events for cluster in tokens),
            answers_percent,
            percentage(tokens),
        )

    def _scores(self, recipe: str, groups: Sequence[AnswerFilter]) -> Scores | None:
        """Averages the scores of groups of questions, each of which weighs the same."""
        counts = self._questions(lambda answer: any(chosen(answer) for chosen in groups))
        if not any(counts):
            return None

        def points(value: Callable[[AnswerRecord], float]) -> Tensor:
            return 100 * torch.stack([self._mean(group, value) for group in groups]).mean(0)

        documents = len(counts) - counts.count(0)
        exact = points(lambda answer: answer.marks["exact"].score or 0)
        score = points(lambda answer: answer.marks[recipe].score or 0)
        lost = points(lambda answer: _lost(answer, answer.marks[recipe]))
        beyond = lost - points(lambda answer: _lost(answer, answer.floor))
        has_floor = all(answer.floor for record in self._records for answer in record.answers)
        return Scores(
            sum(counts),
            float(exact[0]),
            float(score[0]),
            _estimate(score - exact, documents),
            _estimate(lost, documents),
            _estimate(beyond, documents) if has_floor else None,
        )

    def _mean(self, chosen: AnswerFilter, value: Callable[[AnswerRecord], float]) -> Tensor:
        """Returns the mean value of the chosen answers, in the sample and in each draw."""
        sums = [sum(map(value, filter(chosen, record.answers))) for record in self._records]
        return self._summed(sums) / self._summed(self._questions(chosen))

    def _questions(self, chosen: AnswerFilter) -> list[int]:
        return [sum(map(chosen, record.answers)) for record in self._records]

    def _summed(self, by_document: Sequence[float]) -> Tensor:
        return self._counts @ torch.tensor(by_document, dtype=torch.float64)


def _of_recipe(recipe: str) -> ScoreOf:
    return lambda answer: answer.marks[recipe]


def _of_floor(answer: AnswerRecord) -> AnswerScore | None:
    return answer.floor


def _lost(answer: AnswerRecord, mark: AnswerScore | None) -> float:
    """Returns how far a score fell short of `exact`'s, or 0 if it did not."""
    return max((answer.marks["exact"].score or 0) - (mark.score or 0), 0) if mark else 0


def _of_task(task: str) -> AnswerFilter:
    return lambda answer: answer.task == task


def _of_kind(kind: str) -> AnswerFilter:
    return lambda answer: answer.kind == kind


def _needles(recipe: str, lies: Callable[[AnswerRecord, str], bool]) -> AnswerFilter:
    return lambda answer: answer.task in NEEDLE_TASKS and lies(answer, recipe)


def _estimate(draws: Tensor, documents: int) -> Estimate:
    """Returns the sample's value with its interval.

    A draw with none of the questions is left out.
    """
    if documents < FEWEST_DOCUMENTS:
        return Estimate(float(draws[0]))
    low, high = (float(draws[1:].nanquantile(share)) for share in (0.025, 0.975))
    return Estimate(float(draws[0]), low, high)
