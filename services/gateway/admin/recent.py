"""Counts events over a sliding window of time."""

from collections import Counter, deque


class RecentCounts:
    """Keeps one count of each kind for each second, so its size does not grow with the traffic."""

    def __init__(self, window_s: float, now_s: float) -> None:
        self._window_s = window_s
        self._started_s = now_s
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=int(window_s) + 1)

    def count(self, kind: str, now_s: float) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now_s):
            self._seconds.append((int(now_s), Counter()))
        self._seconds[-1][1][kind] += 1

    def totals(self, now_s: float) -> Counter[str]:
        since_s = now_s - self._window_s
        return sum((counts for second, counts in self._seconds if second >= since_s), Counter())

    def per_second(self, now_s: float) -> float:
        """Returns the rate of all kinds together, over as much of the window as has passed."""
        span_s = min(max(now_s - self._started_s, 1), self._window_s)
        return self.totals(now_s).total() / span_s
