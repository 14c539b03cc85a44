"""Applies a request's penalties and grammar to its logits, and reports log-probabilities."""

from collections.abc import Sequence

from torch import Tensor

from shoal.kernels.upload import upload
from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Candidate, TokenLogprobs
from shoal.services.engine.sampling.penalties import LogitEdits, Penalties, PenaltyState
from shoal.services.workers.decode.grammar import GrammarMatcher

_MASK_TIMEOUT_S = 0.001  # beyond the forward pass, during which the mask is computed


class LogitsProcessor:
    """Serves one attempt. Only the step thread uses it while the job is submitted."""

    def __init__(
        self, request: pb.DecodeRequest, matcher: GrammarMatcher | None, vocabulary: int
    ) -> None:
        self.guide = matcher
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
            scored = _logprobs_of(
                logits[: len(following)], following, self._request.prompt_logprobs
            )
            self._prompt_logprobs[position + 1 :] = scored

    def edits(self, tokens: Sequence[int], draft: Sequence[int]) -> list[LogitEdits] | None:
        """Returns the edits of the rows after `tokens` and after each draft token.

        It returns None if the grammar has yet to say what may follow.
        """
        mask = None
        if self.guide is not None and (mask := self.guide.allowed(_MASK_TIMEOUT_S)) is None:
            return None
        return [self._penalties.edits(tokens, draft[:row], mask) for row in range(len(draft) + 1)]

    def chose(self, token: pb.Token, logits: Tensor) -> None:
        """Advances the grammar by a sampled token, and adds log-probabilities from raw logits."""
        if self.guide is not None and not token.finish_reason:
            self.guide.advance([token.id])
        if self._request.HasField("logprobs"):
            token.logprobs.CopyFrom(
                _logprobs_of(logits[None], [token.id], self._request.logprobs)[0]
            )
        token.prompt_logprobs.extend(self._prompt_logprobs)
        self._prompt_logprobs = []


def _logprobs_of(logits: Tensor, chosen: Sequence[int], top: int) -> list[TokenLogprobs]:
    logprobs = logits.float().log_softmax(1)
    of_chosen = logprobs.gather(1, upload(list(chosen), logits.device)[:, None])
    ranks, chosen_values = (1 + (logprobs > of_chosen).sum(1)).tolist(), of_chosen[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(top))
    return [
        TokenLogprobs(
            chosen=Candidate(token_id=token, logprob=chosen_values[row], rank=ranks[row]),
            top=[
                Candidate(token_id=other, logprob=values[row][index], rank=index + 1)
                for index, other in enumerate(ids[row])
            ],
        )
        for row, token in enumerate(chosen)
    ]
