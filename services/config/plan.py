"""Turns settings, a model and the hardware at hand into what each process is told."""

from dataclasses import dataclass
from pathlib import Path

from shoal.services.config.authentication import Access
from shoal.services.config.hardware import Node, share_out
from shoal.services.config.served_model import ServedModel
from shoal.services.config.settings import Settings
from shoal.services.config.tenancy import plan_access, plan_tiers
from shoal.services.engine.hardware.cpu import cpu_tuning
from shoal.services.engine.hardware.memory import GIB
from shoal.services.engine.overfill import open_decode_model, require_fitting_decode_model
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import template_problem
from shoal.services.engine.weights.adapters import open_adapters
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text
from shoal.services.infra.network import Network, cluster_secret
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS
from shoal.services.scheduler.core.messages import SchedulerPolicy
from shoal.services.workers.common.setup import DiskSetup, WorkerSetup


@dataclass(frozen=True)
class GatewayConfig:
    """Holds what a gateway needs to know of its service."""

    offer: ServedModel
    network: Network
    recovery_s: float
    drain_timeout_s: float


@dataclass(frozen=True)
class ServicePlan:
    """Holds the configuration of every process of a service."""

    worker: WorkerSetup
    worker_cores: float  # to reserve for each rank
    policy: SchedulerPolicy
    offer: ServedModel
    access: Access  # at the start
    json_logs: bool

    @property
    def gateway_config(self) -> GatewayConfig:
        worker = self.worker
        return GatewayConfig(
            self.offer, worker.network, self.policy.recovery_s, worker.drain_timeout_s
        )


def context_of(settings: Settings, spec: ModelSpec) -> int:
    """Returns the most tokens that a request may have, in its prompt and answer together."""
    context = settings.max_context or spec.context
    if context > spec.context:
        raise ShoalError(f"max_context: {context} is more than the model's {spec.context} tokens")
    return context


def host_cache_bytes(settings: Settings) -> int:
    """Returns the host memory that each worker's cache may spill to."""
    return int(GIB * (settings.host_cache_gib or 0))


def _disk_setup(settings: Settings) -> DiskSetup | None:
    if settings.disk_cache is None:
        return None
    folder = settings.disk_cache.expanduser().absolute()
    return DiskSetup(folder, int(GIB * settings.disk_cache_gib), settings.disk_load == "always")


def chat_template_of(settings: Settings) -> str | None:
    """Returns the text of the template that replaces the model's own, if one does."""
    if (given := settings.chat_template) is None:
        return None
    template = given if "{{" in given or "{%" in given else read_text(Path(given))
    if problem := template_problem(template):
        raise ShoalError(f"chat_template: {problem}")
    return template


def require_servable(settings: Settings, checkpoint: Checkpoint) -> None:
    """Refuses settings that this model rules out, as far as can be told before calibrating."""
    context_of(settings, checkpoint.spec)
    chat_template_of(settings)
    for role, ranks in settings.ranks.items():
        try:
            part_of(checkpoint.spec, ranks)
        except ValueError as error:
            raise ShoalError(f"{role}_tp: {error}") from error
    if settings.cache_dtype == "fp8" and checkpoint.spec.latent:
        raise ShoalError("cache_dtype: a latent cache cannot be kept in fp8")
    if settings.disk_cache is not None and checkpoint.spec.recurrence:
        raise ShoalError("disk_cache: it cannot keep the state of a model with recurrent layers")
    if settings.decode_tp > 1 and settings.decode_model:
        raise ShoalError("decode_tp: a decode_model cannot be split")
    if settings.decode_model:
        require_fitting_decode_model(settings.decode_model, checkpoint.spec)
    open_adapters(settings.adapter_folders, checkpoint.spec)


