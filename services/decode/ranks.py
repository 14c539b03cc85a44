"""Keeps a decode worker's ranks in step. The leader alone owns the blocks, and samples."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc
import torch
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services import rpc
from shoal.services.decode.taps import Tap, Taps
from shoal.services.engine.bands import Band
from shoal.services.engine.decoder import Feed, run_feeds
from shoal.services.engine.group import Group
from shoal.services.engine.loader import Loader
from shoal.services.engine.model import Model, Watch
from shoal.services.errors import ShoalError
from shoal.services.network import Channel, Network
from shoal.services.transfer.cells import as_cells
from shoal.services.transfer.endpoint import Endpoint
from shoal.services.waiting import all_to_the_end
from shoal.services.worker.opening import open_engine
from shoal.services.worker.ranks import Duties, Follower
from shoal.services.worker.setup import WorkerSetup
from shoal.services.worker.speed import Speedometer

_FOLLOWER = "another rank of the decode worker"


@torch.inference_mode()
def lead(model: Model, feeds: Sequence[Feed], watch: Watch | None, cache_only: bool) -> Tensor:
    """In place of `run_feeds`."""
    step = pb.DecodeStep(cache_only=cache_only)
    for feed in feeds:
        bands = [
            pb.Band(
                start=band.layers.start,
                stop=band.layers.stop,
                blocks=band.blocks,
                dropped=band.dropped,
                first=band.first,
            )
            for band in feed.bands
        ]
        step.feeds.add(tokens=feed.tokens, start=feed.start, blocks=feed.blocks, bands=bands)
    model.device.group.share(step.SerializeToString())
    return _run(model, feeds, watch, cache_only)


@torch.inference_mode()
def _follow(model: Model, described: bytes) -> None:
    step, feeds = pb.DecodeStep.FromString(described), []
    for feed in step.feeds:
        bands = [Band(range(b.start, b.stop), [*b.blocks], b.dropped, b.first) for b in feed.bands]
        feeds.append(Feed([*feed.tokens], feed.start, [*feed.blocks], bands=bands))
    _run(model, feeds, None, step.cache_only)


def _run(model: Model, feeds: Sequence[Feed], watch: Watch | None, cache_only: bool) -> Tensor:
    """No rank may still be writing to a block when the leader gives that to another request."""
    hidden = run_feeds(model, feeds, watch, cache_only)
    if cache_only:  # or else a sum has come after the last write
        model.device.synchronize()
        model.device.group.wait_for_all()
    return hidden


async def open_taps(
    taps: Taps, followers: Sequence[Follower], peer: pb.Peer, channel: Channel, transport: str
) -> Tap:
    """One that takes each reading on every rank."""
    own = await taps.open(channel, transport)
    if not followers:
        return own
    order = pb.TapOrder(tap=uuid.uuid4().hex, address=peer.address, transport=transport)
    every = _EveryRank(own, [stubs.TapsStub(one.channel) for one in followers], order)
    try:
        with rpc.calling(_FOLLOWER):
            await all_to_the_end(stub.Open(order) for stub in every.followers)
    except ShoalError:
        await every.close()
        raise
    return every


@dataclass(frozen=True)
class _EveryRank:
    own: Tap
    followers: Sequence[stubs.TapsStub]
    order: pb.TapOrder

    async def take(self, reading: pb.Reading) -> None:
        reading.tap = self.order.tap
        with rpc.calling(_FOLLOWER):
            theirs = [stub.Take(reading) for stub in self.followers]
            await all_to_the_end([self.own.take(reading), *theirs])

    async def close(self) -> None:
        await self.own.close()
        with suppress(grpc.RpcError):
            await all_to_the_end(stub.Close(self.order) for stub in self.followers)


class _TapsServicer(stubs.TapsServicer):
    def __init__(self, taps: Taps, network: Network) -> None:
        self._taps = taps
        self._network = network
        self._open: dict[str, Tap] = {}
        self._channels: dict[str, Channel] = {}

    async def Open(self, request: pb.TapOrder, context: rpc.Context) -> pb.Empty:
        channel = self._channels[request.tap] = self._network.connect(request.address)
        async with rpc.reporting_errors(context):
            self._open[request.tap] = await self._taps.open(channel, request.transport)
        return pb.Empty()

    async def Take(self, request: pb.Reading, context: rpc.Context) -> pb.Empty:
        async with rpc.reporting_errors(context):
            await self._open[request.tap].take(request)
        return pb.Empty()

    async def Close(self, request: pb.TapOrder, context: rpc.Context) -> pb.Empty:
        if tap := self._open.pop(request.tap, None):
            await tap.close()
        if channel := self._channels.pop(request.tap, None):
            await channel.close()
        return pb.Empty()


def open_part(
    setup: WorkerSetup, group: Group, host: str
) -> tuple[Loader, Model, Speedometer, Taps]:
    """What every rank has."""
    setup = setup.agreed_by(group)
    loader, cache = open_engine(setup, "decode", group, setup.trial_blocks)
    model = Model(loader, loader.device.kernels.linear, cache)
    group.wait_for_all()  # on the host, which notices a rank that could not load
    meter = Speedometer(model, setup.chunk_tokens, setup.context)
    endpoint = Endpoint(as_cells(cache, setup.cells.in_decode_page), host, setup.transport)
    return loader, model, meter, Taps(cache, endpoint, setup.network, setup.cells, group.rank)


def prepare_follower(
    setup: WorkerSetup, group: Group, host: str, server: grpc.aio.Server
) -> Duties:
    _, model, _, taps = open_part(setup, group, host)
    stubs.add_TapsServicer_to_server(_TapsServicer(taps, setup.network), server)
    return Duties(lambda described: _follow(model, described))
