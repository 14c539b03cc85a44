"""Which keys a worker holds, in any tier, and what the index has yet to be told."""

import threading
from collections import Counter
from itertools import islice

from shoal.services.kv_cache.keys import Key


class KeyCatalog:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: Counter[Key] = Counter()
        self._of_form: Counter[str] = Counter()
        self._untold: dict[Key, bool] = {}  # and whether the index thinks that we hold it

    @property
    def has_news(self) -> bool:
        return bool(self._untold)

    def __len__(self) -> int:
        return len(self._copies)

    def notice(self, key: Key, change: int) -> None:
        with self._lock:
            held_before = key in self._copies
            self._copies[key] += change
            if not self._copies[key]:
                del self._copies[key]
            held = key in self._copies
            self._of_form[key[0]] += held - held_before
            if self._untold.setdefault(key, held_before) == held:
                del self._untold[key]

    def news(self, most: int) -> tuple[list[Key], list[Key]]:
        """The keys stored and those removed, which then count as told."""
        with self._lock:
            told = {key: self._untold.pop(key) for key in list(islice(self._untold, most))}
        return [k for k, was in told.items() if not was], [k for k, was in told.items() if was]

    def start_over(self) -> None:
        """The index knows nothing of us."""
        with self._lock:
            self._untold = dict.fromkeys(self._copies, False)

    def count(self, form: str) -> int:
        return self._of_form[form]
