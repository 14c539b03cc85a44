"""Time and memory for ten times the prompt, and ten times the streams, under `exact`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.footprint import memory_gib
from shoal.loadtest.bench.speed.contenders import Contender, own
from shoal.loadtest.bench.speed.decoding import tokens_per_s
from shoal.loadtest.bench.speed.sizes import DECODE_TOKENS, GROWTH, GROWTH_BATCH, Batch
from shoal.loadtest.bench.speed.timing import new_prompt, prefill_s, together
from shoal.loadtest.service import running_service

_SAMPLE_S = 0.02


@dataclass(frozen=True)
class GrowthCase:
    name: str
    arithmetic: float  # in any unit
    cached_tokens: int
    fill: Callable[[Contender], object]  # the larger case reuses what the smaller one cached
    time_s: Callable[[Contender], float]


def growth(rig: BenchContext, longest: int) -> Figures:
    prompt = new_prompt(rig, longest // GROWTH * GROWTH)
    prompts = [new_prompt(rig, GROWTH_BATCH.context) for _ in range(GROWTH * GROWTH_BATCH.streams)]
    pairs = (
        (_prefilling(rig, prompt[: len(prompt) // GROWTH]), _prefilling(rig, prompt)),
        (_decoding(rig, prompts[: GROWTH_BATCH.streams]), _decoding(rig, prompts)),
    )
    rows: dict[str, dict[str, Any]] = {}
    with rig.stage("Growth", len(pairs)) as advance:
        for pair in pairs:
            rows |= _compare(rig, pair)
            advance(1)
    title = f"Growth of the time to first token, and of a step: median (range) of {rig.rounds}"
    return Figures(f"{title}; memory is the peak above an idle service's", rows)


def _prefilling(rig: BenchContext, prompt: list[int]) -> GrowthCase:
    tokens = len(prompt)
    return GrowthCase(
        f"prompt of {tokens}",
        tokens * (1 + tokens / rig.checkpoint.spec.attention_parity_tokens),
        tokens,
        lambda service: together(rig, service, [prompt], 1),
        lambda service: prefill_s(rig, service, new_prompt(rig, tokens)),
    )


def _decoding(rig: BenchContext, prompts: list[list[int]]) -> GrowthCase:
    batch = Batch(len(prompts), GROWTH_BATCH.context)
    return GrowthCase(
        f"step of {batch}",
        batch.streams,
        batch.streams * (batch.context + DECODE_TOKENS),
        lambda service: together(rig, service, prompts, DECODE_TOKENS),
        lambda service: batch.streams / tokens_per_s(rig, service, prompts),
    )


def _compare(rig: BenchContext, cases: tuple[GrowthCase, GrowthCase]) -> dict[str, dict[str, Any]]:
    """On a new service, since memory once used is kept. It is sampled before any timing."""
    with running_service(rig.settings) as service:
        exact, processes = own("exact", service.http), service.processes()
        dtype, idle_gib = service.workers()[0]["dtype"], memory_gib(processes, "rss")
        added = [
            1024 * (_peak_gib(processes, partial(case.fill, exact)) - idle_gib) for case in cases
        ]
        rounds = [[case.time_s(exact) for case in cases] for _ in range(rig.rounds)]
    return {
        case.name: {
            "ms": RatioSpread.of([1000 * times_s[index] for times_s in rounds]),
            "time grew": RatioSpread.of([times_s[index] / times_s[0] for times_s in rounds]),
            "arithmetic grew": case.arithmetic / cases[0].arithmetic,
            "memory MiB": added[index],
            "memory grew": added[index] / added[0] if added[0] > 0 else None,
            "cache MiB": 1024 * rig.cache_gib(case.cached_tokens, dtype),
            "cache grew": case.cached_tokens / cases[0].cached_tokens,
        }
        for index, case in enumerate(cases)
    }


def _peak_gib(processes: Sequence[psutil.Process], work: Callable[[], object]) -> float:
    with ThreadPoolExecutor(1) as pool:
        working, peak = pool.submit(work), 0.0
        while not wait([working], _SAMPLE_S).done:
            peak = max(peak, memory_gib(processes, "rss"))
        working.result()
    return max(peak, memory_gib(processes, "rss"))
