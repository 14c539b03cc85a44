"""Notices that files have changed, however they were replaced."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_POLL_S = 0.5
logger = logging.getLogger(__name__)


class FileWatcher:
    """Polls files for changes.

    Make it before they are first read, so that no change falls in between.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        """Takes the files to watch, where a folder stands for the files in it."""
        self._paths = paths
        self._acted_on = self._stamps()

    async def on_change(self, act: Callable[[], None]) -> None:
        """Runs for ever, and calls `act` on a thread each time the files have stopped changing."""
        seen = self._acted_on
        while True:
            await asyncio.sleep(_POLL_S)
            before, seen = seen, await asyncio.to_thread(self._stamps)
            if before == seen != self._acted_on:
                self._acted_on = seen
                try:
                    await asyncio.to_thread(act)
                except Exception:  # the next change may be the one that revokes a key
                    logger.exception("a change of files was not taken up")

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        stamps: dict[Path, tuple[int, ...]] = {}
        for given in self._paths:
            with suppress(OSError):
                for path in given.iterdir() if given.is_dir() else [given]:
                    if path.is_file():  # and not a pipe, which can be read only once
                        found = path.stat()
                        stamps[path] = found.st_ino, found.st_size, found.st_ctime_ns
        return stamps
