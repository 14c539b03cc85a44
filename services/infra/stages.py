"""Defines how long work reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol


class Stage(Protocol):
    """Shows a step's progress. The context yields a function to call with each amount done."""

    def __call__(
        self, title: str, total: int | None
    ) -> AbstractContextManager[Callable[[int], None]]: ...
