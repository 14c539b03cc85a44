"""Turns a search into the result of `shoal tune`: its stored record, advice and Helm values."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from shoal.loadtest.perf_sim.costs import Conditions, Costs, Layout
from shoal.loadtest.tuning.capacity import LARGEST_CELL, PRECISION, CapacityGauge, CapacityReading
from shoal.loadtest.tuning.comparison import Confirmation, settings_for
from shoal.loadtest.tuning.search import LayoutSearch
from shoal.loadtest.units import rate as format_rate
from shoal.services.capacity.model import LatencyTargets
from shoal.services.capacity.usage import PoolUse
from shoal.services.capacity.verdict import Verdict
from shoal.services.config.settings import OF_TENANCY, SET_BY_THE_CHART
from shoal.services.recipes.recipe import CALIBRATED_NAMES, EXACT, PRESET_NAMES

VALUES_VERSION = 1
_OVERLOAD = 1.15  # of the best rate, at which the bottleneck is read
_GATEWAY_TOKENS_PER_S = 7000  # see docs/tuning.md
_NOT_IN_VALUES = {*SET_BY_THE_CHART, *OF_TENANCY, "profile"}  # which is a folder on this machine


@dataclass(frozen=True)
class Candidate:
    """A layout, and its simulated results at the highest rate that it sustains."""

    prefill: int
    decode: int
    recipe: str
    chunk_tokens: int
    goodput: float  # 0 if it meets the targets at no rate
    rate: float
    attainment: float
    ttft_p90_s: float | None
    tbt_p90_s: float | None
    pools: PoolUse

    @property
    def layout(self) -> Layout:
        return Layout(self.prefill, self.decode, self.recipe, self.chunk_tokens)


@dataclass(frozen=True)
class Cell:
    """One ratio and recipe in the heat map, at its best chunk size."""

    prefill: int
    decode: int
    recipe: str
    goodput: float
    simulated: bool  # or else only estimated


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The record that `shoal tune --json` writes. docs/tuning.md explains its fields."""

    format_version: Literal[1] = 1
    kind: Literal["tune"] = "tune"
    name: str
    workers: int
    wanted_rate: float | None
    attainment: float
    targets: LatencyTargets
    split: bool
    best_split: Candidate | None  # None with one worker
    exact_split: Candidate | None = None  # the best that runs what `colocated` runs
    colocated: Candidate
    advice: str
    bottleneck: Verdict
    heat_map: list[Cell]
    confirmations: list[Confirmation] = field(default_factory=list)
    values: dict[str, Any]
    notes: list[str]
    costs: Costs

    @property
    def best(self) -> Candidate:
        return self.best_split if self.split and self.best_split else self.colocated


def conclude(
    gauge: CapacityGauge, search: LayoutSearch, wanted_rate: float | None, notes: list[str]
) -> Tuning:
    """Chooses a layout. A split must be clearly better, since colocated workers are simpler."""
    conditions, readings = gauge.conditions, search.readings
    colocated = _candidate(search.colocated, readings[search.colocated])
    split, exact, withheld = (
        _candidate(layout, readings[layout]) if layout else None
        for layout in (search.best_split, search.exact_split, search.withheld)
    )
    best = colocated
    if split and split.rate >= (wanted_rate or 0):
        needed = colocated.rate < (wanted_rate or 0)
        best = split if needed or split.goodput > PRECISION * colocated.goodput else colocated
    advice = [_main_advice(best, split, colocated, wanted_rate)]
    if (settings := conditions.settings).most_ranks > 1 and best.goodput:
        sizes = [
            f"a {role} worker {n}" for role, n in settings.ranks.items() if best.layout.counts[role]
        ]
        advice.append(f"Ranks, each with a GPU: {', '.join(sizes)}.")
    if best is split and best.recipe != "exact":
        advice += [
            _exact_comparison(exact, colocated),
            _quality_advice(conditions.costs, best.recipe),
        ]
    if withheld and withheld.goodput > PRECISION * best.goodput:
        advice.append(_withheld_advice(conditions.costs, withheld))
    return Tuning(
        name=gauge.script.load.name,
        workers=best.layout.workers,
        wanted_rate=wanted_rate,
        attainment=gauge.attainment,
        targets=conditions.targets,
        split=best is split,
        best_split=split,
        exact_split=exact,
        colocated=colocated,
        advice=" ".join(filter(None, advice)),
        bottleneck=_bottleneck(gauge, best),
        heat_map=_heat_map(search),
        values=helm_values(conditions, best.layout),
        notes=[*notes, *_cautions(gauge, best, split)],
        costs=conditions.costs,
    )


def helm_values(conditions: Conditions, layout: Layout) -> dict[str, Any]:
    """Returns the chart's values that deploy this layout."""
    settings = settings_for(conditions, layout)
    pools: dict[str, Any] = {role: {"replicas": count} for role, count in layout.counts.items()}
    for role, ranks in settings.ranks.items():
        if ranks > 1:
            pools[role]["tensorParallel"] = ranks
    values = settings.model_dump(mode="json", exclude_unset=True, exclude=_NOT_IN_VALUES)
    # The chart makes a profile of its own, which lacks what `calibrate --max-kl` added to this one.
    chart_recipes = {*CALIBRATED_NAMES, *PRESET_NAMES, *settings.custom_recipes}
    for name in sorted({layout.recipe, *(settings.recipes or ())} - chart_recipes):
        recipe = conditions.costs.recipes[name]
        changes = {k: v for k, v in asdict(recipe).items() if v != getattr(EXACT, k)}
        values.setdefault("custom_recipes", {})[name] = changes
    return {"version": VALUES_VERSION, "model": settings.model, **pools, "settings": values}


