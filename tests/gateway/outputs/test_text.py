import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.services.gateway.outputs.detokenizer import Detokenizer, StopMatcher


def pieces_of(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    return [detokenizer.push(token, at == len(tokens) - 1) for at, token in enumerate(tokens)]


@pytest.mark.parametrize("text", [" plain words", "naïve 日本語 🐟🐠 end", "a  \n\n b , c . d 's"])
def test_pieces_join_to_the_text_and_hold_no_broken_character(tokenizer, text):
    pieces = pieces_of(tokenizer, tokenizer.encode(text), tokenizer.encode("Before: 🐟"))
    assert "".join(pieces) == text


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151)))  # the first are bytes and specials
def test_any_tokens_at_all_join_to_their_whole_decoding(tokenizer, tokens):
    assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens)


@given(st.text(), st.text())
def test_any_text_comes_back_after_any_prompt(tokenizer, prompt, text):
    tokens = tokenizer.encode(text)
    pieces = pieces_of(tokenizer, tokens, tokenizer.encode(prompt))
    assert "".join(pieces) == tokenizer.decode(tokens)


@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", min_size=1, max_size=4)))
def test_the_text_ends_before_the_first_stop_to_be_complete_however_it_is_cut(pieces, stops):
    whole, matcher, sent = "".join(pieces), StopMatcher(stops), ""
    ends = sorted((whole.find(one) + len(one), whole.find(one)) for one in stops if one in whole)
    for at, piece in enumerate(pieces):
        if not matcher.stop:
            sent += matcher.push(piece, at == len(pieces) - 1)
    assert (sent, bool(matcher.stop)) == (whole[: ends[0][1]] if ends else whole, bool(ends))


def test_bytes_that_never_make_a_character_are_not_decoded_again_and_again(tokenizer):
    sizes, stray = [], tokenizer.encode("🐟")[-1]
    detokenizer = Detokenizer(lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids), [])
    text = "".join(detokenizer.push(stray, at == 499) for at in range(500))
    assert (text, max(sizes)) == (tokenizer.decode([stray] * 500), 128)


def test_a_character_begun_in_the_prompt_is_finished_in_the_answer(tokenizer):
    tokens = tokenizer.encode("a🐟b")
    assert "".join(pieces_of(tokenizer, tokens[2:], tokens[:2])) == "🐟b"


@pytest.mark.parametrize(
    ("pieces", "stops", "expected", "stopped"),
    [
        (["one E", "N", "D two"], ["END"], ["one ", "", ""], True),
        (["one E", "N", "ough"], ["END"], ["one ", "", "ENough"], False),
        (["one E", "N"], ["END"], ["one ", "EN"], False),
        (["aa", "ab"], ["aab"], ["", "a"], True),
        (["x.y!"], ["!", "."], ["x"], True),
    ],
)
def test_text_is_held_back_only_while_it_may_begin_a_stop(pieces, stops, expected, stopped):
    matcher = StopMatcher(stops)
    given = [matcher.push(piece, at == len(pieces) - 1) for at, piece in enumerate(pieces)]
    assert (given, bool(matcher.stop)) == (expected, stopped)
