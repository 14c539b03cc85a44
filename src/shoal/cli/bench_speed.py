"""The flags of `shoal bench` that name peers, and that size the parts which measure speed."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from typing import TYPE_CHECKING

from shoal.cli import flags
from shoal.loadtest.bench.speed.sizes import (
    CONTESTS,
    DECODE_TOKENS,
    GROWTH,
    GROWTH_BATCH,
    SHORT_TOKENS,
    Batch,
    GoodputTraffic,
    SpeedSizes,
)
from shoal.services.infra.errors import ShoalError

if TYPE_CHECKING:
    from shoal.loadtest.bench.speed.contenders import Contender

USUAL = ("lengths", "decode")
PARTS = (*CONTESTS, "bandwidth", "overhead", "growth", "kernels")


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("speed, and other servers")
    for flag, metavar, meaning in (
        ("--against", "NAME=URL", "an OpenAI-compatible server of this model, to take turns with"),
        ("--pause", "NAME=PID,PID", "pause these and their children outside that server's turn"),
        ("--only-in", "NAME=PART,PART", f"use that server in only these of {', '.join(CONTESTS)}"),
    ):
        described = f"{meaning}; may be repeated"
        group.add_argument(flag, type=_named, action="append", metavar=metavar, help=described)
    for flag, kind, default, metavar, meaning in (
        ("--lengths", _lengths, "2048,4096,7680", "N,N", "of prompts; growth takes the longest"),
        ("--warm-up", flags.positive, "1", "N", "untimed prompt tokens for each server, at least"),
        ("--batches", _batches, "1x128,1x2048,16x1024", "NxN,NxN", "streams x context, for decode"),
        ("--goodput-in", flags.positive, "3000", "N", "prompt tokens, for goodput"),
        ("--goodput-out", flags.positive, "100", "N", "answer tokens, for goodput"),
        ("--goodput-requests", flags.positive, "20", "N", "at each rate that is tried"),
        ("--goodput-steps", flags.positive, "4", "N", "rates tried on each server"),
    ):
        described = f"{meaning} (default: {default})"
        group.add_argument(flag, type=kind, default=default, metavar=metavar, help=described)


def sizes_from(arguments: Namespace) -> SpeedSizes:
    traffic = GoodputTraffic(
        arguments.goodput_in,
        arguments.goodput_out,
        arguments.goodput_requests,
        arguments.goodput_steps,
    )
    return SpeedSizes(arguments.lengths, arguments.batches, traffic, arguments.warm_up)


def peers_from(arguments: Namespace, parts: Collection[str]) -> "list[Contender]":
    from shoal.loadtest.bench.speed.contenders import find_peer

    urls, pids, scopes = (_by_name(arguments, flag) for flag in ("against", "pause", "only-in"))
    peers = []
    for name, url in urls.items():
        ids = pids[name].split(",") if name in pids else []
        if not all(map(str.isdecimal, ids)):
            raise ShoalError(f"--pause: {pids[name]!r} is not a list of process ids")
        scope = scopes[name].split(",") if name in scopes else CONTESTS
        if unknown := set(scope) - set(CONTESTS):
            raise ShoalError(f"--only-in: {min(unknown)} is not one of {', '.join(CONTESTS)}")
        peers.append(find_peer(name, url, list(map(int, ids)), scope))
    if "goodput" in parts and not any("goodput" in peer.parts for peer in peers):
        raise ShoalError("--against: goodput takes its targets from a peer, so it needs one")
    return peers


def require_room(arguments: Namespace, parts: Collection[str], context: int) -> None:
    sizes = sizes_from(arguments)
    longest, traffic = max(sizes.lengths), sizes.traffic
    for part, flag, tokens in (
        ("lengths", "--lengths", longest + 1),
        ("decode", "--batches", max(batch.context for batch in sizes.batches) + DECODE_TOKENS),
        ("goodput", "--goodput-in", traffic.prompt_tokens + traffic.output_tokens),
        ("overhead", "max_context", SHORT_TOKENS + 2),
        ("growth", "--lengths", longest + 1),
        ("growth", "max_context", GROWTH_BATCH.context + DECODE_TOKENS),
    ):
        if part in parts and tokens > context:
            raise ShoalError(f"{flag}: {part} needs {tokens} tokens, and the context is {context}")
    if "growth" in parts and longest < GROWTH:
        raise ShoalError(f"--lengths: growth needs one of at least {GROWTH}")
    if "goodput" in parts and traffic.output_tokens < 2:
        raise ShoalError("--goodput-out: a time between tokens needs at least 2")


def _by_name(arguments: Namespace, flag: str) -> dict[str, str]:
    pairs = getattr(arguments, flag.replace("-", "_")) or ()
    if len(dict(pairs)) < len(pairs):
        raise ShoalError(f"--{flag}: a name is given twice")
    if unknown := dict(pairs).keys() - dict(arguments.against or ()).keys():
        raise ShoalError(f"--{flag}: no --against is named {min(unknown)}")
    return dict(pairs)


def _named(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w.+-]+)=(.+)", text)):
        raise ArgumentTypeError(f"{text!r} does not start with a name and =")
    return found[1], found[2]


def _lengths(text: str) -> list[int]:
    return sorted({flags.positive(length) for length in text.split(",")})


def _batches(text: str) -> list[Batch]:
    pairs = [batch.split("x") for batch in dict.fromkeys(text.split(","))]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentTypeError(f"{text!r} is not a list such as 1x128,16x1024")
    return [Batch(*map(flags.positive, pair)) for pair in pairs]