def plan_service(
    settings: Settings, checkpoint: Checkpoint, profile: Profile, nodes: list[Node]
) -> ServicePlan:
    """Resolves every `auto` and default for this model and these nodes."""
    require_servable(settings, checkpoint)
    for name, recipe in profile.recipes.items():
        if settings.cache_dtype == "fp8" and recipe.cache == "int8":
            raise ShoalError(f"cache_dtype: fp8 cannot hold recipe {name}, whose cache is int8")
    resources, decode_model = share_out(settings, nodes), settings.decode_model
    device = resources.device
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device == "cuda" else cpu_tuning().fastest_dtype()
    worker = WorkerSetup(
        model=checkpoint.source,
        spec=checkpoint.spec,
        fingerprint=checkpoint.fingerprint,
        profile=profile,
        profile_digest=profile.digest(),
        device=device,
        dtype=dtype,
        transport=settings.transport,
        context=context_of(settings, checkpoint.spec),
        block_size=settings.block_size,
        chunk_tokens=settings.chunk_tokens or CHUNK_TOKENS[device],
        max_batch=settings.batch_on(device),
        fits_batch=settings.max_batch is None,
        fits_chunk=settings.chunk_tokens is None,
        cache_gib=settings.cache_gib,
        host_cache_bytes=host_cache_bytes(settings),
        disk=_disk_setup(settings),
        deepen_after_hits=settings.deepen_after_hits,
        audit_share=settings.audit_share,
        threads=resources.threads,
        speculative_tokens=settings.speculative_tokens,
        borrowed_threads=resources.borrowed_threads,
        gpu_share=resources.gpu,
        network=Network(
            cluster_secret(shared=False), settings.heartbeat_timeout_s, settings.otlp_endpoint
        ),
        short_prompt_tokens=settings.short_prompt_tokens,
        always_hand_off=settings.handoff == "always",
        max_link_bytes_per_s=settings.max_link_mb_s and settings.max_link_mb_s * 1e6,
        step_timeout_s=settings.step_timeout_s,
        drain_timeout_s=settings.drain_timeout_s,
        end_tokens=checkpoint.end_tokens,
        decode_model=open_decode_model(decode_model, checkpoint.spec) if decode_model else None,
        adapters=open_adapters(settings.adapter_folders, checkpoint.spec),
        has_fp8_cache=settings.cache_dtype == "fp8",
        head_shards=HeadShards(settings.prefill_tp, settings.decode_tp, checkpoint.spec.kv_heads),
    )
    served, access = _served_model(settings, checkpoint, worker), plan_access(settings, profile)
    policy = _policy(settings, worker, access)
    return ServicePlan(
        worker, resources.cores, policy, served, access, settings.log_format == "json"
    )


def _served_model(settings: Settings, checkpoint: Checkpoint, worker: WorkerSetup) -> ServedModel:
    dropping = {name: recipe for name, recipe in worker.profile.recipes.items() if recipe.drops}
    is_folder = checkpoint.folder == Path(checkpoint.source)
    unpinned = checkpoint.name if is_folder else checkpoint.name.partition("@")[0]
    name, *aliases = dict.fromkeys([*(settings.served_name or ()), unpinned])
    return ServedModel(
        model=name,
        aliases=tuple(aliases),
        adapters=tuple(adapter.name for adapter in worker.adapters),
        context=worker.context,
        vocabulary=checkpoint.spec.vocabulary,
        end_tokens=checkpoint.end_tokens,
        generation=checkpoint.generation,
        recipes=tuple(worker.profile.recipes),
        default_recipe=settings.recipe,
        timeout_s=settings.request_timeout_s,
        cache_traits=worker.cache_traits,
        block_size=worker.block_size,
        deterministic=settings.deterministic,
        max_requests=settings.max_requests,
        covered_tokens=worker.profile.covered_tokens,
        trusted_tokens={
            name: tokens
            for name in worker.profile.recipes
            if (tokens := worker.profile.trusted_tokens(name)) is not None
        },
        pruning=tuple(name for name, recipe in dropping.items() if not recipe.is_thin),
        hiding=tuple(name for name, recipe in dropping.items() if recipe.is_thin),
        thin=tuple(name for name, recipe in worker.profile.recipes.items() if recipe.is_thin),
        vision=checkpoint.spec.vision,
        media_origins=tuple(settings.media_origins or ()),
        decode_model=settings.decode_model,
        chat_template=chat_template_of(settings),
    )


def _policy(settings: Settings, worker: WorkerSetup, access: Access) -> SchedulerPolicy:
    return SchedulerPolicy(
        traits=worker.traits,
        recipes={"exact": EXACT, **worker.profile.recipes},
        tenants=access.tenants,
        tiers=plan_tiers(settings, worker.profile),
        layers=worker.spec.layers,
        chunk_tokens=worker.chunk_tokens,
        short_prompt_tokens=settings.short_prompt_tokens,
        max_batch=worker.max_batch,
        max_requests=settings.max_requests,
        has_prefill_pool=settings.prefill > 0,
        heartbeat_timeout_s=settings.heartbeat_timeout_s,
        recovery_s=settings.recovery_s,
        window=worker.spec.window,
        is_recurrent=worker.spec.recurrence is not None,
        always_hand_off=worker.always_hand_off,
    )
