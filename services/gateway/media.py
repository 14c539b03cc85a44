"""Conversations with images and videos in them."""

import asyncio
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

from shoal.proto.inference_pb2 import GenerateRequest, Media, Message, TokenizeRequest, Tool
from shoal.services.engine.spec import VisionSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import InvalidRequestError
from shoal.services.gateway import limits
from shoal.services.gateway.fetching import fetch_all
from shoal.services.gateway.offer import Offer
from shoal.services.gateway.tools import Dialect
from shoal.services.media import layout
from shoal.services.waiting import aside_unless_small

T = TypeVar("T")

_AT_ONCE = 2  # requests whose media are being decoded, since that takes much memory


class Preparer:
    """Runs the work of reading a request, off the event loop if that may take long."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._threads = ThreadPoolExecutor(_AT_ONCE, "media")

    async def run(self, request: GenerateRequest | TokenizeRequest, read: Callable[[], T]) -> T:
        """Its media's URLs are first replaced by their bytes."""
        media = [*_media_in("messages", request.messages)]
        for at, prompt in enumerate(getattr(request, "batch", ())):
            media += _media_in(f"batch.{at}.messages", prompt.messages)
        if not media:
            return await aside_unless_small(read, request.ByteSize())
        if self._offer.vision is None:
            raise InvalidRequestError(f"{media[0][0]}: this model is served for text alone")
        limits.require_at_most("messages", len(media), limits.TILES, "images and videos")
        await fetch_all(media, self._offer.media_origins)
        return await asyncio.wrap_future(self._threads.submit(read))


def _media_in(field: str, messages: Sequence[Message]) -> Iterator[tuple[str, Media]]:
    for index, message in enumerate(messages):
        for at, one in enumerate(message.media):
            yield f"{field}.{index}.media.{at}", one


def illustrated_chat(
    field: str,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    dialect: Dialect,
    tokenizer: Tokenizer,
    offer: Offer,
) -> layout.Illustrated:
    assert offer.vision is not None
    mark, shown = secrets.token_hex(16), list[layout.Shown]()
    marked = [_marked(f"{field}.{at}", message, mark) for at, message in enumerate(messages)]
    for name, one in _media_in(field, messages):
        shown.append(_read(name, one, offer.vision))
        tiles = sum(len(one.tiles) for one in shown)
        limits.require_at_most(name, tiles, limits.TILES, "tiles and frames so far")
    turns, _ = dialect.conversation(field, marked, tools)
    for turn in turns:
        pieces = re.split(f"{mark}(image|video)", turn["content"])
        turn["content"] = layout.parts_of(pieces[::2], pieces[1::2])
    return layout.illustrated(tokenizer, offer.vision, offer.vocabulary, turns, shown)


def _marked(field: str, message: Message, mark: str) -> Message:
    """With each of its media as the mark, and then its kind."""
    if not message.media:
        return message
    if message.role != "user":
        raise InvalidRequestError(f"{field}.media: only a user's message can have these")
    text, places = message.content, [0, *(one.at for one in message.media)]
    if not all(earlier <= later <= len(text) for earlier, later in pairwise(places)):
        raise InvalidRequestError(
            f"{field}.media: their places must be in order, within the content"
        )
    kinds = [f"{mark}{one.WhichOneof('source')}" for one in message.media]
    pieces = (text[a:b] + kind for (a, b), kind in zip(pairwise(places), kinds, strict=True))
    return Message(role="user", name=message.name, content="".join(pieces) + text[places[-1] :])


def _read(field: str, media: Media, vision: VisionSpec) -> layout.Shown:
    if not (media.image or media.video):
        raise InvalidRequestError(f"{field}: it is empty")
    try:
        from shoal.services.media.images import read_image

        if media.image:
            return read_image(field, media.image, vision, not media.low_detail)
        from shoal.services.media.videos import read_video

        return read_video(field, media.video, vision)
    except ImportError as error:
        raise InvalidRequestError(f"{field}: the gateway lacks shoal[media] ({error})") from error
