"""The benchmarks that need no model: the scheduler's speed, and the fault simulation."""

import random
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import Figures
from shoal.loadtest.fault_sim.run import simulate
from shoal.services.infra.stages import Stage
from shoal.services.kv_cache import keys
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.messages import (
    Heartbeat,
    Placement,
    PlacementRequest,
    SchedulerPolicy,
    WorkerInfo,
)
from shoal.services.scheduler.core.scheduler import Scheduler
from shoal.services.scheduler.core.tenants import Tenant, Tier
from shoal.services.scheduler.index.in_process import Holders

_WORKERS_OF_EACH_ROLE = 128
_QUEUED = (1000, 10_000)
_TIMED_REQUESTS = 2000
_DECODING = 2048  # requests past their prefill, at any time
_DOCUMENTS, _TOKENS, _BLOCK_SIZE = 500, 4096, 16
_RECIPES = {"exact": EXACT, "balanced": Recipe(18, "int8", 128, 0.1, 128)}
_SPEEDS = {"full": PrefillSpeed(1e-6, 1e-10), "int8": PrefillSpeed(6e-7, 1e-10)}
_LAST_LINES = 60  # of the log of a seed that fails
_COUNTED = "deaths", "freezes", "preemptions", "drafted tokens", "decode repairs"


def placing(rounds: int, stage: Stage) -> Figures:
    """Times the scheduler's work for a request, from the index look-up to the request's end."""
    index, requests = _workload()
    placers = {queued: _steady_placer(index, cycle(requests), queued) for queued in _QUEUED}
    costs_s: dict[int, list[float]] = {queued: [] for queued in _QUEUED}
    with stage("Placing", rounds) as advance:
        for _ in range(rounds):
            for queued, place in placers.items():
                started_s = time.perf_counter()
                placed = place(_TIMED_REQUESTS)
                costs_s[queued].append((time.perf_counter() - started_s) / placed)
            advance(1)
    rows = {
        f"{queued} queued": {
            "requests a second": RatioSpread.of([1 / cost_s for cost_s in round_costs_s]),
            "cost against the first": RatioSpread.of(
                [a / b for a, b in zip(round_costs_s, costs_s[_QUEUED[0]], strict=True)]
            ),
        }
        for queued, round_costs_s in costs_s.items()
    }
    title = f"The scheduler's core over {2 * _WORKERS_OF_EACH_ROLE} simulated workers"
    return Figures(f"{title}: median (range) of {rounds}", rows)


def _workload() -> tuple[Holders, list[PlacementRequest]]:
    """Returns an index and prompts. All share a first quarter, and eight workers have each half."""
    rng, index, requests = random.Random(0), Holders(), []
    for number in range(_DOCUMENTS):
        tokens = [0] * (_TOKENS // 4) + [number + 1] * (3 * _TOKENS // 4)
        digests = keys.chain(b"", tokens, _BLOCK_SIZE)
        for role in ("prefill", "decode"):
            for worker in rng.sample(range(_WORKERS_OF_EACH_ROLE), 4):
                cached = [(_RECIPES["balanced"].form, d) for d in digests[: len(digests) // 2]]
                index.update(f"{role} {worker}", cached, ())
        landmarks = keys.landmarks(digests[:-1], _BLOCK_SIZE)
        requests.append(
            PlacementRequest(f"tenant {number % 16}", _TOKENS, 256, ["balanced"], landmarks, 1e6)
        )
    return index, requests


def _steady_placer(
    index: Holders, requests: Iterator[PlacementRequest], queued: int
) -> Callable[[int], int]:
    """Returns a function that places at least so many, with the queue kept at its length."""
    scheduler = _scheduler()
    prefilling, decoding = deque[str](), deque[str]()

    def decide() -> int:
        decisions = scheduler.decide(0)
        assert all(isinstance(d, Placement) and d.prefill for d in decisions.values())
        prefilling.extend(decisions)
        return len(decisions)

    def place(count: int) -> int:
        placed = 0
        while placed < count:
            while scheduler.waiting < queued:
                request = next(requests)
                found = index.find(request.landmarks.values())
                scheduler.submit(request, keys.overlaps(request.landmarks, found), 0)
                placed += decide()
            decoding.append(prefilling.popleft())
            scheduler.answered(decoding[-1], 1, 0)
            placed += decide()
            if len(decoding) > _DECODING:
                scheduler.ended(decoding.popleft(), 0)
                placed += decide()
        return placed

    place(2 * _DECODING)
    return place


def _scheduler() -> Scheduler:
    tiers = [Tier(tuple(_RECIPES), "balanced", priority) for priority in range(2)]
    policy = SchedulerPolicy(
        traits={},
        recipes=_RECIPES,
        tenants={f"tenant {n}": Tenant(f"tenant {n}", tiers[n % 2]) for n in range(16)},
        layers=30,
        chunk_tokens=2048,
        short_prompt_tokens=256,
        max_batch=64,
        max_requests=256,
        has_prefill_pool=True,
        heartbeat_timeout_s=10,
        recovery_s=60,
    )
    scheduler = Scheduler(policy, "bench", 0)
    links = {f"prefill {number}": 257 for number in range(_WORKERS_OF_EACH_ROLE)}
    for number in range(_WORKERS_OF_EACH_ROLE):
        for member in (
            WorkerInfo(f"prefill {number}", "prefill", {}, frozenset(_RECIPES), 400_000),
            WorkerInfo(f"decode {number}", "decode", {}, frozenset(_RECIPES), 400_000),
        ):
            scheduler.join(member, 0)
            scheduler.fleet.hear(member.name, Heartbeat(_SPEEDS, links=links), 0)
    return scheduler


def faults(seeds: Sequence[int], stage: Stage) -> Figures:
    """Runs the seeds until one breaks an invariant, and then prints how that run ended."""
    counts = Counter[str]()
    problem = None
    with stage("Simulating", len(seeds)) as advance:
        for seed in seeds:
            run = simulate(seed)
            counts.update(seeds=1, events=run.events, requests=run.outcomes.total())
            counts.update({kind: run.counts[kind] for kind in _COUNTED})
            counts.update(
                cancellations=run.outcomes["cancelled"], violations=int(run.violation is not None)
            )
            if run.violation is not None:
                print("\n".join(run.log[-_LAST_LINES:]), file=sys.stderr)
                problem = (
                    f"seed {seed}: {run.violation}; replay it with "
                    f"`shoal bench --only simulation --first-seed {seed} --seeds 1`"
                )
                break
            advance(1)
    return Figures("Simulated faults", {"simulation": dict(counts)}, problem)
