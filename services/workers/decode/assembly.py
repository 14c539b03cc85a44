"""Loads the parts of a decode worker that compute: each rank's model, and the leader's step."""

from dataclasses import dataclass

import grpc

from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.model import Model
from shoal.services.engine.overfill import load_narrow
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.kv_cache.transfer.head_shards import as_shards
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.opening import checked_weights, open_engine
from shoal.services.workers.common.ranks import FollowerWork
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.decode.audit import Replayer
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.rank_receivers import FollowerReceivers
from shoal.services.workers.decode.ranks import (
    StepFollower,
    lead_chunks,
    lead_recording,
    lead_repairs,
)
from shoal.services.workers.decode.receivers import KvReceivers
from shoal.services.workers.decode.recording import record_graphs
from shoal.services.workers.decode.runner import DecodeRunner


@dataclass(frozen=True)
class DecodeRank:
    """What every rank of a decode worker has loaded."""

    loader: ModelLoader
    model: Model
    meter: Speedometer
    receivers: KvReceivers


def load_rank(setup: WorkerSetup, group: ProcessGroup, host: str) -> DecodeRank:
    loader, cache = open_engine(setup, "decode", group, setup.trial_blocks)
    model = Model(loader, loader.device.kernels.linear, cache)
    group.wait_for_all()  # on the host, which notices a rank that could not load
    meter = Speedometer(model, setup.chunk_tokens, setup.context)
    endpoint = TransferEndpoint(
        as_shards(cache, setup.head_shards.in_decode_page), host, setup.transport
    )
    receivers = KvReceivers(cache, endpoint, setup.network, setup.head_shards, group.rank)
    return DecodeRank(loader, model, meter, receivers)


def prepare_follower(
    setup: WorkerSetup, group: ProcessGroup, host: str, server: grpc.aio.Server
) -> FollowerWork:
    setup = setup.agreed_by(group, "decode")
    rank = load_rank(setup, group, host)
    stubs.add_ReceiversServicer_to_server(FollowerReceivers(rank.receivers, setup.network), server)
    return FollowerWork(StepFollower(setup, rank.model))


def load_leader(setup: WorkerSetup, rank: DecodeRank) -> tuple[DecodeCore, DecodeRunner, Replayer]:
    """Loads the output head and any `decode_model`, and records the graphs."""
    model, is_split = rank.model, rank.model.device.group.size > 1
    answering = full = Decoder(model, rank.loader.head(), lead_chunks if is_split else None)
    if narrow := setup.decode_model:
        weights = checked_weights(narrow.source, narrow.spec, narrow.fingerprint, "decode")
        answering = load_narrow(weights, narrow.spec, model)
    # The first step compiles the kernels for single rows.
    answering.step([SequenceChunk([0], 0, [0], SamplingParams(1.0, 0.5))])
    graphs = None
    if model.device.records_graphs:
        graphs = (
            lead_recording(setup, model)
            if is_split
            else record_graphs(setup, answering.model, model)
        )
    core = DecodeCore(
        setup.spec.layers,
        setup.block_size,
        setup.chunk_tokens,
        setup.max_batch,
        setup.speculative_tokens,
        can_run_ahead=graphs is not None,
    )
    runner = DecodeRunner(answering, full, lead_repairs if is_split else run_repairs, graphs)
    return core, runner, Replayer(full, answering)
