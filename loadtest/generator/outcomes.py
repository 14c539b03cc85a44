"""Records what became of each request, real or simulated, and summarises a run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import Literal

from shoal.services.capacity.model import LatencyTargets, percentile
from shoal.services.capacity.verdict import Symptoms

PHASES = ("queue_s", "prefill_s", "handoff_s", "first_token_s", "decode_s")
_QUANTILES = 0.5, 0.9, 0.99
_BINS = 200  # for each factor of e


@dataclass(slots=True)
class Outcome:
    """Records what became of one request. Times count from when it should have been sent."""

    at_s: float
    prompt_tokens: int
    tenant: str = ""
    status: Literal["unfinished", "ok", "refused", "failed"] = "unfinished"
    error: str = ""
    lag_s: float = 0.0  # until it was sent
    ttft_s: float | None = None
    total_s: float = 0.0
    tbt_s: float | None = None  # the mean
    output_tokens: int = 0
    turn: int | None = None  # in its conversation, from 1
    # These come only from servers that report them.
    cached_tokens: int | None = None
    recipe: str = ""
    retries: int = 0
    phases: dict[str, float] = field(default_factory=dict)

    def is_good(self, targets: LatencyTargets) -> bool:
        """Says whether the request was answered within both targets."""
        return self.status == "ok" and targets.met_by(self.ttft_s or 0, self.tbt_s)

    def is_late(self, targets: LatencyTargets) -> bool:
        """Says whether the first token missed its target, whether or not it has come."""
        return (self.total_s if self.ttft_s is None else self.ttft_s) > targets.ttft_s

    def has_missed(self, targets: LatencyTargets) -> bool:
        """Says whether it failed or missed a target.

        An open one is judged by how it has gone so far.
        """
        if self.status == "unfinished":
            return self.is_late(targets) or (self.tbt_s or 0) > targets.tbt_s
        return not self.is_good(targets)

    def symptoms(self, targets: LatencyTargets) -> Symptoms:
        """Returns what the diagnosis of a bottleneck needs to know of this request."""
        return Symptoms(
            self.phases.get("prefill_s", 0),
            self.phases.get("handoff_s", 0),
            self.is_late(targets),
            (self.tbt_s or 0) > targets.tbt_s,
            self.retries > 0,
        )


@dataclass(frozen=True)
class Spread:
    """Holds the mean and the percentiles of a latency."""

    mean: float
    p50: float
    p90: float
    p99: float
    samples: int | None = None


def spread(values: Iterable[float | None]) -> Spread | None:
    """Returns the percentiles of the values that are not None, or None if there are none."""
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    p50, p90, p99 = (percentile(known, share) for share in _QUANTILES)
    return Spread(fmean(known), p50, p90, p99, len(known))


class Gaps:
    """Counts every gap between two tokens in a histogram, whose bins are half a percent wide."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._total_s = 0.0

    def add(self, gap_s: float) -> None:
        self._counts[round(_BINS * math.log(max(gap_s, 1e-6)))] += 1
        self._total_s += gap_s

    def spread(self) -> Spread | None:
        bins, count = sorted(self._counts), self._counts.total()
        if not count:
            return None
        upto = dict(zip(bins, accumulate(self._counts[at] for at in bins), strict=True))
        found = (next(at for at in bins if upto[at] >= share * count) for share in _QUANTILES)
        p50, p90, p99 = (math.exp(at / _BINS) for at in found)
        return Spread(self._total_s / count, p50, p90, p99, count)


@dataclass(frozen=True)
class Summary:
    """Holds a run's counts, rates and latencies.

    Rates are over the whole run, from the first request's planned time to the last one's end.
    """

    requests: int
    ok: int
    refused: int
    failed: int
    unfinished: int
    good: int
    attainment: float
    duration_s: float
    goodput: float
    throughput: float
    output_tokens_per_s: float
    ttft_s: Spread | None
    tbt_s: Spread | None  # of each request's mean
    total_s: Spread | None
    phases: dict[str, float]  # means
    hit_rate: float | None
    recipes: dict[str, int]


def summarise(
    outcomes: Sequence[Outcome], targets: LatencyTargets, duration_s: float = 0
) -> Summary:
    """Summarises a run.

    A request that an interruption cut short is a miss only if it was late already.
    """
    statuses = Counter(outcome.status for outcome in outcomes)
    ok = [outcome for outcome in outcomes if outcome.status == "ok"]
    good = sum(outcome.is_good(targets) for outcome in ok)
    judged = good + sum(outcome.has_missed(targets) for outcome in outcomes)
    duration_s = duration_s or max(
        (outcome.at_s + outcome.total_s for outcome in outcomes), default=0
    )
    per_s = 1 / duration_s if duration_s else 0
    phased = [outcome.phases for outcome in ok if outcome.phases]
    looked_up = [outcome for outcome in ok if outcome.cached_tokens is not None]
    prompt_tokens = sum(outcome.prompt_tokens for outcome in looked_up)
    cached_tokens = sum(outcome.cached_tokens or 0 for outcome in looked_up)
    return Summary(
        requests=len(outcomes),
        ok=len(ok),
        refused=statuses["refused"],
        failed=statuses["failed"],
        unfinished=statuses["unfinished"],
        good=good,
        attainment=good / max(judged, 1),
        duration_s=duration_s,
        goodput=good * per_s,
        throughput=len(ok) * per_s,
        output_tokens_per_s=sum(outcome.output_tokens for outcome in outcomes) * per_s,
        ttft_s=spread(outcome.ttft_s for outcome in outcomes),
        tbt_s=spread(outcome.tbt_s for outcome in ok),
        total_s=spread(outcome.total_s for outcome in ok),
        phases={name: fmean(phases.get(name, 0) for phases in phased) for name in PHASES if phased},
        hit_rate=cached_tokens / prompt_tokens if prompt_tokens else None,
        recipes=dict(Counter(outcome.recipe for outcome in ok if outcome.recipe)),
    )
