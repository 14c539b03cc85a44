"""For requests that need more than a draw: penalties, a grammar, or log-probabilities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.upload import upload
from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Candidate, TokenLogprobs
from shoal.services.engine.sampling.penalties import Penalties, PenaltyState
from shoal.services.workers.decode.grammar import GrammarMatcher

_MASK_PATIENCE_S = 0.001  # beyond the forward pass, during which the mask is computed


class LogitsProcessor:
    """One attempt's. Only the step's thread uses it while the job is submitted."""

    def __init__(self, request: pb.DecodeRequest, guide: GrammarMatcher | None) -> None:
        self.guide = guide
        self._request = request
        own = request.penalties
        penalties = Penalties(
            own.presence_penalty,
            own.frequency_penalty,
            own.repetition_penalty or 1.0,
            dict(own.logit_bias),
            own.min_tokens,
        )
        self._penalties = PenaltyState(penalties, len(request.tokens), request.end_tokens)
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

    def score_prompt(self, position: int, logits: Tensor) -> None:
        """Given the logits after the tokens from `position` on."""
        following = self._request.tokens[position + 1 : position + 1 + len(logits)]
        if following:
            scored = _scored(logits[: len(following)], following, self._request.prompt_logprobs)
            self._prompt_logprobs[position + 1 :] = scored

    def steer(self, logits: Tensor, tokens: Sequence[int], draft: Sequence[int]) -> Tensor | None:
        """Takes the rows after `tokens` and after each token of the draft.

        Returns None if the grammar has yet to say what may follow.
        """
        allowed = None
        if self.guide is not None and (allowed := self.guide.allowed(_MASK_PATIENCE_S)) is None:
            return None
        steer = self._penalties.steer
        return torch.stack(
            [steer(own, tokens, allowed, draft[:row]) for row, own in enumerate(logits)]
        )

    def chose(self, token: pb.Token, logits: Tensor) -> None:
        """Adds what was asked for to the token, given the logits as the model made them."""
        if self.guide is not None and not token.finish_reason:
            self.guide.advance([token.id])
        if self._request.HasField("logprobs"):
            token.logprobs.CopyFrom(_scored(logits[None], [token.id], self._request.logprobs)[0])
        token.prompt_logprobs.extend(self._prompt_logprobs)
        self._prompt_logprobs = []


def _scored(logits: Tensor, chosen: Sequence[int], top: int) -> list[TokenLogprobs]:
    logprobs = logits.float().log_softmax(1)
    own = logprobs.gather(1, upload(list(chosen), logits.device)[:, None])
    ranks, own_values = (1 + (logprobs > own).sum(1)).tolist(), own[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(top))
    return [
        TokenLogprobs(
            chosen=Candidate(token_id=token, logprob=own_values[row], rank=ranks[row]),
            top=[
                Candidate(token_id=other, logprob=values[row][at], rank=at + 1)
                for at, other in enumerate(ids[row])
            ],
        )
        for row, token in enumerate(chosen)
    ]
