"""Bounds the work of decoding one request's files."""

from shoal.services.infra.errors import InvalidRequestError

MOST_PIXELS = 4 * 10**9  # in its images and in all its videos' frames


class DecodeBudget:
    def __init__(self) -> None:
        self._left = MOST_PIXELS

    def require(self, field: str, pixels: int) -> None:
        if pixels > self._left:
            raise InvalidRequestError(
                f"{field}: a request's images and frames may have {MOST_PIXELS:,} pixels in all"
            )

    def spend(self, field: str, pixels: int) -> None:
        self.require(field, pixels)
        self._left -= pixels
