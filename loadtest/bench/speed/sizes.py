"""Defines how much work the parts that measure speed do."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Batch:
    """Represents a number of streams that decode together."""

    streams: int
    context: int  # of each, when it starts

    def __str__(self) -> str:
        return f"{self.streams}x{self.context}"


@dataclass(frozen=True)
class GoodputTraffic:
    """Gives the requests of the search for goodput, and how long it goes on."""

    prompt_tokens: int
    output_tokens: int
    requests: int  # at each rate
    steps: int  # rates tried in each search
    searches: int


@dataclass(frozen=True)
class SpeedSizes:
    """Gives the sizes of the parts `lengths`, `decode`, `goodput` and `growth`."""

    lengths: Sequence[int]
    batches: Sequence[Batch]
    traffic: GoodputTraffic
    warm_up_tokens: int  # for each server, before the lengths


CONTESTS = ("lengths", "decode", "goodput")  # the parts that peers take turns in
DECODE_TOKENS = 128  # of each stream
SHORT_TOKENS = 32
GROWTH = 10
GROWTH_BATCH = Batch(streams=2, context=512)  # the smaller of the two
