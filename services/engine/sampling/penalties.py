"""Applies a request's penalties, biases and grammar mask to the logits before sampling."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.kernels.upload import sent, upload

# Finite, so that where a grammar allows nothing but the end, the grammar wins.
_EARLY_END_LOGIT = -1e30


@dataclass(frozen=True)
class Penalties:
    """A request's settings that change the logits, with the meanings that vLLM gives them."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0


class PenaltyState:
    """One answer's token counts. They depend only on the tokens so far, so a retry is the same."""

    def __init__(
        self, penalties: Penalties, prompt_length: int, end_tokens: Collection[int]
    ) -> None:
        self._penalties = penalties
        self._prompt_length = prompt_length
        self._end_tokens = sorted(end_tokens)
        self._counts: Tensor | None = None  # [2, vocabulary]: in the prompt, and in the answer
        self._counted = 0

    def steer(
        self,
        logits: Tensor,
        tokens: Sequence[int],
        allowed: Tensor | None,
        draft: Sequence[int] = (),
    ) -> Tensor:
        """Returns one row's adjusted logits, after `tokens` and then `draft`.

        `allowed` is a grammar's mask.
        """
        penalties, place = self._penalties, logits.device
        logits = logits.to(torch.float32, copy=True)
        if penalties.logit_bias:
            biases = upload(list(penalties.logit_bias.values()), place, torch.float32)
            logits.index_add_(0, upload(list(penalties.logit_bias), place), biases)
        presence, frequency = penalties.presence_penalty, penalties.frequency_penalty
        if penalties.repetition_penalty != 1 or presence or frequency:
            in_prompt, in_answer = self._count(tokens, logits)
            if draft:
                in_answer = in_answer.index_add(
                    0, upload(draft, place), logits.new_ones(len(draft))
                )
            factor = penalties.repetition_penalty
            penalised = torch.where(logits > 0, logits / factor, logits * factor)
            logits = torch.where(in_prompt + in_answer > 0, penalised, logits)
            logits -= frequency * in_answer + presence * (in_answer > 0)
        generated = len(tokens) + len(draft) - self._prompt_length
        if self._end_tokens and generated < penalties.min_tokens:
            logits.index_fill_(0, upload(self._end_tokens, place), _EARLY_END_LOGIT)
        if allowed is not None:
            logits.masked_fill_(~sent(allowed, place), -math.inf)
        return logits - logits.max()  # or a low temperature could take them all to -inf

    def _count(self, tokens: Sequence[int], like: Tensor) -> Tensor:
        """Updates the counts. Ids past the vocabulary are visual tokens, and are skipped."""
        if self._counts is None:
            self._counts = like.new_zeros(2, len(like))
        for counts, end in zip(self._counts, (self._prompt_length, len(tokens)), strict=True):
            if new := [token for token in tokens[self._counted : end] if token < len(like)]:
                counts.index_add_(0, upload(new, like.device), like.new_ones(len(new)))
            self._counted = max(self._counted, end)
        return self._counts
