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
from shoal.loadtest.service import ChildService, cold_request, running_service
from shoal.loadtest.traffic.planned import PlannedCall, piece_of
from shoal.loadtest.traffic.prompts import PromptWriter
from shoal.services.capacity.steps import StepCost
from shoal.services.config.plan import host_cache_bytes
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.cpu import processor_name
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.everyday import KINDS, everyday_document
from shoal.services.evaluation.questions import ANSWER_TOKENS
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage
from shoal.services.infra.waiting import cancel_all
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS
from shoal.services.scheduler.core.costs import Link

_LONGEST_PROMPT = {"cpu": 3072, "cuda": 32768}
_USED_CONTEXT = 0.9  # prompts are counted in words, and a few words take more than one token
_LENGTH_SHARES = 0.37, 0.12, 1.0, 0.21, 0.6  # of the longest; the first is also repeated
_BATCHES = {"cpu": (1, 3, 8, 16), "cuda": (1, 8, 32, 64)}
_ANSWER_TOKENS = 48
_SHORT_TOKENS = 12
_HOT_HITS = 3
_SCALING_TIMEOUT_S = 120


def on_local_gpu(settings: Settings) -> bool:
    return settings.device != "cpu" and torch.cuda.is_available()


def own_threads(settings: Settings, workers: int) -> int | None:
    """Returns a rank's share of this machine's cores. Given that, it borrows no others."""
    if settings.threads or settings.ray or on_local_gpu(settings):
        return settings.threads
    return max(len(os.sched_getaffinity(0)) // (workers * settings.most_ranks), 1)


def probe_settings(settings: Settings) -> Settings:
    """Returns the settings of the service that is measured."""
    fixed = {
        "prefill": 1,
        "decode": 1,
        "threads": own_threads(settings, workers=2),
        "handoff": "always",
        "short_prompt_tokens": 2 * _SHORT_TOKENS,
    }
    simplified = {
        "autoscale": False,
        "max_workers": None,
        "deterministic": False,
        "deepen_after_hits": 2,
        "speculative_tokens": 0,  # forced answers run into loops, which would flatter drafts
    }
    return settings.model_copy(update={**fixed, **simplified, "tbt_target_s": None, "redis": None})


def measure_costs(
    settings: Settings,
    checkpoint: Checkpoint,
    recipes: Mapping[str, Recipe],
    quality: Mapping[str, str],
    stage: Stage,
) -> Costs:
    """Starts a service of one worker of each kind, and returns the costs that it shows."""
    spec = checkpoint.spec
    with running_service(probe_settings(settings), "trial service") as service:
        status = admin.status(service.http)
        prefill, decode = status["workers"]
        [link] = status["links"]
        if link["transport"] == "none":
            raise ShoalError(f"the workers {link['note']}")
        with stage("Measuring the workers", len(_LENGTH_SHARES) + 2) as advance:
            probe = _Probe(service, status, settings)
            asyncio.run(probe.run(recipes, advance))
        time.sleep(settings.heartbeat_timeout_s / 5)
        steps = admin.status(service.http)["step_costs"]
        # Repairs come last, so that their time stays out of the cost of a decode step.
        checked = {name: recipe for name, recipe in recipes.items() if recipe.decode_repair}
        repaired_rows = probe.repaired_rows(checked, Tokenizer(checkpoint.folder), stage)
    number_bytes, size = getattr(torch, decode["dtype"]).itemsize, settings.block_size
    token_bytes, device = spec.token_width * number_bytes, decode["device"]
    host_bytes = host_cache_bytes(settings)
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
        context=status["context"],
        layers=spec.layers,
        chunk_tokens=settings.chunk_tokens or CHUNK_TOKENS[device],
        recipes=dict(recipes),
        quality=dict(quality),
        steps={kind: StepCost(**cost) for kind, cost in sorted(steps.items())},
        link=Link(
            link["bytes_per_s"], min(outcome.phases["handoff_s"] for outcome in probe.handed_off)
        ),
        overhead_s=median(
            outcome.phases["queue_s"] + outcome.lag_s for outcome in probe.on_idle_service
        ),
        token_bytes=token_bytes,
        seam_bytes=spec.hidden * number_bytes,
        decode_tokens=decode["total_blocks"] * size,
        working_tokens=working_tokens,
        store_bytes=int(prefill["cache_bytes"] - working_tokens * token_bytes + host_bytes),
        is_recurrent=spec.recurrence is not None,
        repaired_rows=repaired_rows,
    )


