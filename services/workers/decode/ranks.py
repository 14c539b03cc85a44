"""Has a decode worker's ranks run the same steps. Only the leader allocates blocks and samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.bands import Band
from shoal.services.engine.decoder import SequenceChunk, run_chunks
from shoal.services.engine.model import LayerHook, Model
from shoal.services.recipes.checking import Repair
from shoal.services.recipes.seams import run_repairs


@torch.inference_mode()
def lead_chunks(
    model: Model, chunks: Sequence[SequenceChunk], hook: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Does what `run_chunks` does, after broadcasting the chunks to the followers."""
    step = pb.DecodeStep(cache_only=cache_only)
    for chunk in chunks:
        message = step.chunks.add(tokens=chunk.tokens, start=chunk.start, blocks=chunk.blocks)
        message.checked_rows = chunk.sampled_rows if chunk.is_checked else 0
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


@torch.inference_mode()
def follow(model: Model, message: bytes) -> None:
    """Runs, on a follower, the step that the leader has broadcast."""
    step = pb.DecodeStep.FromString(message)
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
    model: Model, chunks: Sequence[SequenceChunk], hook: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns only once no rank is writing, since the leader may then reallocate the blocks."""
    output = run_chunks(model, chunks, hook, cache_only)
    if cache_only:  # or else an all-reduce has followed the last write
        model.device.synchronize()
        model.device.group.wait_for_all()
    return output
