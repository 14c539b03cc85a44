"""Conversations with images and videos in them."""

import asyncio
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from shoal.proto.inference_pb2 import GenerateRequest, Media, Message, TokenizeRequest, Tool
from shoal.services.engine.spec import VisionSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import InvalidRequestError
from shoal.services.gateway import limits
from shoal.services.gateway.fetching import fetch_all
from shoal.services.gateway.offer import Offer
from shoal.services.gateway.tools import Dialect
from shoal.services.media import layout
from shoal.services.media.allowance import Allowance

Decoded = Mapping[str, layout.Shown]
"""A request's media, by their fields' names."""

_AT_ONCE = 2  # files that are being decoded, since that takes much memory


class MediaReader:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._threads = ThreadPoolExecutor(_AT_ONCE, "media")

    async def decode(self, request: GenerateRequest | TokenizeRequest) -> Decoded:
        """A file at a time, so that requests take turns."""
        media = [*_media_in("messages", request.messages)]
        for at, prompt in enumerate(getattr(request, "batch", ())):
            media += _media_in(f"batch.{at}.messages", prompt.messages)
        if not media:
            return {}
        if (vision := self._offer.vision) is None:
            raise InvalidRequestError(f"{media[0][0]}: this model is served for text alone")
        field, most = (
            ("messages", limits.TILES) if request.messages else ("batch", limits.TILES_IN_ALL)
        )
        limits.require_at_most(field, len(media), most, "images and videos")
        await fetch_all(media, self._offer.media_origins)
        decoded, allowance, tiles = {}, Allowance(), 0
        try:
            for name, one in media:
                reading = self._threads.submit(_read, name, one, vision, allowance)
                decoded[name] = await asyncio.wrap_future(reading)
                tiles += len(decoded[name].tiles)
                limits.require_at_most(name, tiles, most, "tiles and frames so far")
        finally:
            allowance.is_withdrawn = True
        return decoded


def size_of(request: GenerateRequest | TokenizeRequest, decoded: Decoded) -> int:
    return request.ByteSize() + sum(len(tile) for one in decoded.values() for tile in one.tiles)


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
    decoded: Decoded,
) -> layout.Illustrated:
    assert offer.vision is not None
    mark, shown = secrets.token_hex(16), [decoded[name] for name, _ in _media_in(field, messages)]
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


def _read(field: str, media: Media, vision: VisionSpec, allowance: Allowance) -> layout.Shown:
    if not (media.image or media.video):
        raise InvalidRequestError(f"{field}: it is empty")
    try:
        from shoal.services.media.images import read_image

        if media.image:
            return read_image(field, media.image, vision, allowance, not media.low_detail)
        from shoal.services.media.videos import read_video

        return read_video(field, media.video, vision, allowance)
    except ImportError as error:
        raise InvalidRequestError(f"{field}: the gateway lacks shoal[media] ({error})") from error
