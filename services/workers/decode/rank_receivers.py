"""Has every rank of a decode worker read its own part of a handoff, at the leader's call."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.network import Channel, Network
from shoal.services.infra.waiting import all_to_the_end
from shoal.services.workers.common.ranks import Follower
from shoal.services.workers.decode.receivers import KvReceiver, KvReceivers

_FOLLOWER = "another rank of the decode worker"


async def open_on_all_ranks(
    receivers: KvReceivers,
    followers: Sequence[Follower],
    peer: pb.Peer,
    channel: Channel,
    transport: str,
) -> KvReceiver:
    """Returns a receiver that reads from this prefill worker on the leader and on each follower."""
    leader = await receivers.open(channel, transport)
    if not followers:
        return leader
    order = pb.ReceiverOrder(receiver=uuid.uuid4().hex, address=peer.address, transport=transport)
    follower_stubs = [stubs.ReceiversStub(follower.channel) for follower in followers]
    receiver = _AllRanksReceiver(leader, follower_stubs, order)
    try:
        with rpc.calling(_FOLLOWER):
            await all_to_the_end(stub.Open(order) for stub in follower_stubs)
    except ShoalError:
        await receiver.close()
        raise
    return receiver


@dataclass(frozen=True)
class _AllRanksReceiver:
    leader: KvReceiver
    followers: Sequence[stubs.ReceiversStub]
    order: pb.ReceiverOrder

    async def receive(self, reading: pb.Reading) -> None:
        reading.receiver = self.order.receiver
        with rpc.calling(_FOLLOWER):
            calls = [stub.Take(reading) for stub in self.followers]
            await all_to_the_end([self.leader.receive(reading), *calls])

    async def close(self) -> None:
        await self.leader.close()
        with suppress(grpc.RpcError):
            await all_to_the_end(stub.Close(self.order) for stub in self.followers)


class FollowerReceivers(stubs.ReceiversServicer):
    """Serves the leader's calls on a follower."""

    def __init__(self, receivers: KvReceivers, network: Network) -> None:
        self._receivers = receivers
        self._network = network
        self._open: dict[str, KvReceiver] = {}
        self._channels: dict[str, Channel] = {}

    async def Open(self, request: pb.ReceiverOrder, context: rpc.Context) -> pb.Empty:
        channel = self._channels[request.receiver] = self._network.connect(request.address)
        async with rpc.reporting_errors(context):
            self._open[request.receiver] = await self._receivers.open(channel, request.transport)
        return pb.Empty()

    async def Take(self, request: pb.Reading, context: rpc.Context) -> pb.Empty:
        async with rpc.reporting_errors(context):
            await self._open[request.receiver].receive(request)
        return pb.Empty()

    async def Close(self, request: pb.ReceiverOrder, context: rpc.Context) -> pb.Empty:
        if receiver := self._open.pop(request.receiver, None):
            await receiver.close()
        if channel := self._channels.pop(request.receiver, None):
            await channel.close()
        return pb.Empty()
