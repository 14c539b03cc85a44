"""Applies a request's penalties and grammar to its logits, and reports log-probabilities."""

import time
from collections.abc import Sequence

from torch import Tensor

from shoal.kernels.upload import upload
from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Candidate, TokenLogprobs
from shoal.services.engine.hardware.streams import Fence
from shoal.services.engine.sampling.logprobs import BatchLogprobs, RowLogprobs
from shoal.services.engine.sampling.penalties import LogitEdits, Penalties, PenaltyState
from shoal.services.workers.decode.grammar import GrammarMatcher

_MASK_TIMEOUT_S = 0.001  # at least; a mask is computed during the forward pass


class LogitsProcessor:
    """Serves one attempt. Only the step thread uses it while the job is submitted."""

    def __init__(
        self, request: pb.DecodeRequest, matcher: GrammarMatcher | None, vocabulary: int
    ) -> None:
        self.guide = matcher
        self.edits_logits = matcher is not None or request.HasField("penalties")
        self.top_logprobs = request.logprobs if request.HasField("logprobs") else None
        self._request = request
        penalties = Penalties(
            request.penalties.presence_penalty,
            request.penalties.frequency_penalty,
            request.penalties.repetition_penalty or 1.0,
            dict(request.penalties.logit_bias),
            request.penalties.min_tokens,
            request.penalties.allowed_token_ids,
            [word.tokens for word in request.penalties.bad_words],
        )
        self._penalties = PenaltyState(
            penalties, len(request.tokens), request.end_tokens, vocabulary
        )
        self._prompt_logprobs: list[TokenLogprobs] = []
        if request.HasField("prompt_logprobs"):
            first = Candidate(token_id=request.tokens[0])
            self._prompt_logprobs.append(TokenLogprobs(chosen=first))

    @staticmethod
    def is_needed(request: pb.DecodeRequest) -> bool:
        return any(map(request.HasField, ("penalties", "grammar", "logprobs", "prompt_logprobs")))

    @property
    def scores_prompt(self) -> bool:
        return bool(self._prompt_logprobs)

    async def ready(self) -> None:
        """Waits until the grammar, if there is one, has its next mask."""
        if self.guide is not None:
            await self.guide.ready()

    def score_prompt(self, position: int, logits: Tensor) -> None:
        """Records the prompt's log-probabilities, from the logits of the rows at `position` on."""
        following = self._request.tokens[position + 1 : position + 1 + len(logits)]
        if following:
            top, tokens = self._request.prompt_logprobs, upload(following, logits.device)
            scored = BatchLogprobs(logits[: len(following)], tokens, top)
            Fence(logits.device).wait()
            self._prompt_logprobs[position + 1 :] = [_message(row, top) for row in scored.read()]

    def edits(
        self, tokens: Sequence[int], draft: Sequence[int], mask_due_s: float
    ) -> list[LogitEdits] | None:
        """Returns the edits of the rows after `tokens` and after each draft token.

        It returns None if the grammar has yet to say what may follow.
        """
        mask, timeout_s = None, max(mask_due_s - time.monotonic(), _MASK_TIMEOUT_S)
        if self.guide is not None and (mask := self.guide.allowed(timeout_s)) is None:
            return None
        return [self._penalties.edits(tokens, draft[:row], mask) for row in range(len(draft) + 1)]

    def chose(self, token: pb.Token, logprobs: RowLogprobs | None) -> None:
        """Advances the grammar by a sampled token, and adds the log-probabilities to it."""
        if self.guide is not None and not token.finish_reason:
            self.guide.advance([token.id])
        if logprobs is not None:
            token.logprobs.CopyFrom(_message(logprobs, self._request.logprobs))
        token.prompt_logprobs.extend(self._prompt_logprobs)
        self._prompt_logprobs = []


def _message(row: RowLogprobs, top: int) -> TokenLogprobs:
    likeliest = enumerate(zip(row.top_tokens[:top], row.top_logprobs, strict=False), 1)
    return TokenLogprobs(
        chosen=Candidate(token_id=row.token, logprob=row.logprob, rank=row.rank),
        top=[
            Candidate(token_id=token, logprob=value, rank=rank)
            for rank, (token, value) in likeliest
        ],
    )
