"""Measures what the gateway, the scheduler and the handoff add to a short prompt's first token."""

import asyncio
from statistics import median

from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import BenchContext, Figures
from shoal.loadtest.bench.speed.sizes import SHORT_TOKENS
from shoal.loadtest.bench.speed.timing import Stream, new_prompt, timed_stream
from shoal.loadtest.generator.callers import CallOptions, open_caller
from shoal.loadtest.service import running_service
from shoal.services.infra.errors import ShoalError

_REQUESTS_EACH_ROUND, _WARM_UPS = 10, 3
_ANSWER_TOKENS = 2  # an answer's last token also waits for the scheduler to count the request
_REST_S = 0.05  # so that no request waits for the tidying after the last


def overhead(bench: BenchContext) -> Figures:
    """Measures over HTTP and gRPC, with a handoff and without.

    One service serves both cases, since one token more is what takes a handoff.
    """
    lengths = {"no handoff": SHORT_TOKENS, "with a handoff": SHORT_TOKENS + 1}
    settings = bench.changed(
        prefill=max(bench.settings.prefill, 1), short_prompt_tokens=SHORT_TOKENS, handoff="always"
    )
    count, rows = _REQUESTS_EACH_ROUND * bench.rounds, {}
    with running_service(settings) as service, bench.stage("Overhead", 4) as advance:
        for api, address in (("HTTP", service.http), ("gRPC", service.grpc)):
            for name, length in lengths.items():
                prompts = [new_prompt(bench, length) for _ in range(_WARM_UPS + count)]
                streams = asyncio.run(_in_turn(bench, address, prompts))[_WARM_UPS:]
                handed_off = [stream.outcome.phases["first_token_s"] > 0 for stream in streams]
                if length > SHORT_TOKENS and not all(handed_off):
                    raise ShoalError("a handoff failed, and the decode worker prefilled instead")
                rows[f"{api}, {name}"] = _row(streams)
                advance(1)
    title = f"Milliseconds to the first token of a {SHORT_TOKENS}-token prompt"
    return Figures(f"{title}: median (range) of {count}", rows)


async def _in_turn(bench: BenchContext, address: str, prompts: list[list[int]]) -> list[Stream]:
    streams, timeout_s = [], bench.settings.request_timeout_s
    async with open_caller(address, CallOptions(recipe="exact")) as caller:
        for prompt in prompts:
            await asyncio.sleep(_REST_S)
            streams.append(await timed_stream(caller, prompt, _ANSWER_TOKENS, timeout_s))
    return streams


def _row(streams: list[Stream]) -> dict[str, float | RatioSpread]:
    def phases_ms(*names: str) -> list[float]:
        return [1000 * sum(stream.outcome.phases[name] for name in names) for stream in streams]

    seen_ms = [1000 * stream.to_first_token_s for stream in streams]
    compute_ms = phases_ms("prefill_s", "first_token_s")
    added_ms = [seen - compute for seen, compute in zip(seen_ms, compute_ms, strict=True)]
    return {
        "at the client": median(seen_ms),
        "computing": median(compute_ms),
        "added": RatioSpread.of(added_ms),
        "of which queue": median(phases_ms("queue_s")),
        "of which handoff": median(phases_ms("handoff_s")),
    }
