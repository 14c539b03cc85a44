"""One run of `shoal bench`: starts the services, and gathers the chosen measurements."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shoal import __version__, admin
from shoal.loadtest.bench import caching, isolation, scheduling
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
class Workload:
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
class Results:
    setup: dict[str, Any]
    first_token: dict[str, FirstToken] = field(default_factory=dict)
    recall: dict[str, Recall] = field(default_factory=dict)
    footprint: Footprint | None = None
    parts: dict[str, Figures] = field(default_factory=dict)  # all the others
    format_version: int = FORMAT_VERSION


Save = Callable[[Results], None]


def run_suite(rig: BenchContext | None, work: Workload, stage: Stage, save: Save) -> Results:
    """Without a rig, only the parts that need no model are run. Saves after each part."""
    results = Results(
        {"shoal": __version__, "torch": torch.__version__, "processor": processor_name()}
    )
    with paused([process for peer in work.peers for process in peer.processes]):
        _run_all(rig, work, stage, results, save)
    return results


def _run_all(
    rig: BenchContext | None, work: Workload, stage: Stage, results: Results, save: Save
) -> None:
    parts: dict[str, Callable[[], Figures]] = {
        "scheduler": partial(scheduling.placing, work.rounds, stage),
        "simulation": partial(scheduling.faults, work.seeds, stage),
    }
    if rig is not None:
        results.setup |= {"model": rig.settings.model, "tokens": rig.tokens, "rounds": rig.rounds}
        if _ON_ONE_SERVICE & set(work.parts):
            _run_on_one_service(rig, work, results)
            save(results)
        if set(CONTESTS) & set(work.parts):
            _run_against_peers(rig, work, results, save)
        parts |= {
            "bandwidth": partial(bandwidth.bandwidth, rig),
            "overhead": partial(overhead.overhead, rig),
            "growth": partial(growth.growth, rig, max(work.sizes.lengths)),
            "kernels": partial(kernels.kernels, rig),
            "answers": partial(answering.answers, rig),
            "speculation": partial(answering.speculation, rig),
            "prefix": partial(caching.prefix, rig),
            "capacity": partial(caching.capacity, rig),
            "affinity": partial(caching.affinity, rig),
            "streams": partial(isolation.streams, rig),
            "link": partial(isolation.link, rig),
            "soak": partial(soak, rig, work.soak_s),
            "simulator": partial(accuracy.against_real_workers, rig, work.load_s),
            "stand-ins": partial(accuracy.against_stand_ins, rig, work.load_s),
            "gateway": partial(relaying.gateway, rig, work.load_s),
            "ratios": partial(planning.ratios, rig),
            "autoscaling": partial(planning.autoscaling, rig),
            "scaling": partial(scale.scaling, rig),
        }
    _run_each(parts, work, results, save)


def _run_each(parts: Parts, work: Workload, results: Results, save: Save) -> None:
    """A part that fails leaves its problem in place of its figures, and the others still run."""
    for name, measure in parts.items():
        if name in work.parts:
            try:
                results.parts[name] = measure()
            except ShoalError as error:
                results.parts[name] = Figures(f"{name} failed: {error}", {}, str(error))
            save(results)


def _run_against_peers(rig: BenchContext, work: Workload, results: Results, save: Save) -> None:
    with contest(rig, work.peers) as entrants:
        results.setup |= _layout(rig, entrants.worker) | {
            "peers": [peer.name for peer in work.peers]
        }
        parts = {
            "lengths": partial(lengths.first_token, rig, entrants, work.sizes),
            "decode": partial(decoding.decode_rate, rig, entrants, work.sizes.batches),
            "goodput": partial(goodput.goodput, rig, entrants, work.sizes.traffic),
        }
        _run_each(parts, work, results, save)


def _layout(rig: BenchContext, worker: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "prefill": rig.settings.prefill,
        "decode": rig.settings.decode,
        **{name: worker[name] for name in ("device", "dtype", "threads", "borrowed_threads")},
    }


def _run_on_one_service(rig: BenchContext, work: Workload, results: Results) -> None:
    settings, tokenizer, stage = rig.settings, rig.tokenizer, rig.stage
    with running_service(settings) as service:
        state = admin.status(service.http)
        worker = state["workers"][0]
        recipes = state["recipes"] if settings.prefill else ["exact"]
        results.setup |= _layout(rig, worker) | {"question_tokens": work.question_tokens}
        if "ttft" in work.parts:
            prompts = [
                make_needle(tokenizer, rig.tokens, seed, rig.prose).prompt(tokenizer)
                for seed in range(rig.rounds + 1)
            ]
            with ExitStack() as stack:
                contenders = {recipe: (service, recipe) for recipe in recipes}
                if "handoff" in work.parts:
                    # Its one worker has the same threads, and prefills for itself.
                    alone = rig.changed(prefill=0, decode=1, threads=threads_alone(worker))
                    contenders[NO_HANDOFF] = stack.enter_context(running_service(alone)), "exact"
                with stage("Time to first token", len(prompts) * len(contenders)) as advance:
                    results.first_token = measure_first_token(contenders, prompts, advance)
        if "recall" in work.parts:
            needles = [
                make_needle(tokenizer, work.question_tokens, seed, rig.prose)
                for seed in range(work.questions)
            ]
            at_once = max(settings.prefill, 1)
            with stage("Buried facts", len(needles) * len(recipes)) as advance:
                results.recall = measure_recall(
                    service, recipes, needles, tokenizer, at_once, advance
                )
        if "footprint" in work.parts:
            with stage("Idling", 1) as advance:
                results.footprint = measure_footprint(service)
                advance(1)
