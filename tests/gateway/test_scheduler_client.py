import asyncio
import time

import pytest

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.gateway.scheduler_client import Reservation
from shoal.services.infra import rpc
from shoal.services.infra.network import Network


class Placing(stubs.SchedulerServicer):
    async def Place(self, requests, context):
        await context.write(pb.Placement())
        await asyncio.Future()


@pytest.mark.parametrize("tokens", [0, 2])
def test_closing_just_as_the_deadline_passes_raises_nothing(tokens):
    async def close_late():
        network = Network(b"secret", 10)
        server, address = network.listen("127.0.0.1")
        stubs.add_SchedulerServicer_to_server(Placing(), server)
        channel = network.connect(address)
        async with rpc.running(server):
            call = stubs.SchedulerStub(channel).Place(timeout=1)
            reservation = Reservation(call, await call.read(), None)
            for _ in range(tokens):
                if reservation.count_token():
                    await reservation.report_progress()
            time.sleep(1.1)  # noqa: ASYNC251 - gRPC's core ends the call, unheard by this loop
            await reservation.close()
            await channel.close()
        return call.done()

    assert asyncio.run(close_late())
