"""Measures costs: starts one real worker of each kind, keeps both busy, and asks what they timed.

The prompts are the same for every trace, so no result is fitted to the traffic that it is used on.
"""

import asyncio
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import cycle
from statistics import median
from typing import Any

import torch

from shoal import admin
from shoal.loadtest.generator.callers import CallOptions, open_caller
from shoal.loadtest.generator.generator import LoadGenerator
from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.service import ChildService, running_service
from shoal.loadtest.traffic.planned import PlannedCall, piece_of
from shoal.loadtest.traffic.prompts import PromptWriter
from shoal.services.capacity.steps import StepCost
from shoal.services.config.plan import host_cache_bytes
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.cpu import processor_name
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage
from shoal.services.infra.waiting import cancel_all
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS
from shoal.services.scheduler.core.costs import Link

_LONGEST = {"cpu": 3072, "cuda": 32768}
_LENGTHS = 0.37, 0.12, 1.0, 0.21, 0.6  # shares of that; the first is asked for again
_BATCHES = {"cpu": (1, 3, 8, 16), "cuda": (1, 8, 32, 64)}
_ANSWER_TOKENS = 48
_SHORT_TOKENS = 12
_HOT_HITS = 3
_SETTLING_S = 120


def on_local_gpu(settings: Settings) -> bool:
    return settings.device != "cpu" and torch.cuda.is_available()


