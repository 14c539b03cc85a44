"""Replies in OpenAI's form. Each class writes one request's, whole or as chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shoal.proto.inference_pb2 import Candidate, GenerateReply, TokenLogprobs, ToolCall
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.openai_api.bodies import ChatBody, CompletionBody, GenerationBody
from shoal.services.gateway.outputs.offsets import starts_in
from shoal.services.infra import rpc

Json = dict[str, Any]


class Replies:
    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, model: str, body: GenerationBody, call: ApiCall, tokenizer: Tokenizer
    ) -> None:
        self._call = call
        self._tokenizer = tokenizer
        self._has_stops = bool(body.stop)
        self._stop_tokens = body.stop_token_ids or ()
        self._lists_prompt = body.prompt_logprobs is not None
        self._always_usage = bool(
            body.stream_options and body.stream_options.continuous_usage_stats
        )
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answers: Sequence[GenerateReply]) -> Json:
        """The report is the first answer's. Where there are several, each has its own too."""
        choices = [self._choice(answer, streamed=False) for answer in answers]
        for choice, answer in zip(choices, answers, strict=True) if len(answers) > 1 else ():
            choice["shoal"] = rpc.as_dict(answer.report)
        rest = {"shoal": rpc.as_dict(answers[0].report), "usage": self._usage()}
        return {**self._head, "object": self.whole_kind, "choices": choices, **rest}

    def chunk(self, reply: GenerateReply) -> Json:
        chunk = {**self._head, "object": self.chunk_kind, "choices": [self._choice(reply, True)]}
        if reply.finish_reason:
            chunk["shoal"] = rpc.as_dict(reply.report)
        if self._always_usage:
            chunk["usage"] = self._usage()
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        raise NotImplementedError

    def _placed(
        self, reply: GenerateReply, before: bytes = b""
    ) -> tuple[list[TokenLogprobs], list[int]]:
        """Returns a reply's entries, less a stop string's, and where each begins in its text."""
        places, is_special = list(reply.logprobs), self._tokenizer.is_special
        if not places:
            return [], []
        spellings = [b"" if is_special(one.chosen.token_id) else one.chosen.raw for one in places]
        starts = starts_in(reply.text, spellings, before)
        last = places[-1].chosen.token_id
        is_end_token = is_special(last) or last in self._stop_tokens
        if self._has_stops and reply.finish_reason == "stop" and not is_end_token:
            starts = [start for start in starts if start < len(reply.text)]
        return places[: len(starts)], starts

    def _choice(self, reply: GenerateReply, streamed: bool) -> Json:
        index, first = reply.index, reply.index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "finish_reason": reply.finish_reason or None}
        if first and self._lists_prompt:
            choice["prompt_logprobs"] = [_by_token_id(place) for place in reply.prompt_logprobs]
        return choice | self._content(reply, first, streamed)

    def _usage(self) -> Json:
        usage = self._call.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._call.cached_tokens},
        }


class ChatReplies(Replies):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatBody, call: ApiCall, tokenizer: Tokenizer) -> None:
        super().__init__(model, body, call, tokenizer)
        self._has_logprobs = bool(body.logprobs)
        self._calls: Counter[int] = Counter()  # sent so far, for each answer

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        """The role rides on the first token; sent sooner, it would fake the time to that token."""
        said: Json = {"role": "assistant"} if first else {}
        said["content"] = reply.text
        if reply.tool_calls:
            said["content"] = reply.text or None
            said["tool_calls"] = [_call(call) for call in reply.tool_calls]
            for call in said["tool_calls"] if streamed else ():
                call["index"] = self._calls[reply.index]
                self._calls[reply.index] += 1
        logprobs = None
        if self._has_logprobs:
            places = [
                _candidate(place.chosen) | {"top_logprobs": list(map(_candidate, place.top))}
                for place in self._placed(reply)[0]
            ]
            logprobs = {"content": places}
        return {"delta" if streamed else "message": said, "logprobs": logprobs}


class CompletionReplies(Replies):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: CompletionBody, call: ApiCall, tokenizer: Tokenizer
    ) -> None:
        super().__init__(model, body, call, tokenizer)
        self._body = body
        self._prompts = body.prompts
        self._is_only_echo = body.is_only_echo
        self._chars: Counter[int] = Counter()  # sent so far, for each answer
        self._said: set[int] = set()  # the answers that have had text of their own

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        prompt = self._prompts[reply.index // (self._body.n or 1)]
        text, places, starts, ending = "", list[TokenLogprobs](), list[int](), {}
        if first and self._body.echo:
            text, places = self._text_of(prompt), list(reply.prompt_logprobs)
            if self._body.logprobs is not None:
                starts = self._starts_in_prompt(prompt, text, places)
        if self._is_only_echo:
            ending = {"finish_reason": "length"}
        else:
            before = b"" if reply.index in self._said else self._last_bytes(prompt)
            own, own_starts = self._placed(reply, before)
            places += own
            starts += [self._chars[reply.index] + len(text) + start for start in own_starts]
            text += reply.text
        self._chars[reply.index] += len(text)
        if reply.text:
            self._said.add(reply.index)
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None, **ending}
        known = [place.chosen.HasField("logprob") for place in places]
        logprobs = {
            "tokens": [_spelling(place.chosen) for place in places],
            "token_logprobs": [
                place.chosen.logprob if is_known else None
                for place, is_known in zip(places, known, strict=True)
            ],
            "top_logprobs": [
                {_spelling(one): one.logprob for one in (*place.top, place.chosen)}
                if is_known
                else None
                for place, is_known in zip(places, known, strict=True)
            ],
            "text_offset": starts,
        }
        return {"text": text, "logprobs": logprobs, **ending}

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, special=True)

    def _starts_in_prompt(
        self, prompt: str | list[int], text: str, places: Sequence[TokenLogprobs]
    ) -> list[int]:
        if isinstance(prompt, str):  # whose tokens may spell it otherwise, once it is normalised
            return self._tokenizer.starts(prompt)
        return starts_in(text, (place.chosen.raw for place in places))

    def _last_bytes(self, prompt: str | list[int]) -> bytes:
        """A prompt of token ids may end inside a character, which the answer then finishes."""
        last = [] if isinstance(prompt, str) else prompt[-3:]
        return b"".join(map(self._tokenizer.bytes_of, last))

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._is_only_echo:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage


def _spelling(token: Candidate) -> str:
    """Parts of characters are written as OpenAI writes them, so that no two tokens are alike."""
    if token.text.encode() == token.raw:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _candidate(token: Candidate) -> Json:
    return {"token": _spelling(token), "logprob": token.logprob, "bytes": list(token.raw)}


def _by_token_id(place: TokenLogprobs) -> Json | None:
    """As vLLM lists a prompt's."""
    if not place.chosen.HasField("logprob"):
        return None
    return {
        str(one.token_id): {"logprob": one.logprob, "rank": one.rank, "decoded_token": one.text}
        for one in (place.chosen, *place.top)
    }


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
