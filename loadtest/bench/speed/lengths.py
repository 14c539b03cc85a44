"""Time to first token by prompt length, for each recipe and each peer."""

from collections.abc import Sequence
from statistics import median

from shoal.loadtest.bench.basics import RatioSpread, rotated
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.contenders import Contender, Entrants
from shoal.loadtest.bench.speed.sizes import SpeedSizes
from shoal.loadtest.bench.speed.timing import against_best, new_prompt, prefill_s

_WARM_UP_TOKENS = 2048  # enough for a whole step of any contender


def first_token(rig: BenchContext, entrants: Entrants, sizes: SpeedSizes) -> Figures:
    peers, lengths, rows = entrants.peers_in("lengths"), sizes.lengths, {}
    contenders = [*entrants.recipes.values(), *peers]
    _warm_up(rig, contenders, [entrants.recipes["exact"], *peers], sizes)
    work = len(contenders) * rig.rounds * sum(lengths)
    with rig.stage("Time to first token, by length", work) as advance:
        for length in lengths:
            rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
            for round_ in range(rig.rounds):
                prompt = new_prompt(rig, length)
                for contender in rotated(contenders, round_):
                    rates[contender.name].append(length / prefill_s(rig, contender, prompt))
                    advance(length)
            for name, own in rates.items():
                rows[f"{name} at {length}"] = {
                    "seconds": RatioSpread.of([length / rate for rate in own]),
                    "tokens/s": median(own),
                    "against exact": against_best(rates, name, [entrants.recipes["exact"]]),
                    "against the fastest peer": against_best(rates, name, peers),
                }
    return Figures(f"Time to first token, by prompt length: median (range) of {rig.rounds}", rows)


def _warm_up(
    rig: BenchContext,
    contenders: Sequence[Contender],
    servers: Sequence[Contender],
    sizes: SpeedSizes,
) -> None:
    """Each contender gets one prompt, and then each server the rest of its tokens."""
    tokens = min(*sizes.lengths, _WARM_UP_TOKENS)
    turns = [*contenders, *list(servers) * ((sizes.warm_up_tokens - 1) // tokens)]
    with rig.stage("Warming up", len(turns)) as advance:
        for contender in turns:
            prefill_s(rig, contender, new_prompt(rig, tokens))
            advance(1)
