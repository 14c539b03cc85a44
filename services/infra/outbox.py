"""Gathers small messages into batches, since gRPC's cost is mostly for each message."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from google.protobuf.message import Message

from shoal.proto import worker_pb2 as pb

_BATCH_BYTES = 2**20  # which its last item may take it past


class Outbox:
    """Queues messages for one stream.

    Nothing is held back: a batch is what was put while the last one was being written.
    """

    def __init__(self) -> None:
        self._items: deque[bytes] = deque()
        self._filled = asyncio.Event()

    def put(self, message: Message) -> None:
        self._items.append(message.SerializeToString())
        self._filled.set()

    async def send_for_ever(self, write: Callable[[pb.Batch], Awaitable[None]]) -> None:
        """Writes batches until it is cancelled."""
        while await self._filled.wait():
            items, size = [], 0
            while self._items and size < _BATCH_BYTES:
                items.append(self._items.popleft())
                size += len(items[-1])
            if not self._items:
                self._filled.clear()
            await write(pb.Batch(items=items))
