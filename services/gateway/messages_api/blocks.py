"""Parses the content blocks of a request in Anthropic's form, and joins them into messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shoal.proto.inference_pb2 import Media, Message, ToolCall
from shoal.services.gateway.content import joined_content
from shoal.services.gateway.json_bodies import BodyObject, FailFastList, as_text, text_as_one_part


class TextBlock(BodyObject):
    hints = ("citations", "parsed_output")

    type: Literal["text"]
    text: str

    def proto(self) -> str | Media:
        return self.text


class EncodedImage(BodyObject):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:image/*;base64,{self.data}"  # the file itself says what it is


class LinkedImage(BodyObject):
    type: Literal["url"]
    url: str


class ImageBlock(BodyObject):
    type: Literal["image"]
    source: EncodedImage | LinkedImage = Field(discriminator="type")

    def proto(self) -> str | Media:
        return Media(image_url=self.source.url)


class ThinkingBlock(BodyObject):
    hints = ("signature", "data")

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BodyObject):
    hints = ("caller",)

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BodyObject):
    hints = ("status",)

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        FailFastList[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]],
        BeforeValidator(text_as_one_part),
    ] = Field(default_factory=list)
    is_error: bool | None = None

    def proto(self) -> Message:
        label = ["The tool failed."] if self.is_error else []
        content, media = joined_content([*label, *(block.proto() for block in self.content)])
        return Message(role="tool", tool_call_id=self.tool_use_id, content=content, media=media)


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(BodyObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        FailFastList[Annotated[Block, Field(discriminator="type")]],
        BeforeValidator(text_as_one_part),
    ]

    def protos(self) -> Iterator[Message]:
        """Yields a message for each tool's result, and then one for all else that there is."""
        parts, thoughts, calls = list[str | Media](), list[str](), list[ToolCall]()
        has_results = False
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                has_results = True
                yield block.proto()
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlock):
                calls.append(ToolCall(id=block.id, name=block.name, arguments=as_text(block.input)))
            else:
                parts.append(block.proto())
        if parts or thoughts or calls or not has_results:
            content, media = joined_content(parts)
            reasoning = "\n".join(filter(None, thoughts))
            yield Message(
                role=self.role, content=content, media=media, reasoning=reasoning, tool_calls=calls
            )
