"""Opens a worker's weights and caches, once it is known that they fit."""

from dataclasses import replace
from pathlib import Path

import torch

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.checkpoint import find_weights, fingerprint
from shoal.services.engine.device import open_device
from shoal.services.engine.group import Group
from shoal.services.engine.loader import Loader
from shoal.services.engine.memory import require_memory
from shoal.services.engine.sharding import PartWeights, part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.errors import ShoalError
from shoal.services.kv_cache.catalog import Catalog
from shoal.services.kv_cache.store import Store
from shoal.services.scheduler.messages import Role
from shoal.services.workers.common.setup import LESS_MEMORY, WorkerSetup


def open_engine(
    setup: WorkerSetup, role: Role, group: Group, spare_blocks: int = 0
) -> tuple[Loader, PagedCache]:
    """Of this rank's part of the model."""
    device = replace(open_device(setup.device, setup.dtype), group=group)
    device.kernels.use_threads(setup.threads, setup.borrowed_threads)
    needed = setup.memory_bytes(role)
    require_memory(f"a {role} worker", needed, setup.device, LESS_MEMORY, setup.gpu_share)
    folder = checked_weights(setup.model, setup.spec, setup.fingerprint, role)
    blocks = setup.working_blocks(role) + spare_blocks
    spec = part_of(setup.spec, group.size)
    cache = PagedCache(spec, blocks, setup.block_size, device, setup.spare_pages(role))
    return Loader(PartWeights(folder, group), spec, device), cache


def checked_weights(source: str, spec: ModelSpec, expected: str, role: Role) -> Path:
    folder = find_weights(source)
    if fingerprint(folder, spec) != expected:
        raise ShoalError(f"a {role} worker found other weights in {folder} than the gateway did")
    return folder


def open_host_tier(
    setup: WorkerSetup, role: Role, cache: PagedCache, catalog: Catalog
) -> Store | None:
    if not setup.host_tier_bytes(role):
        return None
    require_memory("the host tier", setup.host_cache_bytes, "cpu", "lower --host-cache-gib")
    return Store(setup.host_cache_bytes, cache.page_bytes, torch.device("cpu"), catalog)
