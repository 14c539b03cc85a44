"""Applies penalties, biases, bans and masks to a batch's logits before sampling.

The host lists the few logits that each row changes. The device then changes those of all the rows
at once, in a number of launches that does not depend on the batch.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.kernels.upload import sent, upload

# Finite, so that a mask wins where it allows nothing else, and a bad word wins over an early end.
_EARLY_END_LOGIT, _BAD_WORD_LOGIT = -1e30, -2e30
_LARGEST_PENALISED = 1e20  # an extreme penalty must neither overflow nor undo a ban


@dataclass(frozen=True)
class Penalties:
    """A request's settings that change the logits, with the meanings that vLLM gives them."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    allowed_token_ids: Sequence[int] = ()  # empty allows them all
    # The last token of each is banned wherever the answer ends with its others.
    bad_words: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class TokenValues:
    """Some tokens of one row, each with a number."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, by_token: Mapping[int, float]) -> "TokenValues | None":
        if not by_token:
            return None
        return cls(np.fromiter(by_token, np.int64), np.fromiter(by_token.values(), np.float32))


@dataclass(frozen=True)
class LogitEdits:
    """The changes to one row of logits, in the order in which they are made."""

    biases: TokenValues | None
    repetition_penalty: float
    seen: TokenValues | None  # penalised by that factor, and then lowered by these amounts
    bans: TokenValues | None
    allowed: NDArray[np.bool_] | None  # a flag for each token


class PenaltyState:
    """One answer's token counts. They depend only on the tokens so far, so a retry is the same."""

    def __init__(
        self, penalties: Penalties, prompt_length: int, end_tokens: Collection[int], vocabulary: int
    ) -> None:
        self._penalties = penalties
        self._prompt_length = prompt_length
        self._end_tokens = end_tokens
        self._vocabulary = vocabulary
        self._biases = TokenValues.of(penalties.logit_bias)
        self._bad_endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in penalties.bad_words:
            self._bad_endings.setdefault(tuple(start), []).append(last)
        self._bad_start_lengths = {*map(len, self._bad_endings)}
        self._allowed = None
        if penalties.allowed_token_ids:
            self._allowed = np.zeros(vocabulary, np.bool_)
            self._allowed[list(penalties.allowed_token_ids)] = True
        self._counts = np.zeros(vocabulary, np.float32)  # in the answer
        self._seen = array("q")  # each token of the prompt once, then each of the answer once
        self._counted = 0

    def edits(
        self, tokens: Sequence[int], draft: Sequence[int] = (), grammar_mask: Tensor | None = None
    ) -> LogitEdits:
        """Returns the edits of the row that follows `tokens` and then `draft`."""
        allowed = self._allowed
        if grammar_mask is not None:
            flags = grammar_mask.numpy()
            allowed = both if allowed is not None and (both := flags & allowed).any() else flags
        factor = self._penalties.repetition_penalty
        seen, bans = self._penalised(tokens, draft), self._bans(tokens, draft)
        return LogitEdits(self._biases, factor, seen, bans, allowed)

    def _penalised(self, tokens: Sequence[int], draft: Sequence[int]) -> TokenValues | None:
        presence, frequency = self._penalties.presence_penalty, self._penalties.frequency_penalty
        if self._penalties.repetition_penalty == 1 and not presence and not frequency:
            return None
        self._count(tokens)
        seen = np.array(self._seen + array("q", draft), np.int64)
        counts = self._counts[seen]
        for token in draft:
            counts += seen == token
        return TokenValues(seen, (frequency * counts + presence * (counts > 0)).astype(np.float32))

    def _count(self, tokens: Sequence[int]) -> None:
        if not self._counted and self._penalties.repetition_penalty != 1:
            prompt = np.unique(np.array(tokens[: self._prompt_length], np.int64))
            self._seen.frombytes(prompt[prompt < self._vocabulary].tobytes())  # the rest are images
        for token in tokens[max(self._counted, self._prompt_length) :]:
            if not self._counts[token]:
                self._seen.append(token)
            self._counts[token] += 1
        self._counted = len(tokens)

    def _bans(self, tokens: Sequence[int], draft: Sequence[int]) -> TokenValues | None:
        generated, bans = len(tokens) + len(draft) - self._prompt_length, {}
        if generated < self._penalties.min_tokens:
            bans = dict.fromkeys(self._end_tokens, _EARLY_END_LOGIT)
        for length in self._bad_start_lengths:
            if length <= generated:
                start = (*tokens[-length:], *draft)[-length:] if length else ()
                bans |= dict.fromkeys(self._bad_endings.get(start, ()), _BAD_WORD_LOGIT)
        return TokenValues.of(bans)


def edit_logits(logits: Tensor, edits: Mapping[int, LogitEdits]) -> Tensor:
    """Returns a float32 copy of the logits, with the edits of these rows. It makes no host sync."""
    logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    flat, place = logits.view(-1), logits.device
    if biases := {row: each.biases for row, each in edits.items() if each.biases}:
        flat.index_add_(0, *_flattened(biases, logits))
    if seen := {row: each.seen for row, each in edits.items() if each.seen}:
        indexes, deductions = _flattened(seen, logits)
        by_row = np.array([edits[row].repetition_penalty for row in seen], np.float32)
        factors = _sent([by_row.repeat([len(each.tokens) for each in seen.values()])], place)
        old = flat.index_select(0, indexes)
        new = torch.where(old > 0, old / factors, old * factors).sub_(deductions)
        # A token that is listed twice has the same value both times.
        flat.index_copy_(0, indexes, new.clamp_(-_LARGEST_PENALISED, _LARGEST_PENALISED))
    if bans := {row: each.bans for row, each in edits.items() if each.bans}:
        flat.index_copy_(0, *_flattened(bans, logits))
    if masks := {row: each.allowed for row, each in edits.items() if each.allowed is not None}:
        rows, allowed = upload(list(masks), place), _sent(masks.values(), place)
        chosen = logits.index_select(0, rows)
        logits.index_copy_(0, rows, chosen.where(allowed.view(chosen.shape), -math.inf))
    return logits


def _flattened(by_row: Mapping[int, TokenValues], logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tokens as indexes into the flattened logits, and their values, on the device."""
    width, place = logits.shape[1], logits.device
    indexes = [row * width + each.tokens for row, each in by_row.items()]
    return _sent(indexes, place), _sent([each.values for each in by_row.values()], place)


def _sent(parts: Iterable[NDArray[Any]], place: torch.device) -> Tensor:
    return sent(torch.from_numpy(np.concatenate([*parts])), place)
