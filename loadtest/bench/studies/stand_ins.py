"""Runs the real service around a tiny model, whose steps take as long as a large one's.

Its workers mostly sleep, so any ratio of them fits on two cores. They share one process.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from shoal import admin
from shoal.loadtest.bench.children import in_child
from shoal.loadtest.perf_sim.costs import Conditions, Costs, Layout
from shoal.loadtest.tuning.comparison import settings_for
from shoal.services.capacity.steps import DECODE, MIXED, kind_of
from shoal.services.config.authentication import Authenticator
from shoal.services.config.hardware import Node
from shoal.services.config.plan import ServicePlan, plan_service
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint, open_checkpoint
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.server import Listeners, serve_gateway
from shoal.services.recipes.fill import FillMap
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.messages import ROLES, Role
from shoal.services.scheduler.index.choice import index_opener
from shoal.services.scheduler.server.servicer import serve_scheduler
from shoal.services.workers.common.membership import joined
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.decode.server import serve_decode
from shoal.services.workers.prefill.server import serve_prefill

_HOST = "127.0.0.1"
_LAYERS, _WIDTH = 2, 8


def tiny_model(folder: Path, original: Checkpoint) -> Checkpoint:
    """Writes a model of random weights, with the original's tokenizer and context."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {
        "vocab_size": original.spec.vocabulary,
        "max_position_embeddings": original.spec.context,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 1,
        "tie_word_embeddings": True,
    }
    LlamaForCausalLM(LlamaConfig.from_dict(shape)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(original.folder / name, folder / name)
    return open_checkpoint(str(folder))


@contextmanager
def stand_in_service(conditions: Conditions, layout: Layout, tiny: Checkpoint) -> Iterator[str]:
    """Runs the service in a child process, and yields its gRPC address."""
    with in_child(partial(_serve, conditions, layout, tiny)) as (address, _):
        yield address


@asynccontextmanager
async def _serve(conditions: Conditions, layout: Layout, tiny: Checkpoint) -> AsyncIterator[str]:
    plan, costs = _plan(conditions, layout, tiny), conditions.costs
    recipe = costs.recipes[layout.recipe]
    speeds = {  # for the tiny model's layers to add up to the real one's
        "decode": costs.speed(None).scaled(costs.layers / _LAYERS),
        "prefill": costs.speed(recipe).scaled(recipe.split or costs.layers / _LAYERS),
    }
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        scheduler = await enter(
            serve_scheduler(_HOST, plan.policy, plan.worker.network, index_opener(None))
        )

        async def locate() -> str:
            return scheduler.address

        for role, serve in zip(ROLES, (serve_prefill, serve_decode), strict=True):
            setup = replace(plan.worker, cache_gib=_cache_gib(costs, recipe, tiny.spec, role))
            for _ in range(layout.counts[role]):
                worker = await enter(serve(setup, _HOST))
                for meter in worker.membership.meters.values():
                    assert isinstance(meter, Speedometer)
                    meter.measured = speeds[role]
                await enter(joined(worker, setup, locate))
        scaling, authenticator, tokenizer = (
            Scaling(layout.counts),
            Authenticator(plan.access),
            Tokenizer(tiny.folder),
        )
        gateway = await enter(
            serve_gateway(
                plan.gateway_config, tokenizer, locate, scaling, authenticator, Listeners(_HOST)
            )
        )
        while not admin.is_settled(await gateway.status()):
            await asyncio.sleep(0.1)
        yield gateway.grpc


def _cache_gib(costs: Costs, recipe: Recipe, tiny: ModelSpec, role: Role) -> float:
    """Returns the size of cache that holds as many tokens as a real worker's does."""
    full_width = _LAYERS * tiny.kv_width
    numbers = costs.decode_tokens * full_width
    if role == "prefill":
        stored_width = tiny.kv_width + _WIDTH if recipe.split else full_width
        stored_tokens = int(costs.store_bytes / costs.stored_bytes(recipe))
        numbers = costs.working_tokens * full_width + stored_tokens * stored_width
    return 4 * numbers / 2**30


def _plan(conditions: Conditions, layout: Layout, tiny: Checkpoint) -> ServicePlan:
    costs, width = conditions.costs, tiny.spec.kv_width
    real = costs.recipes[layout.recipe]
    recipe = EXACT  # of the real one, only what decides the steps' sizes and the blocks' lives
    if real.split is not None:
        recipe = Recipe(1, "full", real.tail, real.repair_share, real.repair_min, real.repair_max)
        recipe = replace(recipe, fill_from=real.fill_from)
    zero_fill = FillMap(torch.zeros(width, _WIDTH), torch.zeros(width))
    profile = Profile({layout.recipe: recipe}, {("fused", 1): zero_fill})
    changes = {
        "recipe": layout.recipe,
        "device": "cpu",
        "dtype": "float32",
        "threads": 1,
        "handoff": "always",
        "max_context": costs.context,
        "host_cache_gib": 0,
        "speculative_tokens": 0,
        "host": _HOST,
        "tiers": {},
        "tenants": {},
    }
    settings = settings_for(conditions, layout).model_copy(update=changes)
    plan = plan_service(settings, tiny, profile, [Node(1, 0)])
    model = conditions.model(layout.chunk_tokens)
    steps = {kind: model.cost(kind) for kind in (DECODE, MIXED)} | {
        kind_of(action, recipe): model.cost(kind_of(action, real))
        for action in ("chunk", "finish", "restore", "deepen")
    }
    return replace(plan, worker=replace(plan.worker, stand_in=steps))
