"""Fetches a request's images and videos, and has each decoded in a sandbox."""

from functools import partial
from itertools import islice

from shoal.proto.inference_pb2 import Media
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.fetching import fetch_all
from shoal.services.gateway.inputs.media import DecodedMedia, media_in
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.prompts import prompts_in
from shoal.services.gateway.tools.schemas import Request
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool
from shoal.services.media.allowance import DecodeBudget
from shoal.services.media.files import FileReader

_CPU_S = {"image": 10, "video": 60}
_MEMORY_BYTES = 2048 * MIB


class MediaReader:
    """Turns the files of a request into tiles of pixels."""

    def __init__(self, served: ServedModel, offload: Offload) -> None:
        self._served = served
        self._offload = offload
        self._sandboxes = SandboxPool(FileReader)

    async def decode(self, request: Request, tenant: str) -> DecodedMedia:
        """Decodes a file in each of the tenant's turns, and removes its bytes from the request."""
        if (vision := self._served.vision) is None:
            return {}
        field, limit = (
            ("messages", limits.TILES) if request.messages else ("batch", limits.TILES_IN_ALL)
        )
        listing = partial(_list_media, request, field, limit)
        media = await self._offload.run(tenant, listing, request.ByteSize())
        await fetch_all(media, self._served.media_origins, partial(self._offload.run, tenant))
        decoded, allowance, tiles = {}, DecodeBudget(), 0
        for name, item in media:
            if not (data := item.image or item.video):
                raise InvalidRequestError(f"{name}: it is empty")
            kind = "image" if item.HasField("image") else "video"
            setattr(item, kind, b"")
            job = partial(
                FileReader.read,
                field=name,
                kind=kind,
                data=data,
                vision=vision,
                allowance=allowance,
                is_detailed=not item.low_detail,
            )
            advice = "send a smaller file, or save it again in a common way"
            budget = SandboxBudget(_CPU_S[kind], _MEMORY_BYTES, f"{name}: decoding it", advice)
            decoded[name], allowance = await self._sandboxes.run(tenant, job, budget)
            tiles += len(decoded[name].tiles)
            limits.require_at_most(name, tiles, limit, "tiles and frames so far")
        return decoded

    def close(self) -> None:
        self._sandboxes.close()


def _list_media(request: Request, field: str, limit: int) -> list[tuple[str, Media]]:
    chats = [(f"{prefix}messages", prompt.messages) for prefix, prompt in prompts_in(request)]
    count = sum(len(message.media) for _, messages in chats for message in messages)
    limits.require_at_most(field, count, limit, "images and videos")
    return [*islice((item for chat in chats for item in media_in(*chat)), count)]
