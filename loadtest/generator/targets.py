"""Chooses latency targets for a load that was given none."""

from shoal.loadtest.traffic.planned import PlannedCall
from shoal.loadtest.units import seconds
from shoal.services.capacity.model import LatencyTargets

TTFT_MULTIPLE = 3
TBT_MULTIPLE = 4


def default_targets(
    ttft_s: float | None, tbt_s: float | None, unloaded: LatencyTargets, long: PlannedCall
) -> tuple[LatencyTargets, list[str]]:
    """Returns the given targets, or multiples of a lone request's latencies with notes on them."""
    notes = [
        f"the target {name} is {multiple} times the {seconds(alone_s)} of a lone request with "
        f"{long.prompt_tokens:,} prompt tokens, the 90th percentile"
        for name, given, multiple, alone_s in (
            ("to first token", ttft_s, TTFT_MULTIPLE, unloaded.ttft_s),
            ("between tokens", tbt_s, TBT_MULTIPLE, unloaded.tbt_s),
        )
        if not given
    ]
    ttft_s = ttft_s or float(f"{TTFT_MULTIPLE * unloaded.ttft_s:.3g}")
    return LatencyTargets(ttft_s, tbt_s or float(f"{TBT_MULTIPLE * unloaded.tbt_s:.3g}")), notes
