"""Stands between the scheduler and an index, so that no fault of the index reaches a request."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.waiting import wait_at_most
from shoal.services.kv_cache.keys import Key, Overlap, overlaps
from shoal.services.scheduler.index.interface import PrefixIndex

_LOOKUP_TIMEOUT_S = 0.1
_CHECK_S = 1
_MOST_UNWRITTEN_KEYS = 2**20
_MOST_TO_FORGET = 4096
logger = logging.getLogger(__name__)


class GuardedIndex:
    """An index that writes in the background, and gives up early on look-ups.

    While there is a `problem`, neither is tried. Once the index works again, or is found to have
    lost its data, `generation` goes up, and the scheduler asks every worker for all its keys.
    """

    def __init__(self, index: PrefixIndex) -> None:
        self.name = index.name
        self.problem = ""
        self.generation = 0
        self._index = index
        self._writes: deque[tuple[Callable[[], Awaitable[None]], int]] = deque()
        self._unwritten_keys = 0
        self._to_forget: deque[str] = deque(maxlen=_MOST_TO_FORGET)
        self._wake = asyncio.Event()
        self._slow = False  # from a failed look-up until a check is answered quickly

    @property
    def status_note(self) -> str:
        """The reason why look-ups are being skipped, if they are."""
        slow = f"it takes over {_LOOKUP_TIMEOUT_S} s to answer" if self._slow else ""
        return self.problem or slow

    async def overlap(self, landmarks: Mapping[int, bytes]) -> Overlap:
        """Returns how much of a prompt each worker has cached, or nothing if the index fails."""
        if self.status_note or not landmarks:
            return {}
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                holders = await self._index.find(list(landmarks.values()))
        except (TimeoutError, UnavailableError):
            self._slow = True
            return {}
        return overlaps(landmarks, holders)

    def update(self, worker: str, stored: Collection[Key], removed: Collection[Key]) -> None:
        count = len(stored) + len(removed)
        if self._unwritten_keys > _MOST_UNWRITTEN_KEYS:
            self._give_up(f"{self.name} is too slow to keep up")
        if count and not self.problem:
            self._writes.append((partial(self._index.update, worker, stored, removed), count))
            self._unwritten_keys += count
            self._wake.set()

    def forget(self, worker: str) -> None:
        """Drops a worker's keys, after the updates before this call and before those after it."""
        if self.problem:
            self._to_forget.append(worker)
        else:
            self._writes.append((partial(self._index.forget, worker), 0))
            self._wake.set()

    async def run(self) -> None:
        """Writes the queued changes, and checks the index's health, until it is cancelled."""
        checked_s = 0.0
        try:
            while True:
                self._wake.clear()
                try:
                    if time.monotonic() - checked_s >= _CHECK_S:
                        checked_s = time.monotonic()
                        await self._check()
                    while self._writes:
                        write, count = self._writes.popleft()
                        self._unwritten_keys -= count
                        await write()
                except UnavailableError as error:
                    self._give_up(str(error))
                await wait_at_most(self._wake, _CHECK_S)
        finally:
            await self._index.close()

    async def _check(self) -> None:
        started_s = time.monotonic()
        intact = await self._index.is_intact()
        self._slow = self._slow and time.monotonic() - started_s > _LOOKUP_TIMEOUT_S
        if not intact or self.problem:
            self.problem = ""
            self.generation += 1
            while self._to_forget:
                self.forget(self._to_forget.pop())

    def _give_up(self, problem: str) -> None:
        if not self.problem:
            logger.warning("%s; requests are placed without it for now", problem)
        self.problem = problem
        self._writes.clear()
        self._unwritten_keys = 0
