"""Keeps a service under load while a worker or the scheduler is killed again and again."""

import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import psutil

from shoal import admin
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.footprint import memory_gib
from shoal.loadtest.service import ChildService, running_service
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import save_profile

_KILL_EVERY_S = 20
_CLIENTS, _PROMPTS, _CONTEXT = 4, 12, 1024
_SETTLE_S = 60


def soak(bench: BenchContext, seconds: int) -> Figures:
    """Runs in unquantised float32, where a disturbed answer must equal the undisturbed one.

    One worker of each role is never killed, so that its memory shows any leak.
    """
    if bench.settings.ray is not None:
        raise ShoalError("ray: the soak kills processes by their ids, so it needs a local Ray")
    recipes = {name: replace(r, precision="full") for name, r in bench.profile.recipes.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_profile(replace(bench.profile, recipes=recipes), Path(folder), bench.checkpoint)
        settings = bench.changed(
            prefill=2,
            decode=2,
            profile=Path(folder),
            dtype="float32",
            deterministic=True,
            handoff="always",
            max_context=_CONTEXT,
            cache_gib=bench.cache_gib(3 * _CONTEXT, "float32"),
        )
        with running_service(settings) as service:
            return _soak(bench, service, _requests(bench, list(recipes)), seconds)


def _requests(bench: BenchContext, recipes: Sequence[str]) -> list[GenerateRequest]:
    documents = [bench.prompt(tokens, tokens) for tokens in (100, 300, 400, 500)]
    return [
        GenerateRequest(
            token_ids=documents[number % len(documents)] + bench.prompt(48, number),
            recipe=recipes[number % len(recipes)],
            max_tokens=32,
            ignore_eos=True,
            seed=number,
        )
        for number in range(_PROMPTS)
    ]


def _soak(
    bench: BenchContext, service: ChildService, requests: list[GenerateRequest], seconds: int
) -> Figures:
    def answer(request: GenerateRequest, salt: str) -> tuple[list[int], int]:
        salted = GenerateRequest(cache_salt=salt)
        salted.MergeFrom(request)
        replies = list(service.stream(salted))
        return [token for reply in replies for token in reply.token_ids], replies[-1].report.retries

    expected = [answer(request, str(request.seed))[0] for request in requests]
    over = threading.Event()

    def keep_asking(seed: int) -> Counter[str]:
        rng, counts = random.Random(seed), Counter[str]()
        while not over.is_set():
            number = rng.randrange(len(requests))
            try:
                tokens, retries = answer(requests[number], rng.choice("ab"))
            except ShoalError:
                counts["lost"] += 1
                time.sleep(1)
                continue
            counts.update(answers=1, wrong=int(tokens != expected[number]), retried=min(retries, 1))
        return counts

    spared = [service.workers(role)[0]["pid"] for role in ("prefill", "decode")]
    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(_CLIENTS)]
        try:
            kills, memory = _keep_killing(bench, service, spared, seconds)
        finally:
            over.set()
    counts = sum((client.result() for client in clients), Counter[str]())
    pinned = _pinned_at_rest(service)
    fifth = max(len(memory) // 5, 1)
    row = {
        "kills": kills,
        **{name: counts[name] for name in ("answers", "retried", "wrong", "lost")},
        "pinned": pinned,
        "early GiB": statistics.median(memory[: 2 * fifth][-fifth:]),
        "late GiB": statistics.median(memory[-fifth:]),
    }
    failed = counts["wrong"] or counts["lost"] or pinned
    return Figures(
        f"{seconds} s with a kill every {_KILL_EVERY_S}; memory is of the processes never killed",
        {"soak": row},
        "the soak had wrong or lost answers, or left blocks pinned" if failed else None,
    )


def _keep_killing(
    bench: BenchContext, service: ChildService, spared: Sequence[int], seconds: int
) -> tuple[int, list[float]]:
    """Kills each role in turn, and returns the number of kills and the GiB used before each."""
    all_pids = {process.pid for process in service.processes()}
    victims = {worker["pid"] for worker in service.workers()} - set(spared)
    victims.add(admin.status(service.http)["scheduler"]["pid"])
    survivors = [psutil.Process(pid) for pid in all_pids - victims]
    roles, kills, memory = cycle(["decode", "prefill", "scheduler"]), 0, []
    with bench.stage("Soaking", seconds) as advance:
        for start_s in range(0, seconds, _KILL_EVERY_S):
            role, pause_s = next(roles), min(_KILL_EVERY_S, seconds - start_s)
            time.sleep(pause_s / 2)
            memory.append(memory_gib(survivors, "uss"))
            with suppress(ShoalError, StopIteration, ProcessLookupError):  # it is not yet back
                status = admin.status(service.http)
                members = [*status["workers"], status["scheduler"] | {"role": "scheduler"}]
                pids = {member["pid"] for member in members if member["role"] == role} - set(spared)
                os.kill(next(p.pid for p in service.processes() if p.pid in pids), signal.SIGKILL)
                kills += 1
            time.sleep(pause_s / 2)
            advance(pause_s)
    return kills, memory


def _pinned_at_rest(service: ChildService) -> int:
    """Waits until all four workers are back, and returns the blocks that are still pinned."""
    deadline_s = time.monotonic() + _SETTLE_S
    while time.monotonic() < deadline_s:
        with suppress(ShoalError):
            if sum(worker["responding"] for worker in service.workers()) == 4:
                break
        time.sleep(1)
    else:
        raise ShoalError(f"the workers were not all back {_SETTLE_S} s after the soak")
    return sum(worker["pinned_blocks"] for worker in service.workers())
