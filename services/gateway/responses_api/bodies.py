"""Parses the body of `/v1/responses` into a gRPC request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shoal.proto.inference_pb2 import GenerateRequest, Message, Prompt, Tool
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.json_bodies import (
    ANY_OBJECT,
    BodyObject,
    FailFastList,
    Integer,
    OneAnswerBody,
    as_text,
    only_tools_of_type,
)
from shoal.services.gateway.responses_api.items import Item, full_name, messages_of
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError

Label = Annotated[str, Field(max_length=512)]
"""A text that is only sent back."""


class FunctionTool(BodyObject):
    hints = ("defer_loading", "allowed_callers", "output_schema")

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def protos(self, namespace: str = "", preface: str | None = None) -> Iterator[Tool]:
        yield Tool(
            name=full_name(namespace, self.name),
            description="\n\n".join(filter(None, [preface, self.description])),
            parameters=as_text(self.parameters),
            strict=bool(self.strict),
        )


class Namespace(BodyObject):
    """A group of functions, such as Codex makes of each MCP server's."""

    type: Literal["namespace"]
    name: Annotated[str, Field(min_length=1, max_length=128)]
    description: str | None = None
    tools: Annotated[
        FailFastList[Annotated[FunctionTool, BeforeValidator(only_tools_of_type("function"))]],
        Field(max_length=limits.TOOLS),
    ]

    def protos(self) -> Iterator[Tool]:
        """Templates know of no groups, so the first function has the group's description too."""
        for at, function in enumerate(self.tools):
            yield from function.protos(self.name, None if at else self.description)


AnyTool = Annotated[
    FunctionTool | Namespace,
    Field(discriminator="type"),
    BeforeValidator(only_tools_of_type("function", "namespace")),
]


class NamedFunction(BodyObject):
    type: Literal["function"]
    name: str


class TextFormat(BodyObject):
    type: Literal["text", "json_object", "json_schema"]
    name: Label | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") == (self.definition is None):
            raise ValueError("a schema goes with the type json_schema, and with no other")
        return self

    @property
    def text(self) -> str | None:
        return ANY_OBJECT if self.type == "json_object" else as_text(self.definition)


class TextOptions(BodyObject):
    hints = ("verbosity",)

    format: TextFormat | None = None


class ReasoningOptions(BodyObject):
    hints = ("summary", "generate_summary", "context")  # the whole thought is always sent

    effort: str | None = None


class ResponsesBody(OneAnswerBody):
    """The body of `/v1/responses`."""

    neutral: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "context_management": [[]],
    }

    input: Annotated[FailFastList[Item], Field(max_length=2 * limits.MESSAGES)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool | None = None
    max_output_tokens: Integer | None = None
    tools: Annotated[FailFastList[AnyTool], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: (
        Annotated[NamedFunction | str, BeforeValidator(only_tools_of_type("function"))] | None
    ) = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: Integer | None = None
    include: FailFastList[str] | None = None
    metadata: Annotated[dict[Label, Label], Field(max_length=16)] | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _text_or_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def is_neutral(self, name: str, value: Any) -> bool:
        return name in ("max_tool_calls", "stream_options") or super().is_neutral(name, value)

    def field_names(self) -> dict[str, str]:
        return {
            "messages": "input",
            "prompt": "input",
            "max_tokens": "max_output_tokens",
            "json_schema": "text.format",
            "tool_name": "tool_choice",
            "reasoning_effort": "reasoning.effort",
        }

    def request(self, earlier: bytes = b"") -> tuple[GenerateRequest, bytes]:
        """Returns the request, and its conversation without the instructions, to be stored.

        A conversation is a serialised `Prompt`, to which more messages can simply be appended.
        """
        conversation = earlier + Prompt(messages=messages_of(self.input)).SerializeToString()
        if not conversation:
            raise InvalidRequestError("input: it is empty")
        what = "bytes, with the earlier turns"
        limits.require_at_most("input", len(conversation), limits.BODY_BYTES, what)
        if "message.output_text.logprobs" in (self.include or ()):
            raise InvalidRequestError("include: log-probabilities need /v1/chat/completions")
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        choice, form = self.tool_choice, self.text and self.text.format
        fields = {
            "messages": [*system, *Prompt.FromString(conversation).messages],
            "max_tokens": self.max_output_tokens,
            "tools": [proto for tool in self.tools or () for proto in tool.protos()],
            "tool_choice": "required" if isinstance(choice, NamedFunction) else choice,
            "tool_name": choice.name if isinstance(choice, NamedFunction) else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "json_schema": form and form.text,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "thinking_token_budget": self.thinking_token_budget,
        }
        return rpc.built(GenerateRequest, self.common_fields() | fields), conversation
