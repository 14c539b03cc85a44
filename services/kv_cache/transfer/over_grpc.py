"""Moves pages over gRPC, which works between any two workers."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator, Sequence

import grpc
import numpy as np
import torch
from torch import Tensor

from shoal.kernels.upload import sent
from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.infra import rpc
from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.network import Channel
from shoal.services.kv_cache.threads import off_event_loop

_FRAME_BYTES = 2**20
_FRAME_TIMEOUT_S = 30


def _frames(pool: Tensor, pages: Sequence[int]) -> Iterator[Tensor]:
    """Yields the page ids of each frame. Both ends cut a list the same way."""
    step = max(_FRAME_BYTES // pool.shape[1], 1)
    for start in range(0, len(pages), step):
        yield torch.tensor(pages[start : start + step], dtype=torch.int64)


async def send_pages(
    pool: Tensor, pages: Sequence[int], stream: CopyStream
) -> AsyncIterator[pb.Frame]:
    """Yields these pages of the pool in frames, each with its checksum."""

    def pack(ids: Tensor) -> pb.Frame:
        with stream.copying():
            data = pool.index_select(0, sent(ids, pool.device)).cpu().numpy().tobytes()
        return pb.Frame(data=data, crc32=zlib.crc32(data))

    for ids in _frames(pool, pages):
        yield await asyncio.to_thread(pack, ids)


class GrpcReader:
    """A `PageReader` that streams frames from the peer's `Transfer` service."""

    name = "grpc"

    def __init__(self, pool: Tensor, channel: Channel, stream: CopyStream) -> None:
        self._pool = pool
        self._stream = stream
        self._stub = stubs.TransferStub(channel)

    async def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        call = self._stub.Read(await off_event_loop(len(remote), lambda: pb.PageList(pages=remote)))
        with rpc.stream_to("the prefill worker", call):
            for ids in _frames(self._pool, local):
                try:
                    async with asyncio.timeout(_FRAME_TIMEOUT_S):
                        frame = await call.read()
                except TimeoutError as error:
                    raise UnavailableError("the prefill worker stopped sending pages") from error
                if frame is grpc.aio.EOF:
                    raise UnavailableError("the prefill worker sent too few pages")
                await asyncio.to_thread(unpack_frame, frame, self._pool, ids, self._stream)

    async def close(self) -> None:
        pass


def unpack_frame(frame: pb.Frame, pool: Tensor, ids: Tensor, stream: CopyStream) -> None:
    """Writes a frame into these pages of the pool, unless it fails its checksum."""
    data = frame.data
    if len(data) != len(ids) * pool.shape[1] or zlib.crc32(data) != frame.crc32:
        raise UnavailableError("pages from the prefill worker do not match their checksum")
    pages = np.frombuffer(data, np.uint8).reshape(len(ids), -1)
    if pool.is_cpu:
        pool.numpy()[ids.numpy()] = pages
    else:
        device = pool.device
        with stream.copying():
            pool.index_copy_(0, sent(ids, device), sent(torch.tensor(pages), device))
