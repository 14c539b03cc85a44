"""The gateway's one call to each decode worker, which all its attempts there share."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import LostError, first_line
from shoal.services.infra.network import Network
from shoal.services.infra.outbox import Outbox
from shoal.services.infra.waiting import cancel_all, until_one_ends

Hear = Callable[[pb.Token | LostError], None]
"""Called as each token is read, so it must not wait. Nothing follows an error."""


class _Line:
    def __init__(self) -> None:
        self.outbox = Outbox()
        self.open: dict[int, Hear] = {}  # by attempt

    async def read(self, call: Any) -> None:
        async for batch in call:
            for token in map(pb.Token.FromString, batch.items):
                if (hear := self.open.get(token.attempt)) is not None:
                    if token.finish_reason or token.refusal or token.HasField("setback"):
                        del self.open[token.attempt]
                    hear(token)


class DecodeStreams:
    """A line stays open until it fails, as it does when its worker ends or freezes."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._lines: dict[str, _Line] = {}  # by the worker's name
        self._keepers: set[asyncio.Task[None]] = set()
        self._numbers = count()

    @contextmanager
    def attempt(self, work: pb.DecodeRequest, timeout_s: float, hear: Hear) -> Iterator[None]:
        """Leaving cancels it, unless it is over."""
        line, number = self._to(work.placement.decode), next(self._numbers)
        line.open[number] = hear
        line.outbox.put(pb.Command(attempt=number, start=work, timeout_s=timeout_s))
        try:
            yield
        finally:
            if line.open.pop(number, None):
                line.outbox.put(pb.Command(attempt=number))

    async def close(self) -> None:
        await cancel_all(list(self._keepers))

    def _to(self, worker: pb.Peer) -> _Line:
        if worker.name not in self._lines:
            line = self._lines[worker.name] = _Line()
            keeper = asyncio.create_task(self._keep(line, worker.name, worker.address))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.remove)
        return self._lines[worker.name]

    async def _keep(self, line: _Line, name: str, address: str) -> None:
        channel, reason = self._network.connect(address), "the decode worker ended the call"
        try:
            with rpc.stream_to("the decode worker", stubs.DecodeStub(channel).Generate()) as call:
                sending = line.outbox.send_for_ever(partial(rpc.send, call))
                await until_one_ends(line.read(call), sending)
        except Exception as error:
            reason = first_line(error)
        finally:
            del self._lines[name]
            for hear in line.open.values():
                hear(LostError(reason))
            await channel.close()
