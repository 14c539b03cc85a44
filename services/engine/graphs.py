"""Captures decode steps as CUDA graphs, which cost the host one launch for all layers.

A graph has fixed shapes and addresses. So a batch is padded to the next captured size, and its
description is copied into one buffer that every graph reads.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shoal.kernels.paging import pack, packed_size, unpack
from shoal.kernels.upload import staged
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.hardware.streams import Download, GraphRecorder
from shoal.services.engine.key_weights import WatchedQueries, watched_layers
from shoal.services.engine.sampling.sampler import SamplingParams, sample_batch


@dataclass(frozen=True)
class Sampled:
    """Stands for the token sampled in a row of the latest launch, which is still on the device."""

    row: int


@dataclass(frozen=True)
class DecodeInput:
    """One token of a sequence whose earlier tokens are cached."""

    token: int | Sampled
    position: int
    blocks: Sequence[int]
    sampling: SamplingParams


def capture_sizes(max_batch: int) -> list[int]:
    """Returns the batch sizes for which a graph is captured, in ascending order."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, max_batch, 32)]
    return [*(size for size in sizes if size < max_batch), max_batch]


class DecodeGraphs:
    """Runs decode steps of one token for each sequence by replaying captured graphs."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, max_batch: int, context: int) -> None:
        """Captures the graphs. That runs only padding rows, so it leaves the cache unchanged."""
        self._decoder = decoder
        model, place = decoder.model, decoder.model.device.place
        self._padded_rows = padded = max_batch + -max_batch % 4  # so that each part is aligned
        blocks = max_batch * -(-context // model.cache.block_size)
        # The buffer holds the tokens last sampled, the tokens given by the host, the index of each
        # row's token among those two, and then the paging.
        size = 3 * padded + packed_size(padded, blocks)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=place)
        shape = max_batch, model.spec.vocabulary
        self._logits = torch.empty(shape, dtype=model.device.dtype, device=place)
        self.most_rows = max_batch
        spec = model.spec
        # The watched layers' queries, for checked decoding. The next step overwrites them.
        self.queries = [
            self._logits.new_empty(max_batch, spec.heads, spec.head_dim)
            for _ in watched_layers(spec)
        ]
        self._sizes = capture_sizes(max_batch)
        recorder = GraphRecorder(place)
        # The largest goes first, so that the others fit in its memory.
        self._replays = {n: recorder.record(partial(self._run, n)) for n in reversed(self._sizes)}

    @torch.inference_mode()
    def launch(self, batch: Sequence[DecodeInput]) -> Download:
        """Queues a step, and returns its tokens without waiting for them."""
        draws = [(item.sampling, item.position + 1) for item in batch]
        noise = self._decoder.model.device.kernels.exponential_noise
        tokens = sample_batch(self.next_logits(batch), draws, noise)
        self._buffer[: len(batch)].copy_(tokens)
        return Download(tokens)

    @torch.inference_mode()
    def next_logits(self, batch: Sequence[DecodeInput]) -> Tensor:
        """Queues a step and returns its logits, which the next step overwrites."""
        padded, model = self._padded_rows, self._decoder.model
        given, sources = [0] * padded, list(range(padded, 2 * padded))
        for row, item in enumerate(batch):
            if isinstance(item.token, Sampled):
                sources[row] = item.token.row
            else:
                given[row] = item.token
        paging = pack(
            [([item.position], item.blocks) for item in batch], model.cache.block_size, padded
        )
        inputs = torch.cat([torch.tensor(given + sources, dtype=torch.int32), paging])
        target = self._buffer[padded : padded + len(inputs)]
        target.copy_(staged(inputs, target.device), non_blocking=True)

        self._replays[self._sizes[bisect_left(self._sizes, len(batch))]]()
        return self._logits[: len(batch)]

    def _run(self, rows: int) -> None:
        padded, model = self._padded_rows, self._decoder.model
        tokens = self._buffer.index_select(0, self._buffer[2 * padded : 2 * padded + rows])
        batch = model.plan_singles(unpack(self._buffer[3 * padded :], padded, rows))
        watched = WatchedQueries(model.spec)
        hidden = model.run(model.look_up(tokens), batch, range(model.spec.layers), watch=watched)
        for buffer, queries in zip(self.queries, watched.queries, strict=True):
            buffer[:rows].copy_(queries)
        self._logits[:rows].copy_(self._decoder.head(hidden))
