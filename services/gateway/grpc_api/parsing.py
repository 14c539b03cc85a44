"""Parses gRPC requests under a budget.

Two bytes can make an object, and protobuf's parser holds up every other thread.
"""

from functools import partial
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool

M = TypeVar("M", bound=Message)

_SAFE_BYTES = MIB // 2  # which are cheap to parse, whatever they hold
_BUDGET = SandboxBudget(1, 128 * MIB, "request: parsing it", "send fewer messages, tools or tokens")


class RequestParser:
    """Parses a request in this process, once it is known to be cheap enough."""

    def __init__(self) -> None:
        self._sandboxes = SandboxPool(_load_messages)

    async def parse(self, kind: type[M], data: bytes, tenant: str) -> M:
        """Returns the message. A large one is first tried in a sandbox."""
        if len(data) > _SAFE_BYTES:
            await self._sandboxes.run(
                tenant, partial(_parse_and_discard, kind=kind, data=data), _BUDGET
            )
        return _parsed(kind, data)

    def close(self) -> None:
        self._sandboxes.close()


def _load_messages() -> None:
    import shoal.proto.inference_pb2  # noqa: F401


def _parse_and_discard(state: None, kind: type[Message], data: bytes) -> None:
    _parsed(kind, data)


def _parsed(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        if "alloc" in str(error):
            raise MemoryError from error
        raise InvalidRequestError(f"request: it is not a valid {kind.__name__}") from error
