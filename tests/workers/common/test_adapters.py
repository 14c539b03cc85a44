"""LoRA adapters through the service."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.services.config.loading import load_settings
from shoal.services.infra.errors import ShoalError
from shoal.services.workers.decode.runner import DecodeRunner
from support.adapters import ADAPTERS, save_adapter
from support.models import ANSWER, SHALLOW, TOKENS, Oracle
from support.recorded import use_graphs
from support.services import LocalService, failure_of, openai_client

PROMPT = TOKENS[:150]


@pytest.mark.parametrize(
    ("ranks", "has_graphs"), [(1, False), (1, True), pytest.param(2, False, marks=pytest.mark.long)]
)
def test_a_request_gets_the_adapter_that_it_names_and_no_others_blocks(
    tiny, tmp_path, monkeypatch, ranks, has_graphs
):
    if has_graphs:
        use_graphs(monkeypatch)
        monkeypatch.delattr(DecodeRunner, "_forward")  # so that every step must be recorded
    oracles = {name: save_adapter(tmp_path / name, tiny, **ADAPTERS[name]) for name in ADAPTERS}
    oracles["short"] = Oracle(tiny.folder)
    lora = [f"{name}={tmp_path / name}" for name in ADAPTERS]
    options = {"prefill_tp": ranks, "decode_tp": ranks, "short_prompt_tokens": 16}
    with LocalService(tiny, SHALLOW, lora=lora, served_name=["short"], **options) as service:

        def ask(name, prompt=PROMPT, **fields):
            reply = service.generate(model=name, token_ids=prompt, **ANSWER, **fields)
            assert list(reply.token_ids) == oracles[name].greedy(prompt, 8)
            return reply.report

        for name in oracles:
            report = ask(name)
            assert (report.cached_tokens, report.transport) == (0, "nixl")
        assert all(ask(name).cached_tokens for name in oracles)
        for oracle in oracles.values():
            oracle.greedy(PROMPT[:9], 8)
        [*ThreadPoolExecutor(3).map(lambda name: ask(name, PROMPT[:9]), oracles)]
        report = ask("everything", recipe="fast")
        assert report.recipe == "exact"
        assert "shows nothing of an adapter" in report.note

        client = openai_client(service)
        assert [model.id for model in client.models.list()] == ["short", tiny.name, *ADAPTERS]
        for asked, named in ((tiny.name, "short"), ("patterns", "patterns")):
            assert client.completions.create(model=asked, prompt="Hi", max_tokens=1).model == named
        assert failure_of(service.generate, model="other", token_ids=PROMPT)[0] == "NOT_FOUND"
        service.wait_for_rest()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lora": ["folder"]}, "'folder' is not like NAME=FOLDER"),
        ({"lora": ["a=x", "a=y"]}, "'a' already names"),
        ({"lora": ["a=x"], "served_name": ["a"]}, "'a' already names"),
        ({"lora": ["a=x"], "decode_model": "narrow"}, "cannot be used with a decode_model"),
    ],
)
def test_names_that_cannot_be_told_apart_are_refused(flags, cause):
    with pytest.raises(ShoalError, match=cause):
        load_settings(None, {"model": "m"} | flags)


def test_a_revision_becomes_part_of_the_models_name_once():
    settings = load_settings(None, {"model": "a/b", "revision": "v1"})
    assert load_settings(None, settings.model_dump(exclude_unset=True)).model == "a/b@v1"
