"""One worker's end of every transport. It offers its own pool, and reads those of others."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, UnavailableError
from shoal.services.infra.network import Channel
from shoal.services.kv_cache.transfer.interface import PageReader
from shoal.services.kv_cache.transfer.over_grpc import GrpcReader, send_pages
from shoal.services.kv_cache.transfer.over_nixl import NixlAgent

Transport = Literal["auto", "nixl", "grpc"]

_DESCRIBE_TIMEOUT_S = 10
logger = logging.getLogger(__name__)


async def describe(channel: Channel) -> pb.PoolDescription:
    """Asks a prefill worker for the shape of its pool, and how to reach it."""
    with rpc.calling("the prefill worker"):
        stub = stubs.TransferStub(channel)
        remote: pb.PoolDescription = await stub.Describe(pb.Empty(), timeout=_DESCRIBE_TIMEOUT_S)
    return remote


class TransferEndpoint(stubs.TransferServicer):
    """Serves a pool of pages over gRPC and, where that works, registers it with NIXL."""

    def __init__(self, pool: Tensor, host: str, transport: Transport) -> None:
        self.followers: Sequence[str] = ()  # the addresses of the worker's other ranks
        self._pool = pool
        self._stream = CopyStream(pool.device)
        self._nixl = None
        self.transports = ["nixl", "grpc"] if transport == "auto" else [transport]  # best first
        if "nixl" in self.transports:
            try:
                self._nixl = NixlAgent(pool, host)
            except UnavailableError as error:
                if transport == "nixl":
                    raise ShoalError(f"transport: {error}") from error
                logger.warning("%s; blocks will move over gRPC", error)
                self.transports.remove("nixl")

    async def connect(self, channel: Channel, transport: str) -> PageReader:
        """Returns a reader that copies the peer's pages into this pool."""
        remote = await describe(channel)
        if remote.page_bytes != self._pool.shape[1]:
            raise ShoalError(
                f"its pages have {remote.page_bytes} bytes and ours {self._pool.shape[1]}"
            )
        if transport == "grpc":
            return GrpcReader(self._pool, channel, self._stream)
        if self._nixl is None or not remote.HasField("nixl"):
            raise UnavailableError("one of the two workers has no NIXL")
        return await self._nixl.connect(remote)

    async def answer_reads(self) -> None:
        """Keeps peers' reads moving. It must run for as long as the pool is on offer."""
        await (asyncio.Future() if self._nixl is None else self._nixl.answer_reads())

    def being_read(self) -> AbstractContextManager[None]:
        """Returns a context within which a peer is expected to read, so polling is frequent."""
        return nullcontext() if self._nixl is None else self._nixl.being_read()

    async def Describe(self, request: pb.Empty, context: rpc.Context) -> pb.PoolDescription:
        pages, page_bytes = self._pool.shape
        nixl = None if self._nixl is None else self._nixl.description
        return pb.PoolDescription(
            pages=pages, page_bytes=page_bytes, nixl=nixl, followers=self.followers
        )

    async def Read(self, request: pb.PageList, context: rpc.Context) -> AsyncIterator[pb.Frame]:
        async for frame in send_pages(self._pool, request.pages, self._stream):
            yield frame
