"""Parses the bodies of `/v1/messages` and its `count_tokens` into gRPC requests."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shoal.proto.inference_pb2 import GenerateRequest, Message, TokenizeRequest, Tool
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.json_bodies import (
    BodyObject,
    FailFastList,
    Integer,
    OneAnswerBody,
    as_text,
    only_tools_of_type,
    template_variables,
    text_as_one_part,
)
from shoal.services.gateway.messages_api.blocks import InputMessage, TextBlock
from shoal.services.infra import rpc

# Claude Code sends this as a system block. It differs each time, so no prefix would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ToolDefinition(BodyObject):
    hints = ("defer_loading", "allowed_callers", "input_examples")

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def proto(self) -> Tool:
        parameters, strict = as_text(self.input_schema), bool(self.strict)
        return Tool(
            name=self.name, description=self.description, parameters=parameters, strict=strict
        )


class ToolChoice(BodyObject):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise ValueError("a name goes with the type tool, and with no other")
        return self


class Thinking(BodyObject):
    hints = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = None


class OutputFormat(BodyObject):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(BodyObject):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(OneAnswerBody):
    """The body of `/v1/messages/count_tokens`."""

    messages: Annotated[FailFastList[InputMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    system: Annotated[FailFastList[TextBlock], BeforeValidator(text_as_one_part)] | None = None
    tools: (
        Annotated[
            FailFastList[Annotated[ToolDefinition, BeforeValidator(only_tools_of_type("custom"))]],
            Field(max_length=limits.TOOLS),
        ]
        | None
    ) = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    @property
    def asks_for_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def is_neutral(self, name: str, value: Any) -> bool:
        if name != "context_management" or not isinstance(value, dict):
            return False
        edits = value.get("edits") or []  # the template decides which past thoughts are shown
        return isinstance(edits, list) and all(
            isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")
            for edit in edits
        )

    def field_names(self) -> dict[str, str]:
        return {
            "stop": "stop_sequences",
            "json_schema": "output_config.format",
            "reasoning_effort": "output_config.effort",
            "thinking_token_budget": "thinking.budget_tokens",
            "tool_name": "tool_choice",
        }

    def tokenize_request(self) -> TokenizeRequest:
        variables = template_variables(self.chat_template_kwargs)
        fields = {"model": self.model, "chat_template_kwargs": variables}
        if self.tool_choice and self.tool_choice.type == "none":
            fields["tools"] = None
        return rpc.built(TokenizeRequest, self._prompt_fields() | fields)

    def _prompt_fields(self) -> dict[str, Any]:
        texts = (block.text for block in self.system or ())
        system = "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))
        messages = [message for given in self.messages for message in given.protos()]
        last, effort = messages[-1], self.output_config and self.output_config.effort
        is_left_to_template = "enable_thinking" in (self.chat_template_kwargs or ())
        return {
            "messages": [Message(role="system", content=system), *messages] if system else messages,
            "tools": [tool.proto() for tool in self.tools or ()],
            "continue_final_message": last.role == "assistant" and not last.tool_calls,
            "enable_thinking": None if is_left_to_template else self.asks_for_thinking,
            "reasoning_effort": "none" if self.thinking and not self.asks_for_thinking else effort,
        }


class MessagesBody(CountTokensBody):
    """The body of `/v1/messages`."""

    max_tokens: Integer
    stop_sequences: FailFastList[str] | None = None
    output_format: OutputFormat | None = None  # an older place for output_config's

    def request(self) -> GenerateRequest:
        choice = self.tool_choice or ToolChoice(type="auto")
        form = (self.output_config and self.output_config.format) or self.output_format
        fields = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tool_choice": _TOOL_CHOICES[choice.type],
            "tool_name": choice.name,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form and as_text(form.definition),
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
        }
        return rpc.built(GenerateRequest, self.common_fields() | self._prompt_fields() | fields)
