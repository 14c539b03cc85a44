"""Puts a document's questions to each recipe, in this process."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from shoal.services.engine.encoder import Pictures
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.lab import Lab, Reading, Sequel
from shoal.services.evaluation.questions import Document, Mark, Question, Sitting, shared_length
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.recipe import EXACT, Recipe

Reference = tuple[Sequence[int], Tensor]
"""`exact`'s answer, or the continuation, with `exact`'s logits for each of its tokens."""


class Examiner:
    def __init__(self, lab: Lab, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._lab = lab
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def examine(
        self, document: Document, recipes: Mapping[str, Recipe], advance: Callable[[int], None]
    ) -> dict[str, Sitting]:
        """By recipe, `exact` included. `advance` is told of each answer."""
        references: list[Reference] = []
        sittings, pictures = {}, Pictures(document.draw())
        for name, recipe in {"exact": EXACT, **recipes}.items():
            reading = self._lab.read(document.prompts, recipe, pictures)
            marks, first_token_s = [], 0.0
            for index, question in enumerate(document.questions):
                sequel = reading.sequel(question.prompt, question.keep)
                first_token_s = first_token_s or reading.first_token_s
                if name == "exact":
                    references.append(self.reference(sequel, question))
                    marks.append(Mark(self._score(question, references[-1][0])))
                else:
                    marks.append(self._mark(reading, recipe, sequel, question, references[index]))
                advance(1)
            sittings[name] = Sitting(marks, first_token_s, pictures.encoder_s)
        return sittings

    def reference(self, sequel: Sequel, question: Question) -> Reference:
        if question.continuation:
            return question.continuation, sequel.logits(question.continuation[:-1])
        guess = question.likely[: question.answer_tokens - 1]
        return self._greedy(sequel, question, guess, sequel.logits(guess))

    def _mark(
        self, reading: Reading, recipe: Recipe, sequel: Sequel, question: Question, exact: Reference
    ) -> Mark:
        tokens, exact_logits = exact
        logits = sequel.logits(tokens[:-1])
        is_same = logits.argmax(-1) == exact_logits.argmax(-1)
        kl, answer = mean_kl(exact_logits, logits), tokens
        if question.references and not is_same.all():
            agreed = tokens[: shared_length([tokens, logits.argmax(-1).tolist()])]
            if recipe.decode_repair:  # it must not keep what it mended while led by `exact`
                sequel = reading.sequel(question.prompt, question.keep)
                logits = sequel.logits(agreed)
            answer = self._greedy(sequel, question, agreed, logits)[0]
        shallow = sequel.outcome.shallow + sequel.outcome.repaired
        return Mark(self._score(question, answer), kl, float(is_same.float().mean()), shallow)

    def _greedy(
        self, sequel: Sequel, question: Question, guess: Sequence[int], logits: Tensor
    ) -> Reference:
        """`logits` are those after the guess, which hold for as long as that proves right."""
        answer: list[int] = []
        rows: list[Tensor] = []
        while not self._is_complete(question, answer):
            known = len(answer)
            is_guessed = answer == list(guess[:known])
            rows.append(logits[known] if is_guessed else sequel.logits(answer, known)[0])
            answer.append(int(rows[-1].argmax()))
        return answer, torch.stack(rows)

    def _is_complete(self, question: Question, answer: Sequence[int]) -> bool:
        """More tokens could not change a full score."""
        if len(answer) == question.answer_tokens or self._score(question, answer) == 1:
            return bool(answer)
        return bool(answer) and answer[-1] in self._end_tokens

    def _score(self, question: Question, answer: Sequence[int]) -> float | None:
        return question.score(self._tokenizer.decode(answer))
