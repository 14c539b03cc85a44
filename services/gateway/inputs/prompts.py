"""Turns a prompt of any kind into tokens, refusing quickly what cannot fit."""

from collections.abc import Sequence

from shoal.proto.inference_pb2 import GenerateRequest, Message, Prompt, TokenizeRequest, Tool
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.media import DecodedMedia, encode_media_chat
from shoal.services.gateway.inputs.validation import check_tokens, check_tools
from shoal.services.gateway.tools.dialects import Request, dialect_of, tools_on_offer
from shoal.services.infra.errors import InvalidRequestError, quoted
from shoal.services.media.layout import MediaPrompt

_KINDS = ("prompt", "messages", "token_ids", "batch")
_ROLES = ("system", "user", "assistant", "tool")
_SAMPLE_CHARS = 8  # for each token of the context, which is twice what prose takes


class PromptTokenizer:
    """Tokenises text and conversations, and checks that they fit the context."""

    def __init__(self, served: ServedModel, tokenizer: Tokenizer) -> None:
        self.dialect = dialect_of(tokenizer)
        self._served = served
        self._tokenizer = tokenizer
        self._limit = f"the context is {served.context} tokens, and the answer needs at least one"

    def for_generation(self, request: GenerateRequest, media: DecodedMedia) -> list[MediaPrompt]:
        """Returns each of the request's prompts, tokenised and checked."""
        _kind(request, "")
        prompts, tiles = [], 0
        for prefix, prompt in prompts_in(request):
            assert not isinstance(prompt, TokenizeRequest)
            prompts.append(self._encode_prompt(prompt, request, prefix, media))
            tiles += len(prompts[-1].tiles) * max(request.n, 1)
            field = "batch" if request.batch else "n"
            limits.require_at_most(field, tiles, limits.TILES_IN_ALL, "tiles over the answers")
        return prompts

    def check_length(self, request: Request) -> None:
        """Refuses a single prompt that is far too long, before it waits for a sandbox."""
        self._refuse_if_far_too_long("prompt", {"prompt": request.prompt})
        check_tools(request.tools)
        texts = _texts("messages", request.messages, tools_on_offer(request))
        self._refuse_if_far_too_long("messages", texts)

    def tokenize(self, request: TokenizeRequest, media: DecodedMedia) -> list[int]:
        """Returns the tokens of a prompt, which may be somewhat longer than the context."""
        if request.prompt and request.messages:
            raise InvalidRequestError("prompt: cannot be given together with messages")
        if request.messages:
            check_tools(request.tools)
            tokens = self._encode_chat("messages", request.messages, request, media).tokens
            vision, known = self._served.vision, range(self._served.vocabulary)
            return [t if t in known else vision.placeholder for t in tokens] if vision else tokens
        whole = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self._encode_text("prompt", request.prompt, whole)

    def _encode_text(self, field: str, text: str, whole: bool = True) -> list[int]:
        self._refuse_if_far_too_long(field, {field: text})
        return self._tokenizer.encode(text, whole=whole)

    def _encode_chat(
        self, field: str, messages: Sequence[Message], request: Request, media: DecodedMedia
    ) -> MediaPrompt:
        for index, message in enumerate(messages):
            if message.role not in _ROLES:
                role, known = quoted(message.role), ", ".join(_ROLES)
                raise InvalidRequestError(f"{field}.{index}.role: {role} is not one of {known}")
        has_media = any(message.media for message in messages)
        if not has_media and not any(turn.content or turn.tool_calls for turn in messages):
            raise InvalidRequestError(f"{field}: their content is empty")
        tokenizer, tools = self._tokenizer, tools_on_offer(request)
        self._refuse_if_far_too_long(field, _texts(field, messages, tools))
        if has_media:
            return encode_media_chat(
                field, messages, tools, self.dialect, tokenizer, self._served, media
            )
        turns, tool_schemas = self.dialect.conversation(messages, tools)
        thinking = request.enable_thinking if request.HasField("enable_thinking") else None
        return MediaPrompt(tokenizer.encode_chat(turns, tool_schemas, thinking=thinking))

    def _encode_prompt(
        self, prompt: GenerateRequest | Prompt, request: Request, prefix: str, media: DecodedMedia
    ) -> MediaPrompt:
        kind = _kind(prompt, prefix)
        field, tokens = prefix + kind, list(prompt.token_ids[: self._served.context])
        if tools_on_offer(request) and kind != "messages":
            raise InvalidRequestError(f"tools: these need messages, and not {kind}")
        if kind == "prompt":
            tokens = self._encode_text(field, prompt.prompt)
        encoded = (
            self._encode_chat(field, prompt.messages, request, media)
            if kind == "messages"
            else MediaPrompt(tokens)
        )
        tokens = encoded.tokens
        if not tokens:
            raise InvalidRequestError(f"{field}: it is empty once tokenised")
        if (count := len(prompt.token_ids) or len(tokens)) >= self._served.context:
            raise InvalidRequestError(f"{field}: {count} tokens are too many; {self._limit}")
        if not encoded.tiles:
            check_tokens(field, tokens, self._served)
        return encoded

    def _refuse_if_far_too_long(self, field: str, texts: dict[str, str]) -> None:
        """Refuses texts, given by field, that cannot fit, without tokenising all of them."""
        context, tokenizer, text = self._served.context, self._tokenizer, "".join(texts.values())
        sample = text[: _SAMPLE_CHARS * context]
        if len(text) > context * tokenizer.longest_token_chars or (
            len(text) > 2 * len(sample) and len(tokenizer.encode(sample)) > 1.1 * context
        ):
            longest = max(texts, key=lambda name: len(texts[name]))
            detail = f"; {longest} has {len(texts[longest])}" if longest != field else ""
            raise InvalidRequestError(
                f"{field}: {len(text)} characters are too many; {self._limit}{detail}"
            )


def prompts_in(request: Request) -> list[tuple[str, Request | Prompt]]:
    """Returns each prompt, after the prefix of its fields' names."""
    if isinstance(request, GenerateRequest) and request.batch:
        return [(f"batch.{at}.", prompt) for at, prompt in enumerate(request.batch)]
    return [("", request)]


def check_counts(request: Request) -> None:
    """Bounds the prompts and messages. Call it before anything loops over them."""
    if isinstance(request, GenerateRequest):
        limits.require_at_most("batch", len(request.batch), limits.ANSWERS, "prompts")
    for prefix, prompt in prompts_in(request):
        limits.require_at_most(
            f"{prefix}messages", len(prompt.messages), limits.MESSAGES, "messages"
        )


def _texts(field: str, messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, str]:
    """Returns, by its field, every text from the client that the chat template is given."""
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


def _kind(prompt: GenerateRequest | Prompt, prefix: str) -> str:
    """Returns the one field in which the prompt is given."""
    kinds = [name for name in _KINDS if getattr(prompt, name, None)]
    if not kinds:
        raise InvalidRequestError(
            f"{prefix}prompt: it is empty; give a prompt, messages or token_ids"
        )
    if len(kinds) > 1:
        raise InvalidRequestError(f"{prefix}{kinds[0]}: cannot be given together with {kinds[1]}")
    return kinds[0]
