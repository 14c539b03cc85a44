"""Tokenizes and detokenizes for both APIs."""

from shoal.proto.inference_pb2 import (
    DetokenizeReply,
    DetokenizeRequest,
    TokenizeReply,
    TokenizeRequest,
)
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs.limits import require_at_most
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.processor import InputProcessor
from shoal.services.gateway.inputs.validation import check_tokens

_MOST_CONTEXTS = 4  # so many times the context may be detokenized at once


class TokenizerApi:
    """Serves the requests that need the tokenizer and no worker."""

    def __init__(
        self, served: ServedModel, tokenizer: Tokenizer, inputs: InputProcessor, offload: Offload
    ) -> None:
        self._served = served
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._offload = offload

    async def tokenize(self, request: TokenizeRequest, tenant: str) -> TokenizeReply:
        self._served.require_model(request.model)
        tokens = await self._inputs.tokenize(request, tenant)
        return TokenizeReply(token_ids=tokens, context=self._served.context)

    async def detokenize(self, request: DetokenizeRequest, tenant: str) -> DetokenizeReply:
        self._served.require_model(request.model)
        tokens = request.token_ids
        require_at_most("token_ids", len(tokens), _MOST_CONTEXTS * self._served.context, "tokens")

        def decode() -> str:
            check_tokens("token_ids", tokens, self._served)
            return self._tokenizer.decode(tokens, special=True)

        return DetokenizeReply(text=await self._offload.run(tenant, decode, len(tokens)))
