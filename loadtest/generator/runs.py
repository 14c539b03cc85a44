"""Runs one load test from start to end, and defines the record that it leaves."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median
from typing import Any, Literal

from shoal.loadtest.generator.callers import Caller, CallOptions, open_caller
from shoal.loadtest.generator.generator import LoadGenerator
from shoal.loadtest.generator.outcomes import Outcome, Spread, Summary, summarise
from shoal.loadtest.generator.servers import TargetServer
from shoal.loadtest.generator.targets import default_targets
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.loadtest.units import seconds
from shoal.services.capacity.model import LatencyTargets
from shoal.services.capacity.usage import PoolUse, Usage
from shoal.services.capacity.verdict import Verdict, diagnose, links_unused
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.waiting import cancel_all, wait_at_most

_PROBE_TOKENS = 16
_PROBES, _PROBES_ENOUGH_S = 3, 5
_LAG_S, _LAG_SHARE = 0.02, 0.05  # of the median time to first token
_PROGRESS_S = 0.5
_HEARTBEAT_S = 0.2  # after which workers have told of their last steps
_MOST_TENANTS = 20


@dataclass(frozen=True)
class SweepStep:
    """Holds the result of one load test of a sweep."""

    rate: float
    passed: bool
    is_queue_growing: bool
    summary: Summary


@dataclass(frozen=True)
class Sweep:
    """Holds the result of a search for the highest rate within the targets."""

    attainment: float  # that a step needs to pass
    highest_rate: float | None  # that passed
    steps: list[SweepStep]


@dataclass(frozen=True, kw_only=True)
class LoadRun:
    """Holds the record that `shoal loadtest --json` writes."""

    format_version: Literal[1] = 1
    kind: Literal["loadtest"] = "loadtest"
    name: str
    started: str
    server: str
    model: str
    offered_rate: float | None
    concurrency: int | None
    interrupted: bool
    targets: LatencyTargets
    summary: Summary
    gaps_s: Spread | None  # between any two tokens
    pools: PoolUse | None
    verdict: Verdict | None
    tenants: dict[str, Summary]
    turns: dict[int, Summary] = field(default_factory=dict)  # of conversations, by their numbers
    notes: list[str]
    warnings: list[str]
    sweep: Sweep | None = None  # of which this run is the best step
    requests: list[Outcome]


@dataclass(frozen=True)
class Trial:
    """Describes a load test that is yet to be run."""

    server: TargetServer
    load: Load
    options: CallOptions = field(default_factory=CallOptions)
    ttft_target_s: float | None = None
    tbt_target_s: float | None = None
    concurrency: int | None = None
    until_s: float | None = None
    timeout_s: float = 600


Progress = Callable[[Sequence[Outcome], LatencyTargets], None]


async def run_load(trial: Trial, progress: Progress, stop: asyncio.Event) -> LoadRun | None:
    """Runs a load test.

    `stop` ends it early with what it has, which is None if it had yet to begin.
    """
    server, load = trial.server, trial.load
    async with open_caller(server.address, trial.options) as caller:
        preparing = asyncio.create_task(_prepare(trial, caller))
        if not await _wait_for(preparing, stop, lambda: None):
            return None
        targets, notes = preparing.result()
        generator = LoadGenerator(caller, trial.timeout_s)
        before, started = await asyncio.to_thread(server.status), datetime.now(UTC)
        sending = asyncio.create_task(
            generator.run(load.requests, trial.concurrency, trial.until_s)
        )
        is_complete = await _wait_for(sending, stop, lambda: progress(generator.outcomes, targets))
        await wait_at_most(stop, _HEARTBEAT_S)
        after = await asyncio.to_thread(server.status)
    outcomes = generator.outcomes
    summary = summarise(outcomes, targets)
    pools, verdict = _diagnose(before, after, outcomes, targets)
    return LoadRun(
        name=load.name,
        started=started.isoformat(timespec="seconds"),
        server=server.address,
        model=server.model,
        offered_rate=None if trial.concurrency else load.rate,
        concurrency=trial.concurrency,
        interrupted=not is_complete,
        targets=targets,
        summary=summary,
        gaps_s=generator.gaps.spread(),
        pools=pools,
        verdict=verdict,
        tenants=_by_tenant(outcomes, targets, summary.duration_s),
        turns=_by_turn(outcomes, targets, summary.duration_s),
        notes=[*load.notes, *notes],
        warnings=_warnings(outcomes, summary, generator.short_answers),
        requests=outcomes,
    )


async def _wait_for(work: asyncio.Task[Any], stop: asyncio.Event, tick: Callable[[], None]) -> bool:
    """Waits for `work` or `stop`, and returns whether the work ended by itself."""
    stopping = asyncio.create_task(stop.wait())
    try:
        while not work.done() and not stop.is_set():
            await asyncio.wait([work, stopping], timeout=_PROGRESS_S, return_when="FIRST_COMPLETED")
            tick()
        if ended := work.done():
            work.result()
        return ended
    finally:
        await cancel_all([work, stopping])


async def _prepare(trial: Trial, caller: Caller) -> tuple[LatencyTargets, list[str]]:
    """Checks that the server takes our requests, and returns the targets with notes on them.

    Targets that were not given come from the latencies of lone requests.
    """
    tenant = trial.load.requests[0].tenant

    async def send_alone(prompt_tokens: int, output_tokens: int) -> Outcome:
        generator = LoadGenerator(caller, trial.timeout_s)
        await generator.run([PlannedCall(0, prompt_tokens, output_tokens, tenant)], concurrency=1)
        if (outcome := generator.outcomes[0]).status != "ok":
            hint = "; try --allow-eos" if "ignore_eos" in outcome.error else ""
            raise ShoalError(f"a first request did not succeed: {outcome.error}{hint}")
        return outcome

    await send_alone(1, 1)
    if trial.ttft_target_s and trial.tbt_target_s:
        return LatencyTargets(trial.ttft_target_s, trial.tbt_target_s), []
    long = trial.load.long_request()
    probes: list[Outcome] = []
    while len(probes) < _PROBES and sum(outcome.total_s for outcome in probes) < _PROBES_ENOUGH_S:
        room = long.prompt_tokens + long.output_tokens - _PROBE_TOKENS
        probes.append(await send_alone(max(min(long.prompt_tokens, room), 1), _PROBE_TOKENS))
    ttft_s, tbt_s = (
        median(outcome.ttft_s or 0 for outcome in probes),
        median(outcome.tbt_s or 0 for outcome in probes),
    )
    if not (trial.tbt_target_s or tbt_s):
        raise ShoalError("the server sent its answer all at once; give --tbt-target-s")
    return default_targets(
        trial.ttft_target_s, trial.tbt_target_s, LatencyTargets(ttft_s, tbt_s), long
    )


def _diagnose(
    before: dict[str, Any] | None,
    after: dict[str, Any] | None,
    outcomes: Sequence[Outcome],
    targets: LatencyTargets,
) -> tuple[PoolUse | None, Verdict | None]:
    """Returns the pools' use and the bottleneck, from the service's status before and after.

    A scheduler that restarted has lost its totals, so then there is neither.
    """
    if not (before and after and before["scheduler"]["pid"] == after["scheduler"]["pid"]):
        return None, None
    usage = Usage(**after["usage"]).since(Usage(**before["usage"]))
    symptoms = [outcome.symptoms(targets) for outcome in outcomes]
    return usage.pools(), diagnose(usage, symptoms, links_unused(after["links"]))


def _by_tenant(
    outcomes: Sequence[Outcome], targets: LatencyTargets, span_s: float
) -> dict[str, Summary]:
    """Summarises each of the busiest tenants, if there are several."""
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.tenant].append(outcome)
    busiest = sorted(groups, key=lambda name: (-len(groups[name]), name))[:_MOST_TENANTS]
    return {name: summarise(groups[name], targets, span_s) for name in busiest if len(groups) > 1}


def _by_turn(
    outcomes: Sequence[Outcome], targets: LatencyTargets, span_s: float
) -> dict[int, Summary]:
    numbers = sorted({outcome.turn for outcome in outcomes if outcome.turn})
    return {
        number: summarise([one for one in outcomes if one.turn == number], targets, span_s)
        for number in numbers
    }


def _warnings(outcomes: Sequence[Outcome], summary: Summary, short_answers: int) -> list[str]:
    warnings = []
    allowed_s = max(_LAG_S, _LAG_SHARE * summary.ttft_s.p50 if summary.ttft_s else 0)
    lags_s = [outcome.lag_s for outcome in outcomes if outcome.lag_s > allowed_s]
    if len(lags_s) > len(outcomes) / 100:
        warnings.append(
            f"the generator fell behind: it sent {len(lags_s):,} requests late, by up to "
            f"{seconds(max(lags_s))}, which counts in their latency; give it a core of its own"
        )
    if short_answers:
        warnings.append(
            f"{short_answers:,} answers ended early, so the load was lighter than planned"
        )
    return warnings
