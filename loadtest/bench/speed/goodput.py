"""Finds the highest rate of requests at which each server keeps to targets that a peer sets."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import truediv
from random import Random
from statistics import median
from typing import Any

from shoal.loadtest.bench.basics import MedianInterval, rotated
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.contenders import Contender, Entrants
from shoal.loadtest.bench.speed.sizes import GoodputTraffic
from shoal.loadtest.generator.callers import open_caller
from shoal.loadtest.generator.generator import LoadGenerator
from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.traffic.planned import PlannedCall
from shoal.services.capacity.model import LatencyTargets
from shoal.services.infra.errors import ShoalError

_TTFT_MULTIPLE, _TBT_MULTIPLE = 3, 2
_REQUESTS_FOR_EACH_MISS = 10  # that is allowed
_LONE_REQUESTS, _BURST_REQUESTS = 3, 6
_SEARCHED_RANGE = 10  # from the rate of a burst, down by this factor


@dataclass
class GoodputSearch:
    """Bisects on the logarithm of the rate, between one that was met and one that was not."""

    low: float
    high: float
    attainment: float | None = None  # at `low`, once that has been met

    @property
    def rate(self) -> float:
        """Returns the rate to try next."""
        return math.sqrt(self.low * self.high)

    @property
    def goodput(self) -> float:
        return self.low * (self.attainment or 0)

    def note(self, good: int, requests: int) -> None:
        """Narrows the range, given how many requests at `rate` met the targets."""
        if requests - good <= requests // _REQUESTS_FOR_EACH_MISS:
            self.low, self.attainment = self.rate, good / requests
        else:
            self.high = self.rate


def goodput(bench: BenchContext, entrants: Entrants, traffic: GoodputTraffic) -> Figures:
    """Searches several times on each server, against targets that are set once."""
    recipe = bench.settings.recipe if bench.settings.prefill else "exact"
    if recipe not in entrants.recipes:
        raise ShoalError(f"recipe: goodput needs one of {', '.join(entrants.recipes)}")
    peers = entrants.peers_in("goodput")
    contenders = [entrants.recipes[recipe], *peers]
    searches: dict[str, list[GoodputSearch]] = {contender.name: [] for contender in contenders}
    work = len(contenders) * (1 + traffic.searches * (traffic.steps + 1))
    with bench.stage("Goodput", work) as advance:
        alone = {
            contender.name: _lone_latencies(bench, contender, traffic) for contender in contenders
        }
        advance(len(contenders))
        pace = min((alone[peer.name] for peer in peers), key=lambda lone: lone.ttft_s)
        targets = LatencyTargets(_TTFT_MULTIPLE * pace.ttft_s, _TBT_MULTIPLE * pace.tbt_s)
        for seed in range(traffic.searches):
            for name, search in _search(bench, contenders, traffic, targets, seed, advance).items():
                searches[name].append(search)
    rows = {
        name: {"alone: first token s": lone.ttft_s, "alone: gap ms": 1000 * lone.tbt_s}
        | summarise_searches(searches, name, [peer.name for peer in peers])
        for name, lone in alone.items()
    }
    title = (
        f"Requests a second, {traffic.prompt_tokens} tokens in and {traffic.output_tokens} out, "
        f"with 90% of {traffic.requests} within {targets.ttft_s:.3g} s to the first token and "
        f"{1000 * targets.tbt_s:.3g} ms between tokens: median of {traffic.searches} search(es)"
    )
    return Figures(title, rows)


def summarise_searches(
    searches: Mapping[str, Sequence[GoodputSearch]], name: str, peers: Sequence[str]
) -> dict[str, Any]:
    """Returns one server's medians, and with several searches their intervals.

    The goodput's interval runs up to the rates that were not met, so that searches which agree
    only because their steps are coarse cannot make it narrow. Ratios are taken search by search,
    and there is none if in some search no peer met a rate.
    """
    goodputs = [search.goodput for search in searches[name]]
    bounds = [search.high for search in searches[name]]
    rates_met = [search.low if search.attainment else 0 for search in searches[name]]
    rivals = list(zip(*(searches[peer] for peer in peers), strict=True))
    best = [max(search.goodput for search in round_) for round_ in rivals]
    beyond = [max(search.high for search in round_) for round_ in rivals]
    ratios = list(map(truediv, goodputs, best)) if all(best) else []
    return {
        "rate met": median(rates_met) or None,
        "upper bound": median(bounds),
        "goodput": median(goodputs),
        "interval": MedianInterval.of(goodputs, bounds) if len(goodputs) > 1 else None,
        "against the best peer": median(ratios) if ratios else None,
        "interval of that": MedianInterval.of(ratios, ratios) if len(ratios) > 1 else None,
        "against their upper bound": median(map(truediv, goodputs, beyond)),
    }


def poisson_gaps(count: int, seed: int = 0) -> list[float]:
    """Returns gaps between arrivals with a mean of 1, in the seed's order.

    They are evenly spaced quantiles of a Poisson process's gaps, so that a short run is typical.
    """
    gaps = [-math.log((index + 0.5) / count) for index in range(count)]
    Random(seed).shuffle(gaps)
    mean = sum(gaps) / count
    return [gap / mean for gap in gaps]


def _search(
    bench: BenchContext,
    contenders: Sequence[Contender],
    traffic: GoodputTraffic,
    targets: LatencyTargets,
    seed: int,
    advance: Callable[[int], None],
) -> dict[str, GoodputSearch]:
    """Searches once on each server, in turns. The seed gives the order of the gaps."""
    searches = {}
    for contender in rotated(contenders, seed):
        # No higher rate is tried, since a short run could end before its growing queue showed.
        burst = _all_answered(bench, contender, traffic, [0] * _BURST_REQUESTS)
        highest = len(burst) / max(outcome.total_s for outcome in burst)
        searches[contender.name] = GoodputSearch(highest / _SEARCHED_RANGE, highest)
        advance(1)
    for step in range(traffic.steps):
        for contender in rotated(contenders, seed + step):
            search = searches[contender.name]
            gaps_s = [gap / search.rate for gap in poisson_gaps(traffic.requests, seed)]
            outcomes = _send(bench, contender, traffic, gaps_s, targets)
            search.note(sum(outcome.is_good(targets) for outcome in outcomes), traffic.requests)
            advance(1)
    return searches


def _lone_latencies(
    bench: BenchContext, contender: Contender, traffic: GoodputTraffic
) -> LatencyTargets:
    gaps_s = [bench.settings.request_timeout_s] * _LONE_REQUESTS
    outcomes = _all_answered(bench, contender, traffic, gaps_s)
    return LatencyTargets(
        median(outcome.ttft_s or 0 for outcome in outcomes),
        median(outcome.tbt_s or 0 for outcome in outcomes),
    )


def _all_answered(
    bench: BenchContext, contender: Contender, traffic: GoodputTraffic, gaps_s: Sequence[float]
) -> list[Outcome]:
    outcomes = _send(bench, contender, traffic, gaps_s)
    for outcome in outcomes:
        if outcome.status != "ok" or outcome.output_tokens < traffic.output_tokens:
            raise ShoalError(f"{contender.name}: {outcome.error or 'an answer ended early'}")
    return outcomes


def _send(
    bench: BenchContext,
    contender: Contender,
    traffic: GoodputTraffic,
    gaps_s: Sequence[float],
    targets: LatencyTargets | None = None,
) -> list[Outcome]:
    """Sends a request before each gap, and no more once too many have missed the targets.

    A gap ends early when no request is open, since an idle server has nothing to catch up on.
    """
    request = PlannedCall(0, traffic.prompt_tokens, traffic.output_tokens)

    def has_failed(outcomes: Sequence[Outcome]) -> bool:
        misses = sum(outcome.has_missed(targets) for outcome in outcomes) if targets else 0
        return misses > len(gaps_s) // _REQUESTS_FOR_EACH_MISS

    async def send() -> list[Outcome]:
        outcomes: list[list[Outcome]] = []
        async with (
            open_caller(contender.address, contender.options) as caller,
            asyncio.TaskGroup() as group,
        ):
            running: set[asyncio.Task[None]] = set()
            due_s = time.perf_counter()
            for gap_s in gaps_s:
                generator = LoadGenerator(caller, bench.settings.request_timeout_s)
                outcomes.append(generator.outcomes)
                running.add(group.create_task(generator.run([request], concurrency=1)))
                due_s += gap_s
                _, running = await asyncio.wait(running, timeout=due_s - time.perf_counter())
                due_s = min(due_s, time.perf_counter())
                if has_failed([outcome for sent in outcomes for outcome in sent]):
                    break
        return [outcome for sent in outcomes for outcome in sent]

    with contender.turn():
        return asyncio.run(send())
