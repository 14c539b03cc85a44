"""Scales requests, and fits them to a model's context. Prompts that shared a prefix still do."""

from dataclasses import replace

from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.services.infra.errors import ShoalError


def scaled(load: Load, prompts: float, outputs: float) -> Load:
    def scale(one: PlannedCall) -> PlannedCall:
        return replace(
            one,
            prompt_tokens=max(round(one.prompt_tokens * prompts), 1),
            output_tokens=max(round(one.output_tokens * outputs), min(one.output_tokens, 2)),
            piece_tokens=one.piece_tokens * prompts,
        )

    return load if prompts == outputs == 1 else load.with_requests(list(map(scale, load.requests)))


def fitted(load: Load, room: int, skip: bool) -> Load:
    """Any request with more than `room` tokens is left out, or loses the end of both its parts."""

    def fits(one: PlannedCall) -> bool:
        return one.prompt_tokens + one.output_tokens <= room

    def shorten(one: PlannedCall) -> PlannedCall:
        share = room / (one.prompt_tokens + one.output_tokens)
        output = min(max(round(share * one.output_tokens), min(one.output_tokens, 2)), room - 1)
        return replace(one, prompt_tokens=room - output, output_tokens=output)

    count, total = sum(not fits(one) for one in load.requests), len(load.requests)
    if not count:
        return load
    if room < 2 or (skip and count == total):
        raise ShoalError(f"no request fits in {max(room, 0)} tokens; see --length-scale")
    note = f"{count:,} of {total:,} requests were longer than {room:,} tokens, and were "
    if skip:
        return load.with_requests(list(filter(fits, load.requests)), note + "left out")
    kept = [one if fits(one) else shorten(one) for one in load.requests]
    return load.with_requests(kept, note + "scaled down to that")
