"""Remembers how conversations were tokenised, so that a later turn costs only what is new."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.engine.tokenizer import Segments

_MOST_BYTES = 64 * 2**20
_BYTES_PER_SEGMENT = 200  # besides its tokens
_LEAST_TOKENS = 256  # that are worth remembering
_KEY_MESSAGES, _KEY_CHARS = 8, 4096


class SegmentCache:
    """Keeps the last turn of recent conversations, apart for each tenant and `cache_salt`.

    A key only chooses which segments to offer. Each is used only where its own digest matches.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, tuple[Segments, int]] = OrderedDict()  # with their bytes
        self._bytes = 0

    def find(self, keys: Sequence[bytes]) -> Segments:
        """Returns the segments under the first key that has any."""
        return next((self._entries[key][0] for key in keys if key in self._entries), {})

    def keep(self, keys: Sequence[bytes], segments: Segments) -> None:
        tokens = sum(map(len, segments.values()))
        if tokens < _LEAST_TOKENS:
            return
        size = 4 * tokens + _BYTES_PER_SEGMENT * len(segments)
        for key in keys:
            self._bytes += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = segments, size
        while self._bytes > _MOST_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1][1]


def conversation_keys(request: GenerateRequest, tenant: str) -> list[bytes]:
    """Returns a key for a conversation's opening, and then one for its system prompt alone."""
    digest, keys = hashlib.sha256(repr((tenant, request.cache_salt)).encode()), list[bytes]()
    for message in request.messages[:_KEY_MESSAGES]:
        content = message.content
        digest.update(repr((len(content), content[:_KEY_CHARS], content[-_KEY_CHARS:])).encode())
        keys.append(digest.digest())
        if message.role != "system":
            break
    return [*dict.fromkeys(keys[-1:] + keys[:1])]
