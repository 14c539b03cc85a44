"""Puts a request's messages, tools and options in the form that the model's chat template takes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from shoal.proto.inference_pb2 import Message, Tool, ToolCall
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import EFFORTS
from shoal.services.gateway.inputs.limits import json_object
from shoal.services.gateway.tools.dialects import HARMONY, Part, Slot
from shoal.services.gateway.tools.schemas import (
    Json,
    Request,
    parameters_of,
    to_json,
    tools_on_offer,
)
from shoal.services.infra.errors import InvalidRequestError, quoted

# The renderer's own arguments, and the variable in which Llama's template looks for other tools.
_RESERVED_VARIABLES = (
    "messages", "conversations", "tools", "custom_tools", "documents", "chat_template",
    "add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask",
)  # fmt: skip
# A template that reads the effort knows only low, medium and high.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_INSTRUCTIONS = """You can call these tools, each described in JSON:
{tools}

To call one, write just this, and its result will be given to you:
{example}
If you need no tool, answer as usual."""
_EXAMPLE = ToolCall(name="the tool's name", arguments=to_json({"an argument's name": "its value"}))


@dataclass(frozen=True)
class Conversation:
    """The arguments of `Tokenizer.encode_chat`."""

    turns: list[Json]
    tools: list[Json]
    options: Json


class ConversationWriter:
    """Makes up for what a template would refuse, or has no place for."""

    def __init__(self, chat: ChatFormat, tokenizer: Tokenizer) -> None:
        self._chat = chat
        self._tokenizer = tokenizer

    def write(self, messages: Sequence[Message], request: Request) -> Conversation:
        writes, tools = self._chat.writes, tools_on_offer(request)
        functions = [_function(index, tool) for index, tool in enumerate(tools)]
        for function in functions if self._chat.dialect == HARMONY else ():
            _write_defaults_as_text(function["parameters"])
        turns = [*map(self._turn, messages)]
        if writes.calls or tools or any(message.tool_calls for message in messages):
            turns = [*self._with_writable_results(turns)]
        if writes.calls and not writes.parallel_calls:
            turns = [*_with_one_call_each(turns)]
        if not writes.later_system_messages:
            turns = _joined(turns, "system")
            turns[1:] = (t | {"role": "user"} if t["role"] == "system" else t for t in turns[1:])
        if not writes.repeated_roles:
            turns = _with_users_text_in_results(_joined(_joined(turns, "user"), "assistant"))
        if functions and not writes.tools:
            turns, functions = self._with_instructions(turns, functions), []
        listed = [{"type": "function", "function": function} for function in functions]
        return Conversation(turns, listed, self._options(request))

    def _options(self, request: Request) -> Json:
        options = json_object("chat_template_kwargs", request.chat_template_kwargs or "{}")
        for name in (*_RESERVED_VARIABLES, *self._tokenizer.template_variables):
            if name in options:
                raise InvalidRequestError(f"chat_template_kwargs.{name}: this cannot be replaced")
        if effort := request.reasoning_effort:
            if effort not in EFFORTS:
                known = ", ".join(EFFORTS)
                raise InvalidRequestError(
                    f"reasoning_effort: {quoted(effort)} is not one of {known}"
                )
            options.setdefault("reasoning_effort", _NEAREST_EFFORT.get(effort, effort))
            options.setdefault("enable_thinking", effort != "none")
        if request.HasField("enable_thinking"):
            options["enable_thinking"] = request.enable_thinking
        if self._chat.thought and "enable_thinking" in options:  # by DeepSeek's name for it
            options.setdefault("thinking", options["enable_thinking"])
        if request.continue_final_message and request.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message: cannot be given together with add_generation_prompt"
            )
        return options | {
            "add_generation_prompt": adds_generation_prompt(request),
            "continue_final_message": request.continue_final_message,
        }

    def _turn(self, message: Message) -> Json:
        """Returns a message for the template, with what that cannot take written as its text."""
        chat, content, thought = self._chat, message.content, message.reasoning
        calls = [*map(self._call, message.tool_calls)]
        if calls and not (chat.writes.calls and all(calls)):
            written = self._tokenizer.escaped(self._calls_as_text(message.tool_calls))
            content, calls = "\n".join(filter(None, [content, written])), []
        if calls and chat.dialect == HARMONY:  # whose template takes one or the other
            content, thought = "", "\n\n".join(filter(None, [thought, content]))
        if thought and chat.thought and not chat.writes.thoughts:
            opening, closing = chat.thought.opening[0], chat.thought.closing[0]
            content, thought = (
                f"{opening}\n{self._tokenizer.escaped(thought)}\n{closing}\n{content}",
                "",
            )
        extras = {
            "name": message.name,
            "tool_call_id": self._id(message.tool_call_id) if message.role == "tool" else "",
            "tool_calls": calls,
            "reasoning_content": thought,
        }
        present = {name: value for name, value in extras.items() if value}
        return {"role": message.role, "content": content, **present}

    def _with_writable_results(self, turns: list[Json]) -> Iterator[Json]:
        """Makes a user's message of each result that the template has no place, or no call, for."""
        writes, follows_call = self._chat.writes, False
        for turn in turns:
            if turn["role"] == "assistant":
                follows_call = "tool_calls" in turn
            if turn["role"] == "tool" and not (
                writes.results and (follows_call or not writes.calls)
            ):
                content = f"<tool_response>\n{turn['content']}\n</tool_response>"
                turn = {"role": "user", "content": content}
            yield turn

    def _call(self, call: ToolCall) -> Json | None:
        """Returns a call as templates take it, or None if its arguments are not a whole object."""
        if (arguments := _arguments_of(call)) is None:
            return None
        given = to_json(arguments) if self._chat.writes.wants_arguments_as_text else arguments
        function = {"name": call.name, "arguments": given}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        if self._chat.dialect.has_short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def _with_instructions(self, turns: list[Json], functions: list[Json]) -> list[Json]:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(map(to_json, functions)), example=self._calls_as_text([_EXAMPLE])
        )
        system = [turns[0]["content"]] if turns[0]["role"] == "system" else []
        first = {"role": "system", "content": "\n\n".join([*system, instructions])}
        return [first, *turns[len(system) :]]

    def _calls_as_text(self, calls: Sequence[ToolCall]) -> str:
        dialect = self._chat.dialect
        if dialect == HARMONY:  # whose tags cannot stand within a message
            return "\n".join(self._written(Slot.OBJECT, call) for call in calls)
        written = ("".join(self._written(part, call) for part in dialect.call) for call in calls)
        between = self._fixed(*dialect.between)
        return self._fixed(*dialect.before) + between.join(written) + self._fixed(*dialect.after)

    def _written(self, part: Part, call: ToolCall) -> str:
        """Writes one part of a call. Arguments that are not a whole object stay as they came."""
        if isinstance(part, str):
            return self._fixed(part)
        if part in (Slot.NAME, Slot.ID):
            return call.name if part is Slot.NAME else ""
        dialect, arguments = self._chat.dialect, _arguments_of(call)
        text = call.arguments if arguments is None else to_json(arguments)
        if part is Slot.OBJECT:
            return f'{{"name": {to_json(call.name)}, "{dialect.arguments_key}": {text}}}'
        if (tags := dialect.parameter_tags) is None or arguments is None:
            return text
        return "".join(
            f"{self._fixed(tags.before_key)}{key}{self._fixed(*tags.after_key)}{tags.padding}"
            f"{value if isinstance(value, str) else to_json(value)}"
            f"{tags.padding}{self._fixed(tags.after_value)}\n"
            for key, value in arguments.items()
        )

    def _fixed(self, *texts: str) -> str:
        """Joins a dialect's texts, so that its tags become their tokens in any message."""
        tokens, verbatim = self._chat.tag_tokens, self._tokenizer.verbatim
        return "".join(verbatim(text) if text in tokens else text for text in texts)


