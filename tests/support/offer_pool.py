"""Run as a process, offers a known pool over the named transport and prints its address."""

import asyncio
import sys

import torch

from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.network import Network
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint

PAGES, PAGE_BYTES = 1000, 24576
NETWORK = Network(b"a secret for tests", heartbeat_timeout_s=10)


def known_pool():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (PAGES, PAGE_BYTES), dtype=torch.uint8, generator=generator)


async def offer(transport):
    endpoint = TransferEndpoint(known_pool(), "127.0.0.1", transport)
    server, address = NETWORK.listen("127.0.0.1")
    stubs.add_TransferServicer_to_server(endpoint, server)
    async with rpc.running(server, endpoint.answer_reads()):
        print(address, flush=True)
        with endpoint.being_read():
            await asyncio.sleep(300)


if __name__ == "__main__":
    asyncio.run(offer(sys.argv[1]))
