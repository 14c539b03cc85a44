"""Turns settings, a model and the hardware at hand into what each process is told."""

import math
import os
from dataclasses import dataclass

from shoal.services.config.settings import Settings
from shoal.services.config.tenancy import plan_access, plan_tiers
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.engine.memory import GIB
from shoal.services.engine.overfill import open_decode_model
from shoal.services.engine.processor import cpu_tuning
from shoal.services.engine.sharding import part_of
from shoal.services.errors import ShoalError
from shoal.services.gateway.access import Access
from shoal.services.gateway.offer import Offer
from shoal.services.network import Network, cluster_secret
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.chunking import CHUNK_TOKENS
from shoal.services.scheduler.messages import Policy
from shoal.services.transfer.cells import Cells
from shoal.services.worker.setup import WorkerSetup

HOST_CACHE_GIB = {"cpu": 0, "cuda": 4}
_MOST_THREADS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int


@dataclass(frozen=True)
class Brief:
    """What a gateway is told."""

    offer: Offer
    network: Network
    recovery_s: float
    drain_timeout_s: float


@dataclass(frozen=True)
class Plan:
    worker: WorkerSetup
    worker_cores: (
        float  # to reserve for each rank, which is a fraction where they outnumber the cores
    )
    policy: Policy
    offer: Offer
    access: Access  # at the start
    json_logs: bool

    @property
    def brief(self) -> Brief:
        worker = self.worker
        return Brief(self.offer, worker.network, self.policy.recovery_s, worker.drain_timeout_s)


def context_of(settings: Settings, checkpoint: Checkpoint) -> int:
    context = settings.max_context or checkpoint.spec.context
    if context > checkpoint.spec.context:
        raise ShoalError(
            f"max_context: {context} is more than the model's {checkpoint.spec.context} tokens"
        )
    return context


def require_servable(settings: Settings, checkpoint: Checkpoint) -> None:
    """As far as that can be told before calibrating."""
    context_of(settings, checkpoint)
    for role, ranks in settings.ranks.items():
        try:
            part_of(checkpoint.spec, ranks)
        except ValueError as error:
            raise ShoalError(f"{role}_tp: {error}") from error
    if settings.decode_tp > 1 and settings.decode_model:
        raise ShoalError("decode_tp: a decode_model cannot be split")


