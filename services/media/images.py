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
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def read_image(
    field: str, data: bytes, vision: VisionSpec, budget: DecodeBudget, is_detailed: bool
) -> layout.MediaItem:
    """Decodes an image into one tile of the whole, and if `is_detailed` a grid of tiles too."""
    image, side = _decode(field, data, budget), vision.side
    if not is_detailed or vision.longest_side <= side:
        return layout.image(resize_to_tile(image, side))
    # The two steps are those of the model's own processor, which enlarges even a small image.
    image = image.resize(_scaled_size(image.size, vision.longest_side), Image.Resampling.LANCZOS)
    longest = ceil(max(image.size) / side) * side
    columns, rows = (max(ceil(longest * n // max(image.size) / side), 1) for n in image.size)
    image = image.resize((columns * side, rows * side), Image.Resampling.LANCZOS)
    grid = [
        [image.crop((x, y, x + side, y + side)).tobytes() for x in range(0, image.width, side)]
        for y in range(0, image.height, side)
    ]
    return layout.image(resize_to_tile(image, side), grid)


def resize_to_tile(image: Image.Image, side: int) -> bytes:
    return image.resize((side, side), Image.Resampling.LANCZOS).tobytes()


def _scaled_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(longest * n // max(size), 1) for n in size)
    return width + width % 2, height + height % 2


def _decode(field: str, data: bytes, budget: DecodeBudget) -> Image.Image:
    """Returns the image in RGB, upright, and on white where it was transparent."""
    too_large = InvalidRequestError(
        f"{field}: the image has over {MOST_PIXELS:,} pixels, or over {LONGEST_SIDE:,} on a side"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = Image.open(BytesIO(data), formats=_FORMATS)
        if stored.width * stored.height > MOST_PIXELS or max(stored.size) > LONGEST_SIDE:
            raise too_large
        budget.spend(field, stored.width * stored.height)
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


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda level: level / 257)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _upright(image: Image.Image, stored: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. Pillow's `exif_transpose` fails on any malformed tag."""
    with suppress(Exception):
        image = image.transpose(_EXIF_TRANSPOSES[stored.getexif()[ExifTags.Base.Orientation]])
    return image
