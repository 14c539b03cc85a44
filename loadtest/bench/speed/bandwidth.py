"""Measures how fast each transport moves a prompt's blocks between two processes' host memory.

Run as a module, this is the process that offers the blocks.
"""

import asyncio
import os
import secrets
import subprocess
import sys
import time
from random import Random

import torch

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.cache import page_ids
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.network import Network, cluster_secret
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint

_HOST = "127.0.0.1"
_HEARTBEAT_TIMEOUT_S = 60
_READS_EACH_ROUND = 3
_POOL_BYTE = 7  # every byte of the offered pool


def bandwidth(bench: BenchContext) -> Figures:
    """Reads one prompt's blocks from another process, over every transport that works here."""
    settings, spec = bench.settings, bench.checkpoint.spec
    blocks = blocks_for(bench.tokens, settings.block_size)
    page_bytes = settings.block_size * spec.kv_width * (4 if settings.dtype == "float32" else 2)
    pool = torch.zeros(spec.planes * blocks, page_bytes, dtype=torch.uint8)
    # Scattered on both sides, as in pools that have been in use.
    remote, local = (
        page_ids(Random(seed).sample(range(blocks), blocks), range(spec.planes), blocks)
        for seed in (0, 1)
    )
    reads, rows = _READS_EACH_ROUND * bench.rounds, {}

    async def measure() -> None:
        endpoint = TransferEndpoint(pool, _HOST, settings.transport)
        for transport in endpoint.transports:
            times_s = await _time_reads(endpoint, pool.zero_(), transport, remote, local, reads)
            rows[transport] = {
                "MiB": pool.nbytes / 2**20,
                "ms": RatioSpread.of([1000 * time_s for time_s in times_s]),
                "GB/s": RatioSpread.of([pool.nbytes / time_s / 1e9 for time_s in times_s]),
            }

    with bench.stage("Handoff bandwidth", 1) as advance:
        asyncio.run(measure())
        advance(1)
    title = f"Moving the blocks of {bench.tokens} tokens on one host: median (range) of {reads}"
    return Figures(title, rows)


async def _time_reads(
    endpoint: TransferEndpoint,
    pool: torch.Tensor,
    transport: str,
    remote: list[int],
    local: list[int],
    reads: int,
) -> list[float]:
    """Returns the seconds of each read but the first, which pays for connecting."""
    secret = secrets.token_hex(32)
    source = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, transport, *map(str, pool.shape)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"SHOAL_CLUSTER_SECRET": secret},
    )
    try:
        address = await _address_of(source)
        channel = Network(secret.encode(), _HEARTBEAT_TIMEOUT_S).connect(address)
        reader, times_s = await endpoint.connect(channel, transport), []
        for _ in range(reads + 1):
            started_s = time.perf_counter()
            await reader.read(remote, local)
            times_s.append(time.perf_counter() - started_s)
        await reader.close()
        await channel.close()
    finally:
        await source.communicate(b"\n")
    if pool.min() != _POOL_BYTE:
        raise ShoalError(f"some blocks did not arrive over {transport}")
    return times_s[1:]


async def _address_of(source: asyncio.subprocess.Process) -> str:
    while source.stdout and (line := (await source.stdout.readline()).decode()):
        if line.startswith(_HOST):  # NIXL may log here too
            return line.strip()
    raise ShoalError("the process that offers the blocks did not start")


async def _serve_pool(transport: str, pages: int, page_bytes: int) -> None:
    """Serves a pool until a line arrives on standard input, or that is closed."""
    pool = torch.full((pages, page_bytes), _POOL_BYTE, dtype=torch.uint8)
    endpoint = TransferEndpoint(pool, _HOST, "nixl" if transport == "nixl" else "grpc")
    server, address = Network(cluster_secret(shared=True), _HEARTBEAT_TIMEOUT_S).listen(_HOST)
    stubs.add_TransferServicer_to_server(endpoint, server)
    async with rpc.running(server, endpoint.answer_reads()):
        print(address, flush=True)
        with endpoint.being_read():
            await asyncio.to_thread(sys.stdin.readline)


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(_serve_pool(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
