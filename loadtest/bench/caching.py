"""Measures what the prefix cache saves, what it holds, and how several workers' caches add up."""

import random
import statistics
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.service import ChildService, ServiceAnswer, cold_request, running_service
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.device import open_device
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import Recipe

_QUESTION_TOKENS = 64
_DEEPENING_TIMEOUT_S = 600
_COLD = "exact, cold"
_DOCUMENTS, _DOCUMENT_TOKENS, _REQUESTS_PER_ROUND = 64, 448, 50
_WORKERS, _CONTEXT, _STORED_TOKENS = 4, 640, 2560  # stored by each worker, at full depth


def prefix(bench: BenchContext) -> Figures:
    """Times the first token after each kind of cache hit.

    Each round has a new document, and every request a new question about it.
    """
    settings = bench.changed(prefill=1, decode=1, deepen_after_hits=2, deterministic=False)
    answers: defaultdict[str, list[ServiceAnswer]] = defaultdict(list)
    with (
        running_service(settings) as service,
        bench.stage("Cached prefixes", bench.rounds) as advance,
    ):
        for recipe in bench.profile.recipes:
            service.ask(cold_request(bench.prompt(512, 0), recipe))
        for number in range(bench.rounds):
            for name, answer in _one_document(bench, service, 100 * number).items():
                answers[name].append(answer)
            advance(1)
    rows = {
        name: {
            **against_cold(timed, answers[_COLD]),
            "MiB moved": statistics.median(answer.report.handoff_kib / 1024 for answer in timed),
        }
        for name, timed in answers.items()
    }
    title = f"First token at {bench.tokens} tokens, of which the last {_QUESTION_TOKENS} are new"
    return Figures(f"{title}: median (range) of {bench.rounds}", rows)


def against_cold(
    timed: list[ServiceAnswer], cold: list[ServiceAnswer]
) -> dict[str, RatioSpread | int]:
    """Returns the cells that compare some answers' first tokens with those of cold prompts."""
    times_s, cold_s = ([answer.ttft_s for answer in answers] for answers in (timed, cold))
    return {
        "seconds": RatioSpread.of(times_s),
        "times sooner": RatioSpread.of_speedups(cold_s, times_s),
        "cached tokens": min(answer.report.cached_tokens for answer in timed),
    }


def _one_document(
    bench: BenchContext, service: ChildService, seed: int
) -> dict[str, ServiceAnswer]:
    """Asks about one document under every recipe, and returns the answer for each cache state."""
    document, salt = bench.prompt(bench.tokens, seed)[:-_QUESTION_TOKENS], uuid.uuid4().hex
    seeds = iter(range(seed + 1, seed + 100))

    def ask(recipe: str) -> ServiceAnswer:
        tokens = document + bench.prompt(_QUESTION_TOKENS, next(seeds))
        request = GenerateRequest(token_ids=tokens, recipe=recipe, max_tokens=1)
        request.cache_salt = f"{salt} {recipe}"  # or it would go on from the exact blocks
        return service.ask(request)

    answers = {_COLD: ask("exact"), "exact, cached": ask("exact")}
    for name, recipe in bench.profile.recipes.items():
        if recipe.stays_warm:
            ask(name)
            _await_deepening(service)  # by when the index knows of the warm blocks too
            answers[f"{name}, warm"] = ask(name)
        elif recipe.split is not None:
            ask(name)
            answers[f"{name}, shallow"] = ask(name)
            ask(name)  # the second hit, which makes the prefix hot
            _await_deepening(service)
            deep = answers[f"{name}, deepened"] = ask(name)
            shared = min(len(document), _cacheable(recipe, bench.tokens))
            if deep.report.deepened_tokens < shared - bench.settings.block_size:
                raise ShoalError(f"{name} was not deepened; raise --cache-gib")
            _await_deepening(service)
    return answers


def _cacheable(recipe: Recipe, tokens: int) -> int:
    """Returns how many of a prompt's tokens the recipe leaves in the cache."""
    return tokens if recipe.sparsity == "none" else recipe.sparse_tokens(tokens)


