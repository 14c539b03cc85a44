"""Decodes an image or a video file. The gateway runs this in a sandbox."""

from shoal.services.engine.spec import VisionSpec
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.media.allowance import DecodeBudget
from shoal.services.media.layout import MediaItem


class FileReader:
    """Decodes media files, or says what is missing if shoal[media] is not installed."""

    def __init__(self) -> None:
        self._problem = ""
        try:
            import num2words  # noqa: F401

            from shoal.services.media import images, videos
        except ImportError as error:
            self._problem = f"the gateway lacks shoal[media] ({error})"
        else:
            self._read_image, self._read_video = images.read_image, videos.read_video

    def read(
        self,
        field: str,
        kind: str,
        data: bytes,
        vision: VisionSpec,
        allowance: DecodeBudget,
        is_detailed: bool,
    ) -> tuple[MediaItem, DecodeBudget]:
        """Returns the item and the updated budget, since the caller is in another process."""
        if self._problem:
            raise InvalidRequestError(f"{field}: {self._problem}")
        if kind == "image":
            return self._read_image(field, data, vision, allowance, is_detailed), allowance
        return self._read_video(field, data, vision, allowance), allowance
