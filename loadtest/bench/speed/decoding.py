"""Measures the decode rate by the number of streams and their context."""

from collections.abc import Sequence
from statistics import median

from shoal.loadtest.bench.basics import RatioSpread, rotated
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.contenders import Contender, Entrants
from shoal.loadtest.bench.speed.sizes import DECODE_TOKENS, Batch
from shoal.loadtest.bench.speed.timing import Stream, against_best, new_prompt, send_together
from shoal.services.infra.errors import ShoalError

_WARM_UP_TOKENS = 4
_FEWEST_CHUNKS = 8  # of each stream, while all of them run


def decode_rate(bench: BenchContext, entrants: Entrants, batches: Sequence[Batch]) -> Figures:
    """Measures each batch on every server.

    Streams share no prefix, and their prompts are sent once beforehand so that they are cached.
    """
    peers, rows = entrants.peers_in("decode"), {}
    contenders = [entrants.recipes["exact"], *peers]
    with bench.stage("Decode rate", len(batches) * len(contenders) * (bench.rounds + 1)) as advance:
        for batch in batches:
            prompts = [new_prompt(bench, batch.context) for _ in range(batch.streams)]
            for contender in contenders:
                send_together(bench, contender, prompts, _WARM_UP_TOKENS)
                advance(1)
            rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
            for round_ in range(bench.rounds):
                for contender in rotated(contenders, round_):
                    rates[contender.name].append(tokens_per_s(bench, contender, prompts))
                    advance(1)
            for name, by_round in rates.items():
                rows[f"{name} at {batch}"] = {
                    "tokens/s": RatioSpread.of(by_round),
                    "ms a step": 1000 * batch.streams / median(by_round),
                    "against the fastest peer": against_best(rates, name, peers),
                }
    return Figures(f"Decode, by streams x context: median (range) of {bench.rounds}", rows)


def tokens_per_s(bench: BenchContext, contender: Contender, prompts: Sequence[list[int]]) -> float:
    """Returns the decode rate of all these prompts' streams together."""
    rate = rate_while_all_run(send_together(bench, contender, prompts, DECODE_TOKENS))
    if rate is None:
        raise ShoalError(
            f"{contender.name} did not decode {len(prompts)} streams at once for long enough; it "
            "needs a batch and a cache that hold them all (for Shoal, --max-batch and --cache-gib)"
        )
    return rate


def rate_while_all_run(streams: Sequence[Stream]) -> float | None:
    """Returns the tokens a second from the last stream's first token to the first stream's last.

    If that time is too brief, it returns None.
    """
    start_s = max(stream.chunks_s[0] for stream in streams)
    end_s = min(stream.chunks_s[-1] for stream in streams)
    rate = 0.0
    for stream in streams:
        within_s = [at_s for at_s in stream.chunks_s if start_s <= at_s <= end_s]
        if len(within_s) < _FEWEST_CHUNKS:
            return None
        # A server may put several tokens into a chunk, or leave out those that have no text.
        chunks = len(stream.chunks_s)
        tokens_each = (max(stream.outcome.output_tokens, chunks) - 1) / (chunks - 1)
        rate += tokens_each * (len(within_s) - 1) / (within_s[-1] - within_s[0])
    return rate
