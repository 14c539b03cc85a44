"""Says what limits a service, live or simulated, and what to change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from shoal.services.capacity.usage import PoolUse, Usage
from shoal.services.scheduler.core.costs import NEVER_WORTH_IT

Limit = Literal["prefill", "decode", "transfer", "memory", "none"]

_BUSY = 0.85
_IDLE = 0.25
_NO_BATCHING = 1.2  # fewer streams a step than this
_LATE_SHARE = 0.05
_QUEUED = 0.25  # requests, on average
_HANDOFF_SHARE = 0.25  # of the time from the start of prefill to the end of the handoff
_HANDOFF_S = 0.02  # less than this is round trips, which a faster link would not shorten
_PREEMPTED_SHARE = 0.02


@dataclass(slots=True)
class Symptoms:
    """What one request shows of the service's limits."""

    prefill_s: float = 0.0
    handoff_s: float = 0.0
    late_first: bool = False
    late_between: bool = False
    preempted: bool = False


@dataclass(frozen=True)
class Verdict:
    """Names what limits a service, and says what to change."""

    limit: Limit
    advice: str  # whole sentences


def diagnose(usage: Usage, requests: Sequence[Symptoms], no_link: bool = False) -> Verdict:
    """Returns the verdict on a span of time and its requests.

    `no_link` says that there are prefill workers, and that no link to them is worth a handoff.
    """
    if no_link:
        return Verdict(
            "transfer",
            "Transfer is the limit: no link is fast enough for a handoff, so the prefill workers "
            "are idle. Use a faster network, or make them decode workers.",
        )
    if not requests and not usage.prefill_busy_s + usage.decode_busy_s:
        return Verdict("none", "The service is idle.")
    # A pool that cannot keep up soon fills its memory too, so that comes after its compute.
    pools = usage.pools()
    return (
        _transfer_limit(requests)
        or (_prefill_limit(usage, requests) if pools.decode_prompts > _BUSY else None)
        or _decode_limit(pools, requests)
        or _decode_capacity_limit(usage, requests)
        or _prefill_limit(usage, requests)
        or Verdict("none", "Nothing is at its limit.")
    )


def links_unused(links: Sequence[Mapping[str, Any]]) -> bool:
    """Says whether every link in a status has failed to pair, or is too slow for any prompt."""
    return bool(links) and all(
        link["transport"] == "none" or link["note"].startswith(NEVER_WORTH_IT) for link in links
    )


def _transfer_limit(requests: Sequence[Symptoms]) -> Verdict | None:
    handed_off = [request for request in requests if request.handoff_s > 0]
    handoff_s = sum(request.handoff_s for request in handed_off)
    total_s = handoff_s + sum(request.prefill_s for request in handed_off)
    if handoff_s <= max(_HANDOFF_SHARE * total_s, _HANDOFF_S * len(handed_off)):
        return None
    return Verdict(
        "transfer",
        f"Transfer is the limit: {handoff_s / total_s:.0%} of a prompt's time goes to waiting for "
        "its blocks. Use NIXL over a faster link, or raise short_prompt_tokens.",
    )


def _decode_capacity_limit(usage: Usage, requests: Sequence[Symptoms]) -> Verdict | None:
    """Looks for a lack of blocks or batch slots on decode workers, which holds back prompts too."""
    threshold_s = max(_QUEUED * usage.elapsed_s, usage.wait_prefill_s)
    preempted = sum(request.preempted for request in requests)
    if usage.wait_memory_s > max(threshold_s, usage.wait_decode_s) or (
        preempted > _PREEMPTED_SHARE * len(requests)
    ):
        return Verdict(
            "memory",
            "Memory is the limit: requests wait for blocks on the decode workers, or are "
            "preempted. Raise cache_gib, or add decode workers.",
        )
    if usage.wait_decode_s > threshold_s:
        return Verdict(
            "decode",
            "Decode is the limit: requests wait for a place in a batch. Add decode workers, or "
            "raise max_batch if tokens come fast enough.",
        )
    return None


def _decode_limit(pools: PoolUse, requests: Sequence[Symptoms]) -> Verdict | None:
    slow = _share(request.late_between for request in requests)
    if slow <= max(_share(request.late_first for request in requests) / 2, _LATE_SHARE):
        return None
    remedy = "Add workers" if pools.prefill_busy is None else "Add decode workers"
    if pools.decode_batch < _NO_BATCHING and pools.decode_prompts < _IDLE * pools.decode_busy:
        remedy = "More workers would not help: use faster hardware, or loosen the target"
    elif pools.prefill_busy is not None and pools.decode_prompts > 1 - _BUSY:
        remedy += ", or send more of their prompts to prefill workers"
    return Verdict(
        "decode",
        f"Decode is the limit: {slow:.0%} of answers stream too slowly, at "
        f"{pools.decode_batch:.1f} streams a step. {remedy}.",
    )


def _share(flags: Iterable[bool]) -> float:
    return fmean([*flags] or [False])


def _prefill_limit(usage: Usage, requests: Sequence[Symptoms]) -> Verdict | None:
    """Gives as its reasons only the measures that are past their thresholds."""
    pools, late_first = usage.pools(), _share(request.late_first for request in requests)
    busy = pools.prefill_busy or 0
    use, remedy = f"its workers are busy {busy:.0%}", "Add prefill workers, or use a quicker recipe"
    if pools.prefill_busy is None:
        use, remedy = f"the workers compute prompts {pools.decode_prompts:.0%}", "Add workers"
    elif busy < pools.decode_prompts:
        use = f"the decode workers compute prompts {pools.decode_prompts:.0%}"
        remedy = "Add prefill workers, or if they are idle lower short_prompt_tokens"
    reasons = []
    if max(busy, pools.decode_prompts) >= _BUSY:
        reasons.append(f"{use} of the time")
    if usage.wait_prefill_s > _QUEUED * usage.elapsed_s:
        reasons.append(
            f"requests queued for prefill workers during {usage.prefill_queue_s:.0f} s of "
            f"{usage.elapsed_s:.0f}, {usage.wait_prefill_s / usage.prefill_queue_s:.1f} at a time"
        )
    elif max(busy, pools.decode_prompts) < _IDLE:
        remedy += ". But at so little use, the target may be too tight for any size of pool"
    if late_first > _LATE_SHARE:
        reasons.append(f"{late_first:.0%} of first tokens are late")
    if not reasons:
        return None
    return Verdict("prefill", f"Prefill is the limit: {', and '.join(reasons)}. {remedy}.")
