"""Finds out from a model's chat template how it thinks, calls tools, and takes a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.chat.thoughts import ThoughtTags, thought_tags_of
from shoal.services.gateway.tools.dialects import HERMES, ToolDialect, dialect_of
from shoal.services.gateway.tools.schemas import Json, to_json
from shoal.services.infra.errors import InvalidRequestError


@dataclass(frozen=True)
class TemplateAbilities:
    """What a chat template writes into the prompt. Shoal makes up for whatever it does not."""

    tools: bool
    calls: bool
    parallel_calls: bool
    wants_arguments_as_text: bool
    results: bool  # of tools, and with the role "tool"
    thoughts: bool
    later_system_messages: bool
    repeated_roles: bool  # it does not refuse two of the user's messages in a row
    effort: bool


@dataclass(frozen=True)
class ChatFormat:
    """All that the gateway knows of a model's chats."""

    dialect: ToolDialect
    thought: ThoughtTags | None
    tag_tokens: Mapping[str, int]  # of those tags that are tokens of their own
    writes: TemplateAbilities

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFormat":
        dialect, writes = dialect_of(tokenizer.chat_template), _abilities(tokenizer)
        if dialect is None:  # so the template must not ask for calls in a form that we cannot read
            dialect, writes = HERMES, replace(writes, tools=False, calls=False, results=False)
        thought = thought_tags_of(tokenizer.chat_template, dialect)
        tags = dialect.tags | (thought.tags if thought else set())
        tokens = {tag: token for tag in tags if (token := tokenizer.added_token(tag)) is not None}
        return cls(dialect, thought, tokens, writes)


def _abilities(tokenizer: Tokenizer) -> TemplateAbilities:
    """Renders a few small conversations, and looks in each for a word that was put in."""

    def shows(word: str, turns: Sequence[Json], tools: Sequence[Json] = ()) -> bool:
        try:
            return word in tokenizer.render_chat(turns, tools)
        except InvalidRequestError:
            return False

    def exchange(*arguments: Json | str, thought: str = "") -> list[Json]:
        ids = [f"call{at:05}" for at in range(len(arguments))]
        calls = [
            {"id": id_, "type": "function", "function": {"name": "probe_tool", "arguments": given}}
            for id_, given in zip(ids, arguments, strict=True)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        results = [{"role": "tool", "content": "probe_result", "tool_call_id": id_} for id_ in ids]
        return [user, turn | ({"reasoning_content": thought} if thought else {}), *results]

    user, system = {"role": "user", "content": "a"}, {"role": "system", "content": "probe_system"}
    answer = {"role": "assistant", "content": "a"}
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
    function = {"name": "probe_tool", "description": "probe_description", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    arguments, other = {"a": "probe_value"}, {"a": "probe_other"}
    as_object = shows("probe_value", exchange(arguments), tools)
    as_text = not as_object and shows("probe_value", exchange(to_json(arguments)), tools)
    one, two = (to_json(arguments), to_json(other)) if as_text else (arguments, other)
    return TemplateAbilities(
        tools=shows("probe_description", [user], tools),
        calls=as_object or as_text,
        parallel_calls=shows("probe_other", exchange(one, two), tools),
        wants_arguments_as_text=as_text,
        results=shows("probe_result", exchange(one), tools),
        thoughts=shows("probe_thought", exchange(one, thought="probe_thought"), tools),
        later_system_messages=shows("probe_system", [user, answer, system, user]),
        repeated_roles=shows("", [user, user]),
        effort="reasoning_effort" in tokenizer.chat_template,
    )
