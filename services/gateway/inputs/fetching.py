"""Replaces the URLs of a request's media by their bytes. Only listed origins are contacted."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial

import aiohttp
from yarl import URL

from shoal.proto.inference_pb2 import Media
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.infra.errors import InvalidRequestError, quoted

_TIMEOUT_S = 10  # for all of a request's URLs together
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}


async def fetch_all(
    media: Iterable[tuple[str, Media]],
    origins: Collection[str],
    offload: Callable[[Callable[[], bytes]], Awaitable[bytes]],
) -> None:
    """Fetches or decodes each item's URL, in place. Each item comes with its field's name."""
    left_bytes, deadline_s = BODY_BYTES, asyncio.get_running_loop().time() + _TIMEOUT_S
    for field, item in media:
        source = item.WhichOneof("source") or ""
        if not source.endswith("_url"):
            continue
        url = getattr(item, source)
        if url[:5].lower() == "data:":
            data = await offload(partial(_decode_data_url, field, url))
        else:
            try:
                async with asyncio.timeout_at(deadline_s):
                    data = await _fetch(field, _allowed_url(field, url, origins), left_bytes)
            except TimeoutError as error:
                raise InvalidRequestError(f"{field}: not fetched within {_TIMEOUT_S} s") from error
            left_bytes -= len(data)
        setattr(item, source.removesuffix("_url"), data)


def _decode_data_url(field: str, url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError(f"{field}: a data URL must be in base64")
    text = payload.encode().translate(None, b" \t\r\n")
    for escape, char in _ESCAPES.items():  # `unquote` would hold up every thread for a second
        text = text.replace(escape, char).replace(escape.lower(), char)
    text = text.rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidRequestError(f"{field}: the data URL's base64 is damaged") from error


def _allowed_url(field: str, text: str, origins: Collection[str]) -> URL:
    """Returns the URL if its origin is listed, as read by the parser that will connect to it."""
    if not origins:
        raise InvalidRequestError(
            f"{field}: this service fetches no URLs; send a data URL or bytes"
        )
    try:
        url = URL(text)
        is_listed = url.user is None and _origin(url) in {_origin(URL(name)) for name in origins}
    except ValueError:
        is_listed = False
    if not is_listed:
        raise InvalidRequestError(
            f"{field}: {quoted(text)} is not among this service's media_origins"
        )
    return url


def _origin(url: URL) -> tuple[object, ...]:
    return url.scheme, url.raw_host, url.port


async def _fetch(field: str, url: URL, most_bytes: int) -> bytes:
    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession() as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise InvalidRequestError(f"{field}: its URL gave the status {response.status}")
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > most_bytes:
                    raise InvalidRequestError(f"{field}: a request may fetch {BODY_BYTES:,} bytes")
    except (aiohttp.ClientError, ValueError) as error:
        reason = f"{field}: its URL could not be fetched ({type(error).__name__})"
        raise InvalidRequestError(reason) from error
    return bytes(data)
