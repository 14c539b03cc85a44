"""Searches the layouts: the quick estimate says where to start, and simulation climbs on."""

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
Each = Callable[[Callable[[Any], T], Sequence[Any]], list[T]]
"""Like `map`, on every core."""

_MOST_RATIOS = 32  # in the heat map
_STRIDES = 16  # the first stride is this fraction of the budget
_EXACTNESS = 0.95  # a more exact recipe wins with this share of the best goodput


@dataclass(frozen=True)
class LayoutSearch:
    estimates: dict[Layout, float]  # of goodput
    readings: dict[Layout, CapacityReading]
    best_split: Layout | None
    colocated: Layout
    exact_split: Layout | None  # which is like for like with `colocated`
    withheld: Layout | None  # the best split among the recipes that may not be chosen


def survey(
    gauge: CapacityGauge,
    workers: int,
    each: Each[Any],
    rate: float = 0,
    known: Layout | None = None,
    allowed: Collection[str] = (),
) -> LayoutSearch:
    """Tries every recipe, and chooses among those `allowed`, or all if none is named.

    `known` is a layout that sustains `rate`, which whatever is chosen must do too.
    """
    chunk, *other_chunks = chunk_sizes(gauge)
    recipes = list(gauge.conditions.costs.recipes) if workers > 1 else []
    starts = [Layout(1, workers - 1, recipe, chunk) for recipe in recipes]
    starts += [Layout(0, workers, "exact", size) for size in (chunk, *other_chunks)]
    estimates: dict[Layout, float] = {}
    readings: dict[Layout, CapacityReading] = {}
    for estimated, read in each(partial(_climb, gauge), starts):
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
        replace(one, chunk_tokens=size): readings[one].rate
        for one in finalists
        for size in other_chunks
    }
    readings |= dict(zip(others, each(partial(_highest, gauge), [*others.items()]), strict=True))
    return LayoutSearch(
        estimates,
        readings,
        best_split(allowed),
        choose([one for one in readings if not one.prefill]),
        best_split(["exact"]),
        best_split({*recipes} - {*allowed}),
    )


def most_searches(gauge: CapacityGauge, allowed: Collection[str], has_rate: bool) -> int:
    """Returns the most items that `survey`, after any `fewest_workers`, gives to `each`."""
    recipes, chunks = gauge.conditions.costs.recipes, len(chunk_sizes(gauge))
    finalists = 1 + ("exact" in recipes and any(name != "exact" for name in allowed))
    return has_rate * (1 + len(allowed)) + len(recipes) + chunks + finalists * (chunks - 1)


def fewest_workers(
    gauge: CapacityGauge, rate: float, each: Each[Any], allowed: Collection[str] = ()
) -> Layout:
    chunk = chunk_sizes(gauge)[0]
    kinds = [Layout(1, 1, recipe, chunk) for recipe in allowed or gauge.conditions.costs.recipes]
    found = each(partial(_smallest, gauge, rate), [Layout(0, 1, "exact", chunk), *kinds])
    if not any(found):
        raise ShoalError(
            f"no layout of up to {MOST_WORKERS} workers of each kind meets the targets at "
            f"{rate:g} requests a second; loosen them, or lower --attainment"
        )
    smallest: Layout = min(filter(None, found), key=lambda layout: layout.workers)
    return smallest


@contextmanager
def on_every_core(advance: Callable[[int], None]) -> Iterator[Each[Any]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(cores or 1, 6), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:

        def each(work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
            results = [pool.apply_async(work, [i], callback=lambda _: advance(1)) for i in items]
            return [result.get() for result in results]

        yield each


def chunk_sizes(gauge: CapacityGauge) -> list[int]:
    """The default first. One that the user gave is the only one."""
    given, usual = gauge.conditions.settings.chunk_tokens, gauge.conditions.costs.chunk_tokens
    return [given] if given else [usual, max(usual // 4, 1), usual * 2]


def _preferred(goodputs: dict[Layout, float], recipes: Sequence[str], chunk: int) -> Layout:
    """A lossier recipe, or an unusual chunk size, must earn its place."""
    best = max(goodputs.values())
    near = [layout for layout, goodput in goodputs.items() if goodput >= _EXACTNESS * best]

    def merit(layout: Layout) -> tuple[int, float]:
        exactness = -recipes.index(layout.recipe) if layout.prefill else 0
        return exactness, goodputs[layout] * (PRECISION if layout.chunk_tokens == chunk else 1)

    return max(near, key=merit)


def _highest(gauge: CapacityGauge, guessed: tuple[Layout, float]) -> CapacityReading:
    return gauge.highest(*guessed)


def _climb(
    gauge: CapacityGauge, kind: Layout
) -> tuple[dict[Layout, float], dict[Layout, CapacityReading]]:
    """The estimated goodputs and the readings of this recipe, chunk size and budget."""
    workers = kind.workers
    shifts = range(0, workers - 1, -(-workers // _MOST_RATIOS)) if kind.prefill else [0]
    rates = {(layout := kind.shifted(shift)): gauge.estimate(layout) for shift in shifts}
    best = max(rates, key=rates.__getitem__)
    readings = {best: gauge.highest(best, rates[best])}
    stride = max(workers // _STRIDES, 1) if kind.prefill else 0
    while stride and readings[best].sustained:
        start = best
        for layout in (start.shifted(stride), start.shifted(-stride)):
            if layout.prefill > 0 < layout.decode and layout not in readings and best == start:
                lean = gauge.estimate(layout) / (gauge.estimate(start) or 1) or 1
                readings[layout] = gauge.highest(layout, readings[start].rate * lean)
                best = max(start, layout, key=lambda layout: readings[layout].goodput)
        stride = stride // 2 if best == start else stride
    return _corrected(gauge, rates, readings), readings


def _corrected(
    gauge: CapacityGauge, rates: dict[Layout, float], readings: dict[Layout, CapacityReading]
) -> dict[Layout, float]:
    """Goodputs. An estimate can be twice too high, so the nearest reading scales each."""
    scales = {one: own.goodput / (gauge.estimate(one) or 1) for one, own in readings.items()}
    return {
        layout: rate * scales[min(scales, key=lambda one: abs(one.prefill - layout.prefill))]
        for layout, rate in rates.items()
    }


def _smallest(gauge: CapacityGauge, rate: float, kind: Layout) -> Layout | None:
    """Grows both pools until they will do, then shrinks each in turn."""

    def sustains(layout: Layout) -> bool:
        return gauge.read(layout, rate).sustained

    def doubled(layout: Layout) -> Layout:
        prefill, decode = (min(2 * count, MOST_WORKERS) for count in layout.counts.values())
        return replace(layout, prefill=prefill, decode=decode)

    def trimmed(layout: Layout, role: str) -> Layout:
        sizes: list[Any] = [{role: count} for count in range(1, getattr(layout, role))]
        at = bisect_left(sizes, True, key=lambda size: sustains(replace(layout, **size)))
        return replace(layout, **sizes[at]) if at < len(sizes) else layout

    layout = kind
    while gauge.estimate(layout) < rate / 2 and layout.decode < MOST_WORKERS:
        layout = doubled(layout)
    while not sustains(layout):
        if layout.decode == MOST_WORKERS:
            return None
        layout = doubled(layout)
    if not kind.prefill:
        return trimmed(layout, "decode")
    # A pool cut to the bone leaves the other no misses to spend, so both orders are tried.
    orders = ("prefill", "decode"), ("decode", "prefill")
    options = [trimmed(trimmed(layout, first), second) for first, second in orders]
    return min(options, key=lambda option: option.workers)
