"""Gives requests their times of arrival."""

import math
import random
from dataclasses import replace
from itertools import accumulate

from shoal.loadtest.traffic.planned import Load

ARRIVALS = ("poisson", "bursty", "ramp")
_BURSTY_VARIATION = 3  # the gaps' standard deviation over their mean; Poisson's is 1


def arriving(load: Load, kind: str, rate: float, seed: int) -> Load:
    """Spaces the requests at exactly this mean rate.

    A ramp rises evenly from nothing to twice that.
    """
    rng, count = random.Random(f"arrivals {seed}"), len(load.requests)
    shape = _BURSTY_VARIATION**-2 if kind == "bursty" else 1
    times = [0.0, *accumulate(rng.gammavariate(shape, 1) for _ in range(count - 1))]
    shares = [time / (times[-1] or 1) for time in times]
    if kind == "ramp":
        shares = [math.sqrt(share) for share in shares]
    span_s = (count - 1) / rate
    pairs = zip(load.requests, shares, strict=True)
    return load.with_requests([replace(request, at_s=share * span_s) for request, share in pairs])


def stretched(load: Load, factor: float) -> Load:
    """Multiplies every time of arrival by `factor`."""
    return load.with_requests(
        [replace(request, at_s=request.at_s * factor) for request in load.requests]
    )
