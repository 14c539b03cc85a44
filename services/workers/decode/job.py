"""A request as a decode worker's steps see it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.bands import Band
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.graphs import DecodeInput, Sampled
from shoal.services.engine.sampling import Sampling
from shoal.services.engine.state import State
from shoal.services.recipes.mending import Mender
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.decode.logits_processor import LogitsProcessor

Update = pb.Token | None
"""None after a chunk of the prompt, and where a grammar keeps the job waiting."""


@dataclass(eq=False)
class DecodeJob:
    tokens: list[int]  # the prompt, then the answer so far
    blocks: Sequence[int]
    computed: int  # tokens whose keys and values are in the cache
    max_length: int
    sampling: Sampling
    end_tokens: Collection[int]
    tbt_target_s: float | None
    expendability: tuple[int, float] | None  # the highest is preempted first; None, never
    processor: LogitsProcessor | None = None
    started_s: float | None = None
    opening: int = 0  # first rows that a thin prefill has left to us
    bands: Sequence[Band] = ()
    mender: Mender | None = None
    mended: int = 0  # rows, since the last token
    narrow_from: int = 0  # under OverFill, the tokens before this are the full model's
    state: State = field(default_factory=State)  # as of `computed`
    state_blocks: Sequence[int] = ()  # that it has arrived in, until the first step

    @property
    def is_plain(self) -> bool:
        """Whether a recorded step can serve it."""
        return not (self.opening or self.bands or self.mender)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def feed(self, count: int) -> SequenceChunk:
        if self.computed < self.narrow_from:
            count = min(count, self.narrow_from - self.computed)
        tokens = self.tokens[self.computed : self.computed + count]
        sampling = self.sampling if count == self.remaining else None
        show = (
            self.processor.score_prompt if self.processor and self.processor.scores_prompt else None
        )
        may_go_back = sampling and self.processor and self.processor.guide
        self.state.marks = {len(self.tokens) - 1: {}} if may_go_back else {}
        return SequenceChunk(
            tokens, self.computed, self.blocks, sampling, show, self.bands, self.state
        )

    def go_back(self) -> None:
        """So that the last token is run again. Only a job with a grammar can."""
        self.computed -= 1
        self.state.memories = self.state.marks[self.computed]

    def opening_feed(self) -> SequenceChunk:
        return SequenceChunk(self.tokens[: self.opening], 0, self.blocks, bands=self.bands)

    def room(self, block_size: int) -> int:
        """In tokens."""
        return len(self.bands[0].blocks if self.bands else self.blocks) * block_size

    def append(self, token: int, block_size: int) -> Progress[Update]:
        """The job also stops when it runs out of blocks, to be submitted again with more."""
        self.tokens.append(token)
        reason = "length" if len(self.tokens) == self.max_length else ""
        if token in self.end_tokens:
            reason = "stop"
        made = pb.Token(id=token, finish_reason=reason, mended_tokens=self.mended)
        self.mended = 0
        return Progress(made, last=bool(reason) or len(self.tokens) > self.room(block_size))

    def outlasts_next_token(self, block_size: int) -> bool:
        """Unless that token is an end token."""
        length = len(self.tokens) + 1
        return length < self.max_length and length <= self.room(block_size)

    def single(self, running_row: int | None) -> DecodeInput:
        """Of the last token, or of the one that a running step is making in the given row."""
        if running_row is None:
            return DecodeInput(self.tokens[-1], self.computed, self.blocks, self.sampling)
        return DecodeInput(Sampled(running_row), self.computed + 1, self.blocks, self.sampling)
