"""What is asked in an evaluation, and what is noted of each answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from shoal.services.evaluation.flips import Flips

NEEDLE_TASKS = ("single", "multi-key", "multi-value", "multi-query")
RULER_TASKS = (*NEEDLE_TASKS, "variables", "frequency", "qa")
TASKS = (*RULER_TASKS, "chat", "everyday", "prose", "code", "video", "own")
WHOLE_ANSWER_TASKS = ("everyday", "own")  # whose answers go on once they hold what was asked for
MEASURED_ON = {  # for a gate
    "flips": TASKS,
    "kl": ("prose", "own"),
    "loss": (*RULER_TASKS, "video", "own"),
}
ANSWER_TOKENS = 64


@dataclass(frozen=True)
class Question:
    task: str
    prompt: Sequence[int]
    references: Sequence[str] = ()  # that the answer should hold; with none, it is not scored
    is_one_enough: bool = False
    answer_tokens: int = ANSWER_TOKENS
    likely: Sequence[int] = ()  # a guess at the answer, which can only save time
    continuation: Sequence[int] = ()  # to be followed, in place of an answer
    place: int | None = None  # in the prompt, of the first needle that is asked for
    keep: Sequence[range] = ()  # the system prompt and the question
    kind: str = ""  # of an everyday prompt

    def score(self, answer: str) -> float | None:
        """The share of the references that the answer holds, whatever their case."""
        if not self.references:
            return None
        found = [reference.casefold() in answer.casefold() for reference in self.references]
        return float(any(found)) if self.is_one_enough else sum(found) / len(found)


@dataclass(frozen=True)
class Document:
    """Questions whose prompts open alike."""

    tokens: int  # that each prompt has, roughly; 0 for the user's own
    questions: Sequence[Question]
    draw: Callable[[], Mapping[int, bytes]] = dict  # its tiles, which are too large to keep

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [question.prompt for question in self.questions]


@dataclass(frozen=True)
class AnswerScore:
    """One recipe's answer to one question, beside `exact`'s."""

    score: float | None
    kl: float = 0.0  # in nats for each token
    agreement: float = 1.0  # the share of places at which the likeliest token was the same
    shallow_tokens: int = 0  # before the tail
    is_replaced: bool = False  # a service gave it with another recipe
    flips: Flips | None = None  # None where they were not counted


@dataclass(frozen=True)
class DocumentScores:
    """One recipe's answers to one document."""

    marks: Sequence[AnswerScore]
    first_token_s: float  # of the first question, with nothing cached and any pictures encoded
    encoder_s: float = 0.0
    floor: Sequence[AnswerScore] = ()  # with `exact`'s: its answers in the other number type


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len({*column}) == 1, columns))
