"""A request in a decode worker's step loop: its sequence, and what the runner keeps for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.services.engine.bands import Band
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.state import RecurrentState
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.sequence import DecodeSequence


@dataclass(eq=False)
class DecodeJob:
    sequence: DecodeSequence
    sampling: SamplingParams
    expendability: tuple[int, float] | None = None  # the highest is preempted first; None, never
    processor: LogitsProcessor | None = None
    bands: Sequence[Band] = ()
    state: RecurrentState = field(
        default_factory=RecurrentState
    )  # recurrent, as of the sequence's computed tokens
    state_blocks: Sequence[int] = ()  # that the state has arrived in, until the first step
    started_s: float | None = None
    preferred: list[int] | None = None  # for the audit: the likeliest token at each place so far
