"""Round costs, so that what the simulator should give can be worked out by hand."""

from dataclasses import replace

from shoal.loadtest.perf_sim.costs import Conditions, Costs
from shoal.loadtest.traffic.arrivals import arriving
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.services.capacity.model import LatencyTargets
from shoal.services.capacity.steps import StepCost
from shoal.services.config.settings import Settings
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import Link

COSTS = Costs(
    source="measured",
    model="m",
    hardware="paper",
    device="cpu",
    threads=1,
    date="2026-01-01",
    context=8192,
    layers=10,
    chunk_tokens=512,
    recipes={"exact": EXACT, "fast": Recipe(4, tail=32)},
    quality={"fast": "loses much"},
    steps={
        "decode": StepCost(fixed_s=0.02, stream_s=0.005),
        "mixed": StepCost(fixed_s=0.02, row_s=0.001, stream_s=0.005),
        "chunk full/all": StepCost(row_s=0.001),
        "chunk full/4": StepCost(row_s=0.0004),
        "finish full/4": StepCost(row_s=0.0006),
    },
    link=Link(1e12, 0),
    overhead_s=0,
    token_bytes=1000,
    seam_bytes=100,
    decode_tokens=100_000,
    working_tokens=16384,
    store_bytes=10**8,
)
TARGETS = LatencyTargets(ttft_s=6, tbt_s=0.1)


def conditions(settings=None, targets=TARGETS, **costs):
    return Conditions(replace(COSTS, **costs), Settings(model="m", **settings or {}), targets)


def steady(prompt_tokens, output_tokens, rate=1, count=300):
    load = Load("steady", [PlannedCall(0, prompt_tokens, output_tokens)] * count)
    return arriving(load, "poisson", rate, seed=1)
