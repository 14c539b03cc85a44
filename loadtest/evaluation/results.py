"""What `shoal eval` found. docs/evaluation.md describes the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.loadtest.records import FORMAT_VERSION
from shoal.services.evaluation.attribution import Attribution
from shoal.services.evaluation.questions import Mark
from shoal.services.recipes.recipe import Recipe


@dataclass(frozen=True)
class Answer:
    task: str
    prompt_tokens: int
    place: int | None  # of the needle, in the prompt
    marks: dict[str, Mark]  # by recipe, `exact` included


@dataclass(frozen=True)
class Paper:
    """One document's answers."""

    tokens: int  # the length that was asked for, or 0 for the user's own prompt
    first_token_s: dict[str, float]
    answers: list[Answer]
    encoder_s: float = 0.0  # for its pictures, which `first_token_s` leaves out


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval, where there are enough documents to give one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Scores:
    """In points out of 100."""

    questions: int
    exact: float
    score: float
    change: Estimate


@dataclass(frozen=True)
class TaskResult:
    questions: int
    scores: Scores | None
    kl: Estimate
    agreement: Estimate


@dataclass(frozen=True)
class Summary:
    """One recipe, at one length."""

    recipe: str
    tokens: int
    speed_up: Estimate
    tasks: dict[str, TaskResult]
    averaged: list[str]  # the RULER-style tasks that `exact` can do
    average: Scores | None
    needles: dict[str, Scores]  # by where they lay: "filled" or "tail"
    replaced: int = 0  # answers that a service gave with another recipe

    @property
    def main_kl(self) -> Estimate | None:
        """On the user's own prompts, or else on prose, or else on video."""
        kls = (self.tasks[task].kl for task in ("own", "prose", "video") if task in self.tasks)
        return next(kls, None)

    @property
    def main_scores(self) -> Scores | None:
        apart = (self.tasks[task].scores for task in ("own", "video") if task in self.tasks)
        return next(apart, self.average)


@dataclass(frozen=True)
class Evaluation:
    model: str
    where: str  # the hardware, or the service
    date: str
    seed: int
    recipes: dict[str, Recipe]  # empty for a service, which does not tell
    summaries: list[Summary]
    papers: list[Paper]
    attribution: dict[str, Attribution] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    kind: Literal["eval"] = "eval"
    format_version: int = FORMAT_VERSION
