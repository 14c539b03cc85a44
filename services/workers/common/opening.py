"""Opens a worker's weights and caches, after checking that they fit in memory."""

import fcntl
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.hardware.memory import require_memory
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.adapters import require_unchanged
from shoal.services.engine.weights.checkpoint import find_weights, fingerprint, weight_files
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import cache_folder
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.disk_cache import DiskCache, MemoryCache
from shoal.services.kv_cache.disk_folder import DiskFolder
from shoal.services.kv_cache.prefix_cache import PrefixCache
from shoal.services.kv_cache.store import PageStore
from shoal.services.kv_cache.threads import CopyThread
from shoal.services.kv_cache.tier import CacheTier
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import LESS_MEMORY, WorkerSetup


def open_engine(
    setup: WorkerSetup, role: Role, group: ProcessGroup, spare_blocks: int = 0
) -> tuple[ModelLoader, PagedCache]:
    """Returns a loader for this rank's part of the model, and the paged cache to compute in."""
    device = replace(open_device(setup.device, setup.dtype), group=group)
    device = device.with_fp8_cache() if setup.has_fp8_cache else device
    if setup.spec.latent:  # its attention is in torch, which no graph can record
        device = replace(device, kernels=replace(device.kernels, plan_recorded=None))
    device.kernels.use_threads(setup.threads, setup.borrowed_threads)
    needed = setup.memory_bytes(role)
    require_memory(f"a {role} worker", needed, setup.device, LESS_MEMORY, setup.gpu_share)
    folder = checked_weights(setup.model, setup.spec, setup.fingerprint, role)
    require_unchanged(setup.adapters)
    blocks = setup.working_blocks(role) + spare_blocks
    spec = part_of(setup.spec, group.size)
    cache = PagedCache(spec, blocks, setup.block_size, device, setup.spare_pages(role))
    return ModelLoader(Weights(folder), spec, device, setup.adapters), cache


def open_prefix_cache(setup: WorkerSetup, role: Role, cache: PagedCache) -> PrefixCache:
    """Builds the pool's block manager and the tiers. The device tier gets what the pool leaves."""
    catalog, device, pool_blocks = KeyCatalog(), cache.layers.device, setup.working_blocks(role)
    tiers: dict[str, CacheTier] = {}
    if role == "prefill":
        size_bytes = (setup.cache_blocks(role) - pool_blocks) * cache.block_bytes
        tiers["device"] = PageStore(size_bytes, cache.page_bytes, device, catalog)
    if size_bytes := setup.host_tier_bytes(role):
        require_memory("the host tier", size_bytes, "cpu", "lower --host-cache-gib")
        # A prefill worker's copies are part of its steps, so they stay on the steps' stream.
        thread = CopyThread("host tier", device if role == "decode" else None)
        host = torch.device("cpu")
        tiers["host"] = PageStore(size_bytes, cache.page_bytes, host, catalog, thread)
    return PrefixCache(catalog, BlockManager(pool_blocks, cache.block_bytes, catalog.notice), tiers)


def open_disk_cache(
    setup: WorkerSetup, block_bytes: Mapping[str, int], catalog: KeyCatalog, memory: MemoryCache
) -> DiskCache:
    """Builds the disk cache that the setup asks for, given the size of each form's blocks."""
    assert setup.disk is not None
    traits = setup.cache_traits | {"device": setup.device}
    folder = DiskFolder(setup.disk.folder, setup.disk.limit_bytes, traits, block_bytes, catalog)
    return DiskCache(folder, memory, setup.step_timeout_s if setup.disk.always_loads else None)


def checked_weights(source: str, spec: ModelSpec, expected: str, role: Role) -> Path:
    """Returns the model's folder, once its weights are known to have the expected fingerprint.

    One process on a machine hashes them. Other ranks and later starts find its stamp, whose name
    changes whenever a weight file is written to or replaced.
    """
    folder = find_weights(source)
    stats = [path.stat() for path in weight_files(folder)]
    files = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    name = hashlib.sha256(repr((expected, str(folder), files)).encode()).hexdigest()
    stamp = cache_folder() / "checked-weights" / name
    with _locked(stamp.with_suffix(".lock")):
        with suppress(OSError):
            stamp.stat()
            return folder
        if fingerprint(folder, spec) != expected:
            raise ShoalError(
                f"a {role} worker found other weights in {folder} than the gateway did"
            )
        with suppress(OSError):
            stamp.touch()
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Excludes other processes, unless the lock file cannot be written."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield
