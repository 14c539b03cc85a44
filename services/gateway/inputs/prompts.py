"""Turns a prompt of any kind into tokens, refusing quickly what cannot fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal.proto.inference_pb2 import GenerateRequest, Message, Prompt, TokenizeRequest
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import SegmentMemo, Tokenizer
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.conversation import ConversationWriter, adds_generation_prompt
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.media import DecodedMedia, encode_media_chat
from shoal.services.gateway.inputs.validation import check_tokens, check_tools
from shoal.services.gateway.tools.schemas import Request, tools_on_offer
from shoal.services.infra.errors import ContextLengthError, InvalidRequestError, quoted
from shoal.services.media.layout import MediaPrompt

_KINDS = ("prompt", "messages", "token_ids", "batch")
_ROLES = ("system", "user", "assistant", "tool")
_SAMPLE_CHARS = 8  # for each token of the context, which is twice what prose takes
_LAST_TOKENS = 8  # of a prompt, which show whether it has opened or closed a thought


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt that is ready to be served."""

    tokens: list[int]
    tiles: dict[int, bytes]  # by where each starts
    thought: ThoughtState | None  # None unless the answer is a message of the assistant's


class PromptTokenizer:
    """Tokenises text and conversations, and checks that they fit the context."""

    def __init__(self, served: ServedModel, tokenizer: Tokenizer, chat: ChatFormat) -> None:
        self._served = served
        self._tokenizer = tokenizer
        self._thought_tags = chat.thought
        self._writer = ConversationWriter(chat, tokenizer)
        self._limit = f"{context_limit(served)}, and the answer needs at least one"

    def for_generation(
        self, request: GenerateRequest, media: DecodedMedia, memo: SegmentMemo | None
    ) -> list[EncodedPrompt]:
        """Returns each of the request's prompts, tokenised and checked."""
        _kind(request, "")
        prompts, tiles = [], 0
        for prefix, prompt in prompts_in(request):
            assert not isinstance(prompt, TokenizeRequest)
            prompts.append(self._encode_prompt(prompt, request, prefix, media, memo))
            tiles += len(prompts[-1].tiles) * max(request.n, 1)
            field = "batch" if request.batch else "n"
            limits.require_at_most(field, tiles, limits.TILES_IN_ALL, "tiles over the answers")
        return prompts

    def check_length(self, request: Request) -> None:
        """Refuses a single prompt that is far too long, before it waits for a sandbox."""
        self._refuse_if_far_too_long("prompt", {"prompt": request.prompt}, request)
        check_tools(request.tools)
        texts = _texts("messages", request.messages, request)
        self._refuse_if_far_too_long("messages", texts, request)

    def tokenize(self, request: TokenizeRequest, media: DecodedMedia) -> list[int]:
        """Returns the tokens of a prompt, which may be somewhat longer than the context."""
        if request.prompt and request.messages:
            raise InvalidRequestError("prompt: cannot be given together with messages")
        if request.messages:
            check_tools(request.tools)
            tokens = self._encode_chat("messages", request.messages, request, media, None).tokens
            vision, known = self._served.vision, range(self._served.vocabulary)
            return [t if t in known else vision.placeholder for t in tokens] if vision else tokens
        whole = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self._encode_text("prompt", request.prompt, request, whole)

    def _encode_text(
        self, field: str, text: str, request: Request, whole: bool = True
    ) -> list[int]:
        self._refuse_if_far_too_long(field, {field: text}, request)
        return self._tokenizer.encode(self._within_reach(text, request), whole=whole)

    def _encode_chat(
        self,
        field: str,
        messages: Sequence[Message],
        request: Request,
        media: DecodedMedia,
        memo: SegmentMemo | None,
    ) -> MediaPrompt:
        for index, message in enumerate(messages):
            if message.role not in _ROLES:
                role, known = quoted(message.role), ", ".join(_ROLES)
                raise InvalidRequestError(f"{field}.{index}.role: {role} is not one of {known}")
        has_media = any(message.media for message in messages)
        if not has_media and not any(turn.content or turn.tool_calls for turn in messages):
            raise InvalidRequestError(f"{field}: their content is empty")
        self._refuse_if_far_too_long(field, _texts(field, messages, request), request)
        if has_media:
            if _is_truncated(request):
                raise InvalidRequestError("truncate_prompt_tokens: this cannot cut images")
            return encode_media_chat(
                field, messages, request, self._writer, self._tokenizer, self._served, media
            )
        chat = self._writer.write(messages, request)
        tokens = self._tokenizer.encode_chat(
            chat.turns,
            chat.tools,
            lambda text: self._within_reach(text, request),
            options=chat.options,
            memo=memo,
        )
        return MediaPrompt(tokens)

    def _encode_prompt(
        self,
        prompt: GenerateRequest | Prompt,
        request: GenerateRequest,
        prefix: str,
        media: DecodedMedia,
        memo: SegmentMemo | None,
    ) -> EncodedPrompt:
        kind, context = _kind(prompt, prefix), self._served.context
        field = prefix + kind
        if tools_on_offer(request) and kind != "messages":
            raise InvalidRequestError(f"tools: these need messages, and not {kind}")
        if kind == "messages":
            encoded = self._encode_chat(field, prompt.messages, request, media, memo)
        elif kind == "prompt":
            encoded = MediaPrompt(self._encode_text(field, prompt.prompt, request))
        else:
            encoded = MediaPrompt(list(prompt.token_ids[-context:]))
        count = len(prompt.token_ids) or len(encoded.tokens)
        if _is_truncated(request):
            count = request.truncate_prompt_tokens
            count = min(count if count > 0 else max(context - request.max_tokens, 1), context - 1)
            encoded = replace(encoded, tokens=encoded.tokens[-count:])
        if not encoded.tokens:
            raise InvalidRequestError(f"{field}: it is empty once tokenised")
        if count >= context:
            raise ContextLengthError(f"{field}: {count} tokens are too many; {self._limit}")
        if not encoded.tiles:
            check_tokens(field, encoded.tokens, self._served)
        thought = self._thought_state(prompt, request, encoded) if kind == "messages" else None
        return EncodedPrompt(encoded.tokens, dict(encoded.tiles), thought)

    def _thought_state(
        self, prompt: GenerateRequest | Prompt, request: GenerateRequest, encoded: MediaPrompt
    ) -> ThoughtState:
        tags = self._thought_tags
        if tags and request.continue_final_message:
            return tags.state_within(prompt.messages[-1].content)
        if tags is None or not adds_generation_prompt(request):
            return ThoughtState.NONE
        last = [t for t in encoded.tokens[-_LAST_TOKENS:] if t < self._served.vocabulary]
        return tags.state_after(self._tokenizer.decode(last, special=True))

    def _within_reach(self, text: str, request: Request) -> str:
        """Leaves out the start of a text that truncation would drop, rather than tokenise it."""
        most_chars = 2 * _SAMPLE_CHARS * self._served.context
        return text[-most_chars:] if _is_truncated(request) else text

    def _refuse_if_far_too_long(self, field: str, texts: dict[str, str], request: Request) -> None:
        """Refuses texts, given by field, that cannot fit, without tokenising all of them."""
        if _is_truncated(request):
            return
        context, tokenizer, text = self._served.context, self._tokenizer, "".join(texts.values())
        sample, least = text[: _SAMPLE_CHARS * context], len(text) // tokenizer.longest_token_chars
        if least < context:
            least = len(tokenizer.encode(sample)) if len(text) > 2 * len(sample) else 0
            if least <= 1.1 * context:
                return
        longest = max(texts, key=lambda name: len(texts[name]))
        detail = f"; {longest} has {len(texts[longest])}" if longest != field else ""
        raise ContextLengthError(
            f"{field}: {len(text)} characters are too many; they are at least {least} tokens, "
            f"but {self._limit}{detail}"
        )


def context_limit(served: ServedModel) -> str:
    """Returns the words by which clients, such as LiteLLM, know that a prompt is too long."""
    return f"this model's maximum context length is {served.context} tokens"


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


def _is_truncated(request: Request) -> bool:
    return isinstance(request, GenerateRequest) and request.HasField("truncate_prompt_tokens")


def _texts(field: str, messages: Sequence[Message], request: Request) -> dict[str, str]:
    """Returns, by its field, every text from the client that the chat template is given.

    Thoughts are left out, since templates drop most of them.
    """
    calls = sum(len(message.tool_calls) for message in messages)
    limits.require_at_most(field, calls, limits.MESSAGES, "tool calls")
    texts = {"chat_template_kwargs": request.chat_template_kwargs}
    for index, tool in enumerate(tools_on_offer(request)):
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
