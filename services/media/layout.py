"""Lays images and videos out in a prompt, in the wording that SmolVLM2 was trained on.

A visual token's id is the vocabulary's size plus some bits of its tile's hash. So the prefix cache
keys blocks by an image's content, and only the embedding has to know about images.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from shoal.services.engine.spec import VisionSpec
from shoal.services.engine.tokenizer import Tokenizer

PLACEHOLDER = "<image>"
_BOUNDARY, _GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"
_ID_BITS = 30


@dataclass(frozen=True)
class MediaItem:
    """An image or a video, as the text that stands for it and its RGB tiles."""

    text: str  # with one placeholder for each tile
    tiles: Sequence[bytes]


@dataclass(frozen=True)
class MediaPrompt:
    """A prompt's tokens, visual ones included, and the tiles that those stand for."""

    tokens: list[int]
    tiles: dict[int, bytes] = field(default_factory=dict)  # by their first positions


def image(whole: bytes, grid: Sequence[Sequence[bytes]] = ()) -> MediaItem:
    """Lays out an image. `grid` is the same image at a higher resolution, in rows of tiles."""
    rows = [
        "".join(f"{_BOUNDARY}<row_{y}_col_{x}>{PLACEHOLDER}" for x in range(1, len(row) + 1)) + "\n"
        for y, row in enumerate(grid, 1)
    ]
    text = "".join(rows) + "\n" * bool(rows) + f"{_BOUNDARY}{_GLOBAL_IMAGE}{PLACEHOLDER}{_BOUNDARY}"
    return MediaItem(text, [*(tile for row in grid for tile in row), whole])


def video(frames: Sequence[bytes], times_s: Sequence[float], duration_s: float) -> MediaItem:
    """Lays out a video's frames, each under its timestamp."""
    from num2words import num2words

    length = timedelta(seconds=int(duration_s))
    text = (
        f"You are provided the following series of {num2words(len(frames))} frames from a "
        f"{length} [H:MM:SS] video.\n"
    )
    for frame, time_s in zip(frames, times_s, strict=True):
        minutes, seconds = divmod(int(time_s), 60)
        text += f"\nFrame from {minutes:02}:{seconds:02}:{image(frame).text}"
    return MediaItem(f"{text}\n\n", frames)


def parts_of(pieces: Sequence[str], kinds: Sequence[str]) -> list[dict[str, str]]:
    """Builds a message's content parts from these texts, with media of these kinds between them.

    The template knows only images, and puts no space before one that opens a message.
    """
    parts = []
    for text, kind in zip(pieces, [*kinds, None], strict=True):
        if text or kind != "image":
            parts.append({"type": "text", "text": text})
        if kind is not None:
            parts.append({"type": "image"})
    return parts


def illustrated(
    tokenizer: Tokenizer,
    vision: VisionSpec,
    vocabulary: int,
    messages: Sequence[dict[str, object]],
    items: Sequence[MediaItem],
    tools: Sequence[dict[str, object]] = (),
    options: dict[str, object] | None = None,
) -> MediaPrompt:
    """Encodes a chat whose contents, from `parts_of`, have a place for each media item."""

    def with_media(text: str) -> str:
        first, *others = text.split(PLACEHOLDER)
        return first + "".join(item.text + after for item, after in zip(items, others, strict=True))

    tiles, tokens, placed = (tile for item in items for tile in item.tiles), list[int](), {}
    for token in tokenizer.encode_chat(messages, tools, with_media, options=options):
        if token != vision.placeholder:
            tokens.append(token)
            continue
        placed[len(tokens)] = tile = next(tiles)
        digest = hashlib.shake_256(hashlib.sha256(tile).digest()).digest(4 * vision.tokens)
        tokens += [vocabulary + n % 2**_ID_BITS for (n,) in struct.iter_unpack("<I", digest)]
    return MediaPrompt(tokens, placed)
