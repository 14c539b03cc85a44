"""Each kind of recipe in a whole service, against the same recipe run alone in one process."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shoal.services.recipes.protection import Spelling
from support.methods import METHODS, greedy, lab_of, profile_of
from support.models import ANSWER, TOKENS
from support.services import LocalService, failure_of, wait_until

FIRST, SECOND = TOKENS[:777], TOKENS[:700] + TOKENS[-90:]
UNROUNDED = [name for name, r in METHODS.items() if (r.precision, r.cache) == ("full", "full")]


@pytest.fixture(scope="module")
def offered(tiny):
    return profile_of(tiny.spec)


@pytest.fixture(scope="module")
def alone(tiny, offered, tiny_tokenizer):
    engine = lab_of(tiny, offered)

    def answer(name, tokens, count=8, **changes):
        keep = Spelling(tiny_tokenizer, tokens).protected([], [])
        return greedy(engine, replace(offered.recipes[name], **changes), tokens, count, keep)

    return answer


@pytest.fixture(scope="module", params=["nixl", "grpc"])
def service(request, tiny, offered):
    options = {"transport": request.param, "deepen_after_hits": 0}
    chunk_tokens = 100 if request.param == "grpc" else 512
    with LocalService(tiny, offered, chunk_tokens=chunk_tokens, **options) as running:
        yield running
        running.wait_for_rest()


@pytest.mark.parametrize("name", METHODS)
def test_a_miss_and_a_hit_answer_as_the_recipe_does_alone(service, alone, name):
    miss, hit, again = (
        service.generate(
            token_ids=prompt, recipe=name, cache_salt=name, deterministic=True, **ANSWER
        )
        for prompt in (FIRST, SECOND, FIRST)
    )
    assert [miss.report.recipe, miss.report.cached_tokens] == [name, 0]
    assert hit.report.cached_tokens >= 640
    assert list(miss.token_ids) == list(again.token_ids) == alone(name, FIRST)
    assert list(hit.token_ids) == alone(name, SECOND)
    assert name == "int8-cache" or list(miss.token_ids) != alone("exact", FIRST)


def test_recipes_share_a_batch_whatever_their_lengths(service, alone):
    lengths = (1, 5, 6, 37, 45, 64, 193, 400)
    asks = [(name, TOKENS[900 : 900 + length]) for length in lengths for name in UNROUNDED]

    def ask(name, prompt):
        options = {"recipe": name, "cache_salt": f"{name} {len(prompt)}", "deterministic": True}
        return list(service.generate(token_ids=prompt, **options, **ANSWER).token_ids)

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, *zip(*asks, strict=True)))
    assert answers == [alone(name, prompt) for name, prompt in asks]


@pytest.mark.parametrize("name", ["speed", "prune"])
def test_an_answer_outgrows_the_blocks_of_a_prompt_with_dropped_tokens(service, alone, name):
    reply = service.generate(token_ids=FIRST, recipe=name, max_tokens=300, ignore_eos=True)
    assert list(reply.token_ids)[:300] == alone(name, FIRST, 300)


def test_dropping_and_eight_bits_move_less(service):
    def cost(name):
        service.wait_for_rest()
        options = {"recipe": name, "cache_salt": f"costs {name}", "ignore_eos": True}
        moved = service.generate(token_ids=TOKENS[:1600], max_tokens=1, **options).report
        return moved.handoff_kib

    whole = cost("exact")
    assert cost("speed") == pytest.approx(3 / 4 * whole, rel=0.03)
    assert cost("int8-cache") <= whole / 2  # a quarter and the scales, in whole pages


def test_pruning_keeps_the_system_prompt_the_question_and_what_is_marked(service, tiny_tokenizer):
    system, marked, question = (
        "Answer in French. " * 9,
        "The key is 4417.",
        "What is the key? " * 20,
    )
    filler = tiny_tokenizer.decode(TOKENS[:250])
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"{filler} {marked} {filler}\n\n{question}"},
    ]
    tokens = tiny_tokenizer.encode_chat(messages)
    report = service.generate(messages=messages, recipe="prune", keep=[marked], **ANSWER).report
    dropped = {index for span in report.dropped for index in range(span.start, span.end)}
    left = tiny_tokenizer.decode(
        [token for index, token in enumerate(tokens) if index not in dropped]
    )
    assert report.dropped_tokens == len(dropped) > len(tokens) / 2
    assert all(text.strip() in left for text in (system, marked, question))
    code, message = failure_of(service.generate, messages=messages, keep=["no such words"])
    assert (code, message) == ("INVALID_ARGUMENT", "keep.0: 'no such words' is not in the prompt")


def test_a_thin_pool_loads_only_the_lower_layers(tiny, alone, monkeypatch):
    from shoal.services.engine.weights.loader import ModelLoader

    thin, expected = profile_of(tiny.spec, {"thin": METHODS["thin"]}), alone("exact", FIRST)
    with LocalService(tiny, thin.only(["thin"]), recipe="thin", recipes=["thin"]) as service:
        loaded, real = [], ModelLoader.layer
        monkeypatch.setattr(
            ModelLoader,
            "layer",
            lambda loader, index, linear: loaded.append(index) or real(loader, index, linear),
        )
        service.stop("prefill")
        service.add("prefill")
        wait_until(lambda: len(service.workers("prefill")) == 1)
        service.wait_for_workers(1, 1)
        reply = service.generate(token_ids=FIRST, **ANSWER)
    assert loaded == [0, 1]
    assert reply.report.recipe == "thin"
    assert list(reply.token_ids) != expected


def test_a_prompt_far_beyond_calibration_is_served_exactly_and_told_so(tiny, offered, alone):
    short = replace(offered.only(["published"]), covered_tokens=100)
    with LocalService(tiny, short, recipe="published", recipes=["published"]) as service:
        near, far = (service.generate(token_ids=TOKENS[:n], **ANSWER) for n in (400, 401))
        assert service.status()["covered_tokens"] == 100
    assert (near.report.recipe, near.report.note) == ("published", "")
    assert far.report.recipe == "exact"
    assert "trusts published with prompts of up to 400 tokens" in far.report.note
    assert list(far.token_ids) == alone("exact", TOKENS[:401])
