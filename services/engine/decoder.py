"""Runs a batch of sequences through every layer: exact prefill, decode, or both at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, PagedAttention, PlainAttention, SequenceSlice
from shoal.kernels.upload import upload
from shoal.services.engine.bands import Band
from shoal.services.engine.key_weights import CheckedRows, WatchedQueries, key_weights
from shoal.services.engine.layers.lora import NO_ADAPTER
from shoal.services.engine.layers.rope import RotatedAttention, Rotation
from shoal.services.engine.model import LayerHook, Model
from shoal.services.engine.sampling.sampler import SamplingParams, sample_batch
from shoal.services.engine.state import RecurrentState, StatefulScan

_LOGIT_ROWS_AT_ONCE = 128  # bounds memory, since a row of logits is as long as the vocabulary


@dataclass(frozen=True)
class SequenceChunk:
    """Consecutive tokens of one sequence, whose earlier tokens are cached."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    sampling: SamplingParams | None = None  # set where the next token is wanted
    # Receives the logits after every token, in parts, each with its first row's position.
    show: Callable[[int, Tensor], None] | None = None
    bands: Sequence[Band] = ()  # in place of `blocks`, where the layers' tables differ
    state: RecurrentState = field(default_factory=RecurrentState)  # at `start`; a run advances it
    sampled_rows: int = 1  # with `sampling`, this many of the last rows return logits
    is_checked: bool = False  # whether those rows also return their key weights
    adapter: int = NO_ADAPTER

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def logit_rows(self) -> int:
        """How many of the last rows return logits."""
        return self.sampled_rows if self.sampling else 0

    def band_of(self, layers: range) -> Band:
        """Returns the band that holds these layers, which by default uses the chunk's blocks."""
        matching = (band for band in self.bands if layers.start in band.layers)
        return next(matching, Band(layers, self.blocks))


@dataclass(frozen=True)
class ModelOutput:
    """A step's results for its sampled rows, in order. They are valid until the next step."""

    logits: Tensor | None = None
    key_weights: Tensor | None = None  # only of the checked chunks' rows


Run = Callable[
    [Model, Sequence[SequenceChunk], LayerHook | None, bool], tuple[Tensor, Tensor | None]
]
"""The signature of `run_chunks`."""


