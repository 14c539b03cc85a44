"""Drafts tokens by n-gram look-up in a sequence's own prompt and answer."""

from collections.abc import Sequence

import numpy as np

_SHORTEST_MATCH, _LONGEST_SEARCH = 2, 12
_EVEN_ODDS_MATCH = 4  # a match of this length is assumed to continue half of the time
_MAX_CHANCE = 0.98
_PRIOR_GUESSES = 4.0  # a sequence's hit rate outweighs that prior after about this many
_DECAY = 0.95  # of the hit rate's moving average, at each guess


class Drafter:
    """Guesses that a sequence continues as it did after an earlier match of its last tokens.

    Every guess is scored against the token that follows, whether or not it was drafted. So a
    sequence whose guesses fail stops drafting at no cost, and starts again once they hold.
    """

    def __init__(self, tokens: Sequence[int], max_length: int, vocabulary: int) -> None:
        self._vocabulary = vocabulary  # ids from here on stand for image tokens
        self._tokens = np.empty(max_length, np.int64)
        self._tokens[: len(tokens)] = tokens
        self._length = len(tokens)
        self._source = self._matched = 0  # the guess's position, and the match's length
        self._hits = self._expected_hits = 0.0
        self._search()

    def append(self, token: int) -> None:
        self._tokens[self._length] = token
        self._length += 1
        if self._matched:
            is_hit = bool(self._tokens[self._source] == token)
            self._hits = _DECAY * self._hits + is_hit
            self._expected_hits = _DECAY * self._expected_hits + _prior_chance(self._matched)
            if is_hit:
                self._source, self._matched = self._source + 1, self._matched + 1
                return
        self._search()

    def draft(self, max_tokens: int, min_chance: float) -> list[int]:
        """Returns the guessed tokens whose chance of acceptance is at least `min_chance`."""
        hit_ratio = (self._hits + _PRIOR_GUESSES) / (self._expected_hits + _PRIOR_GUESSES)
        count, chance = 0, 1.0
        while count < min(max_tokens, self._length - self._source):
            chance *= min(hit_ratio * _prior_chance(self._matched + count), _MAX_CHANCE)
            if chance < min_chance or self._tokens[self._source + count] >= self._vocabulary:
                break
            count += 1
        draft: list[int] = self._tokens[self._source : self._source + count].tolist()
        return draft

    def _search(self) -> None:
        """Finds the latest of the longest earlier occurrences of the sequence's end."""
        tokens, last = self._tokens, self._length - 1
        ends, matched = np.flatnonzero(tokens[:last] == tokens[last]), 1
        while len(ends) and matched < min(_LONGEST_SEARCH, last):
            longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[last - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        is_found = matched >= _SHORTEST_MATCH
        self._source, self._matched = (int(ends[-1]) + 1, matched) if is_found else (0, 0)


def _prior_chance(matched: int) -> float:
    return matched / (matched + _EVEN_ODDS_MATCH)
