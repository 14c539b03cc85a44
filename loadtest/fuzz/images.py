"""Makes image files that cost far more to decode than to send, or that are damaged."""

import math
import random
from io import BytesIO
from typing import Any

from PIL import Image, PngImagePlugin

_PIXELS_PER_BYTE = 4  # which takes the largest size past the limit on an image's pixels
_LONGEST_SIDE = {"PNG": 2**20, "JPEG": 65_500, "GIF": 65_535, "WEBP": 16_383}
_SCANNED_SIDE = 2048
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_JPEG_SCAN = b"\xff\xda"


def grown_image(size: int, rng: random.Random) -> tuple[str, bytes]:
    """Returns how an image was grown, and its file, which has up to about `size` bytes."""
    return rng.choice((_many_pixels, _many_scans, _many_frames, _much_text, _damaged))(size, rng)


def _many_pixels(size: int, rng: random.Random) -> tuple[str, bytes]:
    kind, pixels = rng.choice(list(_LONGEST_SIDE)), _PIXELS_PER_BYTE * size
    width = min(int(pixels ** rng.choice((0.5, 1))), _LONGEST_SIDE[kind])
    height = min(pixels // width, _LONGEST_SIDE[kind])
    file = _saved(Image.new("L", (width, height)), kind, lossless=True, method=0)
    return f"a {kind} of {width} by {height} pixels", file


def _many_scans(size: int, rng: random.Random) -> tuple[str, bytes]:
    """Repeats a progressive JPEG's last scan. Each one makes a decoder pass over every pixel."""
    file = _saved(Image.new("L", (_SCANNED_SIDE, _SCANNED_SIDE)), "JPEG", progressive=True)
    scan = file[file.rindex(_JPEG_SCAN) : -2]
    count = size // len(scan)
    return f"a JPEG of {count} more scans", file[:-2] + scan * count + file[-2:]


def _many_frames(size: int, rng: random.Random) -> tuple[str, bytes]:
    file = _saved(Image.new("1", (1, 1)), "GIF")
    frame = file[file.index(b",") : -1]
    count = size // len(frame)
    return f"a GIF of {count} more frames", file[:-1] + frame * count + file[-1:]


def _much_text(size: int, rng: random.Random) -> tuple[str, bytes]:
    """Repeats a PNG's compressed comment."""
    chars, comments = rng.choice((1, 10**6)), PngImagePlugin.PngInfo()
    comments.add_text("a", "a" * chars, zip=True)
    file = _saved(Image.new("1", (1, 1)), "PNG", pnginfo=comments)
    head, rest = file[:_PNG_HEADER_BYTES], file[_PNG_HEADER_BYTES:]
    comment = rest[: 12 + int.from_bytes(rest[:4])]  # a chunk starts with its data's length
    count = size // len(comment)
    return f"a PNG of {count} more comments of {chars} characters", head + comment * count + rest


def _damaged(size: int, rng: random.Random) -> tuple[str, bytes]:
    """Overwrites a few bytes, mostly near the start, where the headers are."""
    kind, side = rng.choice([*_LONGEST_SIDE, "BMP"]), max(math.isqrt(size // 4), 1)
    file = bytearray(_saved(Image.frombytes("L", (side, side), rng.randbytes(side**2)), kind))
    for _ in range(count := rng.randint(1, 8)):
        file[int(len(file) ** rng.random())] = rng.randrange(256)
    return f"a {kind} of {side} by {side} pixels with {count} bytes changed", bytes(file)


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()
