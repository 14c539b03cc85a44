"""Tracks the keys that a worker holds in any tier, and the changes to report to the index."""

import threading
from collections import Counter
from itertools import islice

from shoal.services.kv_cache.keys import Key


class KeyCatalog:
    """Collects the events of all a worker's block managers. It is safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: Counter[Key] = Counter()
        self._count_by_form: Counter[str] = Counter()
        self._unreported: dict[Key, bool] = {}  # and whether the index thinks that we hold it

    @property
    def has_news(self) -> bool:
        return bool(self._unreported)

    def __len__(self) -> int:
        return len(self._copies)

    def notice(self, key: Key, change: int) -> None:
        """Counts one more copy of the key, or one fewer."""
        with self._lock:
            held_before = key in self._copies
            self._copies[key] += change
            if not self._copies[key]:
                del self._copies[key]
            held = key in self._copies
            self._count_by_form[key[0]] += held - held_before
            if self._unreported.setdefault(key, held_before) == held:
                del self._unreported[key]

    def news(self, limit: int) -> tuple[list[Key], list[Key]]:
        """Returns the keys stored and those removed, `limit` in all, and marks them reported."""
        with self._lock:
            oldest = list(islice(self._unreported, limit))
            reported = {key: self._unreported.pop(key) for key in oldest}
        stored = [key for key, was_known in reported.items() if not was_known]
        return stored, [key for key, was_known in reported.items() if was_known]

    def start_over(self) -> None:
        """Marks every key as unreported, for an index that has lost them."""
        with self._lock:
            self._unreported = dict.fromkeys(self._copies, False)

    def count(self, form: str) -> int:
        return self._count_by_form[form]
