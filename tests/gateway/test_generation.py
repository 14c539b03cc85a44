"""Sampling options and log-probabilities, against `transformers`, through both APIs."""

import json
import shutil

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from shoal.services.engine.weights.checkpoint import open_checkpoint
from support.models import ANSWER, TOKENS, Oracle
from support.services import LocalService, tokens_of

PROMPT = TOKENS[:40]
CHAT = [{"role": "user", "content": "Hello"}]
END = 2


@pytest.fixture(scope="module")
def truth(tiny):
    return Oracle(tiny.folder)


@pytest.mark.parametrize(
    "penalties",
    [{"repetition_penalty": 3.0}, {"presence_penalty": 2.0}, {"frequency_penalty": 0.7}],
    ids=str,
)
def test_penalties_and_biases_are_as_defined(small, truth, penalties):
    """The biases make a few tokens likely enough to repeat. One of them is in the prompt."""
    biases, tokens = {PROMPT[3]: 30, 500: 30, 600: 30}, list(PROMPT)
    for _ in range(16):
        logits = truth.logits(tokens)[-1]
        logits[list(biases)] += 30
        repeated = RepetitionPenaltyLogitsProcessor(penalties.get("repetition_penalty", 1.0))
        [logits] = repeated(torch.tensor([tokens]), logits[None])
        counts = torch.tensor(tokens[len(PROMPT) :], dtype=int).bincount(minlength=len(logits))
        logits -= penalties.get("frequency_penalty", 0) * counts
        logits -= penalties.get("presence_penalty", 0) * (counts > 0)
        tokens.append(int(logits.argmax()))
    fields = {"token_ids": PROMPT, "max_tokens": 16, "logit_bias": biases}
    assert small.generate(**fields, **penalties).token_ids == tokens[len(PROMPT) :]
    assert small.generate(**fields).token_ids != tokens[len(PROMPT) :]


def test_top_k_and_min_p_leave_just_the_likeliest(small, truth):
    likeliest = truth.logits(PROMPT)[-1].softmax(0).topk(4)
    between = float(likeliest.values[2:].mean() / likeliest.values[0])
    for cut in ({"top_k": 3}, {"min_p": between}):
        fields = {"token_ids": PROMPT, "max_tokens": 1, "temperature": 1, "n": 16, **cut}
        drawn = [tokens_of(small.generate(seed=seed, **fields).answers) for seed in (0, 16)]
        assert {*drawn[0], *drawn[1]} == set(likeliest.indices[:3].tolist())


def test_each_answer_of_a_batch_is_what_its_prompt_and_seed_give_alone(small, sdk, tiny_tokenizer):
    prompts, options = ["One", "One fish"], {"max_tokens": 6, "temperature": 1}
    alone = [small.generate(prompt=one, seed=7 + at, **options) for one in prompts for at in (0, 1)]
    texts = [answer.text for answer in alone]
    assert len(set(texts)) == 4
    options |= {"seed": 7, "n": 2}
    batch = small.generate(batch=[{"prompt": one} for one in prompts], **options)
    assert [(one.index, one.text) for one in batch.answers] == list(enumerate(texts))
    for given in (prompts, [tiny_tokenizer.encode(one) for one in prompts]):
        whole = sdk.completions.create(model="", prompt=given, **options)
        assert [(one.index, one.text) for one in whole.choices] == list(enumerate(texts))
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 24)
    streamed = [""] * 4
    for chunk in sdk.completions.create(model="", prompt=prompts, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_ends_and_limits_hold_from_the_first_token(small, expected, tiny_tokenizer):
    def ended(**fields):
        reply = small.generate(token_ids=PROMPT, **{"max_tokens": 8} | fields)
        return len(reply.token_ids), reply.finish_reason, reply.text

    first, text = expected(PROMPT)[0], tiny_tokenizer.decode(expected(PROMPT)[:1])
    assert ended(max_tokens=1) == (1, "length", text)
    assert ended(logit_bias={END: 100}) == (1, "stop", "")
    assert ended(stop_token_ids=[first]) == ended(stop=[text]) == (1, "stop", "")
    assert ended(logit_bias={END: 100}, min_tokens=3)[:2] == (4, "stop")
    assert ended(stop=[text], min_tokens=3)[:2] == (8, "length")


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_prompt_logprobs_are_true_whatever_the_recipe_or_the_cache(sdk, truth, recipe):
    prompt = TOKENS[:700]  # more than a chunk
    logprobs = truth.logits(prompt).log_softmax(1)
    options = {"model": "", "prompt": prompt, "extra_body": {"recipe": recipe}, "temperature": 0}
    for _ in ("cold", "warm"):
        reply = sdk.completions.create(echo=True, logprobs=2, max_tokens=1, **options)
        given = reply.choices[0].logprobs
        assert (given.token_logprobs[0], given.top_logprobs[0]) == (None, None)
        true = logprobs[range(700), [*prompt[1:], logprobs[-1].argmax()]].tolist()
        assert given.token_logprobs[1:] == pytest.approx(true, abs=1e-3)
        best = [max(place.values()) for place in given.top_logprobs[1:]]
        assert best == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)
        assert reply.shoal["recipe"] == "exact"
        sdk.completions.create(max_tokens=1, **options)


