"""Captures a decode worker's steps as CUDA graphs, which cost the host one launch for all layers.

A graph has fixed shapes and addresses. So a batch is padded to the next captured size, and its
description is copied into one buffer that every graph reads. There are three kinds: for rows that
are all sampled, for those together with short prompt chunks, and for repairs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, slots_of
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graph_inputs import GraphBatch, GraphInputs, GraphShape
from shoal.services.engine.hardware.streams import GraphRecorder
from shoal.services.engine.key_weights import WeighingAttention
from shoal.services.engine.model import Model
from shoal.services.engine.state_slots import StateSlots

_DRAFT_ROWS = 32  # so that even a full batch has room for a few drafts


@dataclass(frozen=True)
class GraphLimits:
    """The largest steps that are recorded."""

    max_batch: int
    context: int
    prompt_rows: int  # beside a full batch; a longer chunk keeps the device busy without a graph
    has_adapters: bool = False  # then each step is recorded with LoRA's matmuls and without


@dataclass(frozen=True)
class Repairs:
    """What graphs need in order to check and repair."""

    model: Model  # which under OverFill is not the one that answers
    splits: Collection[int]
    read_seams: Callable[[Tensor], Tensor]  # at these slots of the cache


@dataclass(frozen=True)
class Replay:
    """All that another rank must be told on the host. The batch reaches it on the device."""

    graph: int
    words: int  # of the input buffer
    checked_rows: int = 0
    keys: int = 0


def capture_sizes(most_rows: int) -> list[int]:
    """Returns the batch sizes for which a graph of sampled rows is captured, in ascending order."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, most_rows, 32)]
    return [*(size for size in sizes if size < most_rows), most_rows]


def _tiled_sizes(most_rows: int) -> list[int]:
    sizes = [32, 64, 128, 192, *range(256, most_rows, 128)]
    return [*(size for size in sizes if size < most_rows), most_rows]


