"""Finds where each token begins in the text that the tokens were decoded to."""

import codecs
from collections.abc import Iterable


def starts_in(text: str, spellings: Iterable[bytes], before: bytes = b"") -> list[int]:
    """Returns a place in characters for each token, given the bytes that it adds to the text.

    A token that adds none, or that the text was cut before, is where it would have been. One that
    continues a character is at that character, which may have begun in `before`.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(before)
    starts, chars = [], 0
    for raw in spellings:
        if not chars and not decoder.getstate()[0] and not text.startswith(" "):
            raw = raw.removeprefix(b" ")  # as SentencePiece does at the start of a text
        chars += len(decoder.decode(raw[:1]))
        is_decoded = bool(raw) and not decoder.getstate()[0]
        starts.append(min(chars - is_decoded, len(text)))
        chars += len(decoder.decode(raw[1:]))
    return starts
