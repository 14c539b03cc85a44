"""Full-depth steps over a batch of sequences: exact prefill, decode, or both at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, PagedAttention, Rows
from shoal.kernels.upload import upload
from shoal.services.engine.model import Model, Watch
from shoal.services.engine.sampling import Sampling, sample_batch


@dataclass(frozen=True)
class Feed:
    """Consecutive tokens of one sequence, whose earlier tokens are cached."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    sampling: Sampling | None = None  # set where the next token is wanted

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Decoder:
    def __init__(self, model: Model, head: Linear) -> None:
        self.model = model
        self.head = head
        self._layers = layers = range(model.spec.layers)
        self._every_logit = model.device.kernels.repeatable(
            lambda hidden, batch: head(model.run(hidden, batch, layers))
        )

    @torch.inference_mode()
    def step(self, feeds: Sequence[Feed], watch: Watch | None = None) -> list[int]:
        """Run the feeds, and return the next token of each one that has `sampling`."""
        draws = [(feed.sampling, feed.end) for feed in feeds if feed.sampling is not None]
        (hidden, batch), device = self._inputs(feeds), self.model.device
        if len(draws) == len(hidden) and watch is None:
            logits = self._every_logit(hidden, batch)
        else:
            hidden = self.model.run(hidden, batch, self._layers, watch=watch, cache_only=not draws)
            if not draws:
                device.synchronize()
                return []
            ends = accumulate(len(feed.tokens) for feed in feeds)
            rows = [end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.sampling]
            logits = self.head(hidden.index_select(0, upload(rows, device.place)))
        return sample_batch(logits, draws, device.kernels.exponential_noise).tolist()

    @torch.inference_mode()
    def logits(self, feed: Feed) -> Tensor:
        """The logits after each of the feed's tokens."""
        return self.head(self.model.run(*self._inputs([feed]), self._layers)).float()

    def _inputs(self, feeds: Sequence[Feed]) -> tuple[Tensor, PagedAttention]:
        batch = self.model.plan([Rows(range(feed.start, feed.end), feed.blocks) for feed in feeds])
        return self.model.embed([token for feed in feeds for token in feed.tokens]), batch