def _await_deepening(service: ChildService) -> None:
    deadline_s = time.monotonic() + _DEEPENING_TIMEOUT_S
    while time.monotonic() < deadline_s:
        time.sleep(0.5)
        if not any(worker["pinned_blocks"] for worker in service.workers()):
            return


def capacity(bench: BenchContext) -> Figures:
    """Measures the tokens that a GiB of cache holds under each recipe.

    It sends one prompt for each, and sees how much the prefill worker's cache grows.
    """
    rows: dict[str, dict[str, Any]] = {}
    tokens = bench.prompt(min(bench.tokens, 1024), 0)
    with running_service(bench.changed(prefill=1, decode=1)) as service:
        blocks, used = 0, 0.0
        for name, recipe in bench.profile.recipes.items():
            service.ask(cold_request(tokens, name))
            [worker] = service.workers("prefill")
            before = blocks, used
            blocks, used = worker["shallow_blocks"] + worker["deep_blocks"], worker["cached_bytes"]
            if blocks - before[0] != _cacheable(recipe, len(tokens)) // bench.settings.block_size:
                raise ShoalError("the prefill worker's cache is too small; raise --cache-gib")
            per_gib = (blocks - before[0]) * bench.settings.block_size * 2**30 / (used - before[1])
            deep = rows["exact"]["tokens per GiB"] if rows else per_gib
            rows[name] = {
                "split": recipe.split or "none",
                "tokens per GiB": round(per_gib),
                "against deep": per_gib / deep,
            }
    return Figures(f"Tokens cached, in {worker['dtype']}", rows)


def affinity(bench: BenchContext) -> Figures:
    """Compares the hit rate of several prefill workers with that of one of their total size.

    The documents have Zipf popularity and are several times what fits, and every question is new.
    """
    rng = random.Random(0)
    documents = [bench.prompt(_DOCUMENT_TOKENS, seed) for seed in range(_DOCUMENTS)]
    weights = [(rank + 1) ** -0.8 for rank in range(_DOCUMENTS)]
    prompts = [
        document + bench.prompt(_QUESTION_TOKENS, _DOCUMENTS + number)
        for number, document in enumerate(
            rng.choices(documents, weights, k=_REQUESTS_PER_ROUND * bench.rounds)
        )
    ]
    dtype = open_device(bench.settings.device, bench.settings.dtype).dtype_name
    rates = {}
    for workers in (1, _WORKERS):
        # A prefill worker computes in two contexts' worth of its cache, and stores in the rest.
        tokens = 2 * _CONTEXT + _STORED_TOKENS * _WORKERS // workers
        settings = bench.changed(
            prefill=workers,
            decode=1,
            dtype=dtype,
            max_context=_CONTEXT,
            cache_gib=bench.cache_gib(tokens, dtype),
            host_cache_gib=0,
            deepen_after_hits=0,
            short_prompt_tokens=0,
            handoff="always",
        )
        rates[workers] = _hit_rate(bench, settings, prompts)
    rows = {
        f"{workers} prefill": {"hit rate": rate, "against one": rate / (rates[1] or 1)}
        for workers, rate in rates.items()
    }
    return Figures(f"Share of {len(prompts)} prompts' tokens cached, at one total size", rows)


def _hit_rate(bench: BenchContext, settings: Settings, prompts: list[list[int]]) -> float:
    recipe = settings.recipe if settings.recipe in bench.profile.recipes else "exact"
    with (
        running_service(settings) as service,
        bench.stage(f"Shared prefixes on {settings.prefill}", len(prompts)) as advance,
        ThreadPoolExecutor(_WORKERS) as pool,
    ):

        def cached(prompt: list[int]) -> int:
            answer = service.ask(GenerateRequest(token_ids=prompt, recipe=recipe, max_tokens=1))
            advance(1)
            return answer.report.cached_tokens

        return sum(pool.map(cached, prompts)) / sum(map(len, prompts))
