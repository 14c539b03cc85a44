"""Runs a document's questions under each recipe in this process, and scores the answers."""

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

_DRAFT_TOKENS, _MIN_DRAFT_CHANCE = 7, 0.1

Reference = tuple[Sequence[int], Tensor]
"""`exact`'s answer, or the question's teacher-forced text, with `exact`'s logits for each token."""


class Evaluator:
    """Compares each recipe's answers and logits with `exact`'s, on a local engine."""

    def __init__(
        self, engine: LocalEngine, tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def examine(
        self,
        document: Document,
        recipes: Mapping[str, Recipe],
        advance: Callable[[int], None],
        floor_engine: LocalEngine | None = None,
    ) -> dict[str, DocumentScores]:
        """Returns the scores by recipe, `exact` included, and calls `advance` after each answer.

        `floor_engine` measures the noise floor. It has the model in float32 if this evaluator's
        engine has it in 16 bits, or the other way round.
        """
        references: list[Reference] = []
        by_recipe, images = {}, PromptImages(document.draw())
        for name, recipe in {"exact": EXACT, **recipes}.items():
            shared = self._engine.read(document.prompts, recipe, images)
            scores, first_token_s = [], 0.0
            for index, question in enumerate(document.questions):
                continuation = shared.continue_with(question.prompt, question.keep)
                first_token_s = first_token_s or shared.first_token_s
                if name == "exact":
                    is_whole = question.task in WHOLE_ANSWER_TASKS
                    asked = replace(question, references=()) if is_whole else question
                    references.append(self.reference(continuation, asked))
                    scores.append(AnswerScore(self._score(question, references[-1][0])))
                else:
                    scores.append(
                        self._compare(shared, recipe, continuation, question, references[index])
                    )
                advance(1)
            by_recipe[name] = DocumentScores(scores, first_token_s, images.encoder_s)
        if floor_engine is not None:
            floor = self._noise_floor(floor_engine, document, references)
            by_recipe["exact"] = replace(by_recipe["exact"], floor=floor)
            advance(len(floor))
        return by_recipe

    def reference(self, continuation: Continuation, question: Question) -> Reference:
        """Returns the tokens that other recipes are compared on, with their logits."""
        if question.continuation:
            return question.continuation, continuation.logits(question.continuation[:-1])
        guess = question.likely[: question.answer_tokens - 1]
        return self._greedy(continuation, question, guess, continuation.logits(guess))

    def _noise_floor(
        self, engine: LocalEngine, document: Document, references: Sequence[Reference]
    ) -> list[AnswerScore]:
        """Teacher-forces `exact` through the same answers in the other dtype."""
        shared, scores = engine.read(document.prompts, EXACT, PromptImages(document.draw())), []
        is_finer = engine.decoder.model.device.dtype == torch.float32
        for question, exact in zip(document.questions, references, strict=True):
            continuation = shared.continue_with(question.prompt)
            scores.append(self._compare(shared, EXACT, continuation, question, exact, is_finer))
        return scores

    def _compare(
        self,
        shared: SharedPrefill,
        recipe: Recipe,
        continuation: Continuation,
        question: Question,
        exact: Reference,
        is_finer: bool = False,
    ) -> AnswerScore:
        """Scores a recipe's answer against `exact`'s.

        With `is_finer`, the continuation has the more precise dtype and is taken as the truth.
        """
        tokens, exact_logits = exact
        logits = continuation.logits(tokens[:-1])
        true, other = (logits, exact_logits) if is_finer else (exact_logits, logits)
        kl, flips = mean_kl(true, other), count_flips(true, other)
        agreement = float((logits.argmax(-1) == exact_logits.argmax(-1)).float().mean())
        answer = tokens[: shared_length([tokens, logits.argmax(-1).tolist()])]
        if question.references and not self._is_complete(question, answer):
            if recipe.decode_repair:  # drop the repairs made during teacher forcing
                continuation = shared.continue_with(question.prompt, question.keep)
                logits = continuation.logits(answer)
            answer = self._greedy(continuation, question, answer, logits)[0]
        shallow = continuation.outcome.shallow + continuation.outcome.repaired
        return AnswerScore(self._score(question, answer), kl, agreement, shallow, flips=flips)

    def _greedy(
        self, continuation: Continuation, question: Question, guess: Sequence[int], logits: Tensor
    ) -> Reference:
        """Decodes greedily. `logits` are those for the guess, and serve while that proves right.

        Further guesses are drafted by n-gram look-up, since most answers copy from their prompt.
        """
        length = len(question.prompt) + question.answer_tokens
        drafter = Drafter(question.prompt, length, self._engine.decoder.model.spec.vocabulary)
        answer: list[int] = []
        rows: list[Tensor] = []
        first = 0  # the position in the answer that the first row of `logits` predicts
        while not self._is_complete(question, answer):
            if answer != list(guess[: len(answer)]):
                room = question.answer_tokens - len(answer) - 1
                max_draft = min(_DRAFT_TOKENS, room) if continuation.can_take_drafts else 0
                guess, first = [*answer, *drafter.draft(max_draft, _MIN_DRAFT_CHANCE)], len(answer)
                logits = continuation.logits(guess, first)
            rows.append(logits[len(answer) - first])
            answer.append(int(rows[-1].argmax()))
            drafter.append(answer[-1])
        return answer, torch.stack(rows)

    def _is_complete(self, question: Question, answer: Sequence[int]) -> bool:
        """Returns whether the answer has ended, or already has the full score."""
        if len(answer) == question.answer_tokens or self._score(question, answer) == 1:
            return bool(answer)
        return bool(answer) and answer[-1] in self._end_tokens

    def _score(self, question: Question, answer: Sequence[int]) -> float | None:
        return question.score(self._tokenizer.decode(answer))
