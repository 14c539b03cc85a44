"""What `shoal tune` found, as its JSON has it, and the advice that follows."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from shoal.loadtest.perf_sim.costs import Conditions, Costs, Layout
from shoal.loadtest.tuning.capacity import LARGEST_CELL, PRECISION, CapacityGauge, CapacityReading
from shoal.loadtest.tuning.comparison import Confirmation, settings_for
from shoal.loadtest.tuning.search import LayoutSearch
from shoal.loadtest.units import rate as shown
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
    prefill: int
    decode: int
    recipe: str
    goodput: float
    simulated: bool  # or else only estimated


@dataclass(frozen=True, kw_only=True)
class Tuning:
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
    gauge: CapacityGauge, survey: LayoutSearch, wanted_rate: float | None, notes: list[str]
) -> Tuning:
    """A split must be clearly better, since a colocated service is exact and simpler."""
    conditions, readings = gauge.conditions, survey.readings
    colocated = _candidate(survey.colocated, readings[survey.colocated])
    split, exact, withheld = (
        _candidate(layout, readings[layout]) if layout else None
        for layout in (survey.best_split, survey.exact_split, survey.withheld)
    )
    best = colocated
    if split and split.rate >= (wanted_rate or 0):
        needed = colocated.rate < (wanted_rate or 0)
        best = split if needed or split.goodput > PRECISION * colocated.goodput else colocated
    advice = [_advice(best, split, colocated, wanted_rate)]
    if best is split and best.recipe != "exact":
        advice += [_like_for_like(exact, colocated), _loss(conditions.costs, best.recipe)]
    if withheld and withheld.goodput > PRECISION * best.goodput:
        advice.append(_on_request(conditions.costs, withheld))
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
        heat_map=_heat_map(survey),
        values=helm_values(conditions, best.layout),
        notes=[*notes, *_cautions(gauge, best, split)],
        costs=conditions.costs,
    )


def helm_values(conditions: Conditions, layout: Layout) -> dict[str, Any]:
    settings = settings_for(conditions, layout)
    pools: dict[str, Any] = {role: {"replicas": count} for role, count in layout.counts.items()}
    for role, ranks in settings.ranks.items():
        if ranks > 1:
            pools[role]["tensorParallel"] = ranks
    own = settings.model_dump(mode="json", exclude_unset=True, exclude=_NOT_IN_VALUES)
    # The chart makes a profile of its own, which lacks what `calibrate --max-kl` added to this one.
    known = {*CALIBRATED_NAMES, *PRESET_NAMES, *settings.custom_recipes}
    for name in sorted({layout.recipe, *(settings.recipes or ())} - known):
        recipe = conditions.costs.recipes[name]
        changes = {k: v for k, v in asdict(recipe).items() if v != getattr(EXACT, k)}
        own.setdefault("custom_recipes", {})[name] = changes
    return {"version": VALUES_VERSION, "model": settings.model, **pools, "settings": own}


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


def _advice(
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
        against = f", against {shown(split.goodput)} for the best split" if split else ""
        return (
            f"{fewest}Do not split: with {best.layout}, goodput is {shown(best.goodput)} "
            f"requests a second{against}."
        )
    against = f", against {shown(colocated.goodput)} colocated" * (best.recipe == "exact")
    return (
        f"{fewest}Split: with {best.layout}, goodput is {shown(best.goodput)} requests a "
        f"second{against}."
    )


def _like_for_like(exact: Candidate | None, colocated: Candidate) -> str:
    """Says how much of a gain is the split's own, since colocated workers run only `exact`."""
    if exact is None:
        return (
            f"Colocated workers give {shown(colocated.goodput)}, but they run exact; to compare "
            "like with like, add exact to --recipes."
        )
    both = (
        f"under exact, the best split gives {shown(exact.goodput)}, against "
        f"{shown(colocated.goodput)} colocated."
    )
    if exact.goodput > PRECISION * colocated.goodput:
        return f"Splitting pays by itself: {both}"
    return f"Splitting alone does not pay: {both} The gain is the recipe's, which needs a split."


def _loss(costs: Costs, recipe: str) -> str:
    quality = costs.quality.get(recipe)
    return (
        f"The recipe {quality}. To rule it out, list the others with --recipes." if quality else ""
    )


def _on_request(costs: Costs, withheld: Candidate) -> str:
    loss = f", and {quality}" if (quality := costs.quality.get(withheld.recipe)) else ""
    return (
        f"With {withheld.layout}, goodput would be {shown(withheld.goodput)}, but that recipe is "
        f"not the default{loss}. To allow it, list it in --recipes."
    )


def _bottleneck(gauge: CapacityGauge, best: Candidate) -> Verdict:
    if not best.goodput:
        return Verdict("none", "Even an idle service misses the targets.")
    for rate in (best.rate * _OVERLOAD**power for power in (1, 2, 4)):
        if (verdict := gauge.read(best.layout, rate).verdict).limit != "none":
            break
    return Verdict(verdict.limit, f"At {shown(rate)} requests a second: {verdict.advice}")


def _heat_map(survey: LayoutSearch) -> list[Cell]:
    """Each cell has its best chunk size."""
    cells: dict[tuple[int, str], Cell] = {}
    simulated = {layout: reading.goodput for layout, reading in survey.readings.items()}
    for goodputs in (survey.estimates, simulated):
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
    tokens_per_s = best.rate * sum(one.output_tokens for one in requests) / len(requests)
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
    if gauge.conditions.costs.is_recurrent:
        cautions.append(
            "the simulator leaves out recurrent state: the time to hand it off, and that a "
            "colocated worker cannot reuse a prefix; confirm with a load test"
        )
    if best.layout.workers > LARGEST_CELL:
        cautions.append(f"layouts were simulated at about {LARGEST_CELL} workers, and scaled up")
    return cautions
