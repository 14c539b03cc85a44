"""Measures the time to first token by prompt length, for each recipe and each peer."""

from collections.abc import Sequence
from statistics import median

from shoal.loadtest.bench.basics import RatioSpread, rotated
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.contenders import Contender, Entrants
from shoal.loadtest.bench.speed.sizes import SpeedSizes
from shoal.loadtest.bench.speed.timing import against_best, new_prompt, prefill_s

_WARM_UP_TOKENS = 2048  # enough for a whole step of any contender


def first_token(bench: BenchContext, entrants: Entrants, sizes: SpeedSizes) -> Figures:
    """Sends each round's new prompt to every contender in turn."""
    peers, lengths, rows = entrants.peers_in("lengths"), sizes.lengths, {}
    contenders = [*entrants.recipes.values(), *peers]
    _warm_up(bench, contenders, [entrants.recipes["exact"], *peers], sizes)
    work = len(contenders) * bench.rounds * sum(lengths)
    with bench.stage("Time to first token, by length", work) as advance:
        for length in lengths:
            rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
            for round_ in range(bench.rounds):
                prompt = new_prompt(bench, length)
                for contender in rotated(contenders, round_):
                    rates[contender.name].append(length / prefill_s(bench, contender, prompt))
                    advance(length)
            for name, by_round in rates.items():
                rows[f"{name} at {length}"] = {
                    "seconds": RatioSpread.of([length / rate for rate in by_round]),
                    "tokens/s": median(by_round),
                    "against exact": against_best(rates, name, [entrants.recipes["exact"]]),
                    "against the fastest peer": against_best(rates, name, peers),
                }
    return Figures(f"Time to first token, by prompt length: median (range) of {bench.rounds}", rows)


def _warm_up(
    bench: BenchContext,
    contenders: Sequence[Contender],
    servers: Sequence[Contender],
    sizes: SpeedSizes,
) -> None:
    """Sends each contender one prompt, and then each server the rest of its untimed tokens."""
    tokens = min(*sizes.lengths, _WARM_UP_TOKENS)
    turns = [*contenders, *list(servers) * ((sizes.warm_up_tokens - 1) // tokens)]
    with bench.stage("Warming up", len(turns)) as advance:
        for contender in turns:
            prefill_s(bench, contender, new_prompt(bench, tokens))
            advance(1)