class Decoder:
    """A model with its LM head, which turns chunks of tokens into logits."""

    def __init__(self, model: Model, head: Linear, run: Run | None = None) -> None:
        """With `run`, every step goes through that in place of `run_chunks`."""
        self.model = model
        self.head = head
        self._run = run or run_chunks
        self._can_replay = run is None and model.spec.recurrence is None

        def all_logits(hidden: Tensor, batch: PagedAttention) -> list[Tensor]:
            watched = WatchedQueries(model.spec)
            hidden = model.run(hidden, batch, range(model.spec.layers), watch=watched)
            return [head(hidden), *watched.queries]

        self._all_logits = model.device.kernels.repeatable(all_logits)

    @torch.inference_mode()
    def step(self, chunks: Sequence[SequenceChunk], watch: LayerHook | None = None) -> list[int]:
        """Runs the chunks, and returns the next token of each one that has `sampling`."""
        draws = [(chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling is not None]
        logits = self.forward(chunks, watch).logits
        noise = self.model.device.kernels.exponential_noise
        if logits is None:
            self.model.device.synchronize()
            return []
        return sample_batch(logits, draws, noise).tolist()

    @torch.inference_mode()
    def forward(
        self, chunks: Sequence[SequenceChunk], watch: LayerHook | None = None
    ) -> ModelOutput:
        """Queues the chunks' run through every layer, and does not wait for the device."""
        model, device = self.model, self.model.device
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        rows = [
            row
            for chunk, end in zip(chunks, ends, strict=True)
            for row in range(end - chunk.logit_rows, end)
        ]
        is_special = any(chunk.bands or chunk.adapter for chunk in chunks)
        is_plain = self._can_replay and watch is None and not is_special
        if is_plain and len(rows) == ends[-1]:
            logits, *queries = self._all_logits(_embed(model, chunks), _plan(model, chunks))
            return ModelOutput(logits, weigh_checked(model, chunks, queries))
        cache_only = not rows and not any(chunk.show for chunk in chunks)
        hidden, weights = self._run(model, chunks, watch, cache_only)
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.show is not None:
                chunk_hidden = hidden[end - len(chunk.tokens) : end]
                for index, part in enumerate(chunk_hidden.split(_LOGIT_ROWS_AT_ONCE)):
                    chunk.show(chunk.start + index * _LOGIT_ROWS_AT_ONCE, self.head(part))
        if not rows:
            return ModelOutput()
        return ModelOutput(self.head(hidden.index_select(0, upload(rows, device.place))), weights)

    @torch.inference_mode()
    def logits(self, chunk: SequenceChunk, watch: LayerHook | None = None) -> Tensor:
        """Returns the float32 logits after each of the chunk's tokens."""
        return self.head(self._run(self.model, [chunk], watch, False)[0]).float()


def run_chunks(
    model: Model, chunks: Sequence[SequenceChunk], watch: LayerHook | None, cache_only: bool
) -> tuple[Tensor, Tensor | None]:
    """Runs every layer. Returns the hidden states and the checked rows' key weights."""
    hidden, top = _embed(model, chunks), model.spec.layers
    edges = sorted({0, top} | {band.layers.start for chunk in chunks for band in chunk.bands})
    scan = StatefulScan([(chunk.state, range(chunk.start, chunk.end)) for chunk in chunks])
    watched = WatchedQueries(model.spec)
    if any(chunk.is_checked for chunk in chunks):
        assert watch is None
        watch = watched
    adapters = model.adapters_of([(chunk.adapter, len(chunk.tokens)) for chunk in chunks])
    for layers in starmap(range, pairwise(edges)):
        batch = _plan(model, chunks) if len(edges) == 2 else _plan_bands(model, chunks, layers)
        last = cache_only and layers.stop == top
        hidden = model.run(
            hidden, batch, layers, scan=scan, watch=watch, cache_only=last, adapters=adapters
        )
    return hidden, weigh_checked(model, chunks, watched.queries)


def weigh_checked(
    model: Model, chunks: Sequence[SequenceChunk], queries: Sequence[Tensor]
) -> Tensor | None:
    """Returns the key weights of the checked chunks' sampled rows, if there are any."""
    rows: list[int] = []
    slices = []
    ends = accumulate(len(chunk.tokens) for chunk in chunks)
    for chunk, end in zip(chunks, ends, strict=True):
        if chunk.is_checked:
            rows += range(end - chunk.sampled_rows, end)
            positions = range(chunk.end - chunk.sampled_rows, chunk.end)
            slices.append(SequenceSlice(positions, chunk.blocks))
    return key_weights(model, CheckedRows(rows, slices), queries) if rows else None


def _embed(model: Model, chunks: Sequence[SequenceChunk]) -> Tensor:
    return model.embed([token for chunk in chunks for token in chunk.tokens])


def _plan(model: Model, chunks: Sequence[SequenceChunk]) -> PagedAttention:
    return model.plan(
        [SequenceSlice(range(chunk.start, chunk.end), chunk.blocks) for chunk in chunks]
    )


def _plan_bands(model: Model, chunks: Sequence[SequenceChunk], layers: range) -> PlainAttention:
    rows, rope_offsets = [], []
    for chunk in chunks:
        band = chunk.band_of(layers)
        slots = band.slots(range(chunk.start, chunk.end))
        rows.append(SequenceSlice(slots, band.blocks))
        rope_offsets += [chunk.start - band.dropped - slots.start] * len(slots)
    batch = model.plan(rows)
    return (
        RotatedAttention(batch, Rotation(rope_offsets, model.frequencies))
        if any(rope_offsets)
        else batch
    )
