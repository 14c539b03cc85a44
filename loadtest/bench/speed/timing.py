"""Times prompts on any contender, with the load generator's own client."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext
from shoal.loadtest.bench.speed.contenders import Contender
from shoal.loadtest.generator.callers import Caller, open_caller
from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.traffic.planned import PlannedCall
from shoal.loadtest.traffic.prompts import PromptWriter
from shoal.services.infra.errors import ShoalError

_CHANCE_HIT_TOKENS = 8  # that two random prompts may start with, on a server that matches tokens


@dataclass(frozen=True)
class Stream:
    """Records when a request was sent, and when each chunk of its answer arrived."""

    sent_s: float
    chunks_s: list[float]  # when each arrived
    outcome: Outcome  # only what the server reported

    @property
    def to_first_token_s(self) -> float:
        return self.chunks_s[0] - self.sent_s


def new_prompt(bench: BenchContext, tokens: int) -> list[int]:
    """Returns random words, which no cache has seen and which a model continues without ending."""
    return bench.tokenizer.encode(PromptWriter().text(PlannedCall(0, tokens, 1)), whole=False)[
        :tokens
    ]


async def timed_stream(caller: Caller, prompt: list[int], tokens: int, timeout_s: float) -> Stream:
    """Sends one request, and times the chunks of its answer."""
    chunks_s: list[float] = []
    stream = Stream(time.perf_counter(), chunks_s, Outcome(0, len(prompt)))
    try:
        async with asyncio.timeout(timeout_s):
            await caller.ask(
                prompt, tokens, stream.outcome, lambda: chunks_s.append(time.perf_counter())
            )
    except TimeoutError as error:
        raise ShoalError(f"no whole answer in {timeout_s:g} s") from error
    if len(chunks_s) < stream.outcome.output_tokens:  # the last tokens may have had no text
        chunks_s.append(time.perf_counter())
    return stream


def send_together(
    bench: BenchContext, contender: Contender, prompts: Sequence[list[int]], tokens: int
) -> list[Stream]:
    """Sends all the prompts at once, in the contender's turn."""

    async def send() -> list[Stream]:
        timeout_s = bench.settings.request_timeout_s
        async with open_caller(contender.address, contender.options) as caller:
            return await asyncio.gather(
                *(timed_stream(caller, p, tokens, timeout_s) for p in prompts)
            )

    with contender.turn():
        try:
            return asyncio.run(send())
        except ShoalError as error:
            raise ShoalError(f"{contender.name}: {error}") from error


def prefill_s(bench: BenchContext, contender: Contender, prompt: list[int]) -> float:
    """Returns the time to first token of a prompt that must be computed whole, by its recipe."""
    [stream] = send_together(bench, contender, [prompt], 1)
    name, outcome = contender.name, stream.outcome
    if contender.options.recipe not in ("", outcome.recipe):
        raise ShoalError(
            f"{name} cannot be measured at {len(prompt)} tokens, since the decode worker ran "
            f"{outcome.recipe} in its place: the prompt is short, the link is slow (see "
            "--handoff), or a handoff failed"
        )
    if (outcome.cached_tokens or 0) > _CHANCE_HIT_TOKENS:
        raise ShoalError(
            f"{name} found {outcome.cached_tokens} tokens of a new prompt cached; "
            "do two names lead to one server?"
        )
    return stream.to_first_token_s


def against_best(
    rates: Mapping[str, Sequence[float]], name: str, rivals: Sequence[Contender]
) -> RatioSpread | None:
    """Divides each round's rate by the highest that any of the rivals had in that round."""
    if not rivals:
        return None
    best = [max(round_) for round_ in zip(*(rates[rival.name] for rival in rivals), strict=True)]
    return RatioSpread.of([rate / rival for rate, rival in zip(rates[name], best, strict=True)])
