"""Generates the built-in workloads. Their lengths are our choice, and come from no real traffic."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from random import Random

from shoal.loadtest.traffic.planned import Load, PlannedCall, Turn, piece_of

_PIECE_TOKENS = 128
_DOCUMENTS = 32
_SESSIONS = 8  # at once
_MOST_TURNS = 8
_SYSTEM_TOKENS = 2048  # of an agent in a loop


def _length(rng: Random, median: int, spread: float) -> int:
    """Draws a log-normal length, within a factor of eight of the median."""
    length = rng.lognormvariate(math.log(median), spread)
    return round(min(max(length, median / 8, 2), median * 8))


def _request(
    shared: str, shared_tokens: int, unique_tokens: int, output_tokens: int
) -> PlannedCall:
    pieces = tuple(piece_of(shared, index) for index in range(shared_tokens // _PIECE_TOKENS))
    return PlannedCall(0, shared_tokens + unique_tokens, output_tokens, "", pieces, _PIECE_TOKENS)


def _chat(rng: Random) -> Iterator[PlannedCall]:
    while True:
        yield _request("system", 128, _length(rng, 300, 0.9), _length(rng, 200, 0.7))


def _retrieval(rng: Random) -> Iterator[PlannedCall]:
    lengths = [_length(rng, 3000, 0.4) for _ in range(_DOCUMENTS)]
    popularity = [1 / rank for rank in range(1, _DOCUMENTS + 1)]
    while True:
        [document] = rng.choices(range(_DOCUMENTS), popularity)
        question, answer = _length(rng, 80, 0.5), _length(rng, 120, 0.6)
        yield _request(f"document {document}", lengths[document], question, answer)


def _agents(rng: Random) -> Iterator[PlannedCall]:
    """Yields turns whose prompt is the last turn's, then its answer and a tool's result."""
    tools, names = _request("tools", 1024, 0, 0), count()

    def session() -> Iterator[PlannedCall]:
        name, tokens = f"session {next(names)}", 0
        for _ in range(rng.randint(2, _MOST_TURNS)):
            tokens, answer = tokens + _length(rng, 400, 0.7), _length(rng, 100, 0.6)
            history = _request(name, tokens, tools.prompt_tokens, answer)
            yield replace(history, pieces=tools.pieces + history.pieces)
            tokens += answer

    return _interleaved(session)


def _tool_loops(rng: Random) -> Iterator[PlannedCall]:
    """Yields conversations in which each turn waits for the last answer, and then for a tool."""
    system, names = _request("agent", _SYSTEM_TOKENS, 0, 0), count()

    def session() -> Iterator[PlannedCall]:
        name, tokens = next(names), _length(rng, 100, 0.5)
        for number in range(1, rng.randint(3, _MOST_TURNS) + 1):
            answer, pause_s = _length(rng, 60, 0.6), _length(rng, 1000, 1) / 1000
            history = _request(f"loop {name}", tokens, _SYSTEM_TOKENS, answer)
            turn = Turn(name, number, pause_s, len(system.pieces))
            yield replace(history, pieces=system.pieces + history.pieces, turn=turn)
            tokens += answer + _length(rng, 300, 0.7)

    return _interleaved(session)


def _interleaved(session: Callable[[], Iterator[PlannedCall]]) -> Iterator[PlannedCall]:
    """Takes a turn of each of several sessions in rotation, and replaces any that has ended."""
    sessions = [session() for _ in range(_SESSIONS)]
    for turn in count():
        if (request := next(sessions[turn % _SESSIONS], None)) is None:
            sessions[turn % _SESSIONS] = session()
            request = next(sessions[turn % _SESSIONS])
        yield request


def _documents(rng: Random) -> Iterator[PlannedCall]:
    while True:
        yield PlannedCall(0, _length(rng, 12_000, 0.5), _length(rng, 250, 0.5))


def _tenants(rng: Random) -> Iterator[PlannedCall]:
    sources = {"chat": _chat(rng), "search": _retrieval(rng), "batch": _documents(rng)}
    while True:
        [tenant] = rng.choices(list(sources), [6, 3, 1])
        yield replace(next(sources[tenant]), tenant=tenant)


WORKLOADS: dict[str, Callable[[Random], Iterator[PlannedCall]]] = {
    "chat": _chat,
    "retrieval": _retrieval,
    "agents": _agents,
    "tool-loops": _tool_loops,
    "documents": _documents,
    "tenants": _tenants,
}


def workload(name: str, requests: int, seed: int) -> Load:
    """Returns a built-in workload's requests, which have no times yet."""
    return Load(name, list(islice(WORKLOADS[name](Random(f"{name} {seed}")), requests)))
