"""Tokenises conversations that have images or videos in them."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from shoal.proto.inference_pb2 import Media, Message
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.chat.conversation import ConversationWriter
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.tools.schemas import Request
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.media import layout

DecodedMedia = Mapping[str, layout.MediaItem]
"""A request's decoded images and videos, by the names of their fields."""


def media_in(field: str, messages: Sequence[Message]) -> Iterator[tuple[str, Media]]:
    """Yields each image or video of the messages, with the name of its field."""
    for index, message in enumerate(messages):
        for at, item in enumerate(message.media):
            yield f"{field}.{index}.media.{at}", item


def encode_media_chat(
    field: str,
    messages: Sequence[Message],
    request: Request,
    writer: ConversationWriter,
    tokenizer: Tokenizer,
    served: ServedModel,
    decoded: DecodedMedia,
) -> layout.MediaPrompt:
    """Renders and tokenises a conversation, with placeholder tokens for its media's tiles."""
    if served.vision is None:
        first, _ = next(media_in(field, messages))
        raise InvalidRequestError(f"{first}: this model is served for text alone")
    marker, items = secrets.token_hex(16), [decoded[name] for name, _ in media_in(field, messages)]
    marked = [_marked(f"{field}.{at}", message, marker) for at, message in enumerate(messages)]
    limits.require_at_most(field, sum(len(item.tiles) for item in items), limits.TILES, "tiles")
    chat = writer.write(marked, request)
    for turn in chat.turns:
        pieces = re.split(f"{marker}(image|video)", turn["content"])
        turn["content"] = layout.parts_of(pieces[::2], pieces[1::2])
    return layout.illustrated(
        tokenizer, served.vision, served.vocabulary, chat.turns, items, chat.tools, chat.options
    )


def texts_of(message: Message) -> list[str]:
    """Returns a message's content, split wherever it has an image or a video."""
    offsets = [0, *(item.at for item in message.media), len(message.content)]
    return [message.content[start:end] for start, end in pairwise(offsets)]


def _marked(field: str, message: Message, marker: str) -> Message:
    """Returns the message with each of its media written as the marker and then its kind."""
    if not message.media:
        return message
    if message.role not in ("user", "tool"):
        raise InvalidRequestError(
            f"{field}.media: only a user's message or a tool's can have these"
        )
    offsets = [0, *(item.at for item in message.media), len(message.content)]
    if offsets != sorted(offsets):
        raise InvalidRequestError(
            f"{field}.media: their places must be in order, within the content"
        )
    kinds = [f"{marker}{item.WhichOneof('source')}" for item in message.media]
    pieces = map(str.__add__, texts_of(message), [*kinds, ""])
    return Message(
        role=message.role,
        name=message.name,
        tool_call_id=message.tool_call_id,
        content="".join(pieces),
    )
