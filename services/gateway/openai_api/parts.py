"""Parses the objects within a request body in OpenAI's form."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from shoal.proto.inference_pb2 import Media, Message, Tool, ToolCall
from shoal.services.gateway.content import joined_content
from shoal.services.gateway.json_bodies import ANY_OBJECT, BodyObject, FailFastList, as_text


class StreamOptions(BodyObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BodyObject):
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(BodyObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        lacks_schema = self.json_schema is None or self.json_schema.definition is None
        if self.type == "json_schema" and lacks_schema:
            raise ValueError("json_schema.schema is missing")
        if self.type != "json_schema" and not lacks_schema:
            raise ValueError("a schema needs the type json_schema")
        return self

    @property
    def text(self) -> str | None:
        if self.type == "json_schema" and self.json_schema is not None:
            return as_text(self.json_schema.definition)
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(BodyObject):
    """The `structured_outputs` of vLLM."""

    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None

    @property
    def schema_text(self) -> str | None:
        if self.definition is None and self.json_object:
            return ANY_OBJECT
        return as_text(self.definition)


class Function(BodyObject):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedTool(BodyObject):
    """A `tool_choice` that names one function."""

    type: Literal["function"] = "function"
    function: Function


class ToolDefinition(NamedTool):
    def proto(self) -> Tool:
        function = self.function
        parameters, strict = as_text(function.parameters), bool(function.strict)
        return Tool(
            name=function.name,
            description=function.description,
            parameters=parameters,
            strict=strict,
        )


class CalledFunction(BodyObject):
    name: str
    arguments: Any = None


class PastToolCall(BodyObject):
    """A call that the assistant made earlier in the conversation."""

    id: str | None = None
    function: CalledFunction


class MediaUrl(BodyObject):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class ContentPart(BodyObject):
    """One part of a message's content, which has just the field that its type names."""

    type: Literal["text", "image_url", "video_url"]
    text: str | None = None
    image_url: MediaUrl | None = None
    video_url: MediaUrl | None = None

    @field_validator("image_url", "video_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, url: Any) -> Any:
        return {"url": url} if isinstance(url, str) else url

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        for name in ("text", "image_url", "video_url"):
            if (getattr(self, name) is None) == (name == self.type):
                raise ValueError(
                    f"a part of the type {self.type} must have {self.type}, and no other"
                )
        return self

    def proto(self) -> str | Media:
        if (url := self.image_url or self.video_url) is None:
            return self.text or ""
        media = Media(low_detail=url.detail == "low")
        setattr(media, self.type, url.url)
        return media


class ChatMessage(BodyObject):
    role: str
    name: str | None = None
    tool_call_id: str | None = None
    function_call: None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # an older name for it
    tool_calls: FailFastList[PastToolCall] | None = None
    content: FailFastList[ContentPart] = Field(default_factory=lambda: None, validate_default=True)

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: Any, info: Any) -> Any:
        if content is None and info.data.get("role") == "assistant":
            return []
        if not isinstance(content, str | list):
            raise ValueError("must be a string, or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def proto(self) -> Message:
        calls = [
            ToolCall(
                id=call.id, name=call.function.name, arguments=as_text(call.function.arguments)
            )
            for call in self.tool_calls or ()
        ]
        content, media = joined_content(part.proto() for part in self.content)
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=content,
            media=media,
            name=self.name,
            tool_call_id=self.tool_call_id,
            tool_calls=calls,
            reasoning=self.reasoning or self.reasoning_content,
        )
