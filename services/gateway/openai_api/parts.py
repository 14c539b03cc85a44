"""The objects within a request body in OpenAI's form."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shoal.proto.inference_pb2 import Media, Message, Tool, ToolCall
from shoal.services.infra.errors import nearest, quoted

T = TypeVar("T")
Several = Annotated[list[T], Field(fail_fast=True)]
"""A list that is refused at its first fault, and not after a million."""

# What clients put in the objects, or send back in them, and what changes no answer.
_HARMLESS = {
    "name", "description", "strict", "type", "index", "cache_control", "annotations", "refusal",
    "parsed", "parsed_arguments", "reasoning", "reasoning_content", "provider_specific_fields",
    "include_obfuscation",
}  # fmt: skip
_ANY_OBJECT = '{"type": "object"}'


def as_text(value: Any) -> str | None:
    """Writes as JSON a schema, or a call's arguments, unless the client already has."""
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


class BodyObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="after")
    def _has_no_other(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS:
                hint = nearest(name[:80], type(self).model_fields)
                raise ValueError(f"the field {quoted(name)} is not supported{hint}")
        return self


class StreamOptions(BodyObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TemplateOptions(BaseModel):
    """Not a `BodyObject`, which passes over an unknown field that is false."""

    model_config = ConfigDict(strict=True, extra="forbid")

    enable_thinking: bool | None = None


class NamedSchema(BodyObject):
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(BodyObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        lacks = self.json_schema is None or self.json_schema.definition is None
        if self.type == "json_schema" and lacks:
            raise ValueError("json_schema.schema is missing")
        if self.type != "json_schema" and not lacks:
            raise ValueError("a schema needs the type json_schema")
        return self

    @property
    def text(self) -> str | None:
        if self.type == "json_schema" and self.json_schema is not None:
            return as_text(self.json_schema.definition)
        return _ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(BodyObject):
    definition: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Several[str] | None = None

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
    type: Literal["function"] = "function"
    function: Function


class OfferedTool(NamedTool):
    def proto(self) -> Tool:
        own = self.function
        parameters, strict = as_text(own.parameters), bool(own.strict)
        return Tool(
            name=own.name, description=own.description, parameters=parameters, strict=strict
        )


class CalledFunction(BodyObject):
    name: str
    arguments: Any = None


class MadeCall(BodyObject):
    id: str | None = None
    function: CalledFunction


class MediaUrl(BodyObject):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class ContentPart(BodyObject):
    """It has the one field that its type names."""

    type: Literal["text", "image_url", "video_url"]
    text: str | None = None
    image_url: MediaUrl | None = None
    video_url: MediaUrl | None = None

    @field_validator("image_url", "video_url", mode="before")
    @classmethod
    def _bare_or_not(cls, link: Any) -> Any:
        return {"url": link} if isinstance(link, str) else link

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
    tool_calls: Several[MadeCall] | None = None
    content: Several[ContentPart] = Field(default_factory=lambda: None, validate_default=True)

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: Any, known: Any) -> Any:
        if content is None and known.data.get("role") == "assistant":
            return []
        if not isinstance(content, str | list):
            raise ValueError("must be a string, or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def proto(self) -> Message:
        calls = [
            ToolCall(id=one.id, name=one.function.name, arguments=as_text(one.function.arguments))
            for one in self.tool_calls or ()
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
        """A line break goes between two texts, unless a picture does."""
        texts, media, length, follows_text = [], [], 0, False
        for part in self.content:
            if link := part.image_url or part.video_url:
                media.append(Media(at=length, low_detail=link.detail == "low"))
                setattr(media[-1], part.type, link.url)
            else:
                texts.append("\n" * follows_text + (part.text or ""))
                length += len(texts[-1])
            follows_text = link is None
        return "".join(texts), media
