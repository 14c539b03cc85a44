"""Describes how a model is told of tools, and how it writes its calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal.proto.inference_pb2 import GenerateRequest, Message, TokenizeRequest, Tool, ToolCall
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs.limits import json_object
from shoal.services.infra.errors import InvalidRequestError

Json = dict[str, Any]
Request = GenerateRequest | TokenizeRequest

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = f"""You can call these tools, each described in JSON:
TOOLS

To call one, write just this, and its result will be given to you:
{_OPENING}
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
{_CLOSING}
If you need no tool, answer as usual."""


@dataclass(frozen=True)
class ToolDialect:
    """A model's format for a call: a JSON object between tags, or else as the whole answer."""

    in_template: bool  # or else we write tools, calls and results into the messages' text
    opening: str = _OPENING
    closing: str = _CLOSING
    arguments: str = "arguments"

    def conversation(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[list[Json], list[Json]]:
        """Returns the messages and the tools in the form that chat templates take."""
        turns = [self._turn(message) for message in messages]
        schemas = [_tool_schema(index, tool) for index, tool in enumerate(tools)]
        if self.in_template:
            return turns, [{"type": "function", "function": tool} for tool in schemas]
        if tools or any(message.tool_calls for message in messages):
            turns = [_result_as_text(turn) for turn in turns]
        if tools:
            instructions = _INSTRUCTIONS.replace("TOOLS", "\n".join(map(to_json, schemas)))
            system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
        return turns, []

    def _turn(self, message: Message) -> Json:
        """Returns a message for the template, with any call that it cannot take written as text."""
        content, calls = message.content, [*map(_parsed_call, message.tool_calls)]
        if calls and not (self.in_template and all(calls)):
            written = map(self._call_as_text, message.tool_calls)
            content, calls = "\n".join(filter(None, [content, *written])), []
        extras = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
        present = {name: value for name, value in extras.items() if value}
        return {"role": message.role, "content": content, **present}

    def _call_as_text(self, call: ToolCall) -> str:
        parsed = _parsed_call(call)
        arguments = to_json(parsed["function"]["arguments"]) if parsed else call.arguments
        text = f'{{"name": {to_json(call.name)}, "{self.arguments}": {arguments}}}'
        return f"{self.opening}\n{text}\n{self.closing}" if self.opening else text


def dialect_of(tokenizer: Tokenizer) -> ToolDialect:
    """Infers a model's dialect from its chat template."""
    template = tokenizer.chat_template
    if "tools" in template and _OPENING in template:  # as Hermes and Qwen have it
        return ToolDialect(in_template=True)
    if "tools" in template and '"parameters"' in template:  # as Llama 3.1 has it
        return ToolDialect(in_template=True, opening="", closing="", arguments="parameters")
    return ToolDialect(in_template=False)


def tools_on_offer(request: Request) -> Sequence[Tool]:
    """Returns the tools that the model is told of, which are none under `tool_choice` none."""
    is_declined = isinstance(request, GenerateRequest) and request.tool_choice == "none"
    return () if is_declined else request.tools


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parameters_of(index: int, tool: Tool) -> Json:
    """Returns the schema of a tool's parameters. A tool that gives none takes no arguments."""
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return json_object(f"tools.{index}.parameters", tool.parameters)


def _tool_schema(index: int, tool: Tool) -> Json:
    parameters = parameters_of(index, tool)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _parsed_call(call: ToolCall) -> Json | None:
    """Returns a call as templates take it, or None if its arguments are not a whole object."""
    try:
        arguments = json_object("arguments", call.arguments or "{}")
    except InvalidRequestError:
        return None
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _result_as_text(turn: Json) -> Json:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    return {"role": turn["role"], "content": turn["content"]}
