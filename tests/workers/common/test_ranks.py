"""Workers of several processes, over gloo, against workers of one."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch

from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.parallel import group
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache.transfer.head_shards import HeadShards, PagePacker
from shoal.services.recipes.int8_cache import round_slots
from shoal.services.recipes.protection import Spelling
from shoal.services.workers.decode.server import serve_decode
from support.methods import CHECKED, METHODS, REPAIRED, greedy, lab_of, profile_of
from support.models import ANSWER, FAMILIES, TOKENS, Oracle, save_tiny_model
from support.ranks import launch
from support.services import LocalService, wait_until

FIRST, SECOND = TOKENS[:401], TOKENS[:340] + TOKENS[-70:]
RECIPES = {"fused": REPAIRED, "checked": replace(CHECKED, cache="int8")} | {
    name: METHODS[name]
    for name in ("published", "thin", "speed", "minference", "combined", "int8-cache-prune")
}
MODELS = {
    "biases": {"attention_bias": True, "mlp_bias": True},
    "stacked experts": FAMILIES["qwen3_moe"] | {"stacked": True},
    "experts": FAMILIES["qwen3_moe"],
    "one key head": {"num_key_value_heads": 1},
}


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "transport", "kind"),
    [
        (2, 1, "nixl", "biases"),
        (1, 2, "grpc", "stacked experts"),
        (2, 2, "nixl", "experts"),
        pytest.param(2, 2, "grpc", "one key head", marks=pytest.mark.long),
    ],
)
def test_any_sizes_answer_as_one_process_does(
    checkpoint, tokenizer, tmp_path, prefill_tp, decode_tp, transport, kind
):
    model = open_checkpoint(str(save_tiny_model(tmp_path, checkpoint, **MODELS[kind])))
    profile = profile_of(model.spec, RECIPES)
    engine, oracle = lab_of(model, profile), Oracle(model.folder)
    options = {"prefill_tp": prefill_tp, "decode_tp": decode_tp, "transport": transport}
    with LocalService(
        model, profile, chunk_tokens=128, short_prompt_tokens=64, **options
    ) as service:
        followers = [len(worker["follower_pids"]) for worker in service.workers()]
        assert followers == [prefill_tp - 1, decode_tp - 1]
        for method, recipe in profile.recipes.items():
            fields = {"recipe": method, "cache_salt": method, "deterministic": True}
            for prompt, least_cached in ((FIRST, 0), (SECOND, 256)):
                reply = service.generate(token_ids=prompt, **fields, **ANSWER)
                keep = Spelling(tokenizer, prompt).protected([], [])
                assert list(reply.token_ids) == greedy(engine, recipe, prompt, keep=keep), method
                assert reply.report.transport == transport
                assert reply.report.cached_tokens >= least_cached
                assert bool(reply.report.mended_tokens) == bool(recipe.decode_repair)

        def answer(prompt):
            return list(service.generate(token_ids=prompt, **ANSWER).token_ids)

        prompts = [TOKENS[start:][:length] for start, length in enumerate((9, 60, 200, 333), 1)]
        assert [*ThreadPoolExecutor(4).map(answer, prompts)] == [
            oracle.greedy(p, 8) for p in prompts
        ]

        def deepened():
            return service.generate(
                token_ids=FIRST, recipe="fused", **ANSWER
            ).report.deepened_tokens

        wait_until(deepened, pause_s=0.5)
        service.wait_for_rest()


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("ranks", [(1, 6), (6, 2), (2, 3), (3, 3), (12, 2), (3, 12), (18, 12)])
def test_each_head_reaches_the_rank_that_has_it(tiny, ranks, is_int8):
    spec, shards = (
        replace(tiny.spec, heads=36, kv_heads=6, intermediate=36),
        HeadShards(*ranks, kv_heads=6),
    )
    whole = torch.randn(spec.layers, 2, 16, 2, 6, spec.head_dim)
    round_slots(whole, torch.arange(32))

    def cache_of(rank, among):
        cache = PagedCache(part_of(spec, among), 2, 16, open_device(dtype="float32"))
        cache.layers.copy_(whole.chunk(min(among, 6), dim=4)[rank // max(among // 6, 1)])
        return cache, cache.read([0, 1], range(spec.layers))

    sent = []
    for rank in range(shards.prefill_ranks):
        cache, pages = cache_of(rank, shards.prefill_ranks)
        wrapped = PagePacker(cache, is_int8, shards.in_prefill_page).pack(pages)
        sent.append(wrapped.chunk(shards.in_prefill_page, dim=2))
    for rank in range(shards.decode_ranks):
        cache, expected = cache_of(rank, shards.decode_ranks)
        arrived = torch.cat([sent[source][shard] for source, shard in shards.sources(rank)], dim=2)
        pages = PagePacker(cache, is_int8, shards.in_decode_page).unpack(arrived, spec.layers)
        assert pages.view(torch.float32).equal(expected.view(torch.float32))


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("qwen2", {"decode_tp": 3}, "decode_tp: the model's 2 key-value heads cannot be shared"),
        ("qwen2", {"decode_tp": 8}, "decode_tp: the model's 4 query heads cannot be shared"),
        ("qwen3_5", {"prefill_tp": 2}, "prefill_tp: a model with recurrent layers"),
        ("qwen2", {"decode_tp": 2, "decode_model": "m"}, "decode_tp: a decode_model cannot"),
        ("qwen2", {"prefill_tp": 2, "decode_tp": 2}, "each of the 4 ranks needs a GPU .* are 3"),
    ],
)
def test_what_cannot_be_split_is_refused(tiny_of, model, changes, cause):
    model = tiny_of(model)
    settings = Settings(model=model.name, **{"recipe": "exact"} | changes)
    profile = profile_of(model.spec, {})
    with pytest.raises(ShoalError, match=cause):
        plan_service(settings, model, profile, [Node(8, 3)])


def test_a_workers_ranks_are_planned_to_fit_one_node(tiny):
    settings = Settings(model=tiny.name, recipe="exact", prefill_tp=2, ray="127.0.0.1:6379")
    profile = profile_of(tiny.spec, {})
    assert plan_service(settings, tiny, profile, [Node(8, 0)] * 4).worker_cores == 4
    with pytest.raises(ShoalError, match="no node has 2 GPUs"):
        plan_service(settings, tiny, profile, [Node(8, 1)] * 4)


def test_a_rank_that_dies_before_it_joins_fails_the_start(tiny, monkeypatch):
    monkeypatch.setattr(group, "_PATIENCE", timedelta(seconds=20))  # for the abandoned thread
    settings = Settings(model=tiny.name, recipe="exact", decode_tp=2)
    setup = plan_service(settings, tiny, profile_of(tiny.spec, {}), [Node(2, 0)]).worker
    starting = serve_decode(setup, "127.0.0.1", 0, lambda rank, _: launch(rank, sys.exit))
    with pytest.raises(ShoalError, match="rank 1 of a worker died as it started"):
        asyncio.run(starting.__aenter__())


@pytest.mark.parametrize("seen", [3, 1])
def test_a_rank_is_shown_its_own_gpu_and_then_its_peers(monkeypatch, caplog, seen):
    shown = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6")
    monkeypatch.setattr(
        torch.cuda, "init", lambda: shown.append(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: seen)
    group.show_peers(["4", "6", "1"], 1)
    assert set(shown) == {"6,1,4"}
    assert ("cannot see its peers" in caplog.text) == (seen == 1)
