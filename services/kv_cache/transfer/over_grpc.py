"""Pages over gRPC, which works between any two workers."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Sequence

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

_FRAME_BYTES = 2**20
_FRAME_TIMEOUT_S = 30


def _frames(pool: Tensor, pages: Sequence[int]) -> Sequence[Tensor]:
    """The pages of each frame. Both ends cut a list the same way."""
    ids = torch.tensor(list(pages), dtype=torch.int64)
    return torch.split(ids, max(_FRAME_BYTES // pool.shape[1], 1))


async def send_pages(
    pool: Tensor, pages: Sequence[int], stream: CopyStream
) -> AsyncIterator[pb.Frame]:
    def pack(ids: Tensor) -> pb.Frame:
        with stream.copying():
            data = pool.index_select(0, sent(ids, pool.device)).cpu().numpy().tobytes()
        return pb.Frame(data=data, crc32=zlib.crc32(data))

    for ids in _frames(pool, pages):
        yield await asyncio.to_thread(pack, ids)


class GrpcReader:
    name = "grpc"

    def __init__(self, pool: Tensor, channel: Channel, stream: CopyStream) -> None:
        self._pool = pool
        self._stream = stream
        self._stub = stubs.TransferStub(channel)

    async def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        call = self._stub.Read(pb.PageList(pages=remote))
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
    data = frame.data
    if len(data) != len(ids) * pool.shape[1] or zlib.crc32(data) != frame.crc32:
        raise UnavailableError("pages from the prefill worker do not match their checksum")
    pages = np.frombuffer(data, np.uint8).reshape(len(ids), -1)
    if pool.is_cpu:
        pool.numpy()[ids.numpy()] = pages
    else:
        place = pool.device
        with stream.copying():
            pool.index_copy_(0, sent(ids, place), sent(torch.tensor(pages), place))
