"""Scales requests, and fits them to a model's context. Prompts that shared a prefix still do."""

from dataclasses import replace

from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.services.infra.errors import ShoalError


def scaled(load: Load, prompts: float, outputs: float) -> Load:
    """Multiplies the lengths of prompts and of answers."""

    def scale(request: PlannedCall) -> PlannedCall:
        return replace(
            request,
            prompt_tokens=max(round(request.prompt_tokens * prompts), 1),
            output_tokens=max(
                round(request.output_tokens * outputs), min(request.output_tokens, 2)
            ),
            piece_tokens=request.piece_tokens * prompts,
        )

    return load if prompts == outputs == 1 else load.with_requests(list(map(scale, load.requests)))


def fitted(load: Load, room: int, skip: bool) -> Load:
    """Fits every request into `room` tokens.

    A longer one is left out, or has both its prompt and its answer shortened.
    """

    def fits(request: PlannedCall) -> bool:
        return request.prompt_tokens + request.output_tokens <= room

    def shorten(request: PlannedCall) -> PlannedCall:
        share = room / (request.prompt_tokens + request.output_tokens)
        output = min(
            max(round(share * request.output_tokens), min(request.output_tokens, 2)), room - 1
        )
        return replace(request, prompt_tokens=room - output, output_tokens=output)

    outgrown = [one for one in load.requests if one.turn and one.turn.number > 1 and not fits(one)]
    if outgrown:  # such a turn holds all the earlier ones, so it cannot be shortened
        note = f"{len(outgrown):,} later turns would outgrow {room:,} tokens, and were left out"
        left_out = set(outgrown)
        load = load.with_requests([one for one in load.requests if one not in left_out], note)
    count, total = sum(not fits(request) for request in load.requests), len(load.requests)
    if not count:
        return load
    if room < 2 or (skip and count == total):
        raise ShoalError(f"no request fits in {max(room, 0)} tokens; see --length-scale")
    note = f"{count:,} of {total:,} requests were longer than {room:,} tokens, and were "
    if skip:
        return load.with_requests(list(filter(fits, load.requests)), note + "left out")
    kept = [request if fits(request) else shorten(request) for request in load.requests]
    return load.with_requests(kept, note + "scaled down to that")
