"""The decoder of gRPC's frames, on any pages and any damage."""

import asyncio
import zlib

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.infra.errors import UnavailableError
from shoal.services.kv_cache.transfer.over_grpc import send_pages, unpack_frame

SOURCE = torch.randint(
    1, 256, (8, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)
PAGES = st.lists(st.integers(0, 7), min_size=1, unique=True)
STREAM = CopyStream(SOURCE.device)


async def frame_of(pages):
    [frame] = [frame async for frame in send_pages(SOURCE, pages, STREAM)]
    return frame


@given(PAGES, st.permutations(range(8)))
def test_a_frame_fills_just_its_pages(remote, order):
    pool, expected, local = (
        torch.zeros_like(SOURCE),
        torch.zeros_like(SOURCE),
        order[: len(remote)],
    )
    unpack_frame(asyncio.run(frame_of(remote)), pool, torch.tensor(local), STREAM)
    expected[local] = SOURCE[remote]
    assert torch.equal(pool, expected)


@given(PAGES, st.integers(0, 200), st.integers(0, 30), st.binary(max_size=30), st.booleans())
def test_a_damaged_frame_writes_nothing(pages, offset, cut, inserted, is_summed_again):
    frame, pool = asyncio.run(frame_of(pages)), torch.zeros_like(SOURCE)
    data = frame.data[:offset] + inserted + frame.data[offset + cut :]
    assume(len(data) != len(frame.data) if is_summed_again else data != frame.data)
    damaged = pb.Frame(data=data, crc32=zlib.crc32(data) if is_summed_again else frame.crc32)
    with pytest.raises(UnavailableError, match="do not match"):
        unpack_frame(damaged, pool, torch.tensor(pages), STREAM)
    assert not pool.any()
