"""Decides which documents an evaluation has."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.everyday import KINDS, everyday_document
from shoal.services.evaluation.needles import split_sentences
from shoal.services.evaluation.questions import NEEDLE_TASKS, Document, Question
from shoal.services.evaluation.tasks import DocumentWriter, Passage

_SEEDS = 2**32  # of everyday documents; calibration takes its own from above these
_NEEDLE_QUESTIONS = 10  # to a document
_ONE_FOR_EVERY = {"prose": 2, "qa": 4, "chat": 4, "frequency": 4, "code": 4}  # needle documents


@dataclass(frozen=True)
class Suite:
    """The tasks, lengths and source texts of one evaluation."""

    tasks: Collection[str]
    lengths: Sequence[int]
    questions: int  # at each length, on needles and on everyday; the others keep in proportion
    seed: int
    prose: str
    code: str = ""
    passages: Sequence[Passage] = ()
    own: Sequence[Question] = ()  # the user's prompts, for the task `own`
    clip: Callable[[int, random.Random], Document] | None = None  # for the task video

    def documents(self, tokenizer: Tokenizer) -> list[Document]:
        """Returns seeded documents, mixed evenly so that any first part is a fair sample."""
        plain = DocumentWriter(tokenizer)
        essays = DocumentWriter(tokenizer, split_sentences(self.prose))
        makers: dict[str, Callable[[int, random.Random], Document]] = {
            "prose": partial(plain.continuation, task="prose", text=self.prose),
            "code": partial(plain.continuation, task="code", text=self.code),
            "qa": partial(plain.qa, passages=self.passages),
            "chat": plain.chat,
            "frequency": plain.frequency,
        }
        rounds = -(-self.questions // _NEEDLE_QUESTIONS)
        everyday = [
            list(self._everyday(tokenizer, tokens))
            for tokens in (self.lengths if "everyday" in self.tasks else ())
        ]
        documents = []
        for index in range(rounds):
            due = {task: make for task, make in makers.items() if index % _ONE_FOR_EVERY[task] == 0}
            due = {task: make for task, make in due.items() if task in self.tasks}
            if self.clip is not None:
                due["video"] = self.clip
            if {*NEEDLE_TASKS, "variables"}.intersection(self.tasks):
                due["needles"] = (essays if index % 2 else plain).needles
            for tokens in self.lengths:
                for kind, make in due.items():
                    document = make(tokens, random.Random(f"{self.seed} {kind} {tokens} {index}"))
                    asked = [
                        question for question in document.questions if question.task in self.tasks
                    ]
                    documents.append(replace(document, tokens=tokens, questions=asked))
            for of_length in everyday:
                count = len(of_length)
                documents += of_length[index * count // rounds : (index + 1) * count // rounds]
            user_questions = self.own[index::rounds] if "own" in self.tasks else ()
            documents += [Document(0, [question]) for question in user_questions]
        return documents

    def _everyday(self, tokenizer: Tokenizer, tokens: int) -> Iterator[Document]:
        """Yields a document of each kind in turn, until they hold the questions wanted."""
        rng = random.Random(f"{self.seed} everyday {tokens}")
        kinds, left = cycle(KINDS), self.questions
        while left:
            kind = next(kinds)
            document = everyday_document(tokenizer, kind, tokens, rng.randrange(_SEEDS))
            asked = [
                replace(question, task="everyday", kind=kind)
                for question in document.questions[:left]
            ]
            left -= len(asked)
            yield replace(document, questions=asked)
