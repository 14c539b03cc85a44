"""Turns a video file into tiles: a few frames, evenly spread."""

from io import BytesIO
from typing import Any

import av

from shoal.services.engine.spec import VisionSpec
from shoal.services.errors import InvalidRequestError
from shoal.services.media import layout
from shoal.services.media.images import tile_of

MOST_FRAME_PIXELS = 4096 * 2304
MOST_FRAMES = 18_000
MOST_PIXELS = 4 * 10**9  # in all the frames, since each has to be decoded

_FORMATS = "MP4, MOV, WebM, MKV, AVI or GIF"
_OPTIONS = {
    # Other formats can name further files or addresses, which FFmpeg would then open.
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": "h264,hevc,vp8,vp9,av1,libdav1d,mpeg4,mjpeg,gif",
    "max_pixels": str(MOST_FRAME_PIXELS),
}


def read_video(field: str, data: bytes, vision: VisionSpec) -> layout.Shown:
    try:
        with _opened(field, data) as file:
            count, duration_s = _measured(field, file)
        wanted = min(max(round(vision.frames_per_s * duration_s), 1), vision.most_frames, count)
        chosen = {at * (count - 1) // max(wanted - 1, 1) for at in range(wanted)}
        with _opened(field, data) as file:
            frames, times_s = _frames(file, chosen, vision.side, duration_s / count)
    except av.FFmpegError as error:
        reason = f"{field}: the video is damaged, or in an unsupported codec ({error.strerror})"
        raise InvalidRequestError(reason) from error
    if not frames:
        raise InvalidRequestError(f"{field}: the video has no frame that can be decoded")
    return layout.video(frames, times_s, duration_s)


def _opened(field: str, data: bytes) -> Any:
    try:
        return av.open(BytesIO(data), "r", options=dict(_OPTIONS), metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequestError(f"{field}: not a whole video in {_FORMATS}") from error


def _measured(field: str, file: Any) -> tuple[int, float]:
    """Its frames and its seconds, without decoding it."""
    if not file.streams.video or file.streams.video[0].codec_context is None:
        raise InvalidRequestError(f"{field}: the file has no video in a supported codec")
    stream, ends, starts = file.streams.video[0], list[int](), list[int]()
    pixels = stream.codec_context.width * stream.codec_context.height
    if not 0 < pixels <= MOST_FRAME_PIXELS:
        raise InvalidRequestError(
            f"{field}: the video is damaged, or its frames have over {MOST_FRAME_PIXELS:,} pixels"
        )
    most = min(MOST_FRAMES, MOST_PIXELS // pixels)
    for packet in file.demux(stream):
        if packet.size and not packet.is_discard:
            starts.append(packet.dts or 0 if packet.pts is None else packet.pts)
            ends.append(starts[-1] + (packet.duration or 0))
        if len(starts) > most:
            raise InvalidRequestError(f"{field}: a video of this size may have {most:,} frames")
    if not starts:
        raise InvalidRequestError(f"{field}: the video has no frames")
    return len(starts), min(float((max(ends) - min(starts)) * stream.time_base), 10.0**6)


def _frames(
    file: Any, chosen: set[int], side: int, usual_gap_s: float
) -> tuple[list[bytes], list[float]]:
    stream = file.streams.video[0]
    stream.codec_context.options = {
        name: _OPTIONS[name] for name in ("codec_whitelist", "max_pixels")
    }
    frames, times_s, first_s, decoded_pixels = [], [], None, 0
    for index, frame in enumerate(file.decode(stream)):
        time_s = index * usual_gap_s if frame.time is None else frame.time
        first_s = time_s if first_s is None else first_s
        if index in chosen:
            frames.append(tile_of(frame.to_image().rotate(frame.rotation, expand=True), side))
            times_s.append(max(time_s - first_s, 0))
        decoded_pixels += frame.width * frame.height  # which may grow after the first frame
        if len(frames) == len(chosen) or decoded_pixels > MOST_PIXELS:
            break
    return frames, times_s
