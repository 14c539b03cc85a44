"""The questions of an evaluation, and the scores of their answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from shoal.services.evaluation.flips import Flips

NEEDLE_TASKS = ("single", "multi-key", "multi-value", "multi-query")
RULER_TASKS = (*NEEDLE_TASKS, "variables", "frequency", "qa")
TASKS = (*RULER_TASKS, "chat", "everyday", "prose", "code", "video", "own")
WHOLE_ANSWER_TASKS = ("everyday", "own")  # whose answers go on once they hold what was asked for
MEASURED_ON = {  # the tasks that each of a gate's measures covers
    "flips": TASKS,
    "kl": ("prose", "own"),
    "loss": (*RULER_TASKS, "video", "own"),
}
ANSWER_TOKENS = 64


@dataclass(frozen=True)
class Question:
    """One prompt, and how to judge the answer to it."""

    task: str
    prompt: Sequence[int]
    references: Sequence[str] = ()  # that the answer should hold; with none, it is not scored
    is_one_enough: bool = False  # any one reference gives the full score
    answer_tokens: int = ANSWER_TOKENS
    likely: Sequence[int] = ()  # a guess at the answer, which can only save time
    continuation: Sequence[int] = ()  # teacher-forced in place of an answer
    place: int | None = None  # the position of the first needle that is asked for
    keep: Sequence[range] = ()  # tokens that pruning must keep: system prompt and question
    kind: str = ""  # of an everyday prompt

    def score(self, answer: str) -> float | None:
        """Returns the share of the references that the answer contains, ignoring case."""
        if not self.references:
            return None
        found = [reference.casefold() in answer.casefold() for reference in self.references]
        return float(any(found)) if self.is_one_enough else sum(found) / len(found)


@dataclass(frozen=True)
class Document:
    """A group of questions whose prompts share a long prefix."""

    tokens: int  # that each prompt has, roughly; 0 for the user's own
    questions: Sequence[Question]
    draw: Callable[[], Mapping[int, bytes]] = dict  # makes its image tiles, too large to keep

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [question.prompt for question in self.questions]


@dataclass(frozen=True)
class AnswerScore:
    """How one recipe's answer to one question compares with `exact`'s."""

    score: float | None
    kl: float = 0.0  # in nats for each token
    agreement: float = 1.0  # the share of positions at which the likeliest token was the same
    shallow_tokens: int = 0  # before the tail
    is_replaced: bool = False  # the service answered with another recipe
    flips: Flips | None = None  # None where they were not counted


@dataclass(frozen=True)
class DocumentScores:
    """The scores and timing of one recipe on one document."""

    marks: Sequence[AnswerScore]
    first_token_s: float  # of the first question, with nothing cached and any images encoded
    encoder_s: float = 0.0
    floor: Sequence[AnswerScore] = ()  # for `exact`, the noise floor: its answers in another dtype


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the length of the sequences' common prefix."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len({*column}) == 1, columns))
