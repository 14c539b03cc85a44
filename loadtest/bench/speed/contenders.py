"""Lets several servers take turns, and keeps each off the cores outside its turn."""

import signal
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from shoal import admin
from shoal.loadtest.bench.figures import BenchContext
from shoal.loadtest.bench.speed.sizes import CONTESTS
from shoal.loadtest.generator.callers import CallOptions
from shoal.loadtest.generator.servers import openai_server
from shoal.loadtest.service import running_service
from shoal.services.infra.errors import ShoalError

_WAKE_S = 0.3  # for the timers that fell due in a pause
_LONGEST_PAUSE_S = 3600


@dataclass(frozen=True)
class Contender:
    """Represents a server under test, or one recipe of Shoal's service."""

    name: str
    address: str
    options: CallOptions
    processes: Sequence[psutil.Process] = ()  # paused, with their children, except during `turn`
    parts: Collection[str] = CONTESTS  # that it takes turns in

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wakes the server's processes, and pauses them again afterwards."""
        _signal_all(self.processes, signal.SIGCONT)
        try:
            time.sleep(_WAKE_S if self.processes else 0)
            yield
        finally:
            _signal_all(self.processes, signal.SIGSTOP)


@dataclass(frozen=True)
class Entrants:
    """Holds everything that takes turns: Shoal's recipes, and the other servers."""

    recipes: dict[str, Contender]  # all of one service
    peers: Sequence[Contender]
    worker: dict[str, Any]  # the status of one of that service's workers

    def peers_in(self, part: str) -> list[Contender]:
        """Returns the other servers that take turns in this part."""
        return [peer for peer in self.peers if part in peer.parts]


def recipe_contender(
    recipe: str, address: str, processes: Sequence[psutil.Process] = ()
) -> Contender:
    """Returns one of Shoal's recipes.

    Its salt keeps it from finding the blocks that another recipe made of the same prompt.
    """
    return Contender(recipe, address, CallOptions(recipe=recipe, cache_salt=recipe), processes)


def find_peer(name: str, url: str, pids: Sequence[int], parts: Collection[str]) -> Contender:
    """Returns another server as a contender, with the first model that it lists."""
    server = openai_server(url, CallOptions(), "--against")
    if not server.model:
        raise ShoalError(f"--against: {name} lists no model at {server.address}/v1/models")
    processes = [_pausable(pid) for pid in pids]
    return Contender(name, server.address, CallOptions(model=server.model), processes, parts)


@contextmanager
def contest(bench: BenchContext, peers: Sequence[Contender]) -> Iterator[Entrants]:
    """Starts Shoal's service. It is paused in the turns of peers, since even idling takes time."""
    if taken := {peer.name for peer in peers} & bench.profile.recipes.keys():
        raise ShoalError(f"--against: {min(taken)} is the name of a recipe")
    long_timeouts = bench.changed(
        heartbeat_timeout_s=_LONGEST_PAUSE_S, step_timeout_s=_LONGEST_PAUSE_S
    )
    with running_service(long_timeouts if peers else bench.settings) as service:
        state = admin.status(service.http)
        processes = [service.process] if peers else []
        recipes = state["recipes"] if bench.settings.prefill else ["exact"]
        by_recipe = {
            recipe: recipe_contender(recipe, service.http, processes) for recipe in recipes
        }
        with paused(processes):
            yield Entrants(by_recipe, peers, state["workers"][0])


@contextmanager
def paused(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """Stops these processes and their children, and wakes them again however the block ends."""
    try:
        _signal_all(processes, signal.SIGSTOP)
        yield
    finally:
        _signal_all(processes, signal.SIGCONT)


def _pausable(pid: int) -> psutil.Process:
    try:
        process = psutil.Process(pid)
        if process in (psutil.Process(), *psutil.Process().parents()):
            raise ShoalError(f"--pause: pausing process {pid} would pause this command too")
        process.send_signal(0)
    except (psutil.Error, ValueError, OverflowError) as error:
        raise ShoalError(f"--pause: there is no process {pid} that you may signal") from error
    return process


def _signal_all(roots: Sequence[psutil.Process], number: int) -> None:
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
