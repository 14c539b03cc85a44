"""A service whose answers a narrower model writes, against the two models in `transformers`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from shoal.cli.main import main
from shoal.cli.status import describe
from shoal.services.config.plan import require_servable
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import ShoalError
from support.methods import METHODS, profile_of
from support.models import ANSWER, TOKENS, Oracle, save_tiny_model
from support.services import LocalService, tokens_of

NARROW = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "seed": 5}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory, checkpoint):
    return str(save_tiny_model(tmp_path_factory.mktemp("narrow"), checkpoint, **NARROW))


@pytest.fixture(scope="module")
def overfilled(tiny, narrow):
    full, slim = Oracle(tiny.folder).model, Oracle(open_checkpoint(narrow).folder).model

    @torch.no_grad()
    def answer(prompt, count=8):
        cache, tokens = DynamicCache(), [prompt[-1]]
        if prompt[:-1]:
            full(torch.tensor([prompt[:-1]]), None, None, cache, logits_to_keep=1)
        for _ in range(count):
            tokens.append(int(slim(torch.tensor([tokens[-1:]]), None, None, cache).logits.argmax()))
        return tokens[1:]

    return answer


@pytest.fixture(scope="module")
def service(tiny, narrow):
    profile = profile_of(tiny.spec, {name: METHODS[name] for name in ("pop", "adept", "prune")})
    options = {"decode_model": narrow, "short_prompt_tokens": 100, "chunk_tokens": 32}
    with LocalService(tiny, profile, **options) as running:
        yield running
        running.wait_for_rest()


def test_the_full_model_prefills_every_prompt_wherever_that_runs(service, narrow, overfilled):
    prompts = [TOKENS[length : 2 * length] for length in (1, 2, 33, 64, 100, 300)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda ids: service.generate(token_ids=ids, **ANSWER), prompts))
    assert [list(reply.token_ids) for reply in replies] == [*map(overfilled, prompts)]
    assert [reply.report.transport for reply in replies] == ["none"] * 5 + ["nixl"]
    assert {reply.report.decode_model for reply in replies} == {narrow}


def test_what_the_narrow_model_wrote_is_never_a_later_prompts_cache(service, overfilled):
    prompt = TOKENS[1000:1048]
    first = service.generate(token_ids=prompt, max_tokens=40, ignore_eos=True)
    longer = [*prompt, *first.token_ids]
    second = service.generate(token_ids=longer, **ANSWER)
    assert (list(second.token_ids), second.report.cached_tokens) == (overfilled(longer), 32)


@pytest.mark.parametrize("recipe", ["pop", "adept", "prune"])
def test_it_follows_any_kind_of_recipe(service, narrow, recipe):
    options = {"token_ids": TOKENS[:400], "recipe": recipe, "deterministic": True, **ANSWER}
    miss, hit = service.generate(**options), service.generate(**options)
    assert (list(hit.token_ids), hit.report.cached_tokens > 0) == (list(miss.token_ids), True)
    free = service.generate(**options | {"deterministic": False})
    assert (free.report.recipe, free.report.decode_model, free.report.retries) == (
        recipe,
        narrow,
        0,
    )


def test_an_answer_resumes_on_the_narrow_model_and_http_names_it(tiny, narrow, overfilled):
    prompt = TOKENS[:150]
    with LocalService(tiny, decode=2, decode_model=narrow) as service:
        stream = service.stream(token_ids=prompt, max_tokens=400, ignore_eos=True)
        replies = [next(stream) for _ in range(3)]
        service.stop(service.busy("decode"))
        replies += stream
        _, body, _ = service.http("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
    assert (tokens_of(replies), replies[-1].report.retries) == (overfilled(prompt, 400), 1)
    assert replies[-1].report.decode_model == body["shoal"]["decode_model"] == narrow


def test_status_names_the_narrow_model_and_eval_refuses_the_service(service, tiny, narrow, capsys):
    assert f"written by the narrower {narrow}" in describe(service.status())
    asked = f"--grpc-port={service.grpc_port}", "--recipes=pop", "--tasks=prose", "--tokens=512"
    assert main(["eval", tiny.name, *asked]) == 1
    assert f"the service decodes with {narrow}" in capsys.readouterr().err


def test_a_model_with_another_cache_is_refused_by_its_shape_alone(tiny, checkpoint, tmp_path):
    other = save_tiny_model(tmp_path, checkpoint, **NARROW | {"num_key_value_heads": 4})
    (other / "model.safetensors").unlink()
    cause = r"decode_model: .* has kv_heads 4, and the model has 2"
    with pytest.raises(ShoalError, match=cause):
        require_servable(Settings(model=tiny.name, decode_model=str(other)), tiny)
    with pytest.raises(ShoalError, match=cause):
        LocalService(tiny, decode_model=str(other))
