"""Defines the results of `shoal eval`. docs/evaluation.md describes their JSON."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.services.evaluation.attribution import Attribution
from shoal.services.evaluation.questions import AnswerScore
from shoal.services.recipes.recipe import Recipe


@dataclass(frozen=True)
class AnswerRecord:
    """Holds one question's scores under every recipe."""

    task: str
    prompt_tokens: int
    place: int | None  # of the needle, in the prompt
    marks: dict[str, AnswerScore]  # by recipe, `exact` included
    floor: AnswerScore | None = None  # of `exact` in the other number type
    kind: str = ""  # of an everyday prompt


@dataclass(frozen=True)
class DocumentRecord:
    """Holds one document's timings and answers."""

    tokens: int  # the length that was asked for, or 0 for the user's own prompt
    first_token_s: dict[str, float]
    answers: list[AnswerRecord]
    encoder_s: float = 0.0  # for its images, which `first_token_s` leaves out


@dataclass(frozen=True)
class Estimate:
    """Represents a value with its 95% interval, where there are enough documents to give one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Scores:
    """Compares a recipe's score with that of `exact`, in points out of 100."""

    questions: int
    exact: float
    score: float
    change: Estimate
    lost: Estimate | None = None  # where `exact` did better; gains elsewhere do not make up for it
    lost_beyond_rounding: Estimate | None = None  # less what the other number type loses so


@dataclass(frozen=True)
class Fidelity:
    """Counts how often a token that `exact` was sure of was flipped."""

    answers: int
    flipped_answers: int  # that have at least one flip
    sure_tokens: int
    flipped_tokens: int
    answers_percent: Estimate
    tokens_percent: Estimate | None  # None if `exact` was never sure


@dataclass(frozen=True)
class TaskResult:
    """Holds one recipe's results on one task."""

    questions: int
    scores: Scores | None
    kl: Estimate
    agreement: Estimate
    fidelity: Fidelity | None = None
    floor: Fidelity | None = None  # of `exact` in 16 bits, against `exact` in float32


@dataclass(frozen=True)
class EvaluationSummary:
    """Holds one recipe's results at one prompt length."""

    recipe: str
    tokens: int
    speed_up: Estimate
    tasks: dict[str, TaskResult]
    averaged: list[str]  # the RULER-style tasks that `exact` can do
    average: Scores | None
    needles: dict[str, Scores]  # by where they lay: "filled" or "tail"
    replaced: int = 0  # answers that a service gave with another recipe
    fidelity: Fidelity | None = None  # over all its tasks
    floor: Fidelity | None = None
    everyday: dict[str, Fidelity] = field(default_factory=dict)  # by kind

    @property
    def main_kl(self) -> Estimate | None:
        """Returns the KL on the user's own prompts, or else on prose, or else on video."""
        kls = (self.tasks[task].kl for task in ("own", "prose", "video") if task in self.tasks)
        return next(kls, None)

    @property
    def main_scores(self) -> Scores | None:
        """Returns the scores on the user's own prompts, or else on video, or else the average."""
        apart = (self.tasks[task].scores for task in ("own", "video") if task in self.tasks)
        return next(apart, self.average)


@dataclass(frozen=True)
class Evaluation:
    """Holds the record that `shoal eval --json` writes."""

    model: str
    where: str  # the hardware, or the service
    date: str
    seed: int
    recipes: dict[str, Recipe]  # empty for a service, which does not tell
    summaries: list[EvaluationSummary]
    papers: list[DocumentRecord]
    attribution: dict[str, Attribution] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kind: Literal["eval"] = "eval"
    format_version: Literal[1, 2] = 2
