"""Writes replies in OpenAI's form, whole or as chunks of a stream."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shoal.proto.inference_pb2 import (
    Candidate,
    GenerateReply,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.openai_api.bodies import ChatBody, CompletionBody, GenerationBody
from shoal.services.gateway.outputs.offsets import starts_in
from shoal.services.infra import rpc

Json = dict[str, Any]


class ReplyWriter:
    """Writes the replies to one request. It remembers what it has sent, so they go in order."""

    prefix: str
    response_kind: str
    chunk_kind: str

    def __init__(
        self, model: str, body: GenerationBody, call: ApiCall, tokenizer: Tokenizer
    ) -> None:
        self._api_call = call
        self._tokenizer = tokenizer
        self._hides_stop = not body.include_stop_str_in_output
        self._hides_special_tokens = body.skip_special_tokens is not False
        self._has_token_ids = bool(body.return_token_ids)
        self._has_prompt_logprobs = body.prompt_logprobs is not None
        self._has_continuous_usage = bool(
            body.stream_options and body.stream_options.continuous_usage_stats
        )
        self._started: set[int] = set()
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, answers: Sequence[GenerateReply]) -> Json:
        """Returns a whole response, with the first answer's report. Several each have their own."""
        choices = [self._choice(answer, streamed=False) for answer in answers]
        for choice, answer in zip(choices, answers, strict=True) if len(answers) > 1 else ():
            choice["shoal"] = rpc.as_dict(answer.report)
        rest: Json = {"shoal": rpc.as_dict(answers[0].report), "usage": self._usage()}
        rest |= self._prompt_token_ids(answers[0])
        return {**self._head, "object": self.response_kind, "choices": choices, **rest}

    def chunk(self, reply: GenerateReply) -> Json:
        chunk = {**self._head, "object": self.chunk_kind, "choices": [self._choice(reply, True)]}
        if reply.finish_reason:
            chunk["shoal"] = rpc.as_dict(reply.report)
        if self._has_token_ids:
            chunk |= self._prompt_token_ids(reply)
        if self._has_continuous_usage:
            chunk["usage"] = self._usage()
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        raise NotImplementedError

    def _prompt_token_ids(self, reply: GenerateReply) -> Json:
        return {"prompt_token_ids": list(reply.prompt_token_ids)} if reply.prompt_token_ids else {}

    def _entries_with_offsets(
        self, reply: GenerateReply, before: bytes = b""
    ) -> tuple[list[TokenLogprobs], list[int]]:
        """Returns a reply's logprobs, less a stop string's, and their offsets in its text."""
        entries = list(reply.logprobs)
        if not entries:
            return [], []
        hidden = self._tokenizer.special_tokens if self._hides_special_tokens else frozenset()
        spellings = [
            b"" if entry.chosen.token_id in hidden else entry.chosen.raw for entry in entries
        ]
        starts = starts_in(reply.text, spellings, before)
        is_only_text = not (reply.reasoning or reply.tool_calls)
        if reply.stop_string and self._hides_stop and is_only_text:
            starts = [start for start in starts if start < len(reply.text)]
        return entries[: len(starts)], starts

    def _choice(self, reply: GenerateReply, streamed: bool) -> Json:
        index, first = reply.index, reply.index not in self._started
        self._started.add(index)
        choice: Json = {"index": index, "finish_reason": reply.finish_reason or None}
        if self._has_token_ids:
            choice |= {"token_ids": list(reply.token_ids), **self._prompt_token_ids(reply)}
        if first and self._has_prompt_logprobs:
            choice["prompt_logprobs"] = [_by_token_id(entry) for entry in reply.prompt_logprobs]
        return choice | self._content(reply, first, streamed)

    def _usage(self) -> Json:
        usage = self._api_call.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._api_call.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class ChatWriter(ReplyWriter):
    """Writes the replies of `/v1/chat/completions`."""

    prefix, response_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatBody, call: ApiCall, tokenizer: Tokenizer) -> None:
        super().__init__(model, body, call, tokenizer)
        self._has_logprobs = bool(body.logprobs)
        self._has_reasoning = body.include_reasoning is not False

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        """Sends the role with the first token. Any sooner, it would fake the time to that token."""
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = reply.text
        if (reasoning := reply.reasoning) and self._has_reasoning:  # clients read one or the other
            message["reasoning"] = message["reasoning_content"] = reasoning
        if reply.tool_call_deltas if streamed else reply.tool_calls:
            message["content"] = reply.text or None
            calls, deltas = map(_tool_call, reply.tool_calls), map(_delta, reply.tool_call_deltas)
            message["tool_calls"] = list(deltas if streamed else calls)
        logprobs = None
        if self._has_logprobs:
            entries = [
                _candidate(entry.chosen) | {"top_logprobs": list(map(_candidate, entry.top))}
                for entry in self._entries_with_offsets(reply)[0]
            ]
            logprobs = {"content": entries}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


