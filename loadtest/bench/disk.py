"""Measures what the disk cache saves after a restart."""

import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from shoal.loadtest.bench.caching import against_cold
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.service import ChildService, ServiceAnswer, cold_request, running_service
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.infra.files import cache_folder, require_writable

_QUESTION_TOKENS = 64
_QUIET_S = 0.5
_COLD = "exact, cold"


def after_restart(bench: BenchContext) -> Figures:
    """Times the first token of documents that an earlier service left on disk.

    The cold prompts are those that the first service computes, before it is stopped as usual. The
    files are then dropped from the page cache, so that the second has to read the disk itself.
    """
    default = bench.settings.recipe if bench.settings.recipe in bench.profile.recipes else "exact"
    recipes = list(dict.fromkeys(["exact", default] if bench.settings.prefill else ["exact"]))
    parent = bench.settings.disk_cache or cache_folder()
    require_writable(parent)
    answers: defaultdict[str, list[ServiceAnswer]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        settings = bench.changed(disk_cache=Path(folder))
        for question, state in enumerate(("cold", "from disk"), 1):
            _drop_from_page_cache(Path(folder))
            with (
                running_service(settings) as service,
                bench.stage(f"Prefixes, {state}", bench.rounds) as advance,
            ):
                for recipe in recipes:
                    service.ask(cold_request(bench.prompt(512, 0), recipe))
                for number in range(bench.rounds):
                    for recipe in recipes:
                        request = _request(bench, recipe, 100 * number, question)
                        _await_saving(service)
                        answers[f"{recipe}, {state}"].append(service.ask(request))
                    advance(1)
    rows = {name: against_cold(timed, answers[_COLD]) for name, timed in answers.items()}
    title = f"First token at {bench.tokens} tokens, before and after a restart"
    return Figures(f"{title}: median (range) of {bench.rounds}", rows)


def _request(bench: BenchContext, recipe: str, seed: int, question: int) -> GenerateRequest:
    """Returns a question about a document, which shares nothing with other seeds or recipes."""
    document = bench.prompt(bench.tokens, seed)[:-_QUESTION_TOKENS]
    tokens = document + bench.prompt(_QUESTION_TOKENS, seed + question)
    salt = f"{seed} {recipe}"
    return GenerateRequest(token_ids=tokens, recipe=recipe, max_tokens=1, cache_salt=salt)


def _await_saving(service: ChildService) -> None:
    """Waits until the disk cache stops growing, so that no earlier prompt slows the next one."""
    before = None
    while (sizes := [worker["disk_cached_bytes"] for worker in service.workers()]) != before:
        before = sizes
        time.sleep(_QUIET_S)


def _drop_from_page_cache(folder: Path) -> None:
    """Has Linux forget the files' contents. Other systems offer no way to."""
    if hasattr(os, "posix_fadvise"):
        for path in folder.rglob("*.kv"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
