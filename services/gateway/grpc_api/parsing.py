"""Parses gRPC requests. Two bytes can make an object, and a parser holds up every other thread."""

from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool

M = TypeVar("M", bound=Message)

_SAFE_BYTES = MIB // 2  # however they are made up
_BUDGET = SandboxBudget(1, 128 * MIB, "request: parsing it", "send fewer messages, tools or tokens")


class RequestParser:
    def __init__(self) -> None:
        self._sandboxes = SandboxPool(_load_messages)

    async def parse(self, kind: type[M], data: bytes, tenant: str) -> M:
        """A large one is first tried in a sandbox, which shows that it is cheap enough."""
        if len(data) > _SAFE_BYTES:
            await self._sandboxes.run(tenant, partial(_try, kind=kind, data=data), _BUDGET)
        return _parsed(kind, data)

    def close(self) -> None:
        self._sandboxes.close()


def _load_messages() -> None:
    import shoal.proto.inference_pb2  # noqa: F401


def _try(state: None, kind: type[Message], data: bytes) -> None:
    _parsed(kind, data)


def _parsed(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        if "alloc" in str(error):
            raise MemoryError from error
        raise InvalidRequestError(f"request: it is not a valid {kind.__name__}") from error