def adds_generation_prompt(request: Request) -> bool:
    """Says whether the prompt ends by opening a new turn of the assistant's."""
    if request.HasField("add_generation_prompt"):
        return request.add_generation_prompt
    return not request.continue_final_message


def _function(index: int, tool: Tool) -> Json:
    parameters = parameters_of(index, tool)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _write_defaults_as_text(parameters: Json) -> None:
    """Suits gpt-oss's template, which joins the default of an enum or a union to a string."""
    properties = parameters.get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_joined = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_joined and not isinstance(schema.get("default", ""), str):
            schema["default"] = to_json(schema["default"])


def _arguments_of(call: ToolCall) -> Json | None:
    try:
        return json_object("arguments", call.arguments or "{}")
    except InvalidRequestError:
        return None


def _with_one_call_each(turns: list[Json]) -> Iterator[Json]:
    """Splits a message of several calls into one for each, followed by that call's result."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, list[Json]] = {}
        while at < len(turns) and turns[at]["role"] == "tool":
            results.setdefault(turns[at].get("tool_call_id", ""), []).append(turns[at])
            at += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
            if answers := results.get(call["id"]):
                yield answers.pop(0)
        for unclaimed in results.values():
            yield from unclaimed


def _with_users_text_in_results(turns: list[Json]) -> list[Json]:
    """Adds to a result what the user says after it, since Mistral's template awaits an answer."""
    folded: list[Json] = []
    for turn in turns:
        if turn["role"] == "user" and folded and folded[-1]["role"] == "tool":
            folded[-1] = folded[-1] | {"content": f"{folded[-1]['content']}\n\n{turn['content']}"}
        else:
            folded.append(turn)
    return folded


def _joined(turns: list[Json], role: str) -> list[Json]:
    """Makes one message of each run of this role's messages that call no tool."""
    joined = []
    for has_role, group in groupby(turns, lambda t: t["role"] == role and "tool_calls" not in t):
        run = list(group)
        if has_role:
            run = [run[0] | {"content": "\n\n".join(turn["content"] for turn in run)}]
        joined += run
    return joined
