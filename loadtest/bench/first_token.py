"""Measures the time to first token of cold prompts, for several recipes or services in turn."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shoal.loadtest.bench.basics import RatioSpread, rotated
from shoal.loadtest.service import ChildService, ServiceAnswer, cold_request


@dataclass(frozen=True)
class FirstToken:
    """Summarises one contender's times to first token."""

    seconds: RatioSpread
    speedup: RatioSpread  # over the first contender, round by round
    handoff_share: float  # the median share of the time that the reports put down to handoff
    transport: str


def measure_first_token(
    contenders: Mapping[str, tuple[ChildService, str]],
    prompts: Sequence[list[int]],
    advance: Callable[[int], None],
) -> dict[str, FirstToken]:
    """Sends every prompt to each contender, which is a service and a recipe.

    The first prompt only warms them up.
    """
    names = list(contenders)
    answers: dict[str, list[ServiceAnswer]] = {name: [] for name in names}
    for round_, prompt in enumerate(prompts):
        for name in rotated(names, round_):
            service, recipe = contenders[name]
            answer = service.ask(cold_request(prompt, recipe))
            if round_:
                answers[name].append(answer)
            advance(1)
    times_s = {name: [answer.ttft_s for answer in answers[name]] for name in names}
    return {
        name: FirstToken(
            RatioSpread.of(times_s[name]),
            RatioSpread.of_speedups(times_s[names[0]], times_s[name]),
            statistics.median(answer.report.handoff_s / answer.ttft_s for answer in answers[name]),
            answers[name][-1].report.transport,
        )
        for name in names
    }
