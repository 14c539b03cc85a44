"""Orders the rounds of a benchmark, and summarises what they measured."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

T = TypeVar("T")

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class RatioSpread:
    """Holds the median of several rounds, and their lowest and highest values."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_speedups(cls, baseline_s: Sequence[float], times_s: Sequence[float]) -> Self:
        """Divides the baseline's time by the other's, round by round."""
        return cls.of([base / time for base, time in zip(baseline_s, times_s, strict=True)])


@dataclass(frozen=True)
class MedianInterval:
    """Bounds the true median of a measurement, whatever its distribution."""

    low: float
    high: float
    confidence: float

    @classmethod
    def of(cls, lows: Sequence[float], highs: Sequence[float]) -> Self:
        """Takes independent rounds, each of which gave a lower and an upper bound.

        This is the sign test's interval. It leaves out as many rounds at each end as it can at 95%
        confidence, which takes at least six rounds to reach.
        """
        rounds, trimmed = len(lows), 0

        def confidence(trimmed: int) -> float:
            return 1 - 2 * sum(math.comb(rounds, k) for k in range(trimmed + 1)) / (1 << rounds)

        while confidence(trimmed + 1) >= _CONFIDENCE:
            trimmed += 1
        return cls(sorted(lows)[trimmed], sorted(highs)[-1 - trimmed], confidence(trimmed))


def rotated(contenders: Sequence[T], round_: int) -> list[T]:
    """Returns a round's order. Each round starts with the next contender, so drift favours none."""
    first = round_ % len(contenders)
    return [*contenders[first:], *contenders[:first]]
