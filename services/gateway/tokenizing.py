"""Tokenize and detokenize, behind both APIs."""

from collections.abc import Sequence
from functools import partial

from shoal.proto.inference_pb2 import (
    DetokenizeReply,
    DetokenizeRequest,
    TokenizeReply,
    TokenizeRequest,
)
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import InvalidRequestError
from shoal.services.gateway.checks import check_tokens, check_tools
from shoal.services.gateway.limits import require_at_most
from shoal.services.gateway.media import Decoded, MediaReader, size_of
from shoal.services.gateway.offer import Offer
from shoal.services.gateway.prompts import Prompts
from shoal.services.waiting import aside_unless_small

_MOST_CONTEXTS = 4  # of tokens to detokenize


class Tokenizing:
    def __init__(self, offer: Offer, tokenizer: Tokenizer, media: MediaReader) -> None:
        self._offer = offer
        self._tokenizer = tokenizer
        self._media = media
        self._prompts = Prompts(offer, tokenizer)

    async def tokenize(self, request: TokenizeRequest) -> TokenizeReply:
        self._offer.require_model(request.model)
        decoded = await self._media.decode(request)
        reading = partial(self._tokens, request, decoded)
        tokens = await aside_unless_small(reading, size_of(request, decoded))
        return TokenizeReply(token_ids=tokens, context=self._offer.context)

    async def detokenize(self, request: DetokenizeRequest) -> DetokenizeReply:
        self._offer.require_model(request.model)
        tokens = request.token_ids
        require_at_most("token_ids", len(tokens), _MOST_CONTEXTS * self._offer.context, "tokens")
        check_tokens("token_ids", tokens, self._offer)
        text = await aside_unless_small(partial(self.decode, tokens), len(tokens))
        return DetokenizeReply(text=text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, special=True)

    def _tokens(self, request: TokenizeRequest, decoded: Decoded) -> list[int]:
        if request.prompt and request.messages:
            raise InvalidRequestError("prompt: cannot be given together with messages")
        if request.messages:
            check_tools(request.tools)
            tokens = self._prompts.chat("messages", request.messages, request, decoded).tokens
            vision, known = self._offer.vision, range(self._offer.vocabulary)
            return [t if t in known else vision.placeholder for t in tokens] if vision else tokens
        whole = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self._prompts.text("prompt", request.prompt, whole)
