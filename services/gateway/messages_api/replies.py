"""Writes a message in Anthropic's form, and the events of its stream."""

import json
import secrets

from shoal.proto.inference_pb2 import GenerateReply, ToolCallDelta
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.messages_api.bodies import MessagesBody
from shoal.services.gateway.outputs.blocks import Block, BlockWriter, Json
from shoal.services.infra import rpc

_SIGNATURE = "unsigned"  # some clients drop a thought that has none; Shoal checks none
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Writes one message. As in that API, a client gets thoughts only if it asked for them."""

    def __init__(self, model: str, body: MessagesBody, call: ApiCall) -> None:
        super().__init__(shows_thoughts=body.asks_for_thinking)
        self._api_call = call
        self._max_tokens = body.max_tokens
        self._eager_tools = {tool.name for tool in body.tools or () if tool.eager_input_streaming}
        self._eager_calls: set[int] = set()  # by their indexes
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def events(self, reply: GenerateReply) -> list[Json]:
        """A token that shows nothing is a ping, or a long thought would pass for a dead stream."""
        sent = self._with_calls_held(reply) if reply.tool_call_deltas else reply
        return super().events(sent) or [{"type": "ping"}]

    def _with_calls_held(self, reply: GenerateReply) -> GenerateReply:
        """Holds a call until it is complete, unless its tool asks for `eager_input_streaming`.

        This API's clients complete partial JSON, so they would run a call that broke off.
        """
        deltas = reply.tool_call_deltas
        self._eager_calls |= {delta.index for delta in deltas if delta.name in self._eager_tools}
        eager = [delta for delta in deltas if delta.index in self._eager_calls]
        whole = [
            ToolCallDelta(id=call.id, name=call.name, arguments=call.arguments)
            for call in reply.tool_calls
            if call.name not in self._eager_tools
        ]
        return GenerateReply(
            text=reply.text,
            reasoning=reply.reasoning,
            finish_reason=reply.finish_reason,
            tool_calls=reply.tool_calls,
            tool_call_deltas=[*(d for d in eager if not d.id), *whole, *(d for d in eager if d.id)],
        )

    def message(self, last: GenerateReply) -> Json:
        """Returns the whole message, once the last reply has come."""
        content = [*map(_content, self.blocks)]
        rest = {"usage": self._usage(), "shoal": rpc.as_dict(last.report)}
        return {**self._head, "content": content, **self._stop(last), **rest}

    def last_events(self, last: GenerateReply) -> list[Json]:
        rest = {"usage": self._usage(), "shoal": rpc.as_dict(last.report)}
        return [
            {"type": "message_delta", "delta": self._stop(last), **rest},
            {"type": "message_stop"},
        ]

    def _answer_began(self) -> list[Json]:
        rest: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return [{"type": "message_start", "message": self._head | rest}]

    def _block_began(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def _block_grew(self, block: Block, piece: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return _delta(block, {"type": kind, name: piece})

    def _block_ended(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "thought":
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _stop(self, last: GenerateReply) -> Json:
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason == "stop":
            reason = "stop_sequence" if last.stop_string else "end_turn"
        elif last.usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": last.stop_string or None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt. Caching is free, so none is creation."""
        usage, cached = self._api_call.usage, self._api_call.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "thought":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
