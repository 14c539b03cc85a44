"""Joins a message's parts. The Python client uses this too, so it imports almost nothing."""

from collections.abc import Iterable

from shoal.proto.inference_pb2 import Media


def joined_content(parts: Iterable[str | Media]) -> tuple[str, list[Media]]:
    """Returns a message's text, and its media in their places. Adjacent texts get a line break."""
    texts, media, length, follows_text = [], [], 0, False
    for part in parts:
        if isinstance(part, str):
            texts.append("\n" * follows_text + part)
            length += len(texts[-1])
        else:
            part.at = length
            media.append(part)
        follows_text = isinstance(part, str)
    return "".join(texts), media
