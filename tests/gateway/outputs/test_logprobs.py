"""Log-probabilities come with their text, and each offset points at its token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.outputs.answers import AnswerStream
from shoal.services.gateway.outputs.offsets import starts_in

WORDS = [" one", " E", "N", "D", " ", "🐟", "é", "\n", "<tool", "<|im_start|>"]


@pytest.fixture(scope="module")
def chat(tokenizer):
    return ChatFormat.of(tokenizer)


@pytest.mark.parametrize("tools", [[], [{"name": "f"}]], ids=["no tools", "tools"])
@given(words=st.lists(st.sampled_from(WORDS), min_size=1))
def test_a_replys_entries_spell_its_text(tokenizer, chat, tools, words):
    tokens = [token for word in words for token in tokenizer.encode(word)]
    request = GenerateRequest(prompt="a", logprobs=0, stop=["END!", "ne E?"], tools=tools)
    answer, sent = AnswerStream(request, 0, [], tokenizer, chat, ThoughtState.NONE), []
    for at, token in enumerate(tokens, 1):
        reason = "length" if at == len(tokens) else ""
        logprobs = {"chosen": {"token_id": token}}
        reply = answer.reply_to(pb.Token(id=token, finish_reason=reason, logprobs=logprobs))
        assert [place.chosen.token_id for place in reply.logprobs] == reply.token_ids
        assert tokenizer.decode(reply.token_ids) == reply.text
        sent += reply.token_ids
    assert sent == tokens


def completed(sdk, tokenizer, words, **options):
    """Returns the choice, whole and in chunks, of an answer that is drawn from these words."""
    liking = dict.fromkeys([token for word in words for token in tokenizer.encode(word)], 100)
    extras = {"top_k": len(liking), "ignore_eos": True}
    options = {"prompt": "a", "max_tokens": 40, "temperature": 50, "seed": 1, **options}
    options |= {"model": "", "logprobs": 0, "logit_bias": liking, "extra_body": extras}
    chunks = [chunk.choices[0] for chunk in sdk.completions.create(stream=True, **options)]
    [whole] = sdk.completions.create(**options).choices
    for name in ("tokens", "text_offset"):
        joined = [one for chunk in chunks for one in getattr(chunk.logprobs, name)]
        assert joined == getattr(whole.logprobs, name)
    return whole, chunks


@pytest.mark.parametrize("echo", [False, True])
def test_a_special_token_takes_no_room_in_an_answer(sdk, tiny_tokenizer, echo):
    whole, _ = completed(sdk, tiny_tokenizer, [" one", "é", "<|im_end|>"], echo=echo)
    shown = [token.replace("<|im_end|>", "") for token in whole.logprobs.tokens]
    assert (len(shown), "" in shown, "".join(shown)) == (40 + echo, True, whole.text)
    assert whole.logprobs.text_offset == [len("".join(shown[:at])) for at in range(len(shown))]


def test_entries_wait_with_text_that_may_begin_a_stop_and_a_stop_has_none(sdk, tiny_tokenizer):
    whole, chunks = completed(sdk, tiny_tokenizer, ["E", "N", "D"], stop="ENDD", max_tokens=900)
    assert whole.finish_reason == "stop"
    assert all("".join(chunk.logprobs.tokens) == chunk.text for chunk in chunks)
    assert max(len(chunk.text) for chunk in chunks) > 1
    assert whole.logprobs.text_offset == list(range(len(whole.text)))


def test_an_answer_that_finishes_its_prompts_character_is_placed_after_it(sdk, tiny_tokenizer):
    *begun, last = tiny_tokenizer.encode("🐟")
    options = {"logit_bias": {last: 100}, "max_tokens": 2, "logprobs": 0, "temperature": 0}
    [choice] = sdk.completions.create(model="", prompt=begun, echo=True, **options).choices
    assert choice.text == "\ufffd🐟\ufffd"
    assert choice.logprobs.text_offset == [0] * len(begun) + [1, 2]


@pytest.mark.parametrize(
    ("text", "spellings", "starts"),
    [
        ("a 🐟b", [b"a", b" \xf0", b"\x9f\x90", b"\x9fb"], [0, 1, 2, 2]),
        ("\ufffda\ufffdé", [b"\xf0", b"a", b"\xf0", b"\xc3", b"\xa9"], [0, 1, 2, 3, 3]),
        ("One two", [b"", b" One", b" two", b""], [0, 0, 3, 7]),
        ("One ", [b"One", b" E", b"ND"], [0, 3, 4]),
    ],
    ids=["a character in parts", "broken characters", "a first space dropped", "cut short"],
)
def test_each_token_is_found_in_the_text(text, spellings, starts):
    assert starts_in(text, spellings) == starts
