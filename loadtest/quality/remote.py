"""Puts a document's questions to each recipe of a running service.

A service cannot be led through given text, and shows only its likeliest tokens. So two answers
are compared up to the first token at which they differ, and each token's KL is a lower bound.
What follows a difference is never seen, so the count of flips is a lower bound too.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from shoal.client import Client, GenerateReply
from shoal.proto.inference_pb2 import TokenLogprobs
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.flips import SURE, Flips
from shoal.services.evaluation.questions import (
    AnswerScore,
    Document,
    DocumentScores,
    Question,
    shared_length,
)
from shoal.services.infra.errors import InvalidRequestError, ShoalError
from shoal.services.recipes.recipe import FIRST_ROWS

_TOP = 20
_TINY = 1e-7  # below which what is left of a probability is rounding
_SAMPLE = "Is this the same tokenizer? 1234567, naïve, 你好."


class RemoteEvaluator:
    """Compares recipes with `exact` through a running service's API."""

    def __init__(self, client: Client, tokenizer: Tokenizer) -> None:
        if client.tokenize(_SAMPLE) != tokenizer.encode(_SAMPLE):
            raise ShoalError("model: the service has another model's tokenizer")
        self._client = client
        self._tokenizer = tokenizer

    def examine(
        self, document: Document, recipes: Iterable[str], advance: Callable[[int], None]
    ) -> dict[str, DocumentScores]:
        """Returns the scores of each recipe, `exact` included. `advance` is told of each answer."""
        replies: dict[str, list[GenerateReply]] = {}
        for name in ("exact", *recipes):
            salt = secrets.token_hex(16)  # so that the first question finds nothing cached
            replies[name] = []
            for question in document.questions:
                replies[name].append(reply := self._ask(question, name, salt))
                if narrow := reply.report.decode_model:
                    raise ShoalError(
                        f"the service decodes with {narrow}, so it has no exact answers to compare"
                    )
                advance(1)
        scores = {}
        for name, answers in replies.items():
            first = answers[0].report
            took_s = first.prefill_s + first.handoff_s + first.first_token_s
            marks = list(map(partial(_score, name), document.questions, replies["exact"], answers))
            scores[name] = DocumentScores(marks, took_s)
        return scores

    def _ask(self, question: Question, recipe: str, salt: str) -> GenerateReply:
        kept = (question.prompt[span.start : span.stop] for span in question.keep)
        texts = (self._tokenizer.decode(tokens, special=True).strip("\ufffd") for tokens in kept)
        generate = partial(
            self._client.generate,
            question.prompt,
            recipe=recipe,
            max_tokens=question.answer_tokens,
            ignore_eos=bool(question.continuation),
            temperature=0,
            repetition_penalty=1,
            logprobs=_TOP,
            cache_salt=salt,
            deterministic=True,  # or later questions would find the document deepened
        )
        try:
            return generate(keep=[text for text in dict.fromkeys(texts) if text.strip()])
        except InvalidRequestError as error:
            if recipe == "exact" and str(error).startswith("recipe: "):
                raise ShoalError(f"recipes are compared with exact, but: {error}") from error
            if not str(error).startswith("keep: the recipe"):
                raise
            return generate()  # this recipe can keep nothing


def _score(
    recipe: str, question: Question, exact: GenerateReply, reply: GenerateReply
) -> AnswerScore:
    agreed = shared_length([exact.token_ids, reply.token_ids])
    kls = list(map(least_kl, exact.logprobs[: agreed + 1], reply.logprobs))
    report = reply.report
    shallow = report.filled_tokens + report.dropped_tokens + report.repaired_tokens
    shallow += FIRST_ROWS if shallow and not report.repaired_tokens else 0
    places = max(len(kls), 1)
    kl, agreement = sum(kls) / places, min(agreed / places, 1)
    score, is_replaced = question.score(reply.text), report.recipe != recipe
    return AnswerScore(score, kl, agreement, shallow, is_replaced, seen_flips(exact, reply))


def seen_flips(exact: GenerateReply, reply: GenerateReply) -> Flips:
    """Counts over the places at which two greedy answers still continue the same text."""
    agreed = shared_length([exact.token_ids, reply.token_ids])
    compared = exact.logprobs[: min(agreed + 1, len(reply.token_ids))]
    is_sure = [math.exp(place.chosen.logprob) > SURE for place in compared]
    return Flips(sum(is_sure), sum(is_sure[agreed:]))


def least_kl(exact: TokenLogprobs, other: TokenLogprobs) -> float:
    """Returns a lower bound on the KL between two distributions, from their top tokens.

    Merging tokens can only lower a KL, and no hidden token is likelier than the last one shown.

    The tokens that only one side shows are merged, and the other side gives them as fair a share of
    what it has left as it can.
    """
    true, approximate = (
        {choice.token_id: math.exp(choice.logprob) for choice in side.top}
        for side in (exact, other)
    )
    shared = [(true[token], approximate[token]) for token in true if token in approximate]
    p_left, q_left = 1 - sum(p for p, _ in shared), 1 - sum(q for _, q in shared)
    lost = _unshared_mass(true, approximate, q_left / max(p_left, _TINY))
    gained = _unshared_mass(approximate, true, p_left / max(q_left, _TINY))[::-1]
    return max(_kl([*shared, (p, q), (p_left - p, q_left - q)]) for p, q in (lost, gained))


def _unshared_mass(
    top: Mapping[int, float], other: Mapping[int, float], fair: float
) -> tuple[float, float]:
    """Returns the probability that each side gives to the tokens that only the first shows."""
    alone = [share for token, share in top.items() if token not in other]
    return sum(alone), min(fair * sum(alone), len(alone) * min(other.values()))


def _kl(pairs: Iterable[tuple[float, float]]) -> float:
    return max(sum(p * math.log(p / max(q, _TINY)) for p, q in pairs if p > _TINY), 0)
