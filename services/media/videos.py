"""Turns a video file into tiles: a few frames, evenly spread."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from io import BytesIO
from itertools import islice
from typing import Any

import av
from PIL import Image, ImageOps

from shoal.services.engine.spec import VisionSpec
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.media import layout
from shoal.services.media.allowance import DecodeBudget
from shoal.services.media.images import resize_to_tile

MOST_FRAME_PIXELS = 4096 * 2304
MOST_FRAMES = 18_000

_MAX_DURATION_S = 1e6  # a damaged file may claim any length
_FORMATS = "MP4, MOV, WebM, MKV, AVI or GIF"
_OPTIONS = {
    # Other formats can name further files or addresses, which FFmpeg would then open.
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": "h264,hevc,vp8,vp9,av1,libdav1d,mpeg4,mjpeg,gif",
    "max_pixels": str(MOST_FRAME_PIXELS),
}


def read_video(
    field: str, data: bytes, vision: VisionSpec, budget: DecodeBudget
) -> layout.MediaItem:
    """Decodes frames at the model's sampling rate, evenly spread over the whole video."""
    try:
        with _open(field, data) as file:
            starts_s, duration_s = _frame_times(field, file, budget)
        count = min(
            max(round(vision.frames_per_s * duration_s), 1), vision.most_frames, len(starts_s)
        )
        times_s = [starts_s[-1] * Fraction(at, max(count - 1, 1)) for at in range(count)]
        chosen = [bisect_right(starts_s, time_s) - 1 for time_s in times_s]
        with _open(field, data) as file:
            tiles = _decode_frames(field, file, chosen, vision.side, budget)
    except av.FFmpegError as error:
        reason = f"{field}: the video is damaged, or in an unsupported codec ({error.strerror})"
        raise InvalidRequestError(reason) from error
    frames = [tiles[index] for index in chosen if index in tiles]
    if not frames:
        raise InvalidRequestError(f"{field}: the video has no frame that can be decoded")
    return layout.video(frames, [*map(float, times_s[: len(frames)])], duration_s)


def _open(field: str, data: bytes) -> Any:
    try:
        return av.open(BytesIO(data), "r", options=dict(_OPTIONS), metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequestError(f"{field}: not a whole video in {_FORMATS}") from error


def _video_stream(field: str, file: Any) -> Any:
    cover = av.stream.Disposition.attached_pic
    videos = [stream for stream in file.streams.video if not stream.disposition & cover]
    if not videos or videos[0].codec_context is None:
        raise InvalidRequestError(f"{field}: the file has no video in a supported codec")
    return videos[0]


def _frame_times(field: str, file: Any, budget: DecodeBudget) -> tuple[list[Fraction], float]:
    """Returns each frame's start and the whole duration, in seconds, without decoding."""
    stream, ends, starts = _video_stream(field, file), list[int](), list[int]()
    pixels = stream.codec_context.width * stream.codec_context.height
    if not 0 < pixels <= MOST_FRAME_PIXELS:
        raise InvalidRequestError(
            f"{field}: the video is damaged, or its frames have over {MOST_FRAME_PIXELS:,} pixels"
        )
    for packet in file.demux(stream):
        if packet.size and not packet.is_discard:
            starts.append(packet.dts or 0 if packet.pts is None else packet.pts)
            ends.append(starts[-1] + (packet.duration or 0))
        budget.require(field, len(starts) * pixels)
        if len(starts) > MOST_FRAMES:
            raise InvalidRequestError(f"{field}: a video may have {MOST_FRAMES:,} frames")
    if not starts:
        raise InvalidRequestError(f"{field}: the video has no frames")
    first, unit_s = min(starts), Fraction(stream.time_base)
    duration_s = min(float((max(ends) - first) * unit_s), _MAX_DURATION_S)
    return [(start - first) * unit_s for start in sorted(starts)], duration_s


def _decode_frames(
    field: str, file: Any, chosen: Sequence[int], side: int, budget: DecodeBudget
) -> dict[int, bytes]:
    """Returns the chosen frames as tiles, by index. A truncated file gives fewer."""
    stream, tiles = _video_stream(field, file), {}
    limits = ("codec_whitelist", "max_pixels")
    stream.codec_context.options = {name: _OPTIONS[name] for name in limits}
    for index, frame in enumerate(islice(file.decode(stream), chosen[-1] + 1)):
        budget.spend(field, frame.width * frame.height)
        if index in chosen:
            tiles[index] = resize_to_tile(_as_displayed(frame), side)
    return tiles


def _as_displayed(frame: Any) -> Image.Image:
    """Applies the display matrix, with which a phone rotates or mirrors its sensor's frames."""
    image: Image.Image = frame.to_image()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
    if abs(x_to_y) > abs(x_to_x):
        image, x_to_x, y_to_y = image.transpose(Image.Transpose.TRANSPOSE), y_to_x, x_to_y
    image = ImageOps.mirror(image) if x_to_x < 0 else image
    return ImageOps.flip(image) if y_to_y < 0 else image
