"""Full-depth steps over a batch of sequences: exact prefill, decode, or both at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from shoal.kernels.interface import Linear, PagedAttention, PlainAttention, Rows
from shoal.kernels.upload import upload
from shoal.services.engine.bands import Band
from shoal.services.engine.model import Model, Watch
from shoal.services.engine.rope import Rotation, Turned
from shoal.services.engine.sampling import Sampling, sample_batch
from shoal.services.engine.state import Carried, State

_SHOWN_ROWS = 128  # at once, since a row of logits is as long as the vocabulary


@dataclass(frozen=True)
class Feed:
    """Consecutive tokens of one sequence, whose earlier tokens are cached."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    sampling: Sampling | None = None  # set where the next token is wanted
    # Where the feed has a token that is not the last known, this is shown the logits after each.
    show: Callable[[int, Tensor], None] | None = None  # given the first row's position
    bands: Sequence[Band] = ()  # in place of `blocks`, where the layers' tables differ
    state: State = field(default_factory=State)  # as of `start`; running the feed moves it on

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def band_of(self, layers: range) -> Band:
        own = (band for band in self.bands if layers.start in band.layers)
        return next(own, Band(layers, self.blocks))


Run = Callable[[Model, Sequence[Feed], Watch | None, bool], Tensor]


class Decoder:
    def __init__(self, model: Model, head: Linear, run: Run | None = None) -> None:
        """With `run`, every step goes through that in place of `run_feeds`."""
        self.model = model
        self.head = head
        self._run = run or run_feeds
        self._repeats = run is None and model.spec.recurrence is None
        layers = range(model.spec.layers)
        self._every_logit = model.device.kernels.repeatable(
            lambda hidden, batch: head(model.run(hidden, batch, layers))
        )

    @torch.inference_mode()
    def step(self, feeds: Sequence[Feed], watch: Watch | None = None) -> list[int]:
        """Run the feeds, and return the next token of each one that has `sampling`."""
        draws = [(feed.sampling, feed.end) for feed in feeds if feed.sampling is not None]
        logits, noise = self.next_logits(feeds, watch), self.model.device.kernels.exponential_noise
        return [] if logits is None else sample_batch(logits, draws, noise).tolist()

    @torch.inference_mode()
    def next_logits(self, feeds: Sequence[Feed], watch: Watch | None = None) -> Tensor | None:
        """Run the feeds. A row for each one that has `sampling`, valid until the next run."""
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        rows = [end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.sampling]
        device = self.model.device
        is_plain = self._repeats and watch is None and not any(feed.bands for feed in feeds)
        if is_plain and len(rows) == ends[-1]:
            return self._every_logit(_embed(self.model, feeds), _plan(self.model, feeds))
        cache_only = not rows and not any(feed.show for feed in feeds)
        hidden = self._run(self.model, feeds, watch, cache_only)
        for feed, end in zip(feeds, ends, strict=True):
            if feed.show is not None:
                for at, part in enumerate(hidden[end - len(feed.tokens) : end].split(_SHOWN_ROWS)):
                    feed.show(feed.start + at * _SHOWN_ROWS, self.head(part))
        if not rows:
            device.synchronize()
            return None
        return self.head(hidden.index_select(0, upload(rows, device.place)))

    @torch.inference_mode()
    def logits(self, feed: Feed, watch: Watch | None = None) -> Tensor:
        """The logits after each of the feed's tokens."""
        return self.head(self._run(self.model, [feed], watch, False)).float()


def run_feeds(model: Model, feeds: Sequence[Feed], watch: Watch | None, cache_only: bool) -> Tensor:
    """Through every layer. Returns as `Model.run` does."""
    hidden, top = _embed(model, feeds), model.spec.layers
    edges = sorted({0, top} | {band.layers.start for feed in feeds for band in feed.bands})
    scan = Carried([(feed.state, range(feed.start, feed.end)) for feed in feeds])
    for layers in starmap(range, pairwise(edges)):
        batch = _plan(model, feeds) if len(edges) == 2 else _plan_bands(model, feeds, layers)
        last = cache_only and layers.stop == top
        hidden = model.run(hidden, batch, layers, scan=scan, watch=watch, cache_only=last)
    return hidden


def _embed(model: Model, feeds: Sequence[Feed]) -> Tensor:
    return model.embed([token for feed in feeds for token in feed.tokens])


def _plan(model: Model, feeds: Sequence[Feed]) -> PagedAttention:
    return model.plan([Rows(range(feed.start, feed.end), feed.blocks) for feed in feeds])


def _plan_bands(model: Model, feeds: Sequence[Feed], layers: range) -> PlainAttention:
    rows, turns = [], []
    for feed in feeds:
        band = feed.band_of(layers)
        slots = band.slots(range(feed.start, feed.end))
        rows.append(Rows(slots, band.blocks))
        turns += [feed.start - band.dropped - slots.start] * len(slots)
    batch = model.plan(rows)
    return Turned(batch, Rotation(turns, model.frequencies)) if any(turns) else batch
