"""Shows progress on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_COUNTED = "{desc}: {percentage:3.0f}% |{bar:30}| {elapsed}, {remaining} left"
_OPEN_ENDED = "{desc}: {n} done, {elapsed}"


@contextmanager
def stage(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, and yields a function to call with each amount done."""
    with tqdm(
        desc=title,
        total=total,
        bar_format=_OPEN_ENDED if total is None else _COUNTED,
        mininterval=0.2 if sys.stderr.isatty() else 20,  # a log needs few lines
        miniters=1,
    ) as bar:

        def advance(amount: int) -> None:
            bar.update(amount if total is None else min(amount, total - bar.n))

        yield advance


@contextmanager
def live_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that rewrites a line on a terminal, or repeats it now and then in a log."""
    interval_s = 0.2 if sys.stderr.isatty() else 20
    with tqdm(bar_format="{elapsed}  {desc}", mininterval=interval_s, miniters=1) as line:

        def show(text: str) -> None:
            line.set_description_str(text, refresh=False)
            line.update()

        yield show
