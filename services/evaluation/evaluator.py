"""Puts a document's questions to each recipe, in this process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.flips import count_flips
from shoal.services.evaluation.local_engine import Continuation, LocalEngine, SharedPrefill
from shoal.services.evaluation.questions import (
    WHOLE_ANSWER_TASKS,
    AnswerScore,
    Document,
    DocumentScores,
    Question,
    shared_length,
)
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.recipe import EXACT, Recipe

_DRAFT_TOKENS, _LEAST_CHANCE = 7, 0.1

Reference = tuple[Sequence[int], Tensor]
"""`exact`'s answer, or the continuation, with `exact`'s logits for each of its tokens."""


class Evaluator:
    def __init__(self, lab: LocalEngine, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._lab = lab
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def examine(
        self,
        document: Document,
        recipes: Mapping[str, Recipe],
        advance: Callable[[int], None],
        floor_lab: LocalEngine | None = None,
    ) -> dict[str, DocumentScores]:
        """Returns the answers by recipe, `exact` included. `advance` is told of each answer.

        `floor_lab` has the model in float32 if this lab has it in 16 bits, or the other way round.
        """
        references: list[Reference] = []
        sittings, pictures = {}, PromptImages(document.draw())
        for name, recipe in {"exact": EXACT, **recipes}.items():
            reading = self._lab.read(document.prompts, recipe, pictures)
            marks, first_token_s = [], 0.0
            for index, question in enumerate(document.questions):
                sequel = reading.sequel(question.prompt, question.keep)
                first_token_s = first_token_s or reading.first_token_s
                if name == "exact":
                    is_whole = question.task in WHOLE_ANSWER_TASKS
                    asked = replace(question, references=()) if is_whole else question
                    references.append(self.reference(sequel, asked))
                    marks.append(AnswerScore(self._score(question, references[-1][0])))
                else:
                    marks.append(self._mark(reading, recipe, sequel, question, references[index]))
                advance(1)
            sittings[name] = DocumentScores(marks, first_token_s, pictures.encoder_s)
        if floor_lab is not None:
            floor = self._floor(floor_lab, document, references)
            sittings["exact"] = replace(sittings["exact"], floor=floor)
            advance(len(floor))
        return sittings

    def reference(self, sequel: Continuation, question: Question) -> Reference:
        if question.continuation:
            return question.continuation, sequel.logits(question.continuation[:-1])
        guess = question.likely[: question.answer_tokens - 1]
        return self._greedy(sequel, question, guess, sequel.logits(guess))

    def _floor(
        self, lab: LocalEngine, document: Document, references: Sequence[Reference]
    ) -> list[AnswerScore]:
        """Leads `exact` in the other number type through the same answers."""
        reading, marks = lab.read(document.prompts, EXACT, PromptImages(document.draw())), []
        is_finer = lab.decoder.model.device.dtype == torch.float32
        for question, exact in zip(document.questions, references, strict=True):
            sequel = reading.sequel(question.prompt)
            marks.append(self._mark(reading, EXACT, sequel, question, exact, is_finer))
        return marks

    def _mark(
        self,
        reading: SharedPrefill,
        recipe: Recipe,
        sequel: Continuation,
        question: Question,
        exact: Reference,
        is_finer: bool = False,
    ) -> AnswerScore:
        """If the sequel `is_finer` than the reference, then it is the one taken as true."""
        tokens, exact_logits = exact
        logits = sequel.logits(tokens[:-1])
        true, other = (logits, exact_logits) if is_finer else (exact_logits, logits)
        kl, flips = mean_kl(true, other), count_flips(true, other)
        agreement = float((logits.argmax(-1) == exact_logits.argmax(-1)).float().mean())
        answer = tokens[: shared_length([tokens, logits.argmax(-1).tolist()])]
        if question.references and not self._is_complete(question, answer):
            if recipe.decode_repair:  # it must not keep what it repaired while led by `exact`
                sequel = reading.sequel(question.prompt, question.keep)
                logits = sequel.logits(answer)
            answer = self._greedy(sequel, question, answer, logits)[0]
        shallow = sequel.outcome.shallow + sequel.outcome.repaired
        return AnswerScore(self._score(question, answer), kl, agreement, shallow, flips=flips)

    def _greedy(
        self, sequel: Continuation, question: Question, guess: Sequence[int], logits: Tensor
    ) -> Reference:
        """Decodes greedily. `logits` are those for the guess, and serve while that proves right.

        Further guesses are drafted by n-gram look-up, since most answers copy from their prompt.
        """
        length, spec = len(question.prompt) + question.answer_tokens, self._lab.decoder.model.spec
        drafter = Drafter(question.prompt, length, spec.vocabulary)
        answer: list[int] = []
        rows: list[Tensor] = []
        first = 0  # the place in the answer that the first row of `logits` predicts
        while not self._is_complete(question, answer):
            if answer != list(guess[: len(answer)]):
                room = question.answer_tokens - len(answer) - 1
                most = min(_DRAFT_TOKENS, room) if sequel.can_take_drafts else 0
                guess, first = [*answer, *drafter.draft(most, _LEAST_CHANCE)], len(answer)
                logits = sequel.logits(guess, first)
            rows.append(logits[len(answer) - first])
            answer.append(int(rows[-1].argmax()))
            drafter.append(answer[-1])
        return answer, torch.stack(rows)

    def _is_complete(self, question: Question, answer: Sequence[int]) -> bool:
        """More tokens could not change a full score."""
        if len(answer) == question.answer_tokens or self._score(question, answer) == 1:
            return bool(answer)
        return bool(answer) and answer[-1] in self._end_tokens

    def _score(self, question: Question, answer: Sequence[int]) -> float | None:
        return question.score(self._tokenizer.decode(answer))
