"""Decode steps as recorded graphs, which cost the host one launch however deep the model is.

A graph has fixed shapes and addresses. So a batch is padded to the next recorded size, and its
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
    """The token of this row of the latest launch, which the host need not know yet."""

    row: int


@dataclass(frozen=True)
class DecodeInput:
    """One token of a sequence whose earlier tokens are cached."""

    token: int | Sampled
    position: int
    blocks: Sequence[int]
    sampling: SamplingParams


def recorded_sizes(max_batch: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, max_batch, 32)]
    return [*(size for size in sizes if size < max_batch), max_batch]


class DecodeGraphs:
    @torch.inference_mode()
    def __init__(self, decoder: Decoder, max_batch: int, context: int) -> None:
        """Recording runs only padding rows, so it leaves the cache as it is."""
        self._decoder = decoder
        model, place = decoder.model, decoder.model.device.place
        self._room = room = max_batch + -max_batch % 4  # so that each part is aligned
        blocks = max_batch * -(-context // model.cache.block_size)
        # The tokens last sampled, those given, where each row finds its own, and then the paging.
        size = 3 * room + packed_size(room, blocks)
        self._numbers = torch.zeros(size, dtype=torch.int32, device=place)
        shape = max_batch, model.spec.vocabulary
        self._logits = torch.empty(shape, dtype=model.device.dtype, device=place)
        self.most_rows = max_batch
        spec = model.spec
        # The watched layers' queries, for checked decoding. The next step overwrites them.
        self.queries = [
            self._logits.new_empty(max_batch, spec.heads, spec.head_dim)
            for _ in watched_layers(spec)
        ]
        self._sizes = recorded_sizes(max_batch)
        recorder = GraphRecorder(place)
        # The largest goes first, so that the others fit in its memory.
        self._replays = {n: recorder.record(partial(self._run, n)) for n in reversed(self._sizes)}

    @torch.inference_mode()
    def launch(self, batch: Sequence[DecodeInput]) -> Download:
        """Queues a step, and returns its tokens without waiting for them."""
        draws = [(single.sampling, single.position + 1) for single in batch]
        noise = self._decoder.model.device.kernels.exponential_noise
        tokens = sample_batch(self.next_logits(batch), draws, noise)
        self._numbers[: len(batch)].copy_(tokens)
        return Download(tokens)

    @torch.inference_mode()
    def next_logits(self, batch: Sequence[DecodeInput]) -> Tensor:
        """Queues a step. The next one overwrites the result."""
        room, model = self._room, self._decoder.model
        given, sources = [0] * room, list(range(room, 2 * room))
        for row, single in enumerate(batch):
            if isinstance(single.token, Sampled):
                sources[row] = single.token.row
            else:
                given[row] = single.token
        paging = pack([([own.position], own.blocks) for own in batch], model.cache.block_size, room)
        numbers = torch.cat([torch.tensor(given + sources, dtype=torch.int32), paging])
        target = self._numbers[room : room + len(numbers)]
        target.copy_(staged(numbers, target.device), non_blocking=True)

        self._replays[self._sizes[bisect_left(self._sizes, len(batch))]]()
        return self._logits[: len(batch)]

    def _run(self, rows: int) -> None:
        room, model = self._room, self._decoder.model
        tokens = self._numbers.index_select(0, self._numbers[2 * room : 2 * room + rows])
        batch = model.plan_singles(unpack(self._numbers[3 * room :], room, rows))
        watched = WatchedQueries(model.spec)
        hidden = model.run(model.look_up(tokens), batch, range(model.spec.layers), watch=watched)
        for kept, queries in zip(self.queries, watched.queries, strict=True):
            kept[:rows].copy_(queries)
        self._logits[:rows].copy_(self._decoder.head(hidden))
