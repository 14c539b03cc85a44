"""Times whole answers to everyday prompts: cold, in later turns, and with and without drafts."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from shoal.loadtest.bench.basics import RatioSpread, rotated
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.service import ChildService, cold_request, running_service
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.evaluation.everyday import KINDS, everyday_document
from shoal.services.evaluation.questions import ANSWER_TOKENS
from shoal.services.evaluation.sources import library_code, library_prose

_TURN_TOKENS = {"short turn": 40, "long turn": 768}
_PAUSE_S = 0.1  # between turns, as the quickest client leaves
_PASTED_CHARS = 900
_STORY_TEMPERATURE = 0.8  # at which a small model does not repeat itself
_STREAMS = (1, 16)


def answers(bench: BenchContext) -> Figures:
    """Times a conversation under each recipe, against `exact`.

    Each round is a new conversation, which the recipes take in rotating order.
    """
    settings = bench.changed(prefill=1, decode=1, speculative_tokens=bench.speculative_tokens)
    names = list(bench.profile.recipes)
    seconds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    with (
        running_service(settings) as service,
        bench.stage("Conversations", bench.rounds + 1) as advance,
    ):
        for number in range(bench.rounds + 1):
            for name in rotated(names, number):
                measured = _conversation(bench, service, name, number)
                for column, value_s in measured.items() if number else ():  # the first warms up
                    seconds[name][column].append(value_s)
            advance(1)
    exact = seconds["exact"]
    rows = {
        name: {"first token, s": RatioSpread.of(seconds[name]["first token"])}
        | {
            column: RatioSpread.of_speedups(exact[column], times_s)
            for column, times_s in seconds[name].items()
        }
        for name in names
    }
    title = f"Times sooner than exact, from {bench.tokens} tokens: median (range) of {bench.rounds}"
    return Figures(title, rows)


def _conversation(
    bench: BenchContext, service: ChildService, recipe: str, seed: int
) -> dict[str, float]:
    """Returns the seconds to the first token and the whole answer, and to later turns' first.

    The salt is new, so no other recipe's warm blocks are found.
    """
    document = everyday_document(bench.tokenizer, KINDS[seed % len(KINDS)], bench.tokens, seed)
    request = cold_request(document.prompts[0], recipe, ANSWER_TOKENS)
    request.ignore_eos = True
    answer = service.ask(request)
    measured = {"first token": answer.ttft_s, "whole answer": answer.total_s}
    request.max_tokens = 1
    for column, tokens in _TURN_TOKENS.items():
        request.token_ids.extend([*answer.token_ids, *bench.prompt(tokens, seed)])
        time.sleep(_PAUSE_S)
        answer = service.ask(request)
        measured[column] = answer.ttft_s
    return measured


def speculation(bench: BenchContext) -> Figures:
    """Compares two services, with speculative decoding and without, on the same requests."""
    alone = {"prefill": 0, "decode": 1, "recipe": "exact", "recipes": ["exact"]}
    rows = {}
    with (
        running_service(bench.changed(**alone)) as plain,
        running_service(
            bench.changed(**alone, speculative_tokens=bench.speculative_tokens)
        ) as drafting,
        bench.stage("Drafts", 3 * len(_STREAMS)) as advance,
    ):
        for streams in _STREAMS:
            for task in ("quoting", "editing code", "a story"):
                services = {"plain": plain, "drafting": drafting}
                rows[f"{task}, {streams} at once"] = _compared(bench, services, task, streams)
                advance(1)
    return Figures(f"Decoding {ANSWER_TOKENS} tokens: median (range) of {bench.rounds}", rows)


def _compared(
    bench: BenchContext, services: Mapping[str, ChildService], task: str, streams: int
) -> dict[str, RatioSpread]:
    """Returns one task's decode rate without drafts, and the speed-up with them."""
    seconds: dict[str, list[float]] = {name: [] for name in services}
    with ThreadPoolExecutor(streams) as pool:
        for number in range(bench.rounds + 1):
            requests = [_request(bench, task, number * streams + at) for at in range(streams)]
            for name in rotated(list(services), number):
                # The first pass caches the prompts, so that the second times only decoding.
                for tokens in (1, ANSWER_TOKENS):
                    for request in requests:
                        request.max_tokens = tokens
                    started_s = time.perf_counter()
                    list(pool.map(services[name].ask, requests))
                seconds[name].append(time.perf_counter() - started_s)
    plain_s, drafting_s = seconds["plain"][1:], seconds["drafting"][1:]
    return {
        "tokens a second, plain": RatioSpread.of(
            [streams * ANSWER_TOKENS / time_s for time_s in plain_s]
        ),
        "times faster with drafts": RatioSpread.of_speedups(plain_s, drafting_s),
    }


def _request(bench: BenchContext, task: str, seed: int) -> GenerateRequest:
    """Returns a task's request.

    The answer is begun for the model, since a small one may not do as it is asked.
    """
    request = GenerateRequest(recipe="exact", temperature=0, ignore_eos=True, seed=seed)
    if task == "quoting":
        text = library_prose()[seed * _PASTED_CHARS :][:_PASTED_CHARS]
        asked, begun = f"{text}\n\nQuote this text word for word.", " ".join(text.split()[:6])
    elif task == "editing code":
        text = "def " + library_code().split("\ndef ", seed + 1)[-1][:_PASTED_CHARS]
        first_line = text.splitlines()[0]
        asked = f"```python\n{text}\n```\n\nAdd the prefix safe_ to the first function's name."
        # A line break shares its token with the next line's indent. Alone, it would end the code.
        begun = f"```python\n{first_line.replace('def ', 'def safe_')}"
    else:
        asked, begun = f"Write a story about a town of {100 + seed} people.", "Once"
        request.temperature = _STORY_TEMPERATURE
    request.token_ids.extend(bench.tokenizer.encode_request(asked))
    request.token_ids.extend(bench.tokenizer.encode(begun, whole=False))
    return request
