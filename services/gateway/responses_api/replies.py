"""Writes a response of `/v1/responses`, and the events of its stream."""

import secrets
import time
from itertools import count
from typing import Any

from pydantic import BaseModel

from shoal.proto.inference_pb2 import GenerateReply, Message, ToolCall
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.outputs.blocks import Block, BlockWriter, Json
from shoal.services.gateway.responses_api.bodies import Namespace, ResponsesBody
from shoal.services.gateway.responses_api.items import full_name
from shoal.services.infra import rpc

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "thought": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseWriter(BlockWriter):
    """Writes one response. Each of its blocks is an output item."""

    def __init__(self, model: str, body: ResponsesBody, call: ApiCall) -> None:
        super().__init__()
        self._key = secrets.token_hex(24)
        self.id = f"resp_{self._key}"
        self._api_call = call
        self._sequence = count()
        self._grouped_names = {
            full_name(group.name, function.name): {"namespace": group.name, "name": function.name}
            for group in body.tools or ()
            if isinstance(group, Namespace)
            for function in group.tools
        }
        self._response = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_echoed(body),
        }

    def response(self, last: GenerateReply) -> Json:
        """Returns the whole response, once the last reply has come."""
        usage, is_cut = last.usage, last.finish_reason == "length"
        output = [self._item(block, "completed") for block in self.blocks]
        if is_cut and output and self.blocks[-1].kind != "call":
            output[-1]["status"] = "incomplete"
        return self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self._api_call.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "shoal": rpc.as_dict(last.report),
        }

    def message(self) -> Message:
        """Returns the answer as the next turn's conversation is to have it."""
        blocks = self.blocks
        return Message(
            role="assistant",
            content="\n".join(block.text for block in blocks if block.kind == "text"),
            reasoning="\n".join(block.text for block in blocks if block.kind == "thought"),
            tool_calls=[
                ToolCall(id=block.call_id, name=block.name, arguments=block.text)
                for block in blocks
                if block.kind == "call"
            ],
        )

    def event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}

    def _answer_began(self) -> list[Json]:
        kinds = "response.created", "response.in_progress"
        return [self.event(kind, response=self._response) for kind in kinds]

    def _block_began(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [self.event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            item["content"] = []
            events.append(self._event_of(block, "response.content_part.added", part=_part(block)))
        return events

    def _block_grew(self, block: Block, piece: str) -> Json:
        return self._event_of(block, f"{_EVENTS[block.kind]}.delta", delta=piece)

    def _block_ended(self, block: Block) -> list[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            name = self._names_of(block)["name"]
            events = [self._event_of(block, done, name=name, arguments=block.text)]
        else:
            events = [
                self._event_of(block, done, text=block.text),
                self._event_of(block, "response.content_part.done", part=_part(block)),
            ]
        item = self._item(block, "completed" if self._is_sound(block) else "incomplete")
        return [
            *events,
            self.event("response.output_item.done", output_index=block.index, item=item),
        ]

    def _event_of(self, block: Block, kind: str, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith(_EVENTS["text"]):
            fields["logprobs"] = []
        return self.event(kind, item_id=self._id_of(block), output_index=block.index, **fields)

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key[:24]}{block.index}"

    def _names_of(self, call: Block) -> Json:
        return self._grouped_names.get(call.name, {"name": call.name})

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, **self._names_of(block), "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _echoed(body: ResponsesBody) -> Json:
    """Returns the request's fields that a response repeats."""

    def known(part: BaseModel) -> Json:
        return part.model_dump(include={*type(part).model_fields}, by_alias=True)

    choice, form = body.tool_choice or "auto", body.text and body.text.format
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": [*map(known, body.tools or ())],
        "tool_choice": choice if isinstance(choice, str) else known(choice),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {
            "format": known(form)
            if form and form.definition
            else {"type": form.type if form else "text"}
        },
        "reasoning": body.reasoning and known(body.reasoning),
        "metadata": body.metadata or {},
    }
