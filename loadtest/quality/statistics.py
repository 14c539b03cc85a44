"""Sums up answers, with paired bootstrap intervals.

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

ABLE = 50  # points that `exact` must score, for a task to count in the average
_DRAWS = 2000

Chosen = Callable[[AnswerRecord], bool]
MarkOf = Callable[[AnswerRecord], AnswerScore | None]


def summarise(papers: Sequence[DocumentRecord]) -> list[EvaluationSummary]:
    summaries = []
    for tokens in sorted({paper.tokens for paper in papers}, key=lambda n: (not n, n)):
        sample = _Sample([paper for paper in papers if paper.tokens == tokens])
        summaries += [sample.summary(name) for name in papers[0].first_token_s if name != "exact"]
    return summaries


def is_in_tail(answer: AnswerRecord, recipe: str) -> bool:
    return answer.place is not None and answer.place >= answer.marks[recipe].shallow_tokens > 0


def is_in_filled(answer: AnswerRecord, recipe: str) -> bool:
    return answer.place is not None and answer.place < answer.marks[recipe].shallow_tokens


class _Sample:
    def __init__(self, papers: Sequence[DocumentRecord]) -> None:
        self._papers = papers
        # How often each draw has each document. The first is the sample itself.
        self._counts = torch.zeros(1 + _DRAWS, len(papers), dtype=torch.float64)
        self._counts[0] = 1
        generator = torch.Generator().manual_seed(0)
        kinds = [paper.answers[0].task for paper in papers]
        for kind in dict.fromkeys(kinds):
            own = torch.tensor([index for index, one in enumerate(kinds) if one == kind])
            drawn = own[torch.randint(len(own), (_DRAWS, len(own)), generator=generator)]
            self._counts[1:].scatter_add_(1, drawn, torch.ones_like(drawn, dtype=torch.float64))

    def summary(self, recipe: str) -> EvaluationSummary:
        given = {answer.task for paper in self._papers for answer in paper.answers}
        tasks = {task: self._task(recipe, task) for task in TASKS if task in given}
        scored = {task: own.scores for task, own in tasks.items() if task in RULER_TASKS}
        averaged = [task for task, scores in scored.items() if scores and scores.exact >= ABLE]
        regions = {
            name: self._scores(recipe, [_needles(recipe, lies)])
            for name, lies in {"filled": is_in_filled, "tail": is_in_tail}.items()
        }
        kinds = dict.fromkeys(
            one.kind for paper in self._papers for one in paper.answers if one.kind
        )
        everyday = {kind: self._fidelity(_of_kind(kind), _of_recipe(recipe)) for kind in kinds}
        exact_s, own_s = (
            self._summed([paper.first_token_s[name] for paper in self._papers])
            for name in ("exact", recipe)
        )
        return EvaluationSummary(
            recipe,
            self._papers[0].tokens,
            _estimate(exact_s / own_s, len(self._papers)),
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

    def _fidelity(self, chosen: Chosen, mark_of: MarkOf) -> Fidelity | None:
        answers, tokens = [], []
        for paper in self._papers:
            marks = map(mark_of, filter(chosen, paper.answers))
            own = [mark.flips for mark in marks if mark and mark.flips]
            flipped = [flips.flipped_tokens for flips in own]
            answers.append(Cluster(len(own), len(own), len(own) - flipped.count(0)))
            tokens.append(Cluster(len(own), sum(flips.sure_tokens for flips in own), sum(flipped)))
        if (answers_percent := percentage(answers)) is None:
            return None
        return Fidelity(
            sum(one.trials for one in answers),
            sum(one.events for one in answers),
            sum(one.trials for one in tokens),
            sum(one.events for one in tokens),
            answers_percent,
            percentage(tokens),
        )

    def _scores(self, recipe: str, groups: Sequence[Chosen]) -> Scores | None:
        """Each group weighs the same."""
        counts = self._questions(lambda answer: any(chosen(answer) for chosen in groups))
        if not any(counts):
            return None

        def points(value: Callable[[AnswerRecord], float]) -> Tensor:
            return 100 * torch.stack([self._mean(one, value) for one in groups]).mean(0)

        documents = len(counts) - counts.count(0)
        exact = points(lambda answer: answer.marks["exact"].score or 0)
        own = points(lambda answer: answer.marks[recipe].score or 0)
        lost = points(lambda answer: _lost(answer, answer.marks[recipe]))
        beyond = lost - points(lambda answer: _lost(answer, answer.floor))
        has_floor = all(answer.floor for paper in self._papers for answer in paper.answers)
        return Scores(
            sum(counts),
            float(exact[0]),
            float(own[0]),
            _estimate(own - exact, documents),
            _estimate(lost, documents),
            _estimate(beyond, documents) if has_floor else None,
        )

    def _mean(self, chosen: Chosen, value: Callable[[AnswerRecord], float]) -> Tensor:
        sums = [sum(map(value, filter(chosen, paper.answers))) for paper in self._papers]
        return self._summed(sums) / self._summed(self._questions(chosen))

    def _questions(self, chosen: Chosen) -> list[int]:
        return [sum(map(chosen, paper.answers)) for paper in self._papers]

    def _summed(self, by_document: Sequence[float]) -> Tensor:
        return self._counts @ torch.tensor(by_document, dtype=torch.float64)


def _of_recipe(recipe: str) -> MarkOf:
    return lambda answer: answer.marks[recipe]


def _of_floor(answer: AnswerRecord) -> AnswerScore | None:
    return answer.floor


def _lost(answer: AnswerRecord, mark: AnswerScore | None) -> float:
    return max((answer.marks["exact"].score or 0) - (mark.score or 0), 0) if mark else 0


def _of_task(task: str) -> Chosen:
    return lambda answer: answer.task == task


def _of_kind(kind: str) -> Chosen:
    return lambda answer: answer.kind == kind


def _needles(recipe: str, lies: Callable[[AnswerRecord, str], bool]) -> Chosen:
    return lambda answer: answer.task in NEEDLE_TASKS and lies(answer, recipe)


def _estimate(draws: Tensor, documents: int) -> Estimate:
    """A draw that has none of the questions is left out."""
    if documents < FEWEST_DOCUMENTS:
        return Estimate(float(draws[0]))
    low, high = (float(draws[1:].nanquantile(share)) for share in (0.025, 0.975))
    return Estimate(float(draws[0]), low, high)
