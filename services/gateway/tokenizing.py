"""Tokenize and detokenize, behind both APIs."""

from functools import partial

from shoal.proto.inference_pb2 import (
    DetokenizeReply,
    DetokenizeRequest,
    TokenizeReply,
    TokenizeRequest,
)
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs.limits import require_at_most
from shoal.services.gateway.inputs.media import pixel_bytes
from shoal.services.gateway.inputs.media_reader import MediaReader
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.prompts import check_counts
from shoal.services.gateway.inputs.validation import check_tokens
from shoal.services.gateway.planner import RequestPlanner

_MOST_CONTEXTS = 4  # of tokens to detokenize


class TokenizerApi:
    def __init__(
        self, offer: ServedModel, tokenizer: Tokenizer, media: MediaReader, offload: Offload
    ) -> None:
        self._offer = offer
        self._tokenizer = tokenizer
        self._media = media
        self._offload = offload

    async def tokenize(self, request: TokenizeRequest, tenant: str) -> TokenizeReply:
        self._offer.require_model(request.model)
        check_counts(request)
        decoded = await self._media.decode(request, tenant)
        reading = partial(RequestPlanner.tokens, request=request, decoded=decoded)
        tokens = await self._offload.read(tenant, reading, request, pixel_bytes(decoded))
        return TokenizeReply(token_ids=tokens, context=self._offer.context)

    async def detokenize(self, request: DetokenizeRequest, tenant: str) -> DetokenizeReply:
        self._offer.require_model(request.model)
        tokens = request.token_ids
        require_at_most("token_ids", len(tokens), _MOST_CONTEXTS * self._offer.context, "tokens")

        def decode() -> str:
            check_tokens("token_ids", tokens, self._offer)
            return self._tokenizer.decode(tokens, special=True)

        return DetokenizeReply(text=await self._offload.call(tenant, decode, len(tokens)))
