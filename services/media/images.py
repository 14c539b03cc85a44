"""Turns an image file into tiles."""

import warnings
from contextlib import suppress
from io import BytesIO
from math import ceil

from PIL import ExifTags, Image, UnidentifiedImageError

from shoal.services.engine.spec import VisionSpec
from shoal.services.infra.errors import InvalidRequestError, first_line
from shoal.services.media import layout
from shoal.services.media.allowance import DecodeBudget

MOST_PIXELS = 50_000_000
LONGEST_SIDE = 65_535
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def read_image(
    field: str, data: bytes, vision: VisionSpec, allowance: DecodeBudget, is_detailed: bool
) -> layout.MediaItem:
    picture, side = _decoded(field, data, allowance), vision.side
    if not is_detailed or vision.longest_side <= side:
        return layout.image(tile_of(picture, side))
    # The two steps are those of the model's own processor, which enlarges even a small picture.
    picture = picture.resize(_fitted(picture.size, vision.longest_side), Image.Resampling.LANCZOS)
    longest = ceil(max(picture.size) / side) * side
    across, down = (max(ceil(longest * n // max(picture.size) / side), 1) for n in picture.size)
    picture = picture.resize((across * side, down * side), Image.Resampling.LANCZOS)
    grid = [
        [picture.crop((x, y, x + side, y + side)).tobytes() for x in range(0, picture.width, side)]
        for y in range(0, picture.height, side)
    ]
    return layout.image(tile_of(picture, side), grid)


def tile_of(picture: Image.Image, side: int) -> bytes:
    return picture.resize((side, side), Image.Resampling.LANCZOS).tobytes()


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(longest * n // max(size), 1) for n in size)
    return width + width % 2, height + height % 2


def _decoded(field: str, data: bytes, allowance: DecodeBudget) -> Image.Image:
    """In RGB, upright, and on white where it was transparent."""
    too_large = InvalidRequestError(
        f"{field}: the image has over {MOST_PIXELS:,} pixels, or over {LONGEST_SIDE:,} on a side"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = Image.open(BytesIO(data), formats=_FORMATS)
        if stored.width * stored.height > MOST_PIXELS or max(stored.size) > LONGEST_SIDE:
            raise too_large
        allowance.spend(field, stored.width * stored.height)
        stored.load()
        return _upright(_on_white(stored), stored)
    except (InvalidRequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise InvalidRequestError(f"{field}: not an image in {', '.join(_FORMATS)}") from error
    except Exception as error:  # each format's reader raises its own types
        raise InvalidRequestError(f"{field}: the image is damaged ({first_line(error)})") from error


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        picture = picture.point(lambda level: level / 257)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    clear = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(clear, mask=clear)
    return white


def _upright(picture: Image.Image, stored: Image.Image) -> Image.Image:
    """Pillow's own way also rewrites the other tags, and fails on any that is malformed."""
    with suppress(Exception):
        picture = picture.transpose(_TURNS[stored.getexif()[ExifTags.Base.Orientation]])
    return picture
