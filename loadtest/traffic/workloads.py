"""Built-in workloads. Their lengths are our own choice, and come from no measured traffic."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from random import Random

from shoal.loadtest.traffic.planned import Load, PlannedCall, piece_of

_PIECE_TOKENS = 128
_DOCUMENTS = 32
_SESSIONS = 8  # at once
_MOST_TURNS = 8


def _length(chance: Random, median: int, spread: float) -> int:
    """Log-normal, within a factor of eight."""
    length = chance.lognormvariate(math.log(median), spread)
    return round(min(max(length, median / 8, 2), median * 8))


def _request(shared: str, shared_tokens: int, own_tokens: int, output_tokens: int) -> PlannedCall:
    pieces = tuple(piece_of(shared, index) for index in range(shared_tokens // _PIECE_TOKENS))
    return PlannedCall(0, shared_tokens + own_tokens, output_tokens, "", pieces, _PIECE_TOKENS)


def _chat(chance: Random) -> Iterator[PlannedCall]:
    while True:
        yield _request("system", 128, _length(chance, 300, 0.9), _length(chance, 200, 0.7))


def _retrieval(chance: Random) -> Iterator[PlannedCall]:
    lengths = [_length(chance, 3000, 0.4) for _ in range(_DOCUMENTS)]
    popularity = [1 / rank for rank in range(1, _DOCUMENTS + 1)]
    while True:
        [document] = chance.choices(range(_DOCUMENTS), popularity)
        question, answer = _length(chance, 80, 0.5), _length(chance, 120, 0.6)
        yield _request(f"document {document}", lengths[document], question, answer)


def _agents(chance: Random) -> Iterator[PlannedCall]:
    """Each turn's prompt is the last one's, then its answer and a tool's result."""
    tools, names = _request("tools", 1024, 0, 0), count()

    def session() -> Iterator[PlannedCall]:
        name, tokens = f"session {next(names)}", 0
        for _ in range(chance.randint(2, _MOST_TURNS)):
            tokens, answer = tokens + _length(chance, 400, 0.7), _length(chance, 100, 0.6)
            own = _request(name, tokens, tools.prompt_tokens, answer)
            yield replace(own, pieces=tools.pieces + own.pieces)
            tokens += answer

    sessions = [session() for _ in range(_SESSIONS)]
    for turn in count():
        if (request := next(sessions[turn % _SESSIONS], None)) is None:
            sessions[turn % _SESSIONS] = session()
            request = next(sessions[turn % _SESSIONS])
        yield request


def _documents(chance: Random) -> Iterator[PlannedCall]:
    while True:
        yield PlannedCall(0, _length(chance, 12_000, 0.5), _length(chance, 250, 0.5))


def _tenants(chance: Random) -> Iterator[PlannedCall]:
    sources = {"chat": _chat(chance), "search": _retrieval(chance), "batch": _documents(chance)}
    while True:
        [tenant] = chance.choices(list(sources), [6, 3, 1])
        yield replace(next(sources[tenant]), tenant=tenant)


WORKLOADS: dict[str, Callable[[Random], Iterator[PlannedCall]]] = {
    "chat": _chat,
    "retrieval": _retrieval,
    "agents": _agents,
    "documents": _documents,
    "tenants": _tenants,
}


def workload(name: str, requests: int, seed: int) -> Load:
    """With no times yet."""
    return Load(name, list(islice(WORKLOADS[name](Random(f"{name} {seed}")), requests)))
