"""How far Shoal scales: workers in simulation, beside what its single processes really cost."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from shoal import admin
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.studies.stand_ins import tiny_model
from shoal.loadtest.generator.runs import Trial, run_load
from shoal.loadtest.generator.servers import TargetServer
from shoal.loadtest.perf_sim.costs import Layout
from shoal.loadtest.perf_sim.simulation import Simulation
from shoal.loadtest.service import running_service
from shoal.loadtest.traffic.lengths import fitted
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.loadtest.tuning import search
from shoal.loadtest.tuning.capacity import LARGEST_CELL, gauge_for
from shoal.loadtest.tuning.datasheets import LINK_GBIT_S
from shoal.loadtest.tuning.estimating import estimate_costs, usual_recipes
from shoal.services.config.loading import load_settings
from shoal.services.engine.spec import ModelSpec
from shoal.services.scheduler.core.scheduler import Scheduler

EIGHT_B = ModelSpec(32, 4096, 14336, 32, 8, 128, 128256, 131072, 1e-5, 5e5, None, False)
"""The shape of Llama 3.1 8B."""

_SIZES = 8, 64, 256, 1000
_RECIPE = "balanced"
_STREAMS, _REQUESTS = 32, 256


class _TimedScheduler(Scheduler):
    spent_s = 0.0
    submitted = 0

    def submit(self, *given: Any) -> Any:
        _TimedScheduler.submitted += 1
        return self._timed(super().submit, given)

    def decide(self, *given: Any) -> Any:
        return self._timed(super().decide, given)

    def _timed(self, call: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        started_s = time.perf_counter()
        try:
            return call(*given)
        finally:
            _TimedScheduler.spent_s += time.perf_counter() - started_s


class _TimedSimulation(Simulation):
    scheduler_class = _TimedScheduler


def scaling(rig: BenchContext) -> Figures:
    """Each size runs whole, at the rate found for a small cell of its ratio."""
    gateway, scheduler = _cpu_of_single_processes(rig)
    settings = load_settings(None, {"model": "an 8B model", "chunk_tokens": 4096})
    recipes = {_RECIPE: usual_recipes(EIGHT_B)[_RECIPE]}
    costs = estimate_costs(settings, EIGHT_B, recipes, {}, "H100", LINK_GBIT_S)
    load = fitted(rig.traces[0], costs.context, skip=False)
    gauge, _ = gauge_for(costs, settings, load, 0.9)
    gauge.simulation_class = _TimedSimulation
    tokens, rows = fmean(request.output_tokens for request in load.requests), {}
    with rig.stage("Simulating", len(_SIZES)) as advance:
        for workers in _SIZES:
            if workers <= LARGEST_CELL:
                survey = search.survey(gauge, workers, lambda work, items: list(map(work, items)))
                cell = survey.best_split or survey.colocated
            prefill = round(workers * cell.prefill / cell.workers)
            layout = Layout(prefill, workers - prefill, cell.recipe, cell.chunk_tokens)
            rate = survey.readings[cell].rate * workers / cell.workers
            _TimedScheduler.spent_s, _TimedScheduler.submitted = 0.0, 0
            reading = gauge.read(layout, rate, largest_cell=workers)
            placing_s = _TimedScheduler.spent_s / _TimedScheduler.submitted
            rows[f"{layout.prefill}:{layout.decode}"] = {
                "requests/s": rate,
                "for each GPU": rate / workers,
                "met both": reading.attainment,
                "tokens/s": rate * tokens,
                "gateway cores": rate * (gateway[0] + tokens * gateway[1]),
                "placing, ms": 1000 * placing_s,
                "scheduler cores": rate * (placing_s + scheduler[0] + tokens * scheduler[1]),
            }
            advance(1)
    measured = "; ".join(
        f"the {name} took {1000 * request_s:.2f} ms a request and {1000 * token_s:.3f} ms a token"
        for name, (request_s, token_s) in {"gateway": gateway, "scheduler": scheduler}.items()
    )
    return Figures(
        f"{load.name} on H100s with an 8B model, an estimate. Measured here: {measured}", rows
    )


def _cpu_of_single_processes(rig: BenchContext) -> list[tuple[float, float]]:
    """Of a real gateway and scheduler, before a tiny model: seconds a request, and a token."""
    few, many = 2, 202
    with tempfile.TemporaryDirectory() as folder:
        tiny = tiny_model(Path(folder), rig.checkpoint)
        colocated = {"model": tiny.name, "prefill": 0, "threads": 1, "device": "cpu"}
        with running_service(load_settings(None, colocated)) as real:
            processes = real.process, psutil.Process(admin.status(real.http)["scheduler"]["pid"])

            def cpu_s(tokens: int) -> list[float]:
                load = Load("", [PlannedCall(0, 32, tokens)] * _REQUESTS)
                trial = Trial(
                    TargetServer(real.grpc),
                    load,
                    ttft_target_s=1,
                    tbt_target_s=1,
                    concurrency=_STREAMS,
                )
                before = [sum(process.cpu_times()[:2]) for process in processes]
                asyncio.run(run_load(trial, lambda *_: None, asyncio.Event()))
                after = [sum(process.cpu_times()[:2]) for process in processes]
                return [(end - start) / _REQUESTS for start, end in zip(before, after, strict=True)]

            pairs = zip(cpu_s(few), cpu_s(many), strict=True)
    return [(short_s, (long_s - short_s) / (many - few)) for short_s, long_s in pairs]
