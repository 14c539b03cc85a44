"""Models with recurrent layers, through recipes, the prefix cache, the handoff and calibration."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.judging import BUDGETS
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.evaluation.attribution import attribute
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.questions import Question
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes import merging
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.workers.decode.grammar import GrammarMatcher
from support.methods import METHODS, greedy, lab_of, profile_of
from support.models import ANSWER, BLOCKS, TOKENS, Oracle, load_engine, silently
from support.services import LocalService

FIRST, SECOND = TOKENS[:401], TOKENS[:340] + TOKENS[-70:]
REPAIRED = Recipe(2, tail=40, repair_share=0.1)
RECIPES = {
    "fused": REPAIRED,
    "published": replace(REPAIRED, split=3, fill="layerwise", choose="lower"),
    "identity": replace(REPAIRED, fill="identity"),
    "combined": replace(REPAIRED, split=3, sparsity="flashprefill", threshold=0.9, cache="int8"),
}


@pytest.fixture(scope="module")
def hybrid(tiny_of):
    return tiny_of("qwen3_5")


@pytest.fixture(scope="module")
def hybrid_oracle(hybrid):
    return Oracle(hybrid.folder)


@pytest.mark.parametrize(("name", "transport"), [("qwen3_next", "nixl"), ("qwen3_5", "grpc")])
def test_a_service_answers_as_transformers_or_as_the_recipe_does_alone(tiny_of, name, transport):
    model = tiny_of(name)
    profile = profile_of(model.spec, RECIPES)
    engine, oracle = lab_of(model, profile), Oracle(model.folder)
    with LocalService(model, profile, chunk_tokens=100, transport=transport) as service:
        for method, recipe in profile.recipes.items():
            for prompt, cached in ((FIRST, 0), (SECOND, 256), (FIRST, 256), (FIRST[:1], 0)):
                reply = service.generate(token_ids=prompt, recipe=method, **ANSWER)
                expected = greedy(engine, recipe, prompt)
                assert method != "exact" or expected == oracle.greedy(prompt, 8)
                assert (reply.report.recipe, list(reply.token_ids)) == (method, expected)
                assert (reply.report.transport, reply.report.cached_tokens) == (transport, cached)
        service.wait_for_rest()


def test_an_answer_outgrows_its_blocks_once_the_states_have_been_given_back(
    hybrid, hybrid_oracle, monkeypatch
):
    monkeypatch.setattr("shoal.services.scheduler.core.attempts.GROWTH_TOKENS", 1)
    with LocalService(hybrid) as service:
        reply = service.generate(token_ids=FIRST, max_tokens=24, ignore_eos=True)
    assert (list(reply.token_ids), reply.report.retries) == (hybrid_oracle.greedy(FIRST, 24), 0)


def test_a_hit_goes_as_far_as_the_last_snapshot_and_outlasts_eviction_to_the_host(
    hybrid, hybrid_oracle
):
    long = (TOKENS + TOKENS[::-1])[:2500]
    options = {"cache_gib": 0.01, "max_context": 2560, "host_cache_gib": 0.1}
    with LocalService(hybrid, **options) as service:
        service.generate(token_ids=long, **ANSWER)
        service.generate(token_ids=long[::-1], **ANSWER)
        assert service.workers("prefill")[0]["host_cached_bytes"] > 0
        for shared, cached in ((2499, 2368), (2300, 2048), (2000, 0)):
            prompt = [*long[:shared], *TOKENS[:20]]
            reply = service.generate(token_ids=prompt, **ANSWER)
            assert reply.report.cached_tokens == cached
            assert list(reply.token_ids) == hybrid_oracle.greedy(prompt, 8)


def test_streams_keep_their_own_state_in_one_batch(hybrid, hybrid_oracle):
    prompts = [TOKENS[start : start + length] for start, length in enumerate((5, 30, 150, 290))]
    with LocalService(hybrid, short_prompt_tokens=200, chunk_tokens=64) as service:

        def answer(prompt):
            return list(
                service.generate(token_ids=prompt, max_tokens=40, ignore_eos=True).token_ids
            )

        for _ in range(2):  # the second time, the decode worker has blocks but no state
            answers = list(ThreadPoolExecutor(4).map(answer, prompts))
            assert answers == [hybrid_oracle.greedy(prompt, 40) for prompt in prompts]
        service.wait_for_rest()


def test_a_token_that_waits_for_its_grammar_is_remembered_once(hybrid, monkeypatch):
    request = {"token_ids": FIRST, "regex": "[a-z ]{200}", "max_tokens": 12}
    with LocalService(hybrid) as service:
        prompt_answer = service.generate(**request).token_ids
        real, asked = GrammarMatcher.allowed, []

        def late_every_other_time(matcher, timeout_s):
            asked.append(matcher)
            return None if len(asked) % 2 else real(matcher, timeout_s)

        monkeypatch.setattr(GrammarMatcher, "allowed", late_every_other_time)
        assert service.generate(**request).token_ids == prompt_answer
        assert len(asked) >= 2 * len(prompt_answer)


@pytest.mark.parametrize("name", RECIPES)
def test_repairing_every_row_gives_the_exact_state(hybrid, hybrid_oracle, name, monkeypatch):
    monkeypatch.setattr(merging, "_ROWS_AT_ONCE", 96)
    recipe = replace(RECIPES[name], repair_share=1, sparsity="none", cache="full")
    engine = lab_of(hybrid, profile_of(hybrid.spec, {name: recipe}))
    logits = engine.read([FIRST], recipe).continue_with(FIRST).logits(TOKENS[-6:])
    expected = hybrid_oracle.logits(FIRST + TOKENS[-6:])[len(FIRST) - 1 :]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def test_calibrated_fill_is_exact_in_the_splits_own_layer_and_blamed_above(
    hybrid, tokenizer, tmp_path
):
    effort = Effort(tokens=2048, trial_tokens=512, texts=1)
    order = CalibrationRequest(effort, {"fast": BUDGETS["fast"]}, ["ridgefill"], [("layerwise", 2)])
    calibrated = calibrate(
        hybrid, open_device(dtype="float32"), order, Profile({}), tmp_path, silently
    )
    assert calibrated.quality.keys() == {"fast", "ridgefill"}

    fills = {fill: replace(REPAIRED, fill=fill) for fill in ("fused", "layerwise", "identity")}
    engine = lab_of(hybrid, replace(calibrated, recipes={"exact": EXACT, **fills}))
    true = engine.read([FIRST], EXACT).continue_with(FIRST).memories
    for recipe in fills.values():
        filled = engine.read([FIRST], recipe).continue_with(FIRST).memories
        torch.testing.assert_close(filled[2], true[2], atol=1e-4, rtol=1e-4)
        assert 0.01 < (filled[4].matrix - true[4].matrix).norm() / true[4].matrix.norm() < 1.5

    question = Question("prose", FIRST, continuation=TOKENS[-16:])
    found = attribute(engine, Evaluator(engine, tokenizer, ()), [question], fills, id)["fused"]
    assert found.state_by_layer == pytest.approx([0, 0, 0, 0, found.state, 0], abs=1e-3)
    assert abs(found.state) > 1e-2
    assert [abs(share) > 1e-3 for share in found.keys_by_layer] == [0, 0, 0, 1, 0, 1]


def test_the_text_of_a_checkpoint_with_an_encoder_is_served(hybrid, tmp_path):
    text = AutoConfig.from_pretrained(hybrid.folder).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text | {"eos_token_id": 2}, vision_config=vision
    )
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    shutil.copy(hybrid.folder / "tokenizer.json", tmp_path)
    model = open_checkpoint(str(tmp_path))
    assert model.end_tokens == {2}
    with torch.no_grad():
        expected = whole(torch.tensor([FIRST[:80]])).logits[0]
    logits = load_engine(model)[1].logits(SequenceChunk(FIRST[:80], 0, BLOCKS))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "full"), ("float32", "int8")])
def test_fewer_bits_stay_close(hybrid, hybrid_oracle, dtype, precision):
    recipe = Recipe(precision=precision)
    engine = lab_of(hybrid, profile_of(hybrid.spec, {"own": recipe}), open_device(dtype=dtype))
    logits = engine.read([FIRST], recipe).continue_with(FIRST).logits(TOKENS[-16:])
    expected = hybrid_oracle.logits(FIRST + TOKENS[-16:])[len(FIRST) - 1 :]
    assert mean_kl(expected, logits) < 0.1 * mean_kl(expected, expected.roll(1, 0))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (METHODS["thin"], "a split with no repair cannot be used on a model with recurrent"),
        (METHODS["prune"], "fill none cannot"),
        (METHODS["adept"], "decode_repair cannot"),
        (METHODS["minference"], "sparsity minference cannot"),
        (replace(REPAIRED, exits=(4,)), "exits cannot"),
        (replace(REPAIRED, split=1), "split 1 has no layer with attention below it"),
    ],
)
def test_a_recipe_that_could_not_carry_the_state_is_refused(hybrid, recipe, cause):
    with pytest.raises(ValueError, match=cause):
        recipe.check_fit(hybrid.spec)
