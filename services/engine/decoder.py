"""Full-depth steps over a batch of sequences: exact prefill, decode, or both at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, Rows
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


@dataclass(frozen=True)
class Decoder:
    model: Model
    head: Linear

    @torch.inference_mode()
    def step(self, feeds: Sequence[Feed], watch: Watch | None = None) -> list[int]:
        """Run the feeds, and return the next token of each one that has `sampling`."""
        draws = [(feed.sampling, feed.end) for feed in feeds if feed.sampling is not None]
        hidden, device = self._run(feeds, watch, cache_only=not draws), self.model.device
        if not draws:
            device.synchronize()
            return []
        if len(draws) < len(hidden):
            ends = accumulate(len(feed.tokens) for feed in feeds)
            rows = [end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.sampling]
            hidden = hidden.index_select(0, upload(rows, device.place))
        return sample_batch(self.head(hidden), draws, device.kernels.exponential_noise).tolist()

    @torch.inference_mode()
    def logits(self, feed: Feed) -> Tensor:
        """The logits after each of the feed's tokens."""
        return self.head(self._run([feed], None, cache_only=False)).float()

    def _run(self, feeds: Sequence[Feed], watch: Watch | None, cache_only: bool) -> Tensor:
        model = self.model
        batch = model.plan([Rows(range(feed.start, feed.end), feed.blocks) for feed in feeds])
        hidden = model.embed([token for feed in feeds for token in feed.tokens])
        layers = range(model.spec.layers)
        return model.run(hidden, batch, layers, watch=watch, cache_only=cache_only)
