"""Searches the layouts by hill climbing in simulation, from the quick estimate's best."""

import multiprocessing
import os
import signal
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.tuning.capacity import PRECISION, CapacityGauge, CapacityReading
from shoal.services.config.settings import MOST_WORKERS
from shoal.services.infra.errors import ShoalError

T = TypeVar("T")
ParallelMap = Callable[[Callable[[Any], T], Sequence[Any]], list[T]]
"""Applies a function to each item, on every core, and returns the results in order."""

_MAX_RATIOS = 32  # in the heat map
_STRIDES = 16  # the first stride is this fraction of the budget
_EXACTER_WINS_AT = 0.95  # a more exact recipe wins with this share of the best goodput


@dataclass(frozen=True)
class LayoutSearch:
    """Every layout that a search estimated or simulated, and the best of each sort."""

    estimates: dict[Layout, float]  # of goodput
    readings: dict[Layout, CapacityReading]
    best_split: Layout | None
    colocated: Layout
    exact_split: Layout | None  # which is like for like with `colocated`
    withheld: Layout | None  # the best split among the recipes that may not be chosen


@dataclass(frozen=True)
class Budget:
    """A number of workers, or of GPUs together with how many a worker of each role takes."""

    total: int
    prefill_size: int = 1
    decode_size: int = 1

    def splits(self, recipe: str, chunk: int) -> list[Layout]:
        """Returns the split layouts that have no room for another worker, by prefill workers."""
        counts = range(1, (self.total - self.decode_size) // self.prefill_size + 1)
        most = {(self.total - n * self.prefill_size) // self.decode_size: n for n in counts}
        return [Layout(prefill, decode, recipe, chunk) for decode, prefill in most.items()]

    def colocated(self, chunk: int) -> Layout:
        return Layout(0, self.total // self.decode_size, "exact", chunk)


def survey(
    gauge: CapacityGauge,
    workers: int | Budget,
    parallel_map: ParallelMap[Any],
    rate: float = 0,
    known: Layout | None = None,
    allowed: Collection[str] = (),
) -> LayoutSearch:
    """Tries every recipe, and chooses among those `allowed`, or all if none is named.

    `known` is a layout that sustains `rate`, which whatever is chosen must do too.
    """
    chunk, *other_chunks = chunk_sizes(gauge)
    budget = workers if isinstance(workers, Budget) else Budget(workers)
    recipes = [name for name in gauge.conditions.costs.recipes if budget.splits(name, chunk)]
    ranges = [budget.splits(recipe, chunk) for recipe in recipes]
    ranges += [[budget.colocated(size)] for size in (chunk, *other_chunks)]
    estimates: dict[Layout, float] = {}
    readings: dict[Layout, CapacityReading] = {}
    for estimated, read in parallel_map(partial(_climb, gauge), ranges):
        estimates |= estimated
        readings |= read
    if known is not None and (known not in readings or readings[known].rate < rate):
        readings[known] = gauge.highest(known, rate)

    def choose(layouts: Iterable[Layout]) -> Layout:
        enough = [layout for layout in layouts if readings[layout].rate >= rate] or list(layouts)
        return _preferred({layout: readings[layout].goodput for layout in enough}, recipes, chunk)

    def best_split(names: Collection[str]) -> Layout | None:
        splits = [layout for layout in readings if layout.prefill and layout.recipe in names]
        return choose(splits) if splits else None

    allowed = allowed or recipes
    finalists = dict.fromkeys(filter(None, [best_split(allowed), best_split(["exact"])]))
    others = {
        replace(layout, chunk_tokens=size): readings[layout].rate
        for layout in finalists
        for size in other_chunks
    }
    readings |= dict(
        zip(others, parallel_map(partial(_highest_reading, gauge), [*others.items()]), strict=True)
    )
    return LayoutSearch(
        estimates,
        readings,
        best_split(allowed),
        choose([layout for layout in readings if not layout.prefill]),
        best_split(["exact"]),
        best_split({*recipes} - {*allowed}),
    )


def most_searches(gauge: CapacityGauge, allowed: Collection[str], has_rate: bool) -> int:
    """Returns the most items that `survey`, after any `fewest_workers`, gives to `parallel_map`."""
    recipes, chunks = gauge.conditions.costs.recipes, len(chunk_sizes(gauge))
    finalists = 1 + ("exact" in recipes and any(name != "exact" for name in allowed))
    return has_rate * (1 + len(allowed)) + len(recipes) + chunks + finalists * (chunks - 1)


def fewest_workers(
    gauge: CapacityGauge, rate: float, parallel_map: ParallelMap[Any], allowed: Collection[str] = ()
) -> Layout:
    """Returns the smallest layout that sustains the rate, or raises if there is none."""
    chunk = chunk_sizes(gauge)[0]
    starts = [Layout(1, 1, recipe, chunk) for recipe in allowed or gauge.conditions.costs.recipes]
    found = parallel_map(
        partial(_smallest_layout, gauge, rate), [Layout(0, 1, "exact", chunk), *starts]
    )
    if not any(found):
        raise ShoalError(
            f"no layout of up to {MOST_WORKERS} workers of each kind meets the targets at "
            f"{rate:g} requests a second; loosen them, or lower --attainment"
        )
    smallest: Layout = min(filter(None, found), key=lambda layout: layout.workers)
    return smallest


@contextmanager
def on_every_core(advance: Callable[[int], None]) -> Iterator[ParallelMap[Any]]:
    """Yields a map over a pool of processes, which calls `advance` as each item ends."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(cores or 1, 6), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:

        def parallel_map(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
            results = [pool.apply_async(work, [i], callback=lambda _: advance(1)) for i in items]
            return [result.get() for result in results]

        yield parallel_map


def chunk_sizes(gauge: CapacityGauge) -> list[int]:
    """Returns the chunk sizes to try, the default first. One that the user gave is tried alone."""
    given, default = gauge.conditions.settings.chunk_tokens, gauge.conditions.costs.chunk_tokens
    return [given] if given else [default, max(default // 4, 1), default * 2]


def _preferred(goodputs: dict[Layout, float], recipes: Sequence[str], chunk: int) -> Layout:
    """Returns the best layout. A lossier recipe or an unusual chunk size must win by a margin."""
    best = max(goodputs.values())
    near_best = [
        layout for layout, goodput in goodputs.items() if goodput >= _EXACTER_WINS_AT * best
    ]

    def merit(layout: Layout) -> tuple[int, float]:
        exactness = -recipes.index(layout.recipe) if layout.prefill else 0
        return exactness, goodputs[layout] * (PRECISION if layout.chunk_tokens == chunk else 1)

    return max(near_best, key=merit)


def _highest_reading(gauge: CapacityGauge, guessed: tuple[Layout, float]) -> CapacityReading:
    return gauge.highest(*guessed)


def _climb(
    gauge: CapacityGauge, layouts: Sequence[Layout]
) -> tuple[dict[Layout, float], dict[Layout, CapacityReading]]:
    """Climbs over the ratios of one recipe, chunk size and total. Returns estimates, readings."""
    sampled = layouts[:: len(layouts) // _MAX_RATIOS + 1]
    rates = {layout: gauge.estimate(layout) for layout in sampled}
    best = max(rates, key=rates.__getitem__)
    readings = {best: gauge.highest(best, rates[best])}
    stride = max((len(layouts) + 1) // _STRIDES, 1)
    while stride and readings[best].sustained:
        start, at = best, layouts.index(best)
        for layout in (layouts[i] for i in (at + stride, at - stride) if 0 <= i < len(layouts)):
            if layout not in readings and best == start:
                expected_gain = gauge.estimate(layout) / (gauge.estimate(start) or 1) or 1
                readings[layout] = gauge.highest(layout, readings[start].rate * expected_gain)
                best = max(start, layout, key=lambda layout: readings[layout].goodput)
        stride = stride // 2 if best == start else stride
    return _scale_estimates(gauge, rates, readings), readings


def _scale_estimates(
    gauge: CapacityGauge, rates: dict[Layout, float], readings: dict[Layout, CapacityReading]
) -> dict[Layout, float]:
    """Returns goodputs. An estimate can be twice too high, so the nearest reading scales each."""
    scales = {
        layout: reading.goodput / (gauge.estimate(layout) or 1)
        for layout, reading in readings.items()
    }
    return {
        layout: rate * scales[min(scales, key=lambda read: abs(read.prefill - layout.prefill))]
        for layout, rate in rates.items()
    }


def _smallest_layout(gauge: CapacityGauge, rate: float, start_layout: Layout) -> Layout | None:
    """Grows both pools until they will do, then shrinks each in turn."""

    def sustains(layout: Layout) -> bool:
        return gauge.read(layout, rate).sustained

    def doubled(layout: Layout) -> Layout:
        prefill, decode = (min(2 * count, MOST_WORKERS) for count in layout.counts.values())
        return replace(layout, prefill=prefill, decode=decode)

    def trimmed(layout: Layout, role: str) -> Layout:
        sizes: list[Any] = [{role: count} for count in range(1, getattr(layout, role))]
        index = bisect_left(sizes, True, key=lambda size: sustains(replace(layout, **size)))
        return replace(layout, **sizes[index]) if index < len(sizes) else layout

    layout = start_layout
    while gauge.estimate(layout) < rate / 2 and layout.decode < MOST_WORKERS:
        layout = doubled(layout)
    while not sustains(layout):
        if layout.decode == MOST_WORKERS:
            return None
        layout = doubled(layout)
    if not start_layout.prefill:
        return trimmed(layout, "decode")
    # A pool cut to the bone leaves the other no misses to spend, so both orders are tried.
    orders = ("prefill", "decode"), ("decode", "prefill")
    options = [trimmed(trimmed(layout, first), second) for first, second in orders]
    return min(options, key=lambda option: option.workers)
