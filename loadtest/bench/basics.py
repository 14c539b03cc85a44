"""What `shoal bench` measures. Everything goes through the gateway of a real service."""

import statistics
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from shoal.loadtest.service import ChildService, ServiceAnswer
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import Needle

Advance = Callable[[int], None]

_ANSWER_TOKENS = 12
_SETTLE_S = 3
_IDLE_S = 15


@dataclass(frozen=True)
class RatioSpread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "RatioSpread":
        return cls(statistics.median(values), min(values), max(values))

    @classmethod
    def of_speedups(cls, baseline_s: Sequence[float], own_s: Sequence[float]) -> "RatioSpread":
        """Takes the ratios round by round."""
        return cls.of([base / own for base, own in zip(baseline_s, own_s, strict=True)])


@dataclass(frozen=True)
class FirstToken:
    seconds: RatioSpread
    speedup: RatioSpread  # over the first contender, round by round
    handoff_share: float  # the median share of the time that the reports put down to handoff
    transport: str


@dataclass(frozen=True)
class Recall:
    questions: int
    missed_numbers: int
    missed_words: int
    lost: int  # missed, though the first recipe answered
    gained: int  # the reverse


@dataclass(frozen=True)
class Footprint:
    start_s: float
    memory_gib: float  # shared pages are counted once
    idle_share_of_core: float


def cold(prompt: Sequence[int], recipe: str, max_tokens: int = 1) -> GenerateRequest:
    """A greedy request that no cache can help."""
    request = GenerateRequest(token_ids=prompt, recipe=recipe, max_tokens=max_tokens, temperature=0)
    request.cache_salt = uuid.uuid4().hex
    return request


def first_token(
    contenders: Mapping[str, tuple[ChildService, str]],
    prompts: Sequence[list[int]],
    advance: Advance,
) -> dict[str, FirstToken]:
    """Each contender is a service and a recipe. The first prompt only warms them up.

    They take turns on every prompt, in rotating order, so that drift favours none of them.
    """
    names = list(contenders)
    answers: dict[str, list[ServiceAnswer]] = {name: [] for name in names}
    for index, prompt in enumerate(prompts):
        turn = index % len(names)
        for name in names[turn:] + names[:turn]:
            service, recipe = contenders[name]
            answer = service.ask(cold(prompt, recipe))
            if index:
                answers[name].append(answer)
            advance(1)
    baseline = [answer.to_first_token_s for answer in answers[names[0]]]
    results = {}
    for name, own in answers.items():
        seconds = [answer.to_first_token_s for answer in own]
        results[name] = FirstToken(
            RatioSpread.of(seconds),
            RatioSpread.of_speedups(baseline, seconds),
            statistics.median(a.last.report.handoff_s / a.to_first_token_s for a in own),
            own[-1].last.report.transport,
        )
    return results


def recall(
    service: ChildService,
    recipes: Sequence[str],
    needles: Sequence[Needle],
    tokenizer: Tokenizer,
    at_once: int,
    advance: Advance,
) -> dict[str, Recall]:
    prompts = [needle.prompt(tokenizer) for needle in needles]

    def missed(recipe: str, index: int) -> bool:
        answer = service.ask(cold(prompts[index], recipe, _ANSWER_TOKENS))
        advance(1)
        return not needles[index].is_answered_by(answer.text)

    with ThreadPoolExecutor(at_once) as pool:
        misses = {
            recipe: {
                index
                for index, miss in enumerate(pool.map(partial(missed, recipe), range(len(needles))))
                if miss
            }
            for recipe in recipes
        }
    numbers = {index for index, needle in enumerate(needles) if needle.facts[0].value.isdigit()}
    baseline = misses[recipes[0]]
    return {
        recipe: Recall(
            len(needles),
            len(own & numbers),
            len(own - numbers),
            len(own - baseline),
            len(baseline - own),
        )
        for recipe, own in misses.items()
    }


def footprint(service: ChildService) -> Footprint:
    """Of every process of the service that is on this machine, Ray's included."""
    time.sleep(_SETTLE_S)
    processes = service.processes()
    before = {process: _cpu_s(process) for process in processes}
    started_s = time.monotonic()
    time.sleep(_IDLE_S)
    used_s = sum(max(_cpu_s(process) - cpu_s, 0) for process, cpu_s in before.items())
    idle = used_s / (time.monotonic() - started_s)
    return Footprint(service.start_s, sum(map(memory_bytes, processes)) / 2**30, idle)


def _cpu_s(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0.0


def memory_bytes(process: psutil.Process, kind: str = "pss") -> int:
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_full_info()
        return int(getattr(memory, kind, memory.rss))
    return 0
