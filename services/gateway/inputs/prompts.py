"""Turns a prompt of any kind into tokens, refusing quickly what cannot fit."""

from collections.abc import Sequence

from shoal.proto.inference_pb2 import GenerateRequest, Message, Prompt, TokenizeRequest, Tool
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.media import Decoded, illustrated_chat
from shoal.services.gateway.inputs.validation import check_tokens, check_tools
from shoal.services.gateway.tools.dialects import Request, dialect_of, tools_on_offer
from shoal.services.infra.errors import InvalidRequestError, quoted
from shoal.services.media.layout import MediaPrompt

_KINDS = ("prompt", "messages", "token_ids", "batch")
_ROLES = ("system", "user", "assistant", "tool")
_SAMPLE_CHARS = 8  # for each token of the context, which is twice what prose takes


class PromptTokenizer:
    def __init__(self, offer: ServedModel, tokenizer: Tokenizer) -> None:
        self.dialect = dialect_of(tokenizer)
        self._offer = offer
        self._tokenizer = tokenizer
        self._limit = f"the context is {offer.context} tokens, and the answer needs at least one"

    def of(self, request: GenerateRequest, decoded: Decoded) -> list[MediaPrompt]:
        _kind(request, "")
        prompts, tiles = [], 0
        for within, one in prompts_in(request):
            assert not isinstance(one, TokenizeRequest)
            prompts.append(self._fitting(one, request, within, decoded))
            tiles += len(prompts[-1].tiles) * max(request.n, 1)
            field = "batch" if request.batch else "n"
            limits.require_at_most(field, tiles, limits.TILES_IN_ALL, "tiles over the answers")
        return prompts

    def refuse_if_hopeless(self, request: Request) -> None:
        """Spares a lone prompt that is far too long the wait for a sandbox."""
        self._refuse_if_far_too_long("prompt", {"prompt": request.prompt})
        check_tools(request.tools)
        texts = _texts("messages", request.messages, tools_on_offer(request))
        self._refuse_if_far_too_long("messages", texts)

    def tokens(self, request: TokenizeRequest, decoded: Decoded) -> list[int]:
        if request.prompt and request.messages:
            raise InvalidRequestError("prompt: cannot be given together with messages")
        if request.messages:
            check_tools(request.tools)
            tokens = self.chat("messages", request.messages, request, decoded).tokens
            vision, known = self._offer.vision, range(self._offer.vocabulary)
            return [t if t in known else vision.placeholder for t in tokens] if vision else tokens
        whole = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self.text("prompt", request.prompt, whole)

    def text(self, field: str, text: str, whole: bool = True) -> list[int]:
        self._refuse_if_far_too_long(field, {field: text})
        return self._tokenizer.encode(text, whole=whole)

    def chat(
        self, field: str, messages: Sequence[Message], request: Request, decoded: Decoded
    ) -> MediaPrompt:
        for index, message in enumerate(messages):
            if message.role not in _ROLES:
                role, known = quoted(message.role), ", ".join(_ROLES)
                raise InvalidRequestError(f"{field}.{index}.role: {role} is not one of {known}")
        has_media = any(message.media for message in messages)
        if not has_media and not any(one.content or one.tool_calls for one in messages):
            raise InvalidRequestError(f"{field}: their content is empty")
        tokenizer, tools = self._tokenizer, tools_on_offer(request)
        self._refuse_if_far_too_long(field, _texts(field, messages, tools))
        if has_media:
            return illustrated_chat(
                field, messages, tools, self.dialect, tokenizer, self._offer, decoded
            )
        turns, offered = self.dialect.conversation(messages, tools)
        thinking = request.enable_thinking if request.HasField("enable_thinking") else None
        return MediaPrompt(tokenizer.encode_chat(turns, offered, thinking=thinking))

    def _fitting(
        self, prompt: GenerateRequest | Prompt, request: Request, within: str, decoded: Decoded
    ) -> MediaPrompt:
        kind = _kind(prompt, within)
        field, tokens = within + kind, list(prompt.token_ids[: self._offer.context])
        if tools_on_offer(request) and kind != "messages":
            raise InvalidRequestError(f"tools: these need messages, and not {kind}")
        if kind == "prompt":
            tokens = self.text(field, prompt.prompt)
        read = (
            self.chat(field, prompt.messages, request, decoded)
            if kind == "messages"
            else MediaPrompt(tokens)
        )
        tokens = read.tokens
        if not tokens:
            raise InvalidRequestError(f"{field}: it is empty once tokenised")
        if (count := len(prompt.token_ids) or len(tokens)) >= self._offer.context:
            raise InvalidRequestError(f"{field}: {count} tokens are too many; {self._limit}")
        if not read.tiles:
            check_tokens(field, tokens, self._offer)
        return read

    def _refuse_if_far_too_long(self, field: str, texts: dict[str, str]) -> None:
        """Takes the texts by their fields, and spares the cost of tokenising them all."""
        context, tokenizer, text = self._offer.context, self._tokenizer, "".join(texts.values())
        sample = text[: _SAMPLE_CHARS * context]
        if len(text) > context * tokenizer.longest_token_chars or (
            len(text) > 2 * len(sample) and len(tokenizer.encode(sample)) > 1.1 * context
        ):
            longest = max(texts, key=lambda name: len(texts[name]))
            most = f"; {longest} has {len(texts[longest])}" if longest != field else ""
            raise InvalidRequestError(
                f"{field}: {len(text)} characters are too many; {self._limit}{most}"
            )


def prompts_in(request: Request) -> list[tuple[str, Request | Prompt]]:
    """Returns each prompt, after what the names of its fields begin with."""
    if isinstance(request, GenerateRequest) and request.batch:
        return [(f"batch.{at}.", one) for at, one in enumerate(request.batch)]
    return [("", request)]


def check_counts(request: Request) -> None:
    """This comes before anything goes through the prompts or their messages."""
    if isinstance(request, GenerateRequest):
        limits.require_at_most("batch", len(request.batch), limits.ANSWERS, "prompts")
    for within, one in prompts_in(request):
        limits.require_at_most(f"{within}messages", len(one.messages), limits.MESSAGES, "messages")


def _texts(field: str, messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, str]:
    """Returns, by its field, every text of a client's that the template is given."""
    calls = sum(len(message.tool_calls) for message in messages)
    limits.require_at_most(field, calls, limits.MESSAGES, "tool calls")
    texts = {}
    for index, tool in enumerate(tools):
        texts[f"tools.{index}"] = tool.name + tool.description + tool.parameters
    for index, message in enumerate(messages):
        for name in ("content", "name", "tool_call_id"):
            texts[f"{field}.{index}.{name}"] = getattr(message, name)
        for at, call in enumerate(message.tool_calls):
            texts[f"{field}.{index}.tool_calls.{at}"] = call.id + call.name + call.arguments
    return texts


def _kind(prompt: GenerateRequest | Prompt, within: str) -> str:
    given = [name for name in _KINDS if getattr(prompt, name, None)]
    if not given:
        raise InvalidRequestError(
            f"{within}prompt: it is empty; give a prompt, messages or token_ids"
        )
    if len(given) > 1:
        raise InvalidRequestError(f"{within}{given[0]}: cannot be given together with {given[1]}")
    return given[0]
