"""A conversation's later turns tokenise only what is new."""

from array import array

import pytest

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import segment_cache

SYSTEM = {"role": "system", "content": " rule" * 400}


@pytest.fixture
def tokenised_chars(reciter, monkeypatch):
    """Returns a function that sends a chat, and says how many characters were tokenised for it."""
    texts, real = [], Tokenizer._encode_each
    monkeypatch.setattr(
        Tokenizer,
        "_encode_each",
        lambda own, given, whole: texts.extend(given) or real(own, given, whole),
    )

    def send(*contents, salt=""):
        texts.clear()
        turns = [{"role": "user", "content": content} for content in contents]
        reciter.generate(messages=[SYSTEM, *turns], max_tokens=1, cache_salt=salt)
        return sum(map(len, texts))

    return send


def test_only_new_messages_are_tokenised_and_only_within_a_salt(tokenised_chars):
    long = " word" * 300
    assert tokenised_chars(long) > 3500
    assert tokenised_chars("Another conversation") < 50
    assert tokenised_chars(long, "The next turn") < 50
    assert tokenised_chars(long, "The next turn", salt="other") > 3500


def test_the_oldest_conversations_are_forgotten_past_the_bound(monkeypatch):
    monkeypatch.setattr(segment_cache, "_MOST_BYTES", 10_000)
    cache, segments = segment_cache.SegmentCache(), {b"digest": array("i", range(1000))}
    for key in (b"a", b"b", b"a", b"c"):
        cache.keep([key], segments)
    assert [bool(cache.find([key])) for key in (b"a", b"b", b"c")] == [True, False, True]
