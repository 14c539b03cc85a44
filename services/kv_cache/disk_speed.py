"""Decides whether loading blocks from disk beats computing them."""

_MARGIN = 2  # since loaded blocks have yet to be copied into the cache
_HALF_LIFE_S = 60
LEAST_EVIDENCE_S = 0.25
"""Less reading than this shows the delays of threads, and not the speed of the disk."""


class DiskSpeed:
    """Adds up recent reads. Old ones fade, so a disk that was too slow is tried again."""

    def __init__(self) -> None:
        self._bytes = self._reading_s = self._noted_s = 0.0

    def note(self, size_bytes: int, duration_s: float, now_s: float) -> None:
        """Records a read that has just ended, or been given up."""
        weight = self._weight(now_s)
        self._bytes = weight * self._bytes + size_bytes
        self._reading_s = weight * self._reading_s + duration_s
        self._noted_s = now_s

    def beats(self, size_bytes: int, computing_s: float, now_s: float) -> bool:
        """Says whether to load so many bytes, which would take `computing_s` to compute."""
        if self._weight(now_s) * self._reading_s < LEAST_EVIDENCE_S:
            return True
        return _MARGIN * size_bytes * self._reading_s < computing_s * self._bytes

    def _weight(self, now_s: float) -> float:
        return float(0.5 ** ((now_s - self._noted_s) / _HALF_LIFE_S))
