"""The live audit, in a whole service: what it counts, and that no request pays for it."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.cli.status import describe
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.decode.audit import Replayer
from support.metrics import scrape
from support.models import ANSWER, HYBRIDS, SHALLOW, TOKENS, Oracle, save_tiny_model
from support.services import LocalService, wait_until

PROMPT = TOKENS[:300]
# `whole` has a split, but repairs every row, so it prefers what `exact` does.
WHOLE = Recipe(1, tail=64, repair_share=1.0)
PROFILE = replace(SHALLOW, recipes={**SHALLOW.recipes, "whole": WHOLE})
SMALL = {"max_context": 1024, "cache_gib": 1024 * 2**-20, "audit_share": 1}


def sharpened(folder):
    """A random model is sure of nothing, until its logits are scaled up."""
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = 20 * weights["model.norm.weight"].sign()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return open_checkpoint(str(folder))


@pytest.fixture(scope="module")
def sure(tmp_path_factory, checkpoint):
    return sharpened(save_tiny_model(tmp_path_factory.mktemp("sure"), checkpoint))


@pytest.fixture(scope="module")
def service(sure):
    with LocalService(sure, PROFILE, audit_share=1, deepen_after_hits=0) as running:
        yield running


def audited(service, recipe, **fields):
    """The reply, with the sure tokens and the flips that its audit added."""

    def counts():
        return service.status()["audit"][recipe]

    before = counts()
    cold = {"token_ids": PROMPT, "cache_salt": str(before["answers"])}
    reply = service.generate(recipe=recipe, ignore_eos="regex" not in fields, **cold, **fields)
    wait_until(lambda: counts()["answers"] == before["answers"] + 1)
    return reply, *(counts()[name] - before[name] for name in ("sure_tokens", "flipped_tokens"))


@pytest.mark.parametrize("temperature", [0, 30])
def test_the_first_64_tokens_are_held_against_transformers(service, sure, temperature):
    asked = {"max_tokens": 80, "temperature": temperature, "seed": 1, "deterministic": True}
    reply, *counted = audited(service, "fast", **asked)
    scored = audited(service, "fast", logprobs=1, **asked)[0]
    assert scored.token_ids == reply.token_ids
    preferred = torch.tensor([position.top[0].token_id for position in scored.logprobs[:64]])
    logits = Oracle(sure.folder).logits([*PROMPT, *reply.token_ids[:63]])[-64:]
    chances, tokens = logits.softmax(1).max(1)
    flipped = (chances > 0.8) & (tokens != preferred)
    assert counted == [(chances > 0.8).sum(), flipped.sum()]
    assert flipped.any()


@pytest.mark.parametrize(
    "fields", [{"temperature": 30, "seed": 1}, {"logit_bias": {5: 100}}, {"regex": "[0-9]{40}"}]
)
def test_sampling_a_bias_or_a_grammar_is_never_a_flip(service, fields):
    greedy = audited(service, "whole", max_tokens=16)[0]
    reply, sure_tokens, flipped_tokens = audited(service, "whole", max_tokens=16, **fields)
    assert reply.token_ids != greedy.token_ids
    assert (sure_tokens > 4, flipped_tokens) == (True, 0)


def test_a_replay_that_fails_costs_only_its_sample(service, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Replayer, "compare", lambda *_: 1 / 0)
        service.generate(token_ids=PROMPT, recipe="whole", **ANSWER)
        wait_until(lambda: "a step failed" in caplog.text)
    assert audited(service, "whole", max_tokens=16)[1] > 4
    service.wait_for_rest()


def test_a_replay_carries_recurrent_state_across_its_steps(tmp_path, checkpoint):
    model = sharpened(save_tiny_model(tmp_path, checkpoint, **HYBRIDS["qwen3_next"]))
    profile = replace(SHALLOW, recipes={"int8": Recipe(precision="int8")}, maps={})
    with LocalService(model, profile, recipe="int8", audit_share=1) as service:
        reply, *counted = audited(service, "int8", max_tokens=32)
    logits = Oracle(model.folder).logits([*PROMPT, *reply.token_ids[:-1]])[-32:]
    chances, tokens = logits.softmax(1).max(1)
    flipped = (chances > 0.8) & (tokens != torch.tensor(reply.token_ids))
    assert counted == [(chances > 0.8).sum(), flipped.sum()]


def test_only_the_share_of_inexact_answers_is_replayed(sure):
    """Samples are replayed in order, so that of the last recipe shows that all have been."""
    with LocalService(sure, PROFILE, audit_share=0.5) as service:
        for start, recipe in enumerate([*["exact", "fast"] * 5, "whole", "whole"]):
            service.generate(token_ids=PROMPT[start:], recipe=recipe, **ANSWER)
        audits = service.local("decode")[0].worker.membership.audits
        wait_until(lambda: "whole" in audits)
    assert {recipe: counts.answers for recipe, counts in audits.items()} == {"fast": 2, "whole": 1}


@pytest.mark.parametrize(("length", "steps"), [(200, 5), (1000, 6)])
def test_a_replay_pauses_for_a_request_and_gives_up_its_blocks_if_they_are_needed(
    sure, monkeypatch, length, steps
):
    """The prompt takes five steps. After one, it either goes on or has to start again."""
    starts, permits, real = [], threading.Semaphore(0), Replayer.prefill

    def gated(replayer, chunk):
        starts.append(chunk.start)
        assert permits.acquire(timeout=30)
        real(replayer, chunk)

    monkeypatch.setattr(Replayer, "prefill", gated)
    with LocalService(sure, PROFILE, **SMALL) as service, ThreadPoolExecutor(1) as pool:
        membership = service.local("decode")[0].worker.membership
        service.generate(token_ids=PROMPT, recipe="whole", **ANSWER)
        wait_until(lambda: starts)
        asking = pool.submit(service.generate, token_ids=TOKENS[-length:], **ANSWER)
        wait_until(lambda: membership.shares)
        permits.release()
        reply = asking.result(20)  # which a second step of the replay would hold up
        assert list(reply.token_ids) == Oracle(sure.folder).greedy(TOKENS[-length:], 8)
        permits.release(10)
        wait_until(lambda: membership.audits)
        service.wait_for_rest()
        exact = service.generate(token_ids=PROMPT, **ANSWER)
    assert (len(starts), reply.report.retries) == (steps, 0)
    assert membership.audits["whole"].flipped_tokens == 0
    assert exact.report.cached_tokens == 0  # the replay's exact blocks were not kept


def test_a_default_that_breaks_its_budget_is_replaced_and_everything_says_so(sure, caplog):
    def ask(number):
        return service.generate(token_ids=TOKENS[number:][:300], max_tokens=16, ignore_eos=True)

    with LocalService(sure, SHALLOW, recipe="fast", audit_share=1) as service:
        assert {ask(number).report.recipe for number in range(3)} == {"fast"}
        wait_until(lambda: service.status()["audit"]["fast"]["answers"] == 3)
        assert ask(3).report.recipe == "fast"  # three flipped answers could be chance
        wait_until(lambda: service.status()["audit"]["fast"]["note"])
        moved, status, metrics = ask(4), service.status(), scrape(service)
        service.stop("scheduler")
        service.start_scheduler()
        service.wait_for_workers(1, 1)
        after_restart = ask(5)
    note = "the audit found that fast changed 4 of 4 answers, over its budget of 10%, so exact"
    assert (moved.report.recipe, after_restart.report.recipe) == ("exact", "exact")
    assert note in describe(status)
    assert re.search(r"^fast +4 of 4 +17\.8% +10% ", describe(status), re.MULTILINE)
    assert note in caplog.text
    assert moved.report.note.startswith(note)
    assert metrics["audit_flipped_answers_total fast"] == 4
    assert metrics["audit_default_replaced fast"] == 1
