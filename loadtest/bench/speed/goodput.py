"""The highest rate of requests at which each server keeps to targets that a peer sets."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import median

from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.contenders import Contender, Entrants, rotated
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
    """Bisects on the logarithm of the rate."""

    low: float
    high: float
    attainment: float | None = None  # at `low`, once that has been met

    @property
    def rate(self) -> float:
        return math.sqrt(self.low * self.high)

    @property
    def goodput(self) -> float:
        return self.low * (self.attainment or 0)

    def note(self, good: int, requests: int) -> None:
        if requests - good <= requests // _REQUESTS_FOR_EACH_MISS:
            self.low, self.attainment = self.rate, good / requests
        else:
            self.high = self.rate


def goodput(rig: BenchContext, entrants: Entrants, traffic: GoodputTraffic) -> Figures:
    recipe = rig.settings.recipe if rig.settings.prefill else "exact"
    if recipe not in entrants.recipes:
        raise ShoalError(f"recipe: goodput needs one of {', '.join(entrants.recipes)}")
    peers = entrants.peers_in("goodput")
    contenders = [entrants.recipes[recipe], *peers]
    alone: dict[str, LatencyTargets] = {}
    searches: dict[str, GoodputSearch] = {}
    with rig.stage("Goodput", len(contenders) * (traffic.steps + 1)) as advance:
        for contender in contenders:
            alone[contender.name], most = _extremes(rig, contender, traffic)
            searches[contender.name] = GoodputSearch(most / _SEARCHED_RANGE, most)
            advance(1)
        pace = min((alone[peer.name] for peer in peers), key=lambda lone: lone.ttft_s)
        targets = LatencyTargets(_TTFT_MULTIPLE * pace.ttft_s, _TBT_MULTIPLE * pace.tbt_s)
        for step in range(traffic.steps):
            for contender in rotated(contenders, step):
                search = searches[contender.name]
                gaps_s = [gap / search.rate for gap in poisson_gaps(traffic.requests)]
                outcomes = _offer(rig, contender, traffic, gaps_s, targets)
                search.note(sum(one.is_good(targets) for one in outcomes), traffic.requests)
                advance(1)
    best = max(searches[peer.name].goodput for peer in peers)
    beyond_peers = max(searches[peer.name].high for peer in peers)
    rows = {
        name: {
            "alone: first token s": alone[name].ttft_s,
            "alone: gap ms": 1000 * alone[name].tbt_s,
            "rate met": search.low if search.attainment else None,
            "upper bound": search.high,
            "goodput": search.goodput,
            "against the best peer": search.goodput / best if best else None,
            "against their upper bound": search.goodput / beyond_peers,
        }
        for name, search in searches.items()
    }
    title = (
        f"Requests a second, {traffic.prompt_tokens} tokens in and {traffic.output_tokens} out, "
        f"with 90% of {traffic.requests} within {targets.ttft_s:.3g} s to the first token and "
        f"{1000 * targets.tbt_s:.3g} ms between tokens"
    )
    return Figures(title, rows)


def poisson_gaps(count: int) -> list[float]:
    """Evenly spaced quantiles of the gap at rate 1, in a fixed order, so a short run is typical."""
    gaps = [-math.log((index + 0.5) / count) for index in range(count)]
    Random(0).shuffle(gaps)
    mean = sum(gaps) / count
    return [gap / mean for gap in gaps]


def _extremes(
    rig: BenchContext, contender: Contender, traffic: GoodputTraffic
) -> tuple[LatencyTargets, float]:
    """A lone request's latencies, and the rate at which a burst is cleared.

    No higher rate is tried, since a short run could end before its growing queue showed.
    """
    lone = _offer(rig, contender, traffic, [rig.settings.request_timeout_s] * _LONE_REQUESTS)
    burst = _offer(rig, contender, traffic, [0] * _BURST_REQUESTS)
    for outcome in (*lone, *burst):
        if outcome.status != "ok" or outcome.output_tokens < traffic.output_tokens:
            raise ShoalError(f"{contender.name}: {outcome.error or 'an answer ended early'}")
    latencies = LatencyTargets(
        median(one.ttft_s or 0 for one in lone), median(one.tbt_s or 0 for one in lone)
    )
    return latencies, len(burst) / max(one.total_s for one in burst)


def _offer(
    rig: BenchContext,
    contender: Contender,
    traffic: GoodputTraffic,
    gaps_s: Sequence[float],
    targets: LatencyTargets | None = None,
) -> list[Outcome]:
    """Sends a request before each gap, and no more once too many have missed the targets.

    A gap ends early when no request is open, since an idle server has nothing to catch up on.
    """
    request = PlannedCall(0, traffic.prompt_tokens, traffic.output_tokens)

    def is_lost(outcomes: Sequence[Outcome]) -> bool:
        misses = sum(one.has_missed(targets) for one in outcomes) if targets else 0
        return misses > len(gaps_s) // _REQUESTS_FOR_EACH_MISS

    async def send() -> list[Outcome]:
        outcomes: list[list[Outcome]] = []
        async with (
            open_caller(contender.address, contender.manner) as caller,
            asyncio.TaskGroup() as group,
        ):
            running: set[asyncio.Task[None]] = set()
            due_s = time.perf_counter()
            for gap_s in gaps_s:
                generator = LoadGenerator(caller, rig.settings.request_timeout_s)
                outcomes.append(generator.outcomes)
                running.add(group.create_task(generator.run([request], concurrency=1)))
                due_s += gap_s
                _, running = await asyncio.wait(running, timeout=due_s - time.perf_counter())
                due_s = min(due_s, time.perf_counter())
                if is_lost([one for own in outcomes for one in own]):
                    break
        return [one for own in outcomes for one in own]

    with contender.turn():
        return asyncio.run(send())
