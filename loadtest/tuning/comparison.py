"""Sends one load to a real service and to the simulator, so that the two can be compared."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.loadtest.generator.outcomes import Outcome, Summary, summarise
from shoal.loadtest.generator.runs import Trial, run_load
from shoal.loadtest.generator.servers import TargetServer
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.loadtest.perf_sim.script import Script
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.traffic.planned import Load
from shoal.services.config.settings import Settings

_SCALING_SETTINGS = {
    "autoscale",
    "max_workers",
    "min_prefill",
    "min_decode",
    "max_prefill",
    "max_decode",
}


@dataclass(frozen=True)
class Confirmation:
    """The simulated and the real results of one load on one layout."""

    layout: Layout
    rate: float | None
    simulated: Summary
    real: Summary
    warnings: list[str]


def settings_for(conditions: Conditions, layout: Layout) -> Settings:
    """Returns the settings of a real service with this layout, which does not autoscale."""
    values = conditions.settings.model_dump(exclude_unset=True, exclude=_SCALING_SETTINGS)
    tuned: dict[str, Any] = {
        "prefill": layout.prefill,
        "decode": layout.decode,
        "recipe": layout.recipe,
        "chunk_tokens": layout.chunk_tokens,
        "ttft_target_s": conditions.targets.ttft_s,
        "tbt_target_s": conditions.targets.tbt_s,
    }
    if not layout.prefill:  # which runs every recipe as exact
        values.pop("recipes", None)
    return Settings(**values | tuned)


def simulate(conditions: Conditions, layout: Layout, load: Load) -> Summary:
    """Simulates a load test, from an empty service until the last request has ended."""
    script = Script(load, conditions.settings.block_size)
    simulation = Simulation(conditions, layout, script.block_size)
    simulation.play(script.once())
    simulation.finish()
    return summarise(simulation.outcomes, conditions.targets)


def confirm(
    conditions: Conditions, layout: Layout, load: Load, grpc: str, advance: Callable[[int], None]
) -> Confirmation:
    """Runs the load on both. The service at `grpc` must have `settings_for` this layout."""
    targets, reported = conditions.targets, 0

    def progress(outcomes: Sequence[Outcome], _: object) -> None:
        nonlocal reported
        ended = sum(outcome.status != "unfinished" for outcome in outcomes)
        advance(ended - reported)
        reported = ended

    timeout_s = conditions.settings.request_timeout_s
    trial = Trial(
        TargetServer(grpc),
        load,
        ttft_target_s=targets.ttft_s,
        tbt_target_s=targets.tbt_s,
        timeout_s=timeout_s,
    )
    run = asyncio.run(run_load(trial, progress, asyncio.Event()))
    assert run is not None  # nothing sets the event
    simulated = simulate(conditions, layout, load)
    return Confirmation(layout, load.rate, simulated, run.summary, run.warnings)
