"""Has a decode worker's ranks run the same steps. Only the leader allocates blocks and samples.

For a recorded step the host tells the others only which graph to replay. Tokens and block tables
reach them on the device.
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.bands import Band
from shoal.services.engine.decoder import SequenceChunk, run_chunks
from shoal.services.engine.graphs import DecodeGraphs, Replay
from shoal.services.engine.model import LayerHook, Model
from shoal.services.recipes.checking import Repair
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.decode.recording import record_graphs


@torch.inference_mode()
def lead_chunks(
    model: Model, chunks: Sequence[SequenceChunk], hook: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Does what `run_chunks` does, after broadcasting the chunks to the followers."""
    step = pb.DecodeStep(cache_only=cache_only)
    for chunk in chunks:
        message = step.chunks.add(tokens=chunk.tokens, start=chunk.start, blocks=chunk.blocks)
        message.checked_rows = chunk.sampled_rows if chunk.is_checked else 0
        message.adapter = chunk.adapter
        for band in chunk.bands:
            message.bands.add(
                start=band.layers.start,
                stop=band.layers.stop,
                blocks=band.blocks,
                dropped=band.dropped,
                first=band.first,
            )
    model.device.group.broadcast(step.SerializeToString())
    return _run(model, chunks, hook, cache_only)


def lead_repairs(model: Model, repairs: Sequence[Repair]) -> None:
    """Does what `run_repairs` does, after broadcasting the repairs to the followers."""
    step = pb.DecodeStep()
    for repair in repairs:
        copies = {target: source for source, target in repair.copies}
        step.repairs.add(
            split=repair.split, positions=repair.positions, blocks=repair.blocks, copies=copies
        )
    model.device.group.broadcast(step.SerializeToString())
    run_repairs(model, repairs)


def lead_recording(setup: WorkerSetup, model: Model) -> DecodeGraphs:
    """Records graphs on every rank, and returns the leader's, whose replays the others repeat."""
    model.device.group.broadcast(pb.DecodeStep(record=True).SerializeToString())
    return record_graphs(setup, model, model, partial(_lead_replay, model))


def _lead_replay(model: Model, replay: Replay) -> None:
    step = pb.DecodeStep(replay=pb.Replay(**asdict(replay)))
    model.device.group.broadcast(step.SerializeToString())


class StepFollower:
    """Runs, on a follower, each step that the leader broadcasts."""

    def __init__(self, setup: WorkerSetup, model: Model) -> None:
        self._setup = setup
        self._model = model
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def __call__(self, message: bytes) -> None:
        step, model = pb.DecodeStep.FromString(message), self._model
        if step.record:
            self._graphs = record_graphs(self._setup, model, model)
        elif step.HasField("replay"):
            assert self._graphs is not None
            told = step.replay
            self._graphs.replay(Replay(told.graph, told.words, told.checked_rows, told.keys))
        elif step.repairs:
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
        adapter=chunk.adapter,
    )


def _run(
    model: Model, chunks: Sequence[SequenceChunk], hook: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Ends on the leader's device only once no rank is writing, so blocks can then be reused."""
    output = run_chunks(model, chunks, hook, cache_only)
    if cache_only:  # or else an all-reduce has followed the last write
        model.device.group.catch_up(model.device.place)
    return output
