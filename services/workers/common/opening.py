"""Opens a worker's weights and caches, once it is known that they fit."""

from dataclasses import replace
from pathlib import Path

import torch

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.hardware.memory import require_memory
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.parallel.sharding import ShardedWeights, part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import find_weights, fingerprint
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.store import PageStore
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import LESS_MEMORY, WorkerSetup


def open_engine(
    setup: WorkerSetup, role: Role, group: ProcessGroup, spare_blocks: int = 0
) -> tuple[ModelLoader, PagedCache]:
    """Of this rank's part of the model."""
    device = replace(open_device(setup.device, setup.dtype), group=group)
    device.kernels.use_threads(setup.threads, setup.borrowed_threads)
    needed = setup.memory_bytes(role)
    require_memory(f"a {role} worker", needed, setup.device, LESS_MEMORY, setup.gpu_share)
    folder = checked_weights(setup.model, setup.spec, setup.fingerprint, role)
    blocks = setup.working_blocks(role) + spare_blocks
    spec = part_of(setup.spec, group.size)
    cache = PagedCache(spec, blocks, setup.block_size, device, setup.spare_pages(role))
    return ModelLoader(ShardedWeights(folder, group), spec, device), cache


def checked_weights(source: str, spec: ModelSpec, expected: str, role: Role) -> Path:
    folder = find_weights(source)
    if fingerprint(folder, spec) != expected:
        raise ShoalError(f"a {role} worker found other weights in {folder} than the gateway did")
    return folder


def open_host_tier(
    setup: WorkerSetup, role: Role, cache: PagedCache, catalog: KeyCatalog
) -> PageStore | None:
    if not setup.host_tier_bytes(role):
        return None
    require_memory("the host tier", setup.host_cache_bytes, "cpu", "lower --host-cache-gib")
    return PageStore(setup.host_cache_bytes, cache.page_bytes, torch.device("cpu"), catalog)
