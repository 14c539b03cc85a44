"""Estimates how far Shoal scales, from simulated workers and a real gateway and scheduler."""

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
    """Adds up the real time that all its instances spend on placing requests."""

    spent_s = 0.0
    submitted = 0

    def submit(self, *arguments: Any) -> Any:
        _TimedScheduler.submitted += 1
        return self._time(super().submit, arguments)

    def decide(self, *arguments: Any) -> Any:
        return self._time(super().decide, arguments)

    def _time(self, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        started_s = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            _TimedScheduler.spent_s += time.perf_counter() - started_s


class _TimedSimulation(Simulation):
    scheduler_class = _TimedScheduler


def scaling(bench: BenchContext) -> Figures:
    """Simulates each size whole, at the rate for each worker that a small layout sustains."""
    gateway, scheduler = _gateway_and_scheduler_cpu(bench)
    settings = load_settings(None, {"model": "an 8B model", "chunk_tokens": 4096})
    recipes = {_RECIPE: usual_recipes(EIGHT_B)[_RECIPE]}
    costs = estimate_costs(settings, EIGHT_B, recipes, {}, "H100", LINK_GBIT_S)
    load = fitted(bench.traces[0], costs.context, skip=False)
    gauge, _ = gauge_for(costs, settings, load, 0.9)
    gauge.simulation_class = _TimedSimulation
    tokens, rows = fmean(request.output_tokens for request in load.requests), {}
    with bench.stage("Simulating", len(_SIZES)) as advance:
        for workers in _SIZES:
            if workers <= LARGEST_CELL:
                found = search.survey(gauge, workers, lambda work, items: list(map(work, items)))
                cell = found.best_split or found.colocated
            prefill = round(workers * cell.prefill / cell.workers)
            layout = Layout(prefill, workers - prefill, cell.recipe, cell.chunk_tokens)
            rate = found.readings[cell].rate * workers / cell.workers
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


def _gateway_and_scheduler_cpu(bench: BenchContext) -> list[tuple[float, float]]:
    """Returns the CPU seconds that each takes for a request and for a token, with a tiny model."""
    short_tokens, long_tokens = 2, 202
    with tempfile.TemporaryDirectory() as folder:
        tiny = tiny_model(Path(folder), bench.checkpoint)
        colocated = {"model": tiny.name, "prefill": 0, "threads": 1, "device": "cpu"}
        with running_service(load_settings(None, colocated)) as service:
            processes = (
                service.process,
                psutil.Process(admin.status(service.http)["scheduler"]["pid"]),
            )

            def cpu_s(tokens: int) -> list[float]:
                load = Load("", [PlannedCall(0, 32, tokens)] * _REQUESTS)
                trial = Trial(
                    TargetServer(service.grpc),
                    load,
                    ttft_target_s=1,
                    tbt_target_s=1,
                    concurrency=_STREAMS,
                )
                before = [sum(process.cpu_times()[:2]) for process in processes]
                asyncio.run(run_load(trial, lambda *_: None, asyncio.Event()))
                after = [sum(process.cpu_times()[:2]) for process in processes]
                return [(end - start) / _REQUESTS for start, end in zip(before, after, strict=True)]

            pairs = zip(cpu_s(short_tokens), cpu_s(long_tokens), strict=True)
    return [
        (short_s, (long_s - short_s) / (long_tokens - short_tokens)) for short_s, long_s in pairs
    ]
