"""One contract for every transport, between real processes."""

import asyncio
import random
import signal
import subprocess
import sys

import pytest
import torch

from shoal.services.infra.errors import ShoalError, UnavailableError
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from support import offer_pool
from support.offer_pool import NETWORK, PAGE_BYTES, known_pool


@pytest.fixture(params=["grpc", "nixl", "nixl over tcp"])
def source(request, monkeypatch):
    transport = request.param.split()[0]
    if transport == "nixl":
        pytest.importorskip("nixl")
    if request.param.endswith("tcp"):
        monkeypatch.setenv("UCX_TLS", "tcp")
    command = [sys.executable, "-P", offer_pool.__file__, transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.transport, process.address = transport, process.stdout.readline().strip()
        try:
            yield process
        finally:
            process.kill()


def with_reader(source, scenario, page_bytes=PAGE_BYTES):
    async def run():
        pool = torch.zeros(900, page_bytes, dtype=torch.uint8)
        endpoint = TransferEndpoint(pool, "127.0.0.1", source.transport)
        channel = NETWORK.connect(source.address)
        async with asyncio.timeout(60):
            reader = await endpoint.connect(channel, source.transport)
            await scenario(reader, pool)
            await reader.close()
        await channel.close()

    asyncio.run(run())


def test_pages_arrive_byte_for_byte_and_nothing_else_is_written(source):
    """Two reads at once, each far past gRPC's default limit of 4 MiB on a message."""
    rng = random.Random(0)
    remote, local = rng.sample(range(1000), 800), rng.sample(range(900), 800)

    async def scenario(reader, pool):
        await asyncio.gather(
            reader.read(remote[:500], local[:500]), reader.read(remote[500:], local[500:])
        )
        expected = torch.zeros_like(pool)
        expected[local] = known_pool()[remote]
        assert reader.name == source.transport
        assert torch.equal(pool, expected)

    with_reader(source, scenario)


def test_a_read_rides_out_a_pause_and_fails_when_the_source_dies(source):
    async def scenario(reader, pool):
        await reader.read([0], [0])
        source.send_signal(signal.SIGSTOP)
        read = asyncio.create_task(reader.read(range(500), range(500)))
        await asyncio.sleep(0.3)
        source.send_signal(signal.SIGCONT)
        await read
        assert torch.equal(pool[:500], known_pool()[:500])
        source.kill()
        source.wait()
        with pytest.raises(UnavailableError):
            await reader.read(range(500), range(500))

    with_reader(source, scenario)


@pytest.mark.parametrize("source", ["grpc"], indirect=True)
def test_pools_with_different_pages_do_not_pair(source):
    with pytest.raises(ShoalError, match="its pages have 24576 bytes and ours 12288"):
        with_reader(source, None, page_bytes=PAGE_BYTES // 2)


def test_without_nixl_auto_uses_grpc_and_nixl_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    pool = torch.zeros(4, 64, dtype=torch.uint8)
    assert TransferEndpoint(pool, "127.0.0.1", "auto").transports == ["grpc"]
    with pytest.raises(ShoalError, match="transport: NIXL failed"):
        TransferEndpoint(pool, "127.0.0.1", "nixl")