class CompletionWriter(ReplyWriter):
    """Writes the replies of `/v1/completions`, which may echo the prompt."""

    prefix, response_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: CompletionBody, call: ApiCall, tokenizer: Tokenizer
    ) -> None:
        super().__init__(model, body, call, tokenizer)
        self._body = body
        self._prompts = body.prompts
        self._is_only_echo = body.is_only_echo
        self._chars: Counter[int] = Counter()  # sent so far, for each answer
        self._has_text: set[int] = set()  # the answers that have had text of their own

    def _content(self, reply: GenerateReply, first: bool, streamed: bool) -> Json:
        prompt = self._prompts[reply.index // (self._body.n or 1)]
        text, entries, starts, ending = "", list[TokenLogprobs](), list[int](), {}
        if first and self._body.echo:
            text, entries = self._text_of(prompt), list(reply.prompt_logprobs)
            if self._body.logprobs is not None:
                starts = self._starts_in_prompt(prompt, text, entries)
        if self._is_only_echo:
            ending = {"finish_reason": "length"}
        else:
            before = b"" if reply.index in self._has_text else self._last_bytes(prompt)
            new_entries, new_starts = self._entries_with_offsets(reply, before)
            entries += new_entries
            starts += [self._chars[reply.index] + len(text) + start for start in new_starts]
            text += reply.text
        self._chars[reply.index] += len(text)
        if reply.text:
            self._has_text.add(reply.index)
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None, **ending}
        known = [entry.chosen.HasField("logprob") for entry in entries]
        logprobs = {
            "tokens": [_spelling(entry.chosen) for entry in entries],
            "token_logprobs": [
                entry.chosen.logprob if is_known else None
                for entry, is_known in zip(entries, known, strict=True)
            ],
            "top_logprobs": [
                {_spelling(token): token.logprob for token in (*entry.top, entry.chosen)}
                if is_known
                else None
                for entry, is_known in zip(entries, known, strict=True)
            ],
            "text_offset": starts,
        }
        return {"text": text, "logprobs": logprobs, **ending}

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, special=True)

    def _starts_in_prompt(
        self, prompt: str | list[int], text: str, entries: Sequence[TokenLogprobs]
    ) -> list[int]:
        if isinstance(prompt, str):  # whose tokens may spell it otherwise, once it is normalised
            return self._tokenizer.starts(prompt)
        return starts_in(text, (entry.chosen.raw for entry in entries))

    def _last_bytes(self, prompt: str | list[int]) -> bytes:
        """Returns the end of a prompt of token ids, which may stop inside a character."""
        last = [] if isinstance(prompt, str) else prompt[-3:]
        return b"".join(map(self._tokenizer.bytes_of, last))

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._is_only_echo:
            usage |= {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage


def _spelling(token: Candidate) -> str:
    """Returns a token's text, with partial characters as OpenAI writes them, so it is unique."""
    if token.text.encode() == token.raw:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


def _candidate(token: Candidate) -> Json:
    return {"token": _spelling(token), "logprob": token.logprob, "bytes": list(token.raw)}


def _by_token_id(entry: TokenLogprobs) -> Json | None:
    """Returns a prompt token's log-probabilities, as vLLM lists them."""
    if not entry.chosen.HasField("logprob"):
        return None
    return {
        str(token.token_id): {
            "logprob": token.logprob,
            "rank": token.rank,
            "decoded_token": token.text,
        }
        for token in (entry.chosen, *entry.top)
    }


def _tool_call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _delta(delta: ToolCallDelta) -> Json:
    piece = _tool_call(delta) if delta.id else {"function": {"arguments": delta.arguments}}
    return {"index": delta.index, **piece}