def test_a_prompts_token_has_its_rank_however_unlikely(small, truth):
    prompt, fields = TOKENS[:2], {"prompt_logprobs": 1, "max_tokens": 1}
    logits = truth.logits(prompt)[0]
    [choice] = small.http("/v1/completions", {"prompt": prompt, **fields})[1]["choices"]
    ranks = {int(token): one["rank"] for token, one in choice["prompt_logprobs"][1].items()}
    true = 1 + int((logits > logits[prompt[1]]).sum())
    assert ranks == {int(logits.argmax()): 1, prompt[1]: pytest.approx(true, abs=2)}


def test_an_echo_alone_has_the_prompts_text_and_offsets(sdk):
    [choice] = sdk.completions.create(
        model="", prompt="Oneé fish", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "Oneé fish"
    assert choice.logprobs.text_offset == [0, 3, 4]


def test_a_chats_logprobs_are_the_models_own_whole_or_streamed(sdk, truth, tiny_tokenizer):
    options = {"model": "", "messages": CHAT, "max_tokens": 3, "temperature": 0}
    options |= {"logprobs": True, "top_logprobs": 3, "logit_bias": {"500": 100}}
    places = sdk.chat.completions.create(**options).choices[0].logprobs.content
    chunks = sdk.chat.completions.create(stream=True, **options)
    streamed = [place for chunk in chunks for place in chunk.choices[0].logprobs.content]
    true = truth.logits([*tiny_tokenizer.encode_chat(CHAT), 500, 500])[-3:].log_softmax(1)
    for own in places, streamed:
        assert [place.logprob for place in own] == pytest.approx(true[:, 500].tolist(), abs=1e-3)
        top = [one.logprob for place in own for one in place.top_logprobs]
        assert top == pytest.approx(true.topk(3).values.flatten().tolist(), abs=1e-3)
        assert bytes(own[0].bytes).decode() == own[0].token == tiny_tokenizer.decode([500])


def test_a_stream_of_broken_characters_joins_to_the_whole_text(small, sdk, tiny_tokenizer):
    parts = dict.fromkeys(tiny_tokenizer.encode("🐟 é\u2028"), 100)
    options = {"prompt": "a", "max_tokens": 60, "temperature": 50, "top_k": len(parts), "seed": 1}
    whole = small.generate(logit_bias=parts, **options)
    chunks = sdk.completions.create(
        model="", prompt="a", stream=True, logit_bias=parts, extra_body=options
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text
    assert whole.text == tiny_tokenizer.decode(whole.token_ids)
    assert "\ufffd" in whole.text


def test_defaults_come_from_the_models_generation_config(tiny, tmp_path, expected):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    given = {"do_sample": True, "temperature": 5.0, "top_k": 1, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(given))
    with LocalService(open_checkpoint(str(folder)), prefill=0) as service:
        assert service.generate(token_ids=PROMPT, temperature=None).token_ids == expected(PROMPT, 5)
        freed = service.generate(token_ids=PROMPT, temperature=None, top_k=0, **ANSWER)
    assert freed.token_ids != expected(PROMPT)


def test_tokenize_gives_what_generate_takes_and_detokenize_undoes_it(small, tiny_tokenizer):
    counted = small.http("/tokenize", {"messages": CHAT})[1]
    assert counted["count"] == small.generate(messages=CHAT, max_tokens=1).usage.prompt_tokens
    text = small.http("/detokenize", {"tokens": counted["tokens"]})[1]["prompt"]
    assert text.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert small.http("/v1/tokenize", {"prompt": text})[1] == counted