def _candidate(layout: Layout, reading: CapacityReading) -> Candidate:
    return Candidate(
        **vars(layout),
        goodput=reading.goodput,
        rate=reading.rate if reading.sustained else 0.0,
        attainment=reading.attainment,
        ttft_p90_s=reading.ttft_p90_s,
        tbt_p90_s=reading.tbt_p90_s,
        pools=reading.pools,
    )


def _main_advice(
    best: Candidate, split: Candidate | None, colocated: Candidate, rate: float | None
) -> str:
    if not best.goodput:
        return "No layout meets the targets, at any rate. Loosen them, or lower --attainment."
    fewest = (
        f"The fewest workers for {rate:g} requests a second: {best.layout.workers}. "
        if rate
        else ""
    )
    if best is colocated:
        against = f", against {format_rate(split.goodput)} for the best split" if split else ""
        return (
            f"{fewest}Do not split: with {best.layout}, goodput is {format_rate(best.goodput)} "
            f"requests a second{against}."
        )
    against = f", against {format_rate(colocated.goodput)} colocated" * (best.recipe == "exact")
    return (
        f"{fewest}Split: with {best.layout}, goodput is {format_rate(best.goodput)} requests a "
        f"second{against}."
    )


def _exact_comparison(exact: Candidate | None, colocated: Candidate) -> str:
    """Says how much of a gain is the split's own, since colocated workers run only `exact`."""
    if exact is None:
        return (
            f"Colocated workers give {format_rate(colocated.goodput)}, but they run exact; to "
            "compare like with like, add exact to --recipes."
        )
    both = (
        f"under exact, the best split gives {format_rate(exact.goodput)}, against "
        f"{format_rate(colocated.goodput)} colocated."
    )
    if exact.goodput > PRECISION * colocated.goodput:
        return f"Splitting pays by itself: {both}"
    return f"Splitting alone does not pay: {both} The gain is the recipe's, which needs a split."


def _quality_advice(costs: Costs, recipe: str) -> str:
    quality = costs.quality.get(recipe)
    return (
        f"The recipe {quality}. To rule it out, list the others with --recipes." if quality else ""
    )


def _withheld_advice(costs: Costs, withheld: Candidate) -> str:
    loss = f", and {quality}" if (quality := costs.quality.get(withheld.recipe)) else ""
    return (
        f"With {withheld.layout}, goodput would be {format_rate(withheld.goodput)}, but that "
        f"recipe is not the default{loss}. To allow it, list it in --recipes."
    )


def _bottleneck(gauge: CapacityGauge, best: Candidate) -> Verdict:
    """Overloads the layout until something is at its limit, and returns that verdict."""
    if not best.goodput:
        return Verdict("none", "Even an idle service misses the targets.")
    for rate in (best.rate * _OVERLOAD**power for power in (1, 2, 4)):
        if (verdict := gauge.read(best.layout, rate).verdict).limit != "none":
            break
    return Verdict(verdict.limit, f"At {format_rate(rate)} requests a second: {verdict.advice}")


def _heat_map(search: LayoutSearch) -> list[Cell]:
    cells: dict[tuple[int, str], Cell] = {}
    simulated = {layout: reading.goodput for layout, reading in search.readings.items()}
    for goodputs in (search.estimates, simulated):
        for layout in sorted(goodputs, key=goodputs.__getitem__):
            cells[layout.prefill, layout.recipe] = Cell(
                layout.prefill,
                layout.decode,
                layout.recipe,
                goodputs[layout],
                goodputs is simulated,
            )
    return [cells[key] for key in sorted(cells)]


def _cautions(gauge: CapacityGauge, best: Candidate, split: Candidate | None) -> list[str]:
    requests, cautions = gauge.script.requests, []
    tokens_per_s = best.rate * sum(request.output_tokens for request in requests) / len(requests)
    if tokens_per_s > _GATEWAY_TOKENS_PER_S:
        cautions.append(
            f"this is {tokens_per_s:,.0f} output tokens a second, and one gateway relays about "
            f"{_GATEWAY_TOKENS_PER_S:,}; the simulator leaves the gateway out"
        )
    if split and not split.pools.prefill_busy:
        cause = (
            "the link is too slow for this model; --handoff always would use it regardless"
            if gauge.conditions.shortest_handoff() is None
            else "they are too short"
        )
        cautions.append(
            f"a split's prefill workers would be idle: no prompt is handed off, as {cause}"
        )
    costs = gauge.conditions.costs
    recipe = costs.recipes[split.recipe] if split else EXACT
    if split and recipe.decode_repair and split.recipe not in costs.repaired_rows:
        cautions.append(
            f"these costs do not say how often {split.recipe} repairs while decoding, so the "
            "simulator leaves that out and flatters it; confirm with a load test"
        )
    if costs.is_recurrent:
        cautions.append(
            "the simulator leaves out recurrent state: the time to hand it off, and that a "
            "colocated worker cannot reuse a prefix; confirm with a load test"
        )
    if best.layout.workers > LARGEST_CELL:
        cautions.append(f"layouts were simulated at about {LARGEST_CELL} workers, and scaled up")
    return cautions
