"""How pictures stand in a prompt. The wording is what SmolVLM2 was trained on.

A visual token's id is the vocabulary's size plus some bits of its tile's hash. So cached blocks are
named after what a picture shows, and nothing but the embedding has to know of pictures.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from shoal.services.engine.spec import VisionSpec
from shoal.services.engine.tokenizer import Tokenizer

PLACEHOLDER = "<image>"
_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_ID_BITS = 30


@dataclass(frozen=True)
class MediaItem:
    """An image or a video."""

    text: str  # with one placeholder for each tile
    tiles: Sequence[bytes]


@dataclass(frozen=True)
class MediaPrompt:
    tokens: list[int]
    tiles: dict[int, bytes] = field(default_factory=dict)  # by their first positions


def image(whole: bytes, grid: Sequence[Sequence[bytes]] = ()) -> MediaItem:
    """`grid` is the same picture at a greater size, in rows of tiles."""
    rows = [
        "".join(f"{_EDGE}<row_{y}_col_{x}>{PLACEHOLDER}" for x in range(1, len(row) + 1)) + "\n"
        for y, row in enumerate(grid, 1)
    ]
    text = "".join(rows) + "\n" * bool(rows) + f"{_EDGE}{_WHOLE}{PLACEHOLDER}{_EDGE}"
    return MediaItem(text, [*(tile for row in grid for tile in row), whole])


def video(frames: Sequence[bytes], times_s: Sequence[float], duration_s: float) -> MediaItem:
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
    """A message's content for the chat template: these texts, with media of these kinds between.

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
    turns: Sequence[dict[str, object]],
    shown: Sequence[MediaItem],
) -> MediaPrompt:
    """The turns' contents are from `parts_of`, and `shown` is what they leave places for."""

    def with_media(text: str) -> str:
        first, *others = text.split(PLACEHOLDER)
        return first + "".join(one.text + after for one, after in zip(shown, others, strict=True))

    tiles, tokens, placed = (tile for one in shown for tile in one.tiles), list[int](), {}
    for token in tokenizer.encode_chat(turns, rewrite=with_media):
        if token != vision.placeholder:
            tokens.append(token)
            continue
        placed[len(tokens)] = tile = next(tiles)
        noise = hashlib.shake_256(hashlib.sha256(tile).digest()).digest(4 * vision.tokens)
        tokens += [vocabulary + n % 2**_ID_BITS for (n,) in struct.iter_unpack("<I", noise)]
    return MediaPrompt(tokens, placed)