class _Probe:
    """Sends requests that make both workers take every kind of step, at a range of sizes."""

    def __init__(self, service: ChildService, status: dict[str, Any], settings: Settings) -> None:
        device = status["workers"][0]["device"]
        self.on_idle_service: list[Outcome] = []
        self.handed_off: list[Outcome] = []
        self._service = service
        self._longest_checked = status["context"] - ANSWER_TOKENS
        self._prompts = PromptWriter()
        self._timeout_s = settings.request_timeout_s
        self._answer_tokens = min(_ANSWER_TOKENS, status["context"] // 4)
        room = int(_USED_CONTEXT * (status["context"] - self._answer_tokens))
        longest = min(_LONGEST_PROMPT[device], room)
        self._lengths = [max(round(share * longest), 3 * _SHORT_TOKENS) for share in _LENGTH_SHARES]
        self._batches = [min(batch, settings.batch_on(device)) for batch in _BATCHES[device]]

    async def run(self, recipes: Collection[str], advance: Callable[[int], None]) -> None:
        for _ in range(3):
            self.on_idle_service += await self._send("", [PlannedCall(0, _SHORT_TOKENS, 2)])
        streaming = asyncio.create_task(self._keep_decoding())
        try:
            await self._send_prompts(recipes, advance)
        finally:
            await cancel_all([streaming])
        await asyncio.to_thread(self._scale_prefill, 0)
        await self._send(
            "", [PlannedCall(0, length, self._answer_tokens) for length in self._lengths[:4]]
        )
        advance(1)

    def repaired_rows(
        self, recipes: Mapping[str, Recipe], tokenizer: Tokenizer, stage: Stage
    ) -> dict[str, float]:
        """Returns the rows that each recipe repairs for a token, in answers to everyday prompts."""
        if not recipes:
            return {}
        self._scale_prefill(1)
        rates = {}
        with stage("Counting repairs", len(recipes) * len(KINDS)) as advance:
            for name, recipe in recipes.items():
                length = min(max(*self._lengths, 5 * recipe.fill_from // 4), self._longest_checked)
                rows = tokens = 0
                for seed, kind in enumerate(KINDS):
                    prompt = everyday_document(tokenizer, kind, length, seed).prompts[0][-length:]
                    *_, last = self._service.stream(cold_request(prompt, name, ANSWER_TOKENS))
                    if last.report.filled_tokens:
                        rows += last.report.mended_tokens
                        tokens += last.usage.completion_tokens
                    advance(1)
                if tokens:
                    rates[name] = rows / tokens
        return rates

    async def _send_prompts(self, recipes: Collection[str], advance: Callable[[int], None]) -> None:
        """The recipes take turns, so that a change in the machine's speed favours none."""
        for length in self._lengths:
            for name in recipes:
                request = self._request(name, length, self._answer_tokens // 4)
                self.handed_off += await self._send(name, [request])
            advance(1)
        hot = self._lengths[0]
        for name in recipes:
            for hit in range(_HOT_HITS):
                shared = hot - hit * hot // 4
                repeat = self._request(name, hot, 2)
                prompt_tokens = shared + 3 * _SHORT_TOKENS
                await self._send(
                    name, [replace(repeat, prompt_tokens=prompt_tokens, piece_tokens=shared)]
                )
            # The prefill worker deepens that prefix while the decode worker answers this.
            await self._send(name, [PlannedCall(0, _SHORT_TOKENS, self._answer_tokens // 4)])
        advance(1)

    def _request(self, recipe: str, length: int, answer: int) -> PlannedCall:
        return PlannedCall(0, length, answer, "", (piece_of(recipe, length),), length)

    async def _keep_decoding(self) -> None:
        with suppress(ShoalError):  # the prompts will fail too, and say why
            for batch in cycle(self._batches):
                await self._send(
                    "", [PlannedCall(0, _SHORT_TOKENS, self._answer_tokens // 2)] * batch
                )

    async def _send(self, recipe: str, requests: Sequence[PlannedCall]) -> list[Outcome]:
        async with open_caller(self._service.grpc, CallOptions(recipe=recipe)) as caller:
            generator = LoadGenerator(caller, self._timeout_s, self._prompts)
            await generator.run(requests)
        for outcome in generator.outcomes:
            if outcome.status != "ok":
                raise ShoalError(f"a request to measure the workers failed: {outcome.error}")
        return generator.outcomes

    def _scale_prefill(self, workers: int) -> None:
        admin.scale(self._service.http, {"prefill": workers})
        deadline_s = time.monotonic() + _SCALING_TIMEOUT_S
        while not admin.is_settled(admin.status(self._service.http)):
            if time.monotonic() > deadline_s:
                raise ShoalError(f"the prefill worker did not {'start' if workers else 'stop'}")
            time.sleep(0.2)
