"""Conversations with images and videos in them."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from shoal.proto.inference_pb2 import Media, Message, Tool
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.tools.dialects import ToolDialect
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.media import layout

Decoded = Mapping[str, layout.MediaItem]
"""A request's media, by their fields' names."""


def pixel_bytes(decoded: Decoded) -> int:
    return sum(len(tile) for one in decoded.values() for tile in one.tiles)


def media_in(field: str, messages: Sequence[Message]) -> Iterator[tuple[str, Media]]:
    for index, message in enumerate(messages):
        for at, one in enumerate(message.media):
            yield f"{field}.{index}.media.{at}", one


def illustrated_chat(
    field: str,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    dialect: ToolDialect,
    tokenizer: Tokenizer,
    offer: ServedModel,
    decoded: Decoded,
) -> layout.MediaPrompt:
    if offer.vision is None:
        first, _ = next(media_in(field, messages))
        raise InvalidRequestError(f"{first}: this model is served for text alone")
    mark, shown = secrets.token_hex(16), [decoded[name] for name, _ in media_in(field, messages)]
    marked = [_marked(f"{field}.{at}", message, mark) for at, message in enumerate(messages)]
    limits.require_at_most(field, sum(len(one.tiles) for one in shown), limits.TILES, "tiles")
    turns, _ = dialect.conversation(marked, tools)
    for turn in turns:
        pieces = re.split(f"{mark}(image|video)", turn["content"])
        turn["content"] = layout.parts_of(pieces[::2], pieces[1::2])
    return layout.illustrated(tokenizer, offer.vision, offer.vocabulary, turns, shown)


def texts_of(message: Message) -> list[str]:
    """Its content, in the pieces that its media cut it into."""
    places = [0, *(one.at for one in message.media), len(message.content)]
    return [message.content[start:end] for start, end in pairwise(places)]


def _marked(field: str, message: Message, mark: str) -> Message:
    """With each of its media as the mark, and then its kind."""
    if not message.media:
        return message
    if message.role != "user":
        raise InvalidRequestError(f"{field}.media: only a user's message can have these")
    places = [0, *(one.at for one in message.media), len(message.content)]
    if places != sorted(places):
        raise InvalidRequestError(
            f"{field}.media: their places must be in order, within the content"
        )
    kinds = [f"{mark}{one.WhichOneof('source')}" for one in message.media]
    pieces = map(str.__add__, texts_of(message), [*kinds, ""])
    return Message(role="user", name=message.name, content="".join(pieces))
