"""The interface for moving pages from one worker's pool to another's. The receiver pulls.

A pool is a byte tensor of shape [pages, page_bytes].
"""

from collections.abc import Sequence
from typing import Protocol


class PageReader(Protocol):
    """Reads one remote pool into the local one."""

    name: str

    async def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        """Copies each remote page onto the local page at the same index.

        Once this returns or raises, nothing more is written. Cancelling it promises no such thing,
        so a caller that gives up must let it run on and keep the local pages reserved.
        """

    async def close(self) -> None:
        """Closes the reader, on which no read may be running."""
