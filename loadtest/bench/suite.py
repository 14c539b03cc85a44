"""Runs `shoal bench`: starts the services, and gathers the chosen measurements."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shoal import __version__, admin
from shoal.loadtest.bench import caching, disk, isolation, scheduling
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.first_token import FirstToken, measure_first_token
from shoal.loadtest.bench.footprint import Footprint, measure_footprint
from shoal.loadtest.bench.recall import Recall, measure_recall
from shoal.loadtest.bench.soak import soak
from shoal.loadtest.bench.speed import (
    answering,
    bandwidth,
    decoding,
    goodput,
    growth,
    kernels,
    lengths,
    overhead,
)
from shoal.loadtest.bench.speed.contenders import Contender, contest, paused
from shoal.loadtest.bench.speed.sizes import CONTESTS, SpeedSizes
from shoal.loadtest.bench.studies import accuracy, planning, relaying, scale
from shoal.loadtest.service import running_service, threads_alone
from shoal.services.engine.hardware.cpu import processor_name
from shoal.services.evaluation.needles import make_needle
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage

FORMAT_VERSION = 1
NO_HANDOFF = "exact, no handoff"
_ON_ONE_SERVICE = {"ttft", "recall", "footprint"}

Parts = Mapping[str, Callable[[], Figures]]


@dataclass(frozen=True)
class BenchPlan:
    """Names the parts to run, and gives their sizes."""

    parts: Collection[str]
    rounds: int
    questions: int
    question_tokens: int
    soak_s: int
    load_s: int
    seeds: range
    sizes: SpeedSizes
    peers: Sequence[Contender]


@dataclass
class BenchResults:
    """Holds everything that was measured, in the form that `--json` writes."""

    setup: dict[str, Any]
    first_token: dict[str, FirstToken] = field(default_factory=dict)
    recall: dict[str, Recall] = field(default_factory=dict)
    footprint: Footprint | None = None
    parts: dict[str, Figures] = field(default_factory=dict)  # all the others
    format_version: int = FORMAT_VERSION


Save = Callable[[BenchResults], None]


def run_suite(
    bench: BenchContext | None, plan: BenchPlan, stage: Stage, save: Save
) -> BenchResults:
    """Runs the chosen parts, and saves after each.

    Without a context, only those that need no model are run.
    """
    results = BenchResults(
        {"shoal": __version__, "torch": torch.__version__, "processor": processor_name()}
    )
    with paused([process for peer in plan.peers for process in peer.processes]):
        _run_all(bench, plan, stage, results, save)
    return results


def _run_all(
    bench: BenchContext | None, plan: BenchPlan, stage: Stage, results: BenchResults, save: Save
) -> None:
    parts: dict[str, Callable[[], Figures]] = {
        "scheduler": partial(scheduling.placing, plan.rounds, stage),
        "simulation": partial(scheduling.faults, plan.seeds, stage),
    }
    if bench is not None:
        results.setup |= {
            "model": bench.settings.model,
            "tokens": bench.tokens,
            "rounds": bench.rounds,
        }
        if _ON_ONE_SERVICE & set(plan.parts):
            _run_on_one_service(bench, plan, results)
            save(results)
        if set(CONTESTS) & set(plan.parts):
            _run_against_peers(bench, plan, results, save)
        parts |= {
            "bandwidth": partial(bandwidth.bandwidth, bench),
            "overhead": partial(overhead.overhead, bench),
            "growth": partial(growth.growth, bench, max(plan.sizes.lengths)),
            "kernels": partial(kernels.kernels, bench),
            "answers": partial(answering.answers, bench),
            "speculation": partial(answering.speculation, bench),
            "prefix": partial(caching.prefix, bench),
            "disk": partial(disk.after_restart, bench),
            "capacity": partial(caching.capacity, bench),
            "affinity": partial(caching.affinity, bench),
            "streams": partial(isolation.streams, bench),
            "link": partial(isolation.link, bench),
            "soak": partial(soak, bench, plan.soak_s),
            "simulator": partial(accuracy.against_real_workers, bench, plan.load_s),
            "stand-ins": partial(accuracy.against_stand_ins, bench, plan.load_s),
            "gateway": partial(relaying.gateway, bench, plan.load_s),
            "ratios": partial(planning.ratios, bench),
            "autoscaling": partial(planning.autoscaling, bench),
            "scaling": partial(scale.scaling, bench),
        }
    _run_each(parts, plan, results, save)


def _run_each(parts: Parts, plan: BenchPlan, results: BenchResults, save: Save) -> None:
    """Runs the chosen ones among these parts.

    One that fails leaves its problem in place of its figures, and the others still run.
    """
    for name, measure in parts.items():
        if name in plan.parts:
            try:
                results.parts[name] = measure()
            except ShoalError as error:
                results.parts[name] = Figures(f"{name} failed: {error}", {}, str(error))
            save(results)


def _run_against_peers(
    bench: BenchContext, plan: BenchPlan, results: BenchResults, save: Save
) -> None:
    with contest(bench, plan.peers) as entrants:
        results.setup |= _layout(bench, entrants.worker) | {
            "peers": [peer.name for peer in plan.peers]
        }
        parts = {
            "lengths": partial(lengths.first_token, bench, entrants, plan.sizes),
            "decode": partial(decoding.decode_rate, bench, entrants, plan.sizes.batches),
            "goodput": partial(goodput.goodput, bench, entrants, plan.sizes.traffic),
        }
        _run_each(parts, plan, results, save)


def _layout(bench: BenchContext, worker: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "prefill": bench.settings.prefill,
        "decode": bench.settings.decode,
        **{name: worker[name] for name in ("device", "dtype", "threads", "borrowed_threads")},
    }


def _run_on_one_service(bench: BenchContext, plan: BenchPlan, results: BenchResults) -> None:
    """Runs `ttft`, `handoff`, `recall` and `footprint`, which share a service."""
    settings, tokenizer, stage = bench.settings, bench.tokenizer, bench.stage
    with running_service(settings) as service:
        state = admin.status(service.http)
        worker = state["workers"][0]
        recipes = state["recipes"] if settings.prefill else ["exact"]
        results.setup |= _layout(bench, worker) | {"question_tokens": plan.question_tokens}
        if "ttft" in plan.parts:
            prompts = [
                make_needle(tokenizer, bench.tokens, seed, bench.prose).prompt(tokenizer)
                for seed in range(bench.rounds + 1)
            ]
            with ExitStack() as stack:
                contenders = {recipe: (service, recipe) for recipe in recipes}
                if "handoff" in plan.parts:
                    # Its one worker has the same threads, and prefills for itself.
                    alone = bench.changed(prefill=0, decode=1, threads=threads_alone(worker))
                    contenders[NO_HANDOFF] = stack.enter_context(running_service(alone)), "exact"
                with stage("Time to first token", len(prompts) * len(contenders)) as advance:
                    results.first_token = measure_first_token(contenders, prompts, advance)
        if "recall" in plan.parts:
            needles = [
                make_needle(tokenizer, plan.question_tokens, seed, bench.prose)
                for seed in range(plan.questions)
            ]
            concurrency = max(settings.prefill, 1)
            with stage("Buried facts", len(needles) * len(recipes)) as advance:
                results.recall = measure_recall(
                    service, recipes, needles, tokenizer, concurrency, advance
                )
        if "footprint" in plan.parts:
            with stage("Idling", 1) as advance:
                results.footprint = measure_footprint(service)
                advance(1)
