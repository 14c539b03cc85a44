"""A request in a decode worker's step loop: its sequence, and what the runner keeps for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.services.engine.bands import Band
from shoal.services.engine.layers.lora import NO_ADAPTER
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.state import RecurrentState
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.sequence import DecodeSequence

AUDITED_TOKENS = 64  # at the start of an answer


@dataclass(eq=False)
class DecodeJob:
    """The core sees only the sequence. The other fields are for the runner."""

    sequence: DecodeSequence
    sampling: SamplingParams
    processor: LogitsProcessor | None = None
    bands: Sequence[Band] = ()
    state_blocks: Sequence[int] = ()  # hold a handed-off recurrent state until the first step
    state: RecurrentState = field(default_factory=RecurrentState)  # after the computed tokens
    adapter: int = NO_ADAPTER
    started_s: float | None = None
    preferred: list[int] | None = None  # for the audit: the likeliest token at each position

    @property
    def is_audited(self) -> bool:
        """Whether `preferred` lacks tokens."""
        return self.preferred is not None and len(self.preferred) < AUDITED_TOKENS

    @property
    def top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        return self.processor.top_logprobs if self.processor else None
