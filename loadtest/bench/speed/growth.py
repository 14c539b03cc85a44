"""Measures time and memory for ten times the prompt, and ten times the streams, under `exact`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.footprint import memory_gib
from shoal.loadtest.bench.speed.contenders import Contender, recipe_contender
from shoal.loadtest.bench.speed.decoding import tokens_per_s
from shoal.loadtest.bench.speed.sizes import DECODE_TOKENS, GROWTH, GROWTH_BATCH, Batch
from shoal.loadtest.bench.speed.timing import new_prompt, prefill_s, send_together
from shoal.loadtest.service import running_service

_SAMPLE_S = 0.02


@dataclass(frozen=True)
class GrowthCase:
    """Represents one size of prompt or of batch, with how to run it and how to time it."""

    name: str
    arithmetic: float  # in any unit
    cached_tokens: int
    run: Callable[[Contender], object]  # the larger case reuses what the smaller one cached
    time_s: Callable[[Contender], float]


def growth(bench: BenchContext, longest: int) -> Figures:
    """Compares a small case with one ten times as large, for prefill and for decode."""
    prompt = new_prompt(bench, longest // GROWTH * GROWTH)
    prompts = [
        new_prompt(bench, GROWTH_BATCH.context) for _ in range(GROWTH * GROWTH_BATCH.streams)
    ]
    pairs = (
        (_prefilling(bench, prompt[: len(prompt) // GROWTH]), _prefilling(bench, prompt)),
        (_decoding(bench, prompts[: GROWTH_BATCH.streams]), _decoding(bench, prompts)),
    )
    rows: dict[str, dict[str, Any]] = {}
    with bench.stage("Growth", len(pairs)) as advance:
        for pair in pairs:
            rows |= _compare(bench, pair)
            advance(1)
    title = f"Growth of the time to first token, and of a step: median (range) of {bench.rounds}"
    return Figures(f"{title}; memory is the peak above an idle service's", rows)


def _prefilling(bench: BenchContext, prompt: list[int]) -> GrowthCase:
    tokens = len(prompt)
    return GrowthCase(
        f"prompt of {tokens}",
        tokens * (1 + tokens / bench.checkpoint.spec.attention_parity_tokens),
        tokens,
        lambda service: send_together(bench, service, [prompt], 1),
        lambda service: prefill_s(bench, service, new_prompt(bench, tokens)),
    )


def _decoding(bench: BenchContext, prompts: list[list[int]]) -> GrowthCase:
    batch = Batch(len(prompts), GROWTH_BATCH.context)
    return GrowthCase(
        f"step of {batch}",
        batch.streams,
        batch.streams * (batch.context + DECODE_TOKENS),
        lambda service: send_together(bench, service, prompts, DECODE_TOKENS),
        lambda service: batch.streams / tokens_per_s(bench, service, prompts),
    )


def _compare(
    bench: BenchContext, cases: tuple[GrowthCase, GrowthCase]
) -> dict[str, dict[str, Any]]:
    """Measures both cases on a new service, since memory once used is kept.

    Memory is sampled before any timing.
    """
    with running_service(bench.settings) as service:
        exact, processes = recipe_contender("exact", service.http), service.processes()
        dtype, idle_gib = service.workers()[0]["dtype"], memory_gib(processes, "rss")
        added = [
            1024 * (_peak_gib(processes, partial(case.run, exact)) - idle_gib) for case in cases
        ]
        rounds = [[case.time_s(exact) for case in cases] for _ in range(bench.rounds)]
    return {
        case.name: {
            "ms": RatioSpread.of([1000 * times_s[index] for times_s in rounds]),
            "time grew": RatioSpread.of([times_s[index] / times_s[0] for times_s in rounds]),
            "arithmetic grew": case.arithmetic / cases[0].arithmetic,
            "memory MiB": added[index],
            "memory grew": added[index] / added[0] if added[0] > 0 else None,
            "cache MiB": 1024 * bench.cache_gib(case.cached_tokens, dtype),
            "cache grew": case.cached_tokens / cases[0].cached_tokens,
        }
        for index, case in enumerate(cases)
    }


def _peak_gib(processes: Sequence[psutil.Process], work: Callable[[], object]) -> float:
    """Returns the processes' highest resident size while `work` runs."""
    with ThreadPoolExecutor(1) as pool:
        working, peak = pool.submit(work), 0.0
        while not wait([working], _SAMPLE_S).done:
            peak = max(peak, memory_gib(processes, "rss"))
        working.result()
    return max(peak, memory_gib(processes, "rss"))
