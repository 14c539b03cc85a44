"""Prompts on which calibration compares a recipe with `exact`, in one pass and without generating.

Some ask for one buried fact. The model is then led through an answer that gives that fact and goes
on to recite the others. Repair can find the first from the question; the others survive only if
the fill is good enough. The rest stop short in the same text, and are led through what follows.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import (
    KINDS,
    THINGS,
    WORDS,
    Fact,
    Needle,
    make_value,
    needle_of,
)
from shoal.services.evaluation.questions import ANSWER_TOKENS, Question

_QUESTION_TOKENS = 32  # at most
_CUTS = 2
_FACTS = ("number", "word", "uuid", "number")


@dataclass(frozen=True)
class Trial:
    question: Question
    values: Sequence[slice] = ()  # where each fact's value stands in the continuation

    @classmethod
    def of(cls, needle: Needle, tokenizer: Tokenizer) -> "Trial":
        answer: list[int] = []
        values = []
        for index, fact in enumerate(needle.facts):
            if index:
                answer += tokenizer.encode(f". {fact.lead}", whole=False)
            start = len(answer)
            answer += tokenizer.encode(f" {fact.value}", whole=False)
            values.append(slice(start, len(answer)))
        return cls(Question("multi-key", needle.prompt(tokenizer), continuation=answer), values)

    def recalled(self, logits: Tensor) -> list[bool]:
        """For each fact, whether greedy decoding would have written its value."""
        greedy, answer = logits.argmax(-1).tolist(), self.question.continuation
        return [greedy[value] == list(answer[value]) for value in self.values]


def trials_on_one_text(
    tokenizer: Tokenizer, tokens: int, seed: int, prose: Sequence[str]
) -> list[Trial]:
    """One question asks for a number and one for a UUID: a model has one way to write each."""
    rng = random.Random(seed)
    words = rng.sample(WORDS, len(WORDS))
    facts = [
        Fact(f"{KINDS[kind]} for the {thing}", make_value(kind, rng, words))
        for kind, thing in zip(_FACTS, rng.sample(THINGS, len(_FACTS)), strict=True)
    ]
    needle = needle_of(tokenizer, facts, tokens, rng, prose)
    other = Needle(needle.text, [*needle.facts[2:], *needle.facts[:2]])
    text = needle.prompt(tokenizer)[:-_QUESTION_TOKENS]
    cuts = range(len(text) - ANSWER_TOKENS, 0, -ANSWER_TOKENS)[:_CUTS]
    return [
        *(Trial.of(one, tokenizer) for one in (needle, other)),
        *(Trial(Question("prose", text[:c], continuation=text[c:][:ANSWER_TOKENS])) for c in cuts),
    ]


def mean_kl(exact_logits: Tensor, logits: Tensor) -> float:
    exact, other = exact_logits.log_softmax(-1), logits.log_softmax(-1)
    return float(torch.sum(exact.exp() * (exact - other), dim=-1).mean())
