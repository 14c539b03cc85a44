"""A worker's configuration, and the sizes of its weights and caches that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from shoal import __version__
from shoal.services.capacity.steps import StepCost
from shoal.services.engine.hardware.memory import GIB, gpu_memory_available
from shoal.services.engine.overfill import DecodeModel
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.adapters import Adapter, adapter_parameters
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.network import Network
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.endpoint import Transport
from shoal.services.kv_cache.transfer.head_shards import HeadShards
from shoal.services.kv_cache.transfer.parts import BlockParts
from shoal.services.recipes.fill import map_outputs, maps_needed
from shoal.services.recipes.loading import fill_bytes, layer_bytes
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, depths
from shoal.services.scheduler.core.costs import HandoffRule
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.step_sizes import batch_for, chunk_for

LESS_MEMORY = "use fewer workers, a lower --max-context or --cache-gib, or a 16-bit --dtype"
LESS_GPU_MEMORY = "set a lower --cache-gib, --max-batch or --chunk-tokens"
_CPU_CACHE_BYTES = GIB // 2
GPU_USE = 0.85  # of what is free for a worker; the rest is for activations and CUDA itself
# A prefill worker computes in part of its cache, measured in contexts, and stores in the rest.
_LEAST_WORKING, _MOST_WORKING = 1.25, 2
_CPU_CONTEXTS = {"prefill": _LEAST_WORKING + 1, "decode": 1}
_TRIAL_TOKENS = {"cpu": 512, "cuda": 4096}
_PREFILL_STATES = 16  # recurrent ones: a few for each of the few prompts that it has at once


@dataclass(frozen=True)
class DiskSetup:
    """Where the disk cache is, and how it is used."""

    folder: Path
    limit_bytes: int  # for all the workers that share the folder
    always_loads: bool = False


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker is told at its start. Sizes are for one rank, unless they say otherwise."""

    model: str
    spec: ModelSpec
    fingerprint: str
    profile: Profile  # only the recipes to be served
    profile_digest: str
    device: str
    dtype: str
    transport: Transport
    context: int
    block_size: int
    chunk_tokens: int
    max_batch: int
    cache_gib: float | None
    host_cache_bytes: int
    deepen_after_hits: int
    threads: int
    gpu_share: float
    network: Network
    short_prompt_tokens: int
    always_hand_off: bool
    max_link_bytes_per_s: float | None
    step_timeout_s: float
    drain_timeout_s: float
    end_tokens: frozenset[int]
    speculative_tokens: int = 0
    borrowed_threads: int = 0  # beside its own, on cores that the other workers leave idle
    stand_in: Mapping[str, StepCost] | None = None  # see StepTimer
    decode_model: DecodeModel | None = None
    head_shards: HeadShards = field(default_factory=HeadShards)
    agreed_gpu_bytes: int | None = None
    adapters: tuple[Adapter, ...] = ()
    audit_share: float = 0.0  # of the answers that did not run exactly
    has_fp8_cache: bool = False
    fits_batch: bool = False  # whether a worker on a GPU chooses max_batch for itself
    fits_chunk: bool = False  # likewise for chunk_tokens
    disk: DiskSetup | None = None

    def ranks(self, role: Role) -> int:
        """Returns the tensor-parallel size of a worker of this role."""
        return (
            self.head_shards.prefill_ranks if role == "prefill" else self.head_shards.decode_ranks
        )

    def agreed_by(self, group: ProcessGroup, role: Role) -> "WorkerSetup":
        """Returns the setup for the ranks' least free memory, so that their sizes are the same."""
        if self.device == "cpu":
            return self
        return self.within(group.all_reduce_min(self._gpu_bytes), role)

    def within(self, gpu_bytes: int, role: Role) -> "WorkerSetup":
        """Returns the setup for so much GPU memory for each rank's weights and cache."""
        setup, spec = (
            replace(self, agreed_gpu_bytes=gpu_bytes),
            part_of(self.spec, self.ranks(role)),
        )
        setup = setup._with_room_for_prefill() if role == "prefill" else setup
        if self.fits_batch:
            room = gpu_bytes - setup.weight_bytes(role)
            room = room if self.cache_gib is None else min(room, int(self.cache_gib * GIB))
            token_bytes = self._held_block_bytes(role) // self.block_size
            setup = replace(
                setup, max_batch=batch_for(room, token_bytes, spec.state_bytes(spec.layers))
            )
        if self.fits_chunk:
            spare = int(gpu_bytes * (1 / GPU_USE - 1))
            setup = replace(setup, chunk_tokens=chunk_for(spare, spec, self._number_bytes, role))
        return setup

    def _with_room_for_prefill(self) -> "WorkerSetup":
        """Leaves `exact` to the decode workers, if its weights would crowd out the cache.

        A prefill worker then holds each layer once, in 8 bits. Only it can read images, though.
        """
        others = [name for name in self.profile.recipes if name != "exact"]
        if self.spec.vision or not others:
            return self
        narrowed = replace(self, profile=self.profile.only(others))
        has_room = self.room_tokens("prefill") >= _LEAST_WORKING * self.context
        saves = narrowed.weight_bytes("prefill") < self.weight_bytes("prefill")
        return narrowed if saves and not has_room else self

    def room_tokens(self, role: Role) -> int:
        """Returns how many tokens of cache a GPU has room for beside the weights."""
        blocks = (self._gpu_bytes - self._fixed_bytes(role)) // self._held_block_bytes(role)
        return max(blocks - self.state_blocks, 0) * self.block_size

    @property
    def traits(self) -> dict[str, str]:
        """The settings in which workers must agree, or they would misread each other's blocks."""
        return {
            "release": __version__,
            "weights": self.fingerprint[:16],
            "profile": self.profile_digest[:16],
            "dtype": self.dtype,
            "cache_dtype": "fp8" if self.has_fp8_cache else self.dtype,
            "ranks": f"{self.head_shards.prefill_ranks}:{self.head_shards.decode_ranks}",
            "block_size": str(self.block_size),
            "decode_model": self.decode_model.fingerprint[:16] if self.decode_model else "none",
            "lora": " ".join(adapter.fingerprint[:16] for adapter in self.adapters) or "none",
        }

    @property
    def cache_traits(self) -> dict[str, str]:
        """The traits that enter every key. Blocks on disk outlast the release that wrote them."""
        return {k: value for k, value in self.traits.items() if k != "release" or not self.disk}

    @property
    def handoff_rule(self) -> HandoffRule:
        return HandoffRule(
            self.cache_bytes_per_token,
            self.spec.layers,
            self.short_prompt_tokens,
            self.context,
            self.always_hand_off,
            self.state_blocks * self.block_bytes,
        )

    @property
    def cache_bytes_per_token(self) -> int:
        return self.spec.token_width * self._number_bytes // self._cache_compression

    @property
    def block_bytes(self) -> int:
        """The size of a block's keys and values. Like a token's, it is summed over all ranks."""
        return self.block_size * self.cache_bytes_per_token

    @property
    def trial_blocks(self) -> int:
        """The blocks that a decode worker has beyond its pool, for timing links."""
        return blocks_for(_TRIAL_TOKENS[self.device], self.block_size)

    @property
    def state_blocks(self) -> int:
        """The blocks in which a request's recurrent state is handed off."""
        return -(-self.spec.state_bytes(self.spec.layers) // self.block_bytes)

    @property
    def _context_blocks(self) -> int:
        return blocks_for(self.context, self.block_size) + self.state_blocks

    def spare_pages(self, role: Role) -> int:
        """Returns the pages that each block needs beyond its layers', for seams and packing."""
        recipes = [EXACT, *self.profile.recipes.values()]
        sizes = self._number_bytes, self.head_shards, 1, self._cache_compression
        blocks = (BlockParts.of(recipe, self.spec, *sizes) for recipe in recipes)
        parts = [part for block in blocks for part in (block.lower, block.upper, block.seams)]
        top = max((p.sent if role == "prefill" else p.pages).stop for p in parts)
        return top - self.spec.planes

    def _held_block_bytes(self, role: Role) -> int:
        page_bytes = self.block_bytes // (
            self.spec.planes * self.head_shards.parts(self.ranks(role))
        )
        return (self.spec.planes + self.spare_pages(role)) * page_bytes

    @property
    def _number_bytes(self) -> int:
        size: int = getattr(torch, self.dtype).itemsize
        return size

    @property
    def _cache_compression(self) -> int:
        return self._number_bytes if self.has_fp8_cache else 1

    def weight_bytes(self, role: Role) -> int:
        spec = part_of(self.spec, self.ranks(role))
        adapted = adapter_parameters(self.adapters, self.spec)  # at most, since ranks share some
        if role == "decode":
            specs = [spec, self.decode_model.spec] if self.decode_model else [spec]
            layers = sum(sum(each.stored_bytes(self._number_bytes)) for each in specs)
            numbers = adapted + sum(2 * each.vocabulary * each.hidden for each in specs)
            checked = [recipe for recipe in self.profile.recipes.values() if recipe.decode_repair]
            numbers += sum(spec.hidden * map_outputs(key, spec) for key in maps_needed(checked))
            return layers + numbers * self._number_bytes
        others = (
            adapted + spec.vocabulary * spec.hidden + (spec.vision.parameters if spec.vision else 0)
        )
        recipes, sizes = self.profile.recipes.values(), (self._number_bytes, self.device)
        layers = layer_bytes(spec, depths(recipes, spec.layers), *sizes)
        return layers + fill_bytes(spec, recipes, *sizes) + others * self._number_bytes

    def _fixed_bytes(self, role: Role) -> int:
        """Counts weights and recurrent states. A stream with a grammar keeps two states."""
        states = 2 * self.max_batch if role == "decode" else _PREFILL_STATES
        return self.weight_bytes(role) + states * self.spec.state_bytes(self.spec.layers)

    def cache_blocks(self, role: Role) -> int:
        """Sizes the whole cache. It holds a full context, so any admitted request fits."""
        fewest, block_bytes = self._context_blocks, self._held_block_bytes(role)
        if self.cache_gib is not None:
            blocks = int(self.cache_gib * GIB) // block_bytes
            if blocks < fewest:
                tokens = max(blocks - self.state_blocks, 0) * self.block_size
                raise ShoalError(
                    f"cache_gib: {self.cache_gib:g} holds {tokens} tokens, "
                    f"less than the context of {self.context}; raise it or lower --max-context"
                )
            return blocks
        if self.device == "cpu":
            return max(_CPU_CACHE_BYTES // block_bytes, int(_CPU_CONTEXTS[role] * fewest))
        return max((self._gpu_bytes - self._fixed_bytes(role)) // block_bytes, fewest)

    @cached_property
    def _gpu_bytes(self) -> int:
        """The GPU memory to use, which is measured once, before anything has been loaded."""
        return self.agreed_gpu_bytes or int(gpu_memory_available(self.gpu_share) * GPU_USE)

    def working_blocks(self, role: Role) -> int:
        """Sizes the pool that requests compute in. A decode worker also caches blocks there."""
        blocks = self.cache_blocks(role)
        return blocks if role == "decode" else working_part(blocks, self._context_blocks)

    def host_tier_bytes(self, role: Role) -> int:
        """Sizes the host tier. A decode worker's cannot serve other ranks or recurrent state."""
        has_none = role == "decode" and (self.ranks(role) > 1 or self.spec.recurrence)
        return 0 if has_none else self.host_cache_bytes

    def memory_bytes(self, role: Role) -> int:
        """Returns all that the worker needs on its device."""
        return self._fixed_bytes(role) + self.cache_blocks(role) * self._held_block_bytes(role)


def working_part(cache: int, context: int) -> int:
    """Returns the part of a prefill worker's cache that is its pool, in the arguments' unit."""
    wanted = min(max(cache / 2, _LEAST_WORKING * context), _MOST_WORKING * context)
    return min(int(wanted), cache)
