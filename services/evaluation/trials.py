"""The prompts on which calibration compares a recipe with `exact`."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.everyday import KINDS, everyday_document
from shoal.services.evaluation.needles import bury, make_needle
from shoal.services.evaluation.questions import ANSWER_TOKENS, Document, Question

_FIRST_SEED = 2**40  # far from the seeds that evaluations report on
_FIRST_KIND = KINDS.index("records")  # even a weak model copies from these and the next kinds
_SHORTEST_TOKENS = 1024
_CLOSING_TOKENS = 32  # at most, in which a chat template ends the user's turn
_CUTS = 2


def everyday_trials(
    tokenizer: Tokenizer, count: int, longest: int, answer_tokens: int
) -> list[Document]:
    """Returns documents of each kind in turn, whose lengths rise in equal ratios to `longest`."""
    ratio = min(_SHORTEST_TOKENS / longest, 1 / 2) ** (1 / max(count - 1, 1))
    documents = []
    for index in range(count):
        kind = KINDS[(_FIRST_KIND + index) % len(KINDS)]
        tokens = round(longest * ratio ** (count - 1 - index))
        whole = everyday_document(tokenizer, kind, tokens, _FIRST_SEED + index).questions
        documents.append(Document(tokens, [replace(q, answer_tokens=answer_tokens) for q in whole]))
    return documents


def prose_trials(
    tokenizer: Tokenizer, count: int, tokens: int, prose: Sequence[str]
) -> list[Document]:
    """Returns texts made of these sentences, each cut in a few places, with what follows a cut."""
    documents = []
    for seed in range(_FIRST_SEED, _FIRST_SEED + count):
        sentences = bury(tokenizer, [], tokens, random.Random(seed), prose)
        text = tokenizer.encode_request(" ".join(sentences))[:-_CLOSING_TOKENS][:tokens]
        cuts = range(len(text) - ANSWER_TOKENS, 0, -ANSWER_TOKENS)[:_CUTS]
        asked = [Question("prose", text[:c], continuation=text[c:][:ANSWER_TOKENS]) for c in cuts]
        documents.append(Document(tokens, asked))
    return documents


def survey_prompts(
    tokenizer: Tokenizer, count: int, tokens: int, prose: Sequence[str]
) -> list[list[int]]:
    """Returns questions on buried facts, which bring out the heads that look far back."""
    seeds = range(_FIRST_SEED, _FIRST_SEED + count)
    return [make_needle(tokenizer, tokens, seed, prose).prompt(tokenizer) for seed in seeds]


def mean_kl(exact_logits: Tensor, logits: Tensor) -> float:
    """Returns the KL divergence from `exact`'s distribution, averaged over positions."""
    exact, other = exact_logits.log_softmax(-1), logits.log_softmax(-1)
    return float(torch.sum(exact.exp() * (exact - other), dim=-1).mean())
