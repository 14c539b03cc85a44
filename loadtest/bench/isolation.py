"""Compares separate workers with a colocated one, for steady streams and over a slow link."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.first_token import measure_first_token
from shoal.loadtest.service import ChildService, cold_request, running_service, threads_alone
from shoal.proto.inference_pb2 import GenerateRequest

_STREAMS, _STREAM_PROMPT_TOKENS, _STREAM_TOKENS = 4, 128, 256
_QUIET_S = 4  # for each round
# Each link moves a prompt's blocks in so many times the time that computing them takes.
_LINKS = {"slow link": 2, "middling link": 0.3}


def streams(bench: BenchContext) -> Figures:
    """Measures the time between tokens while long prompts arrive.

    Both services have all the cores, and both prefill exactly.
    """
    prompts = [bench.prompt(bench.tokens, seed) for seed in range(bench.rounds)]
    gaps_s = {}
    with bench.stage("Time between tokens", 2 * len(prompts)) as advance:
        for name, prefill in (("separate", 1), ("colocated", 0)):
            with running_service(bench.changed(prefill=prefill, decode=1)) as service:

                def disturb(service: ChildService = service) -> None:
                    for prompt in prompts:
                        service.ask(cold_request(prompt, "exact"))
                        advance(1)

                quiet = _gaps_s(bench, service, lambda: time.sleep(_QUIET_S * bench.rounds))
                gaps_s[f"{name}, undisturbed"] = quiet
                gaps_s[f"{name}, disturbed"] = _gaps_s(bench, service, disturb)
    p95_s = {name: float(np.percentile(samples_s, 95)) for name, samples_s in gaps_s.items()}
    rows = {
        name: {
            "gaps": len(samples_s),
            **{f"p{q} ms": 1000 * float(np.percentile(samples_s, q)) for q in (50, 95, 99)},
            "p95 against undisturbed": p95_s[name] / p95_s["separate, undisturbed"],
            "p95 against disturbed": p95_s[name] / p95_s["separate, disturbed"],
        }
        for name, samples_s in gaps_s.items()
    }
    title = f"Time between the tokens of {_STREAMS} streams, as {bench.tokens}-token prompts arrive"
    return Figures(f"{title}; ratios are to the separate workers", rows)


def _gaps_s(
    bench: BenchContext, service: ChildService, meanwhile: Callable[[], None]
) -> list[float]:
    """Returns the gaps between tokens while `meanwhile` runs.

    The streams start before it, and are renewed until it ends.
    """
    begun, over = threading.Barrier(_STREAMS + 1), threading.Event()

    def listen(seed: int) -> list[tuple[float, float]]:
        request = GenerateRequest(
            token_ids=bench.prompt(_STREAM_PROMPT_TOKENS, seed),
            max_tokens=_STREAM_TOKENS,
            ignore_eos=True,
        )
        spans: list[tuple[float, float]] = []
        while not over.is_set():
            times_s = []
            for _ in service.stream(request):
                times_s.append(time.perf_counter())
                if not spans and len(times_s) == 1:
                    begun.wait(600)
                if over.is_set():
                    break
            spans += pairwise(times_s)
        return spans

    with ThreadPoolExecutor(_STREAMS) as pool:
        listeners = [pool.submit(listen, seed) for seed in range(_STREAMS)]
        try:
            begun.wait(600)
            time.sleep(1)
            started_s = time.perf_counter()
            meanwhile()
        finally:
            over.set()
            begun.abort()
    return [
        end_s - start_s
        for listener in listeners
        for start_s, end_s in listener.result()
        if start_s >= started_s
    ]


def link(bench: BenchContext) -> Figures:
    """Times the first token over throttled links.

    The colocated worker has as many threads as each of the others.
    """
    prompts = [bench.prompt(bench.tokens, seed) for seed in range(bench.rounds + 1)]
    separate = bench.changed(prefill=1, decode=1, handoff="auto", max_link_mb_s=None)
    with running_service(separate) as service:
        compute_s = service.ask(cold_request(prompts[0], "exact")).ttft_s
        worker = service.workers()[0]
    megabytes = bench.cache_gib(bench.tokens, worker["dtype"]) * 2**30 / 1e6
    rates = {name: max(megabytes / (times * compute_s), 0.1) for name, times in _LINKS.items()}
    changes: dict[str, dict[str, float]] = {
        "colocated": {"prefill": 0, "threads": threads_alone(worker)}
    }
    changes |= {name: {"max_link_mb_s": rate} for name, rate in rates.items()}
    with ExitStack() as stack:
        contenders = {
            name: (
                stack.enter_context(running_service(separate.model_copy(update=update))),
                "exact",
            )
            for name, update in changes.items()
        }
        if (recipe := bench.settings.recipe) != "exact" and recipe in bench.profile.recipes:
            contenders[f"middling link, {recipe}"] = contenders["middling link"][0], recipe
        with bench.stage("Throttled links", len(prompts) * len(contenders)) as advance:
            measured = measure_first_token(contenders, prompts, advance)
    rows = {
        name: {
            "MB/s": rates.get(name.partition(",")[0], ""),
            "seconds": result.seconds,
            "times sooner": result.speedup,
            "transport": result.transport,
        }
        for name, result in measured.items()
    }
    return Figures(f"First token at {bench.tokens} tokens: median (range) of {bench.rounds}", rows)