def plan_service(
    settings: Settings, checkpoint: Checkpoint, profile: Profile, nodes: list[Node]
) -> Plan:
    # This machine is shared out for the most workers to come. The user's own Ray may grow.
    local = settings.ray is None
    most_ranks = max(settings.ranks.values())
    processes = (
        most_ranks * settings.max_workers if local and settings.max_workers else settings.processes
    )
    require_servable(settings, checkpoint)
    for name, recipe in profile.recipes.items():
        if most_ranks > 1 and recipe.decode_repair:
            raise ShoalError(f"recipes: the recipe {name} has decode_repair, which needs one rank")
    gpus = sum(node.gpus for node in nodes)
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    usable = [node for node in nodes if node.cores and (node.gpus or device == "cpu")]
    if not usable:
        raise ShoalError(f"device: no {'GPU' if device == 'cuda' else 'CPU'} was found")
    on_a_node = max(math.ceil(processes / len(usable)), most_ranks)
    # Workers that each spin threads on the same cores slow to a crawl, so cores are shared out.
    cores = min(node.cores for node in usable) / on_a_node
    if device == "cuda":
        sharing = math.ceil(processes / gpus) if most_ranks == 1 else 1
        if local and most_ranks > 1 and settings.processes > gpus:
            raise ShoalError(
                f"prefill_tp and decode_tp: each of the {settings.processes} ranks needs a GPU of "
                f"its own, and there are {gpus}"
            )
        if all(node.gpus < most_ranks for node in usable):
            raise ShoalError(f"prefill_tp and decode_tp: no node has {most_ranks} GPUs")
        cores = min(_MOST_THREADS_BESIDE_A_GPU, *(n.cores / n.gpus / sharing for n in usable))
    threads = settings.threads or max(int(cores), 1)
    # A stated count is kept to, and the autoscaler needs a worker's speed to be its own.
    borrows = local and device == "cpu" and not settings.threads and not settings.autoscale
    # Under a quota on processor time, a core that looks idle is not free.
    borrows = borrows and most_ranks == 1 and usable[0].cores == len(os.sched_getaffinity(0))
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device == "cuda" else cpu_tuning().fastest_dtype()
    context = context_of(settings, checkpoint)
    host_cache_gib, narrow = settings.host_cache_gib, settings.decode_model
    worker = WorkerSetup(
        model=checkpoint.source,
        spec=checkpoint.spec,
        fingerprint=checkpoint.fingerprint,
        profile=profile,
        profile_digest=profile.digest(),
        device=device,
        dtype=dtype,
        transport=settings.transport,
        context=context,
        block_size=settings.block_size,
        chunk_tokens=settings.chunk_tokens or CHUNK_TOKENS[device],
        max_batch=settings.max_batch,
        cache_gib=settings.cache_gib,
        host_cache_bytes=int(
            GIB * (HOST_CACHE_GIB[device] if host_cache_gib is None else host_cache_gib)
        ),
        deepen_after_hits=settings.deepen_after_hits,
        threads=threads,
        borrowed_threads=min(threads, usable[0].cores - threads) if borrows else 0,
        gpu_share=round_down(1 / sharing) if device == "cuda" else 0,
        network=Network(
            cluster_secret(shared=False), settings.heartbeat_timeout_s, settings.otlp_endpoint
        ),
        short_prompt_tokens=settings.short_prompt_tokens,
        always_hand_off=settings.handoff == "always",
        max_link_bytes_per_s=settings.max_link_mb_s and settings.max_link_mb_s * 1e6,
        step_timeout_s=settings.step_timeout_s,
        drain_timeout_s=settings.drain_timeout_s,
        end_tokens=checkpoint.end_tokens,
        decode_model=open_decode_model(narrow, checkpoint.spec) if narrow else None,
        cells=Cells(settings.prefill_tp, settings.decode_tp),
    )
    offer, access = _offer(settings, checkpoint, worker), plan_access(settings, profile)
    reserved_cores = min(threads, int(cores)) or round_down(cores)
    policy = _policy(settings, worker, access)
    return Plan(worker, reserved_cores, policy, offer, access, settings.log_format == "json")


def _offer(settings: Settings, checkpoint: Checkpoint, worker: WorkerSetup) -> Offer:
    dropping = {name: recipe for name, recipe in worker.profile.recipes.items() if recipe.drops}
    return Offer(
        model=checkpoint.name,
        context=worker.context,
        vocabulary=checkpoint.spec.vocabulary,
        end_tokens=checkpoint.end_tokens,
        generation=checkpoint.generation,
        recipes=tuple(worker.profile.recipes),
        default_recipe=settings.recipe,
        timeout_s=settings.request_timeout_s,
        cache_traits=worker.traits,
        block_size=worker.block_size,
        deterministic=settings.deterministic,
        max_requests=settings.max_requests,
        covered_tokens=worker.profile.covered_tokens,
        pruning=tuple(name for name, recipe in dropping.items() if not recipe.is_thin),
        hiding=tuple(name for name, recipe in dropping.items() if recipe.is_thin),
        thin=tuple(name for name, recipe in worker.profile.recipes.items() if recipe.is_thin),
        vision=checkpoint.spec.vision,
        media_origins=tuple(settings.media_origins or ()),
    )


def _policy(settings: Settings, worker: WorkerSetup, access: Access) -> Policy:
    return Policy(
        traits=worker.traits,
        recipes={"exact": EXACT, **worker.profile.recipes},
        tenants=access.tenants,
        tiers=plan_tiers(settings, worker.profile),
        layers=worker.spec.layers,
        chunk_tokens=worker.chunk_tokens,
        short_prompt_tokens=settings.short_prompt_tokens,
        max_batch=settings.max_batch,
        max_requests=settings.max_requests,
        has_prefill_pool=settings.prefill > 0,
        heartbeat_timeout_s=settings.heartbeat_timeout_s,
        recovery_s=settings.recovery_s,
        window=worker.spec.window,
        is_recurrent=worker.spec.recurrence is not None,
    )


def round_down(share: float) -> float:
    """Ray counts resources in ten-thousandths, and three thirds must fit in one."""
    return math.floor(share * 10_000) / 10_000
