"""Fetches a request's images and videos, and has each decoded in a sandbox."""

from functools import partial
from itertools import islice

from shoal.proto.inference_pb2 import Media
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.fetching import fetch_all
from shoal.services.gateway.inputs.media import Decoded, media_in
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.prompts import prompts_in
from shoal.services.gateway.tools.dialects import Request
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool
from shoal.services.media.allowance import DecodeBudget
from shoal.services.media.files import FileReader

_CPU_S = {"image": 10, "video": 60}
_MEMORY_BYTES = 2048 * MIB


class MediaReader:
    def __init__(self, offer: ServedModel, offload: Offload) -> None:
        self._offer = offer
        self._offload = offload
        self._sandboxes = SandboxPool(FileReader)

    async def decode(self, request: Request, tenant: str) -> Decoded:
        """Decodes a file in each turn, and leaves the request without the files' bytes."""
        if (vision := self._offer.vision) is None:
            return {}
        field, most = (
            ("messages", limits.TILES) if request.messages else ("batch", limits.TILES_IN_ALL)
        )
        listing = partial(_listed, request, field, most)
        media = await self._offload.call(tenant, listing, request.ByteSize())
        await fetch_all(media, self._offer.media_origins, partial(self._offload.call, tenant))
        decoded, allowance, tiles = {}, DecodeBudget(), 0
        for name, one in media:
            if not (data := one.image or one.video):
                raise InvalidRequestError(f"{name}: it is empty")
            kind = "image" if one.HasField("image") else "video"
            setattr(one, kind, b"")
            reading = partial(
                FileReader.read,
                field=name,
                kind=kind,
                data=data,
                vision=vision,
                allowance=allowance,
                is_detailed=not one.low_detail,
            )
            advice = "send a smaller file, or save it again in a common way"
            budget = SandboxBudget(_CPU_S[kind], _MEMORY_BYTES, f"{name}: decoding it", advice)
            decoded[name], allowance = await self._sandboxes.run(tenant, reading, budget)
            tiles += len(decoded[name].tiles)
            limits.require_at_most(name, tiles, most, "tiles and frames so far")
        return decoded

    def close(self) -> None:
        self._sandboxes.close()


def _listed(request: Request, field: str, most: int) -> list[tuple[str, Media]]:
    chats = [(f"{within}messages", one.messages) for within, one in prompts_in(request)]
    count = sum(len(message.media) for _, messages in chats for message in messages)
    limits.require_at_most(field, count, most, "images and videos")
    return [*islice((one for chat in chats for one in media_in(*chat)), count)]
