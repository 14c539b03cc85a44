"""Replies in OpenAI's form. Each class writes one request's, whole or as chunks."""

import codecs
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from shoal.proto.inference_pb2 import Candidate, GenerateReply, TokenLogprobs, ToolCall
from shoal.services import rpc
from shoal.services.gateway.openai_bodies import CompletionBody, GenerationBody
from shoal.services.gateway.reception import Call

Json = dict[str, Any]


class Replies:
    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, body: GenerationBody, call: Call) -> None:
        self._call = call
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

    def __init__(self, model: str, body: GenerationBody, call: Call) -> None:
        super().__init__(model, body, call)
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
        if reply.logprobs:
            places = [
                _candidate(place.chosen) | {"top_logprobs": list(map(_candidate, place.top))}
                for place in reply.logprobs
            ]
            logprobs = {"content": places}
        return {"delta" if streamed else "message": said, "logprobs": logprobs}


class _Offsets:
    """Where each token begins in a text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0

    def of_next(self, token: Candidate) -> int:
        at, self._chars = self._chars, self._chars + len(self._decoder.decode(token.raw))
        return at


class CompletionReplies(Replies):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: CompletionBody, call: Call, decode: Callable[[list[int]], str]
    ) -> None:
        super().__init__(model, body, call)
        self._body = body
        self._decode = decode
        self._echoes = body.prompts if body.echo else None
        self._is_only_echo = body.is_only_echo
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        text, places, ending = reply.text, list(reply.logprobs), {}
        if self._is_only_echo:
            text, places, ending = "", [], {"finish_reason": "length"}
        if first and self._echoes is not None:
            prompt = self._echoes[reply.index // (self._body.n or 1)]
            text = (prompt if isinstance(prompt, str) else self._decode(prompt)) + text
            places = [*reply.prompt_logprobs, *places]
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
            "text_offset": [self._offsets[reply.index].of_next(place.chosen) for place in places],
        }
        return {"text": text, "logprobs": logprobs, **ending}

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