class DecodeGraphs:
    """Runs steps by replaying captured graphs. No method waits for the device."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        limits: GraphLimits,
        repairs: Repairs | None = None,
        announce: Callable[[Replay], None] = lambda replay: None,
    ) -> None:
        """Captures the graphs. That runs only padding rows, so it leaves the cache unchanged.

        Every rank must do so at once. The leader then calls `announce` before each replay.
        """
        spec, place, size = model.spec, model.device.place, model.cache.block_size
        self._model, self._repairs, self._announce = model, repairs, announce
        self._states = StateSlots(model, limits.max_batch) if spec.recurrence else None
        singles = limits.max_batch + (0 if self._states else _DRAFT_ROWS)
        self._shapes = [GraphShape(rows, rows, False) for rows in capture_sizes(singles)]
        if self._states is None:  # a chunk's scan has as many shapes as the chunk has lengths
            sizes = _tiled_sizes(singles + max(limits.prompt_rows, SPARSE_BLOCK))
            self._shapes += [GraphShape(rows, min(rows, singles), True) for rows in sizes]
        self._largest = self._shapes[-1]
        if limits.has_adapters:
            self._shapes += [replace(shape, has_adapters=True) for shape in self._shapes]
        for split in sorted(repairs.splits) if repairs else ():
            self._shapes += [GraphShape(rows, 0, True, split) for rows in sizes]
        table_blocks = (limits.max_batch + self._largest.tiles) * -(-limits.context // size)
        self._inputs = GraphInputs(self._largest, size, table_blocks, place)
        self._hidden = torch.empty(singles, spec.hidden, dtype=model.device.dtype, device=place)
        self._key_weights = torch.empty(singles if repairs else 0, limits.context, device=place)
        recorder = GraphRecorder(place)
        # The largest go first, so that the others fit in their memory.
        by_size = sorted(self._shapes, key=lambda shape: -shape.rows)
        self._replays = {shape: recorder.record(partial(self._run, shape)) for shape in by_size}

    def fitting(self, chunks: Sequence[SequenceChunk]) -> list[int]:
        """Returns the indexes of the chunks that one graph takes. Decode rows always fit."""
        chosen, rows, singles, tiles = [], 0, 0, 0
        by_length = sorted(enumerate(chunks), key=lambda pair: len(pair[1].tokens))
        for index, chunk in sorted(by_length, key=lambda pair: not pair[1].logit_rows):
            tiled = len(chunk.tokens) - chunk.logit_rows
            more = (
                rows + len(chunk.tokens),
                singles + chunk.logit_rows,
                tiles - (-tiled // SPARSE_BLOCK),
            )
            if self._largest.holds(*more):
                chosen.append(index)
                rows, singles, tiles = more
        return sorted(chosen)

    @torch.inference_mode()
    def forward(
        self, chunks: Sequence[SequenceChunk], follows: Mapping[int, int]
    ) -> tuple[Tensor, Tensor | None]:
        """Queues a step. Returns the sampled rows' hidden states and the checked rows' weights.

        The next step overwrites both. `follows` maps a chunk of one row to the index of its token
        among those last given to `keep_sampled`.
        """
        sampled: list[int] = []
        others: list[int] = []
        checked: list[int] = []
        singles, tiled, sources, keys = [], [], {}, 0
        for index, chunk in enumerate(chunks):
            cut = len(chunk.tokens) - chunk.logit_rows
            if index in follows:
                sources[len(sampled)] = follows[index]
            if chunk.is_checked:
                checked += range(len(sampled), len(sampled) + chunk.logit_rows)
                keys = max(keys, chunk.end)
            sampled += chunk.tokens[cut:]
            others += chunk.tokens[:cut]
            if chunk.logit_rows:
                singles.append(SequenceSlice(range(chunk.start + cut, chunk.end), chunk.blocks))
            if cut:
                tiled.append(SequenceSlice(range(chunk.start, chunk.start + cut), chunk.blocks))
        state_rows = self._states.rows_of(chunks) if self._states else ()
        inputs, adapters = sampled + others, _adapters(chunks)
        batch = GraphBatch(inputs, singles, tiled, sources, checked, state_rows, adapters)
        return self._hidden[: len(sampled)], self._launch(batch, 0, keys)

    @torch.inference_mode()
    def repair(self, split: int, batch: Sequence[SequenceSlice]) -> None:
        """Queues these rows' run from their seams through the layers from `split` up."""
        for pieces in self._in_pieces(batch):
            slots = slots_of(pieces, self._model.cache.block_size)
            self._launch(GraphBatch(slots, (), pieces), split)

    @torch.inference_mode()
    def keep_sampled(self, tokens: Tensor) -> None:
        """Keeps a step's tokens on the device, for the rows of the next that follow them."""
        self._inputs.keep_sampled(tokens)

    @torch.inference_mode()
    def replay(self, replay: Replay) -> Tensor | None:
        """Does what every rank does for a step, and returns its key weights if it has any."""
        group = self._model.device.group
        group.broadcast_on_device(self._inputs.buffer[: replay.words])
        weights = self._key_weights[: replay.checked_rows, : replay.keys]
        if replay.checked_rows:
            weights.zero_()
        self._replays[self._shapes[replay.graph]]()
        return group.all_reduce(weights.contiguous()) if replay.checked_rows else None

    def _launch(self, batch: GraphBatch, first_layer: int, keys: int = 0) -> Tensor | None:
        needs = len(batch.inputs), batch.single_rows, len(batch.tiles)
        kind = first_layer, bool(batch.adapters)
        graph = next(
            index
            for index, shape in enumerate(self._shapes)
            if (shape.first_layer, shape.has_adapters) == kind and shape.holds(*needs)
        )
        replay = Replay(graph, self._inputs.send(batch), len(batch.checked), keys)
        self._announce(replay)
        return self.replay(replay)

    def _in_pieces(self, batch: Sequence[SequenceSlice]) -> Iterator[list[SequenceSlice]]:
        """Cuts rows into tiles, and yields as many at a time as a graph holds, in order."""
        pieces: list[SequenceSlice] = []
        rows = 0
        for own in batch:
            for start in range(0, len(own.positions), SPARSE_BLOCK):
                positions = own.positions[start : start + SPARSE_BLOCK]
                if not self._largest.holds(rows + len(positions), 0, len(pieces) + 1):
                    yield pieces
                    pieces, rows = [], 0
                pieces.append(SequenceSlice(positions, own.blocks))
                rows += len(positions)
        yield pieces

    def _run(self, shape: GraphShape) -> None:
        model, repairs, inputs = self._model, self._repairs, self._inputs.inputs(shape)
        rows, layers = self._inputs.rows(shape), range(shape.first_layer, model.spec.layers)
        if repairs and shape.first_layer:
            seams, batch = repairs.read_seams(inputs), repairs.model.plan_recorded(rows)
            repairs.model.run(seams, batch, layers, cache_only=True)
            return
        batch = model.plan_recorded(rows)
        weighing = WeighingAttention(model.spec, batch, self._key_weights) if repairs else None
        scan = self._states.scan(self._inputs.state_rows(shape)) if self._states else None
        hidden, adapters = model.look_up(inputs), self._inputs.adapters(shape)
        hidden = model.run(
            hidden, weighing or batch, layers, scan=scan, watch=weighing, adapters=adapters
        )
        self._hidden[: shape.singles].copy_(hidden[: shape.singles])


def _adapters(chunks: Sequence[SequenceChunk]) -> list[int]:
    """Returns each row's adapter, with the sampled rows first, or nothing if no row has one."""
    if not any(chunk.adapter for chunk in chunks):
        return []
    sampled = [chunk.adapter for chunk in chunks for _ in range(chunk.logit_rows)]
    return sampled + [chunk.adapter for chunk in chunks for _ in chunk.tokens[chunk.logit_rows :]]
