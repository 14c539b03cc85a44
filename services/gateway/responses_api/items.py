"""Parses the input items of a request to `/v1/responses`, and joins them into messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from shoal.proto.inference_pb2 import Media, Message, ToolCall
from shoal.services.gateway.content import joined_content
from shoal.services.gateway.json_bodies import BodyObject, FailFastList, text_as_one_part


class TextPart(BodyObject):
    hints = ("logprobs",)

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str

    def proto(self) -> str | Media:
        return self.text


class ImagePart(BodyObject):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None

    def proto(self) -> str | Media:
        return Media(image_url=self.image_url, low_detail=self.detail == "low")


Content = Annotated[
    FailFastList[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
    BeforeValidator(text_as_one_part),
]


class _Item(BodyObject):
    hints: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "caller",
        "encrypted_content",
        "internal_chat_message_metadata_passthrough",
    )


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: FailFastList[TextPart] | None = None
    summary: FailFastList[TextPart] | None = None


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str


class ResultItem(_Item):
    hints = (*_Item.hints, "namespace")

    type: Literal["function_call_output"]
    call_id: str
    output: Content


def full_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a function."""
    return f"{namespace}.{name}" if namespace else name


def _with_its_type(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


AnyItem = MessageItem | ReasoningItem | CallItem | ResultItem
Item = Annotated[AnyItem, Field(discriminator="type"), BeforeValidator(_with_its_type)]


def messages_of(items: Sequence[AnyItem]) -> Iterator[Message]:
    """Yields the messages. What the assistant thought, said and called in one turn makes one."""
    turn: list[AnyItem] = []
    for item in items:
        is_assistants = (
            item.role == "assistant"
            if item.type == "message"
            else item.type != "function_call_output"
        )
        is_new_thought = item.type == "reasoning" and bool(turn) and turn[-1].type != "reasoning"
        if turn and (is_new_thought or not is_assistants):
            yield _assistants_turn(turn)
            turn = []
        if is_assistants:
            turn.append(item)
        elif item.type == "message":
            content, media = joined_content(part.proto() for part in item.content)
            role = "system" if item.role == "developer" else item.role
            yield Message(role=role, content=content, media=media)
        elif item.type == "function_call_output":
            content, media = joined_content(part.proto() for part in item.output)
            yield Message(role="tool", tool_call_id=item.call_id, content=content, media=media)
    if turn:
        yield _assistants_turn(turn)


def _assistants_turn(items: Sequence[AnyItem]) -> Message:
    parts, thoughts, calls = list[str | Media](), list[str](), list[ToolCall]()
    for item in items:
        if item.type == "message":
            parts += (part.proto() for part in item.content)
        elif item.type == "reasoning":
            thoughts += (part.text for part in item.content or item.summary or ())
        elif item.type == "function_call":
            name = full_name(item.namespace, item.name)
            calls.append(ToolCall(id=item.call_id, name=name, arguments=item.arguments))
    content, media = joined_content(parts)
    return Message(
        role="assistant",
        content=content,
        media=media,
        reasoning="\n".join(thoughts),
        tool_calls=calls,
    )