def own_threads(settings: Settings, workers: int) -> int | None:
    """On this machine's CPU, a rank's share of the cores. Given that, it borrows no others."""
    if settings.threads or settings.ray or on_local_gpu(settings):
        return settings.threads
    return max(len(os.sched_getaffinity(0)) // (workers * settings.most_ranks), 1)


def probe_settings(settings: Settings) -> Settings:
    fixed = {
        "prefill": 1,
        "decode": 1,
        "threads": own_threads(settings, workers=2),
        "handoff": "always",
        "short_prompt_tokens": 2 * _SHORT_TOKENS,
    }
    plain = {
        "autoscale": False,
        "max_workers": None,
        "deterministic": False,
        "deepen_after_hits": 2,
        "speculative_tokens": 0,  # the simulator makes one token in a step
    }
    return settings.model_copy(update={**fixed, **plain, "tbt_target_s": None, "redis": None})


def measure_costs(
    settings: Settings,
    spec: ModelSpec,
    recipes: Mapping[str, Recipe],
    quality: Mapping[str, str],
    stage: Stage,
) -> Costs:
    with running_service(probe_settings(settings), "trial service") as service:
        state = admin.status(service.http)
        prefill, decode = state["workers"]
        [link] = state["links"]
        if link["transport"] == "none":
            raise ShoalError(f"the workers {link['note']}")
        with stage("Measuring the workers", len(_LENGTHS) + 2) as advance:
            probe = _Probe(service, state, settings)
            asyncio.run(probe.run(recipes, advance))
        time.sleep(settings.heartbeat_timeout_s / 5)
        steps = admin.status(service.http)["step_costs"]
    number_bytes, size = getattr(torch, decode["dtype"]).itemsize, settings.block_size
    token_bytes, device = spec.token_width * number_bytes, decode["device"]
    host_bytes = host_cache_bytes(settings, device)
    working_tokens = prefill["total_blocks"] * size
    machine = processor_name() if (device, settings.ray) == ("cpu", None) else device
    workers = f"{decode['threads']}-thread workers"
    return Costs(
        source="measured",
        model=settings.model,
        hardware=f"{machine}, {decode['dtype']}, {workers}, {link['transport']}",
        device=device,
        threads=decode["threads"],
        date=date.today().isoformat(),
        context=state["context"],
        layers=spec.layers,
        chunk_tokens=settings.chunk_tokens or CHUNK_TOKENS[device],
        recipes=dict(recipes),
        quality=dict(quality),
        steps={kind: StepCost(**cost) for kind, cost in sorted(steps.items())},
        link=Link(link["bytes_per_s"], min(one.phases["handoff_s"] for one in probe.handed)),
        overhead_s=median(one.phases["queue_s"] + one.lag_s for one in probe.alone),
        token_bytes=token_bytes,
        seam_bytes=spec.hidden * number_bytes,
        decode_tokens=decode["total_blocks"] * size,
        working_tokens=working_tokens,
        store_bytes=int(prefill["cache_bytes"] - working_tokens * token_bytes + host_bytes),
        is_recurrent=spec.recurrence is not None,
    )


class _Probe:
    def __init__(self, service: ChildService, state: dict[str, Any], settings: Settings) -> None:
        device = state["workers"][0]["device"]
        self.alone: list[Outcome] = []
        self.handed: list[Outcome] = []
        self._service = service
        self._prompts = PromptWriter()
        self._timeout_s = settings.request_timeout_s
        self._answer = min(_ANSWER_TOKENS, state["context"] // 4)
        longest = min(_LONGEST[device], state["context"] - self._answer)
        self._lengths = [max(round(share * longest), 3 * _SHORT_TOKENS) for share in _LENGTHS]
        self._batches = [min(batch, settings.max_batch) for batch in _BATCHES[device]]

    async def run(self, recipes: Collection[str], advance: Callable[[int], None]) -> None:
        for _ in range(3):
            self.alone += await self._ask("", [PlannedCall(0, _SHORT_TOKENS, 2)])
        streaming = asyncio.create_task(self._stream())
        try:
            await self._prefill(recipes, advance)
        finally:
            await cancel_all([streaming])
        await asyncio.to_thread(self._remove_prefill_worker)
        await self._ask("", [PlannedCall(0, length, self._answer) for length in self._lengths[:4]])
        advance(1)

    async def _prefill(self, recipes: Collection[str], advance: Callable[[int], None]) -> None:
        """The recipes take turns, so that a change in the machine's speed favours none."""
        for length in self._lengths:
            for name in recipes:
                asked = self._ask(name, [self._request(name, length, self._answer // 4)])
                self.handed += await asked
            advance(1)
        hot = self._lengths[0]
        for name in recipes:
            for hit in range(_HOT_HITS):
                shared = hot - hit * hot // 4
                again = self._request(name, hot, 2)
                prompt_tokens = shared + 3 * _SHORT_TOKENS
                await self._ask(
                    name, [replace(again, prompt_tokens=prompt_tokens, piece_tokens=shared)]
                )
            await self._ask(
                name, [PlannedCall(0, _SHORT_TOKENS, self._answer // 4)]
            )  # as P deepens
        advance(1)

    def _request(self, recipe: str, length: int, answer: int) -> PlannedCall:
        return PlannedCall(0, length, answer, "", (piece_of(recipe, length),), length)

    async def _stream(self) -> None:
        with suppress(ShoalError):  # the prompts will fail too, and say why
            for batch in cycle(self._batches):
                await self._ask("", [PlannedCall(0, _SHORT_TOKENS, self._answer // 2)] * batch)

    async def _ask(self, recipe: str, requests: Sequence[PlannedCall]) -> list[Outcome]:
        async with open_caller(self._service.grpc, CallOptions(recipe=recipe)) as caller:
            generator = LoadGenerator(caller, self._timeout_s, self._prompts)
            await generator.run(requests)
        for outcome in generator.outcomes:
            if outcome.status != "ok":
                raise ShoalError(f"a request to measure the workers failed: {outcome.error}")
        return generator.outcomes

    def _remove_prefill_worker(self) -> None:
        admin.scale(self._service.http, {"prefill": 0})
        deadline_s = time.monotonic() + _SETTLING_S
        while not admin.is_settled(admin.status(self._service.http)):
            if time.monotonic() > deadline_s:
                raise ShoalError("the prefill worker did not stop")
            time.sleep(0.2)
