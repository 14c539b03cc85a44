"""Keeps one gRPC stream to each decode worker, which all the gateway's attempts there share."""

import asyncio
from collections.abc import Callable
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

OnToken = Callable[[pb.Token | LostError], None]
"""This is called as each token is read, so it must not block. Nothing follows an error."""


class _WorkerStream:
    def __init__(self) -> None:
        self.outbox = Outbox()
        self.listeners: dict[int, OnToken] = {}  # by open attempt

    async def read(self, call: Any) -> None:
        async for batch in call:
            for token in map(pb.Token.FromString, batch.items):
                if (on_token := self.listeners.get(token.attempt)) is not None:
                    if token.finish_reason or token.refusal or token.HasField("setback"):
                        del self.listeners[token.attempt]
                    on_token(token)


class DecodeStreams:
    """Opens a stream to a worker on first use, and keeps it until the worker ends or freezes."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._streams: dict[str, _WorkerStream] = {}  # by the worker's name
        self._tasks: set[asyncio.Task[None]] = set()
        self._attempt_ids = count()

    def start(self, command: pb.Command, on_token: OnToken) -> Callable[[], None]:
        """Numbers and sends a start command. Returns a function that cancels it, if not over."""
        stream = self._stream_to(command.start.placement.decode)
        command.attempt = attempt = next(self._attempt_ids)
        stream.listeners[attempt] = on_token
        stream.outbox.put(command)

        def cancel() -> None:
            if stream.listeners.pop(attempt, None):
                stream.outbox.put(pb.Command(attempt=attempt))

        return cancel

    async def close(self) -> None:
        await cancel_all(list(self._tasks))

    def _stream_to(self, worker: pb.Peer) -> _WorkerStream:
        if worker.name not in self._streams:
            stream = self._streams[worker.name] = _WorkerStream()
            task = asyncio.create_task(self._run(stream, worker.name, worker.address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
        return self._streams[worker.name]

    async def _run(self, stream: _WorkerStream, name: str, address: str) -> None:
        channel, reason = self._network.connect(address), "the decode worker ended the call"
        try:
            with rpc.stream_to("the decode worker", stubs.DecodeStub(channel).Generate()) as call:
                sending = stream.outbox.send_for_ever(partial(rpc.send, call))
                await until_one_ends(stream.read(call), sending)
        except Exception as error:
            reason = first_line(error)
        finally:
            del self._streams[name]
            for on_token in stream.listeners.values():
                on_token(LostError(reason))
            await channel.close()
