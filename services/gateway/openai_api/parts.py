"""Parses the objects within a request body in OpenAI's form."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shoal.proto.inference_pb2 import Media, Message, Tool, ToolCall
from shoal.services.infra.errors import nearest, quoted

T = TypeVar("T")
FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first fault, and not after a million."""

# Clients put these in the objects, or send them back in them, and they change no answer.
_IGNORED = {
    "name", "description", "strict", "type", "index", "cache_control", "annotations", "refusal",
    "parsed", "parsed_arguments", "reasoning", "reasoning_content", "provider_specific_fields",
    "include_obfuscation",
}  # fmt: skip
_ANY_OBJECT = '{"type": "object"}'


def as_text(value: Any) -> str | None:
    """Writes as JSON a schema, or a call's arguments, unless the client already has."""
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


class BodyObject(BaseModel):
    """An object that refuses unknown fields, unless they are empty or known to be harmless."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _IGNORED:
                hint = nearest(name[:80], type(self).model_fields)
                raise ValueError(f"the field {quoted(name)} is not supported{hint}")
        return self


class StreamOptions(BodyObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TemplateOptions(BaseModel):
    """The `chat_template_kwargs`. Unlike a `BodyObject`, it refuses an unknown field set false."""

    model_config = ConfigDict(strict=True, extra="forbid")

    enable_thinking: bool | None = None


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
        return _ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(BodyObject):
    """The `structured_outputs` of vLLM."""

    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: FailFastList[str] | None = None

    @property
    def schema_text(self) -> str | None:
        if self.definition is None and self.json_object:
            return _ANY_OBJECT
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


class ChatMessage(BodyObject):
    role: str
    name: str | None = None
    tool_call_id: str | None = None
    function_call: None = None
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
        content, media = self._content()
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=content,
            media=media,
            name=self.name,
            tool_call_id=self.tool_call_id,
            tool_calls=calls,
        )

    def _content(self) -> tuple[str, list[Media]]:
        """Returns the text and the media. Adjacent texts are joined by a line break."""
        texts, media, length, follows_text = [], [], 0, False
        for part in self.content:
            if url := part.image_url or part.video_url:
                media.append(Media(at=length, low_detail=url.detail == "low"))
                setattr(media[-1], part.type, url.url)
            else:
                texts.append("\n" * follows_text + (part.text or ""))
                length += len(texts[-1])
            follows_text = url is None
        return "".join(texts), media
