"""Bounds the work of decoding one request's files."""

from shoal.services.infra.errors import InvalidRequestError

MOST_PIXELS = 4 * 10**9  # in one request's images and video frames together


class DecodeBudget:
    """Counts down the pixels that one request may still have decoded."""

    def __init__(self) -> None:
        self._left = MOST_PIXELS

    def require(self, field: str, pixels: int) -> None:
        """Refuses the request if so many more pixels would exceed the budget."""
        if pixels > self._left:
            raise InvalidRequestError(
                f"{field}: a request's images and frames may have {MOST_PIXELS:,} pixels in all"
            )

    def spend(self, field: str, pixels: int) -> None:
        """Takes pixels from the budget, or refuses the request."""
        self.require(field, pixels)
        self._left -= pixels
