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
from shoal.services.engine.bands import Band
from shoal.services.engine.decoder import SequenceChunk, run_chunks
from shoal.services.engine.model import LayerHook, Model
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.network import Channel, Network
from shoal.services.infra.waiting import all_to_the_end
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.kv_cache.transfer.head_shards import as_cells
from shoal.services.recipes.checking import Repair
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.opening import open_engine
from shoal.services.workers.common.ranks import Duties, Follower
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.decode.receivers import KvReceiver, KvReceivers

_FOLLOWER = "another rank of the decode worker"


@torch.inference_mode()
def lead(
    model: Model, chunks: Sequence[SequenceChunk], watch: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """In place of `run_chunks`."""
    step = pb.DecodeStep(cache_only=cache_only)
    for chunk in chunks:
        bands = [
            pb.Band(
                start=band.layers.start,
                stop=band.layers.stop,
                blocks=band.blocks,
                dropped=band.dropped,
                first=band.first,
            )
            for band in chunk.bands
        ]
        own = step.chunks.add(tokens=chunk.tokens, start=chunk.start, blocks=chunk.blocks)
        own.bands.extend(bands)
        own.checked_rows = chunk.sampled_rows if chunk.is_checked else 0
    model.device.group.broadcast(step.SerializeToString())
    return _run(model, chunks, watch, cache_only)


def lead_repairs(model: Model, repairs: Sequence[Repair]) -> None:
    """In place of `run_repairs`."""
    step = pb.DecodeStep()
    for repair in repairs:
        own = step.repairs.add(split=repair.split, positions=repair.positions, blocks=repair.blocks)
        own.copies.update({target: source for source, target in repair.copies})
    model.device.group.broadcast(step.SerializeToString())
    run_repairs(model, repairs)


@torch.inference_mode()
def _follow(model: Model, described: bytes) -> None:
    step = pb.DecodeStep.FromString(described)
    if step.repairs:
        run_repairs(model, [_repair_of(repair) for repair in step.repairs])
    else:
        _run(model, [_chunk_of(chunk) for chunk in step.chunks], None, step.cache_only)


def _repair_of(repair: pb.Repair) -> Repair:
    copies = [(source, target) for target, source in repair.copies.items()]
    return Repair(repair.split, [*repair.positions], [*repair.blocks], copies)


def _chunk_of(chunk: pb.SequenceChunk) -> SequenceChunk:
    return SequenceChunk(
        [*chunk.tokens],
        chunk.start,
        [*chunk.blocks],
        bands=[Band(range(b.start, b.stop), [*b.blocks], b.dropped, b.first) for b in chunk.bands],
        sampled_rows=chunk.checked_rows,
        is_checked=chunk.checked_rows > 0,
    )


def _run(
    model: Model, chunks: Sequence[SequenceChunk], watch: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """No rank may still be writing to a block when the leader gives that to another request."""
    output = run_chunks(model, chunks, watch, cache_only)
    if cache_only:  # or else a sum has come after the last write
        model.device.synchronize()
        model.device.group.wait_for_all()
    return output


async def open_receivers(
    receivers: KvReceivers,
    followers: Sequence[Follower],
    peer: pb.Peer,
    channel: Channel,
    transport: str,
) -> KvReceiver:
    """One that takes each reading on every rank."""
    own = await receivers.open(channel, transport)
    if not followers:
        return own
    order = pb.ReceiverOrder(receiver=uuid.uuid4().hex, address=peer.address, transport=transport)
    every = _EveryRank(own, [stubs.ReceiversStub(one.channel) for one in followers], order)
    try:
        with rpc.calling(_FOLLOWER):
            await all_to_the_end(stub.Open(order) for stub in every.followers)
    except ShoalError:
        await every.close()
        raise
    return every


@dataclass(frozen=True)
class _EveryRank:
    own: KvReceiver
    followers: Sequence[stubs.ReceiversStub]
    order: pb.ReceiverOrder

    async def take(self, reading: pb.Reading) -> None:
        reading.receiver = self.order.receiver
        with rpc.calling(_FOLLOWER):
            theirs = [stub.Take(reading) for stub in self.followers]
            await all_to_the_end([self.own.take(reading), *theirs])

    async def close(self) -> None:
        await self.own.close()
        with suppress(grpc.RpcError):
            await all_to_the_end(stub.Close(self.order) for stub in self.followers)


class _ReceiversServicer(stubs.ReceiversServicer):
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
            await self._open[request.receiver].take(request)
        return pb.Empty()

    async def Close(self, request: pb.ReceiverOrder, context: rpc.Context) -> pb.Empty:
        if receiver := self._open.pop(request.receiver, None):
            await receiver.close()
        if channel := self._channels.pop(request.receiver, None):
            await channel.close()
        return pb.Empty()


def open_part(
    setup: WorkerSetup, group: ProcessGroup, host: str
) -> tuple[ModelLoader, Model, Speedometer, KvReceivers]:
    """What every rank has."""
    setup = setup.agreed_by(group)
    loader, cache = open_engine(setup, "decode", group, setup.trial_blocks)
    model = Model(loader, loader.device.kernels.linear, cache)
    group.wait_for_all()  # on the host, which notices a rank that could not load
    meter = Speedometer(model, setup.chunk_tokens, setup.context)
    endpoint = TransferEndpoint(as_cells(cache, setup.cells.in_decode_page), host, setup.transport)
    return (
        loader,
        model,
        meter,
        KvReceivers(cache, endpoint, setup.network, setup.cells, group.rank),
    )


def prepare_follower(
    setup: WorkerSetup, group: ProcessGroup, host: str, server: grpc.aio.Server
) -> Duties:
    _, model, _, receivers = open_part(setup, group, host)
    stubs.add_ReceiversServicer_to_server(_ReceiversServicer(receivers, setup.network), server)
    return Duties(lambda described: _follow(model, described))
