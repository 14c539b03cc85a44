"""A batch's edited logits, against the definitions applied to one logit at a time."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.services.engine.sampling.penalties import Penalties, PenaltyState, edit_logits

VOCABULARY, END = 6, 0
TOKEN = st.integers(0, VOCABULARY - 1)
PENALTIES = st.builds(
    Penalties,
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, -0.25]),
    st.sampled_from([1, 2]),
    st.dictionaries(TOKEN, st.sampled_from([-3.0, 3.0]), max_size=2),
    st.integers(0, 4),
    st.lists(TOKEN, max_size=4),
    st.lists(st.lists(TOKEN, min_size=1, max_size=3), max_size=5),
)
PROMPT = st.lists(st.integers(0, VOCABULARY + 1), min_size=1, max_size=4)  # with image tokens
ROW = st.tuples(PENALTIES, PROMPT, st.lists(TOKEN, max_size=5), st.lists(TOKEN, max_size=2))


def defined(logit, token, penalties, prompt, answer):
    is_bad = any(
        word[-1] == token and answer[max(len(answer) - len(word) + 1, 0) :] == word[:-1]
        for word in penalties.bad_words
    )
    is_early = token == END and len(answer) < penalties.min_tokens
    if is_bad or is_early or token not in (penalties.allowed_token_ids or [token]):
        return -math.inf
    logit += penalties.logit_bias.get(token, 0)
    if token in prompt + answer:
        logit *= penalties.repetition_penalty ** (-1 if logit > 0 else 1)
    count = answer.count(token)
    return logit - penalties.frequency_penalty * count - penalties.presence_penalty * (count > 0)


@settings(max_examples=80)
@given(st.lists(ROW, min_size=1, max_size=3))
def test_each_row_is_edited_as_defined(rows):
    logits, edits = torch.arange(VOCABULARY * (len(rows) + 1.0)).sin().view(-1, VOCABULARY), {}
    expected = logits.clone()  # the first row has no edits
    for row, (penalties, prompt, answer, draft) in enumerate(rows, 1):
        state = PenaltyState(penalties, len(prompt), [END], VOCABULARY)
        state.edits(prompt + answer[:2], [1, 1])  # a draft that was then rejected
        edits[row] = state.edits(prompt + answer, draft)
        for token, logit in enumerate(logits[row].tolist()):
            expected[row, token] = defined(logit, token, penalties, prompt, answer + draft)
    edited = edit_logits(logits, edits)
    torch.testing.assert_close(edited.masked_fill(edited < -1e29, -math.inf), expected)


def test_where_nothing_is_left_the_grammar_wins_then_allowed_tokens_then_bad_words():
    def chosen(grammar, **penalties):
        state = PenaltyState(Penalties(min_tokens=9, **penalties), 1, [END], VOCABULARY)
        mask = torch.isin(torch.arange(VOCABULARY), torch.tensor(grammar))
        logits = edit_logits(torch.arange(6.0)[None], {0: state.edits([1], (), mask)})
        return int((logits / 1e-5).softmax(1).multinomial(1))

    assert chosen([1, 2, 3], allowed_token_ids=[2, 4]) == 2
    assert chosen([1], allowed_token_ids=[4]) == 1
    assert chosen([1, 2], allowed_token_ids=[1], bad_words=[[1]]) == 1
    assert chosen([END, 1], bad_words=[[1]]) == END
